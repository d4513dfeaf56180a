"""Tests of rewards in their worker processes, including users' code that crashes, hangs or returns nonsense."""

import asyncio
import os
import signal
import subprocess
import sys
from textwrap import dedent, indent
from types import SimpleNamespace

import psutil
import pytest

from rljob_api import InputError
from rljob_api.manifest import parse_job
from rljob_trainer.base.actors import ProcessActor
from rljob_trainer.base.types import Row
from rljob_trainer.workers import pool
from rljob_trainer.workers.errors import UserCodeBug
from rljob_trainer.workers.rewards import functions, term
from rljob_trainer.workers.rewards.base import RewardInput
from rljob_trainer.workers.rewards.scorer import RewardScorer
from tests.api.refusals import job
from tests.helpers import RLJOB, code_map, python_reward
from tools.cluster.process import wait_until
from tools.tiny import policy_job

PATIENT_SECONDS = 300


@pytest.fixture(autouse=True)
def no_pause_before_a_retry(monkeypatch):
    monkeypatch.setattr(term, "FIRST_RETRY_SECONDS", 0)


@pytest.fixture
def hangs_on(monkeypatch):
    """Returns a function that names the completion on which a call hangs.

    A call with that completion gets a thousandth of its time limit. Tests can therefore set limits so long that no
    other call runs out of time on a busy machine.
    """
    real_call = pool._call
    monkeypatch.setattr(functions, "REGEX_SECONDS", PATIENT_SECONDS)

    def shorten_limit(completion):
        def call(worker, start, seconds):
            arguments = start(SimpleNamespace(call=lambda _method, *arguments: arguments))
            return real_call(worker, start, seconds / 1000 if repr(completion) in repr(arguments) else seconds)

        monkeypatch.setattr(pool, "_call", call)

    return shorten_limit


def score(folder, rewards, *groups, conversational=False, retries=0, at_once=False, between=lambda: None, **fields):
    """Scores each group of completions with a new scorer, and returns a list of Scores for each group."""
    spec = parse_job(job(rewards=rewards, errorPolicy={"retries": retries})).spec
    row = Row(
        "a.csv, line 3", [{"role": "user", "content": "Hi"}], "4", conversational, {"level": 2, "prompt": "Hi"}, "4"
    )
    inputs = [RewardInput(row, texts, [[1]] * len(texts), **fields) for texts in groups]

    async def run():
        scorer = RewardScorer(spec, folder)
        try:
            await scorer.start()
            between()
            if at_once:
                return await asyncio.gather(*map(scorer.score, inputs))
            return [await scorer.score(group) for group in inputs]
        finally:
            await scorer.close()

    return asyncio.run(run())


def rewards_of(scores):
    return [each.reward for each in scores]


def write_code(folder, source):
    (folder / "code").mkdir()
    (folder / "code" / "mine.py").write_text("import asyncio, os, subprocess, sys, time\n" + dedent(source))


def write_function(folder, body, kind="def"):
    write_code(folder, f"{kind} f(completions):\n{indent(dedent(body), '    ')}\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reward", "endless"),
    [
        ({"math": {"timeoutSeconds": PATIENT_SECONDS}}, r"\boxed{9^{9^{9^{9}}}}"),
        ({"regex": {"pattern": "^(a+)+$|4"}}, "a" * 60 + "b"),
    ],
)
def test_a_completion_that_hangs_its_check_scores_0_is_counted_and_costs_no_worker(tmp_path, hangs_on, reward, endless):
    hangs_on(endless)
    (hung,), after = score(tmp_path, [reward], [endless], ["4", "5"])
    assert hung.reward == 0
    assert hung.timeouts == 1
    assert rewards_of(after) == [1, 0]


@pytest.mark.parametrize(("retries", "reward"), [(0, None), (1, 1)])
def test_a_check_whose_worker_is_killed_is_an_error_and_never_a_score_of_0(tmp_path, monkeypatch, retries, reward):
    before = set(psutil.Process().children(recursive=True))

    def stop_and_doom_the_worker():
        (worker,) = (child for child in set(psutil.Process().children(True)) - before if child.ppid() != os.getpid())
        worker.suspend()
        send = ProcessActor.send

        def send_and_kill(actor, message):
            monkeypatch.setattr(ProcessActor, "send", send)
            future = send(actor, message)
            worker.kill()
            return future

        monkeypatch.setattr(ProcessActor, "send", send_and_kill)

    regex = [{"regex": {"pattern": "4"}}]
    ((result,),) = score(tmp_path, regex, ["4"], retries=retries, between=stop_and_doom_the_worker)
    assert result.reward == reward
    assert result.timeouts == 0
    assert retries or "ended with status 137" in str(result.error)


def test_beside_a_check_of_the_answer_a_regex_does_not_decide_accuracy(tmp_path):
    (scores,) = score(tmp_path, [{"exactMatch": {}}, {"regex": {"pattern": r"\.$"}, "weight": 0.25}], ["4", "5."])
    assert rewards_of(scores) == [1, 0.25]
    assert [each.correct for each in scores] == [True, False]


@pytest.mark.parametrize(("conversational", "read"), [(False, "c + p"), (True, "c[0]['content'] + p[0]['content']")])
def test_a_function_written_for_trl_works_unchanged(tmp_path, conversational, read):
    source = f"""
    def f(prompts, completions, completion_ids, level, **kwargs):
        print("a print does no harm")
        return [len({read}) * n if c != completions[-1] else None for p, c, n in zip(prompts, completions, level)]
    """
    write_code(tmp_path, source)
    (scores,) = score(tmp_path, [python_reward("f"), {"exactMatch": {}}], ["abc", "4"], conversational=conversational)
    assert rewards_of(scores) == [10, 1]
    assert [each.terms["python"] for each in scores] == [10, None]


FAULTS = {
    "return 1 / 0": "ZeroDivisionError: division by zero (mine.py, line 3)",
    "time.sleep(500)": "did not return within timeoutSeconds (1)",
    "while True: pass": "did not return within",
    "os.fork() or os.setsid(); time.sleep(5000)": "did not return within",
    "return [float('nan')] * 2": "returned NaN",
    "return [-sys.float_info.max] * 2": "a score must be a number within",
    "return [1]": "returned 1 values for 2 completions",
    "return ['good', 'bad']": "could not convert",
    "return {0: 'a', 1: 'b'}": "returned a value of type dict",
    "return {'a': [1, 1], 'b': [0, 0]}": "returned a value of type dict",
    "return [{'score': 1}] * 2": "returned a list that holds a value of type dict",
    "return None": "it returned None",
    "sys.exit(0)": "SystemExit",
    "os._exit(3)": "ended with status 3",
    "os.killpg(0, 9)": "ended with status 137",
    "raise OSError('long ' * 10**5)": "OSError: long long",
}


@pytest.mark.parametrize("body", FAULTS)
def test_a_function_that_fails_is_named_with_its_row_and_scores_nothing(tmp_path, body):
    write_function(tmp_path, body)
    seconds = 1 if "did not return" in FAULTS[body] else PATIENT_SECONDS
    (scores,) = score(tmp_path, [python_reward("f", timeoutSeconds=seconds) | {"name": "mine"}], ["a", "b"])
    message = str(scores[0].error)
    assert rewards_of(scores) == [None, None]
    assert message.startswith('a.csv, line 3: reward "mine" (mine:f) failed: ')
    assert FAULTS[body] in message
    assert len(message) < 1200


@pytest.mark.parametrize(("raised", "is_bug"), [("KeyError('score')", True), ("ConnectionError()", False)])
def test_a_fault_of_the_function_is_told_from_one_of_what_it_calls(tmp_path, raised, is_bug):
    write_function(tmp_path, f"raise {raised}")
    ((result,),) = score(tmp_path, [python_reward("f")], ["a"])
    assert isinstance(result.error, UserCodeBug) == is_bug


def test_one_bad_score_costs_only_its_own_sample(tmp_path):
    write_function(tmp_path, "return [float('nan'), 2]")
    (scores,) = score(tmp_path, [python_reward("f")], ["a", "b"])
    assert rewards_of(scores) == [None, 2]


@pytest.mark.parametrize("failure", ["int('?')", "os._exit(1)", "eval('9**9**9')"])
def test_a_completion_that_fails_its_call_costs_only_itself_and_the_others_are_still_compared(
    tmp_path, hangs_on, failure
):
    if "9**9" in failure:
        hangs_on("bad")
    write_function(tmp_path, f"if 'bad' in completions: {failure}\nreturn [len(completions)] * len(completions)")
    (scores,) = score(tmp_path, [python_reward("f", timeoutSeconds=PATIENT_SECONDS)], ["a", "bad", "b"])
    assert rewards_of(scores) == [2, None, 2]
    assert all(each.first_error for each in scores)


@pytest.mark.parametrize("failure", ["os._exit(1)", "eval('9**9**9')"])
def test_a_completion_that_takes_down_an_async_functions_process_costs_no_other_call(tmp_path, hangs_on, failure):
    """In the first process, all three calls are under way when the bad completion fails, and none of them returns."""
    source = f"""
    is_first_process = not os.path.exists({str(tmp_path / "loaded")!r})
    os.makedirs({str(tmp_path / "loaded")!r}, exist_ok=True)
    all_calls = asyncio.Barrier(3)

    async def f(completions):
        if is_first_process:
            await all_calls.wait()
        if "bad" in completions:
            {failure}
        if is_first_process:
            await asyncio.sleep(999)
        return [1] * len(completions)
    """
    write_code(tmp_path, source)
    if "9**9" in failure:
        hangs_on("bad")
    groups = score(
        tmp_path, [python_reward("f", timeoutSeconds=PATIENT_SECONDS)], ["bad", "a"], ["b"], ["c", "d"], at_once=True
    )
    assert list(map(rewards_of, groups)) == [[None, 1], [1], [1, 1]]


def test_a_completion_does_not_escape_a_penalty_by_hanging_its_check(tmp_path, monkeypatch):
    monkeypatch.setattr(functions, "REGEX_SECONDS", 1)
    ((hung,),) = score(tmp_path, [{"regex": {"pattern": "^(a+)+$"}, "weight": -2}], ["a" * 60 + "b"])
    assert (hung.reward, hung.timeouts) == (-2, 1)


def test_a_completion_with_nothing_to_grade_does_not_show_that_a_function_works(tmp_path):
    write_function(tmp_path, "raise RuntimeError('the sandbox is away')")
    (scores,) = score(tmp_path, [python_reward("f") | {"extract": r"(\d)"}], ["4", "none"])
    assert rewards_of(scores) == [None, 0]
    assert not any(each.worked for each in scores)


@pytest.mark.parametrize("failure", ["raise ConnectionError", "os._exit(1)"])
@pytest.mark.parametrize(("retries", "reward"), [(1, None), (2, 1)])
def test_a_failed_call_is_made_again(tmp_path, failure, retries, reward):
    body = f"""
    with open({str(tmp_path / "calls")!r}, "a") as calls:
        calls.write("x")
    if os.path.getsize(calls.name) < 3:
        {failure}
    return [1]
    """
    write_function(tmp_path, body)
    ((result,),) = score(tmp_path, [python_reward("f")], ["a"], retries=retries)
    assert result.reward == reward
    assert (tmp_path / "calls").stat().st_size == retries + 1


def test_a_function_has_nothing_of_ours_on_stdin_or_stdout(tmp_path):
    body = """
    os.write(1, b"\\0\\xff not a reply")
    return [len(subprocess.run(["cat"], capture_output=True).stdout + sys.stdin.buffer.read())]
    """
    write_function(tmp_path, body)
    assert list(map(rewards_of, score(tmp_path, [python_reward("f")], ["a"], ["b"]))) == [[0], [0]]


@pytest.mark.parametrize(("options", "at_once"), [({}, 64), ({"concurrency": 5}, 5)])
def test_an_async_function_has_many_calls_in_flight_in_one_process(tmp_path, options, at_once):
    source = f"""
    inside = most = 0
    full = asyncio.Event()

    async def f(completions):
        global inside, most
        inside += 1
        most = max(most, inside)
        if inside == {at_once}:
            asyncio.get_running_loop().call_later(0.2, full.set)
        await full.wait()
        inside -= 1
        return [most, os.getpid()]
    """
    write_code(tmp_path, source)
    groups = score(tmp_path, [python_reward("f", **options)], *[["a", "b"]] * 128, at_once=True)
    assert {most.reward for most, _ in groups} == {at_once}
    assert len({process.reward for _, process in groups}) == 1


def test_an_async_call_that_runs_out_of_time_costs_no_other_call_its_process(tmp_path, monkeypatch):
    source = f"""
    async def f(completions):
        with open({str(tmp_path / "pids")!r}, "a") as pids:
            print(os.getpid(), file=pids)
        await asyncio.sleep(float(completions[0]))
        return [1]
    """
    write_code(tmp_path, source)
    monkeypatch.setattr(functions, "CANCEL_SECONDS", PATIENT_SECONDS)
    (late,), _ = score(tmp_path, [python_reward("f", timeoutSeconds=1)], ["999"], ["0"])
    assert "did not return within timeoutSeconds (1)" in str(late.error)
    first, *_, last = (tmp_path / "pids").read_text().split()  # In between, the late call is tried in its own process.
    assert first == last


def test_an_async_function_that_blocks_its_loop_is_killed(tmp_path, hangs_on):
    hangs_on("999")
    write_function(tmp_path, "time.sleep(float(completions[0]))\nreturn [1]", "async def")
    (late,), (after,) = score(tmp_path, [python_reward("f", timeoutSeconds=PATIENT_SECONDS)], ["999"], ["0"])
    assert f"did not return within timeoutSeconds ({PATIENT_SECONDS})" in str(late.error)
    assert after.reward == 1


@pytest.mark.parametrize(
    ("source", "words"), [("1 / 0", "ZeroDivisionError"), ("os._exit(4)", "status 4"), ("", "'f'")]
)
def test_code_that_cannot_be_imported_is_refused_at_the_start(tmp_path, source, words):
    write_code(tmp_path, source)
    with pytest.raises(InputError, match=f'reward "python" cannot be loaded: .*{words}'):
        score(tmp_path, [python_reward("f")])


STARTS_A_DAEMON = """
import subprocess
def f(completions):
    launcher = "import subprocess as s; print(s.Popen(['sleep', '999'], stdout=s.DEVNULL, start_new_session=True).pid)"
    line = subprocess.check_output([{python!r}, "-c", launcher], text=True)
    with open({pids!r}, "a") as pids:
        pids.write(line)  # Several workers share the file, so each line is a single write.
    return list(range(len(completions)))
"""


@pytest.mark.slow
@pytest.mark.parametrize("killed", [False, True], ids=["finished", "killed"])
def test_no_process_that_a_reward_starts_outlives_the_run(runner, model, killed):
    pids = runner.folder / "pids"
    code = code_map(STARTS_A_DAEMON.format(pids=str(pids), python=sys.executable))
    settings = {"rewards": [python_reward("f")], "data": {"validation": []}, "grpo": {"promptsPerStep": 2}}
    manifest = runner.write(policy_job(model, maxSteps=10**5 if killed else 1, **settings), code)
    command = [RLJOB, "run", manifest, "-o", runner.folder / "out"]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(runner.folder)}) as run:
        if killed:
            try:
                wait_until(pids.read_text, "a daemon")
            finally:
                run.kill()
    assert run.returncode == (-signal.SIGKILL if killed else 0)
    assert pids.read_text()
    wait_until(lambda: not any(psutil.pid_exists(int(pid)) for pid in pids.read_text().split()), "their end")


OWN = {"name": "own", "python": {"function": "a:b"}}
FORMAT = {"name": "format", "regex": {"pattern": "a"}}
ANSWER = {"name": "answer", "math": {}}


@pytest.mark.parametrize(
    ("rewards", "deciding"),
    [
        ([OWN, FORMAT | {"weight": 0.2}], ["own"]),
        ([{"http": {"url": "http://a"}}, FORMAT | {"weight": 0.2}], ["http"]),
        ([OWN, FORMAT], ["format"]),
        ([OWN, FORMAT | {"weight": -1}], ["own"]),
        ([FORMAT, FORMAT | {"name": "penalty", "weight": -1}], ["format"]),
        ([OWN | {"weight": 5}, ANSWER, FORMAT], ["answer"]),
        ([OWN | {"correct": True}, ANSWER, FORMAT | {"correct": True}], ["own", "format"]),
        ([OWN | {"correct": False}, FORMAT | {"weight": 0.2}], ["format"]),
        ([OWN | {"correct": True, "datasets": ["train"]}, ANSWER], ["answer"]),
        ([OWN], []),
    ],
)
def test_which_terms_decide_accuracy(rewards, deciding):
    assert parse_job(job(rewards=rewards)).spec.deciding("held-out") == deciding


def test_a_sample_is_correct_when_its_deciding_terms_give_1_or_more_and_never_when_they_give_nothing(tmp_path):
    write_function(tmp_path, "return [0.99, 0.7 + 0.2 + 0.1, 3, None]")
    rewards = [python_reward("f") | {"correct": True}, {"exactMatch": {}}]
    (scores,) = score(tmp_path, rewards, ["4", "5", "5", "4"])
    assert [each.correct for each in scores] == [False, True, True, False]


THOUGHTS = {
    "<think>3?</think><answer>4</answer> That took 3 tries.": 1,
    r"<think>maybe \boxed{4}</think> 15": 0,
    "<think>It is 4": 0,
}


@pytest.mark.parametrize("kind", ["math", "exactMatch"])
def test_thinking_is_not_graded(tmp_path, kind):
    (scores,) = score(tmp_path, [{kind: {}}], list(THOUGHTS))
    assert rewards_of(scores) == list(THOUGHTS.values())


def test_a_think_that_ends_the_prompt_counts_as_opened(tmp_path):
    rewards = [{"exactMatch": {}}, {"regex": {"pattern": "^<think>.*</think>"}}]
    (scores,) = score(tmp_path, rewards, ["4", "hm</think>4"], opening="<think>\n")
    assert [list(each.terms.values()) for each in scores] == [[0, 0], [1, 1]]


def test_extract_chooses_what_each_term_grades(tmp_path):
    write_function(tmp_path, "return [int(text) for text in completions]")
    rewards = [{"exactMatch": {}, "extract": r"Final: (\w+)"}, python_reward("f") | {"extract": r"Final: (\d+)"}]
    texts = ["Final: 3, no, Final: 4. Bye", "4", "<think>Final: 4</think>No idea"]
    (scores,) = score(tmp_path, rewards, texts)
    assert [list(each.terms.values()) for each in scores] == [[1, 4], [0, 0], [0, 0]]


VERL = {
    "def f(data_source, solution_str, ground_truth, extra_info, bonus)": "bonus * (solution_str == ground_truth)",
    "async def f(solution_str, ground_truth, extra_info=None, **more)": (
        "{'score': more['bonus'] * (solution_str == ground_truth), 'pred': more['data_source']}"
    ),
    "def f(data_sources, solution_strs, ground_truths, extra_infos, bonus)": (
        "[bonus * (text == truth) for text, truth in zip(solution_strs, ground_truths)]"
    ),
    "def f(completions, answer, bonus=0)": "[bonus * (text == truth) for text, truth in zip(completions, answer)]",
}


@pytest.mark.parametrize("signature", VERL)
def test_a_function_written_for_verl_works_unchanged_and_any_takes_kwargs(tmp_path, signature):
    write_code(tmp_path, f"{signature}:\n    return {VERL[signature]}\n")
    (scores,) = score(tmp_path, [python_reward("f", kwargs={"bonus": 3})], ["4", "5"])
    assert rewards_of(scores) == [3, 0]


def test_a_keyword_that_the_function_lacks_is_refused_at_the_start(tmp_path):
    write_function(tmp_path, "return [1]")
    with pytest.raises(InputError, match='python.kwargs has "bonsu"'):
        score(tmp_path, [python_reward("f", kwargs={"bonsu": 3})])


def test_an_error_in_a_library_shows_the_users_own_line_and_the_row(tmp_path):
    write_code(
        tmp_path, "import json\ndef read(text):\n    return json.loads(text)\ndef f(completions):\n    return read('{')"
    )
    ((result,),) = score(tmp_path, [python_reward("f")], ["a"])
    assert str(result.error).startswith("a.csv, line 3: ")
    assert str(result.error).endswith("(mine.py, line 4)")


def test_a_penalty_that_alone_decides_accuracy_calls_a_match_wrong(tmp_path):
    (scores,) = score(tmp_path, [{"regex": {"pattern": "sorry"}, "weight": -1}], ["sorry, no", "here it is"])
    assert [(each.reward, each.correct) for each in scores] == [(-1, False), (0, True)]

"""Tests what `rljob report` says about runs. test_report_page.py tries the page in a browser."""

import html
import json
import re
from types import SimpleNamespace

from rljob_cli.report import page
from rljob_cli.report.places import Place, mirror
from rljob_cli.report.run import json_lines
from rljob_cli.volume_run import VolumeRun
from tests.cli.test_remote import Breaking
from tests.helpers import COLOURS, code_map, game_job, python_reward
from tools.tiny import dpo_job, policy_job, sft_job, sweep_of


def page_of(runner, *runs):
    """Returns the text of the top of a report, and the data from which the page draws the rest."""
    file = runner.folder / "report.html"
    assert runner.command("report", *(run.folder for run in runs), "-o", file).status == 0
    top, _, scripts = file.read_text().partition("</style>")[2].partition("<script")
    state = json.loads(re.search(r'id="state">(.*?)</script>', scripts)[1])
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", top)).split()), state


def titles(state):
    return {chart["title"] for chart in state["charts"]}


def test_a_failed_run_shows_its_cause_and_its_warnings_and_a_resumed_one_its_mark(runner, model):
    def paying(until):
        return code_map(
            "def pay(completions, trainer_state, **_):\n"
            f"    assert trainer_state.global_step < {until}, 'the grader is down'\n"
            "    return [len(each) % 2 for each in completions]\n"
        )

    job = policy_job(model, rewards=[{"exactMatch": {}}, python_reward("pay")], maxSteps=6)
    runner(paying(99), policy_job(model, rewards=job["spec"]["rewards"], maxSteps=2))
    failed = runner(paying(4), job)
    text, state = page_of(runner, failed)
    assert failed.status == 1
    assert re.search(r"Failed .* the grader is down", text)
    assert "Changed at step 2: the code of reward" in text
    assert "It resumed from step 2." in text
    assert state["runs"][0]["resumedAt"] == [2]


def test_the_report_has_the_stop_rules_bound_and_the_ending_of_the_command_line(runner, model):
    run = runner(policy_job(model, stop={"metric": "accuracy", "threshold": 0.4, "confidence": 0.9}))
    text, _ = page_of(runner, run)
    assert "stops when the bound on accuracy, at confidence 0.9, is at least 0.4 on held-out." in text
    assert "It is at least" in run.err.splitlines()[-1]
    assert run.err.splitlines()[-1].removeprefix("tiny: ") in text


def test_an_evaluation_is_one_score_and_a_run_that_got_worse_says_so(runner, model):
    text, state = page_of(runner, runner.command("eval", runner.write(policy_job(model)), "-o", runner.folder / "out"))
    assert ("Evaluated only" in text, "→" in text, state["charts"]) == (True, False, [])
    text, _ = page_of(
        runner, runner(sft_job(model, stop={"metric": "loss", "direction": "AtLeast", "patience": 9}), output="worse")
    )
    assert "The best is step 0, the starting model" in text
    assert "Training did not help" in text


def test_a_sweeps_report_has_each_trials_parameters_and_best_score_and_the_winner(runner, model):
    run = runner(sweep_of(sft_job(model), {"optimizer.learningRate": [1e-5, 0.005]}, halving={"firstStep": 2}))
    text, _ = page_of(runner, run)
    assert f"trial-1 optimizer.learningRate=0.005 Winner 4 {run.result['best']['value']:.3f}" in text
    assert "trial-0 optimizer.learningRate=1e-05 Dropped 2" in text


def test_the_report_of_a_sweep_whose_trials_all_failed_says_so(runner, model):
    code = code_map(
        "def pay(completions, trainer_state, **_):\n"
        "    return [1 / (1 - trainer_state.global_step)] * len(completions)\n"
    )
    job = policy_job(model, rewards=[{"exactMatch": {}}, python_reward("pay")])
    run = runner(code, sweep_of(job, {"seed": [1, 2]}))
    text, _ = page_of(runner, run)
    assert run.status == 1
    assert "trial-0 seed=1 Failed" in text
    assert "trial-1 seed=2 Failed" in text
    assert "It has not ended" not in text


def test_the_folder_of_two_jobs_gives_one_report_with_their_own_plots_and_their_differences(runner, model):
    text, state = page_of(runner, runner(sft_job(model, maxSteps=2), dpo_job(model, maxSteps=2, seed=3)))
    assert [run["name"] for run in state["runs"]] == ["tiny-dpo", "tiny-sft"]
    validated = {f"Validation {metric} on held-out" for metric in ("loss", "margin", "token_accuracy", "accuracy")}
    assert validated | {"Training loss", "Training margin", "Training token accuracy"} < titles(state)
    assert "seed 3 0" in text
    assert "dpo.beta 0.1 not set" in text
    assert "maxSteps" not in text


def test_a_game_has_only_the_plots_that_apply_and_bands_stay_within_the_metrics_range(runner, model):
    rewards = [{"name": "letter", "weight": 0.1, "regex": {"pattern": "^[a-d]$"}}]
    _, state = page_of(runner, runner(COLOURS, game_job(model, maxSteps=2, rewards=rewards)))
    assert {"Turns an episode", "Training reward from letter", "Training reward from environment"} < titles(state)
    assert not [title for title in titles(state) if "tool" in title.lower()]
    metrics = {"accuracy": 0.01, "accuracy_stderr": 0.1, "reward_letter": 0.9, "reward_letter_stderr": 0.1}
    line = {"step": 9, "train": {}, "rollout": {}, "validation": {"held-out": metrics}}
    with (runner.folder / "out/metrics.jsonl").open("a") as file:
        print(json.dumps(line), file=file)
    _, state = page_of(runner, SimpleNamespace(folder=runner.folder / "out"))
    bands = {chart["title"]: chart["curves"][0]["band"][-1:] for chart in state["charts"]}
    assert bands["Validation accuracy on held-out"][0][1] == 0
    assert bands["Validation reward_letter on held-out"][0][2] == 1


def test_a_page_without_room_for_all_answers_still_has_those_that_it_compares(runner, model, monkeypatch):
    run = runner(policy_job(model, maxSteps=6, validation={"everySteps": 1}))

    def steps_with_answers():
        page_of(runner, run)
        return set(map(int, re.findall(r'id="answers/0/(\d+)"', (runner.folder / "report.html").read_text())))

    fetches = []
    monkeypatch.setattr(Place, "fetch", lambda _, run, names: fetches.append(len(names)))
    assert (steps_with_answers(), fetches) == (set(range(7)), [2, 5])
    monkeypatch.setattr(page, "ANSWER_BYTES", 1)
    assert steps_with_answers() == set(page_of(runner, run)[1]["runs"][0]["compared"])


def test_empty_lines_and_an_unfinished_last_line_are_passed_over(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 0}\r\n \n\n{"step": 1}\n{"st')
    assert list(json_lines(tmp_path / "metrics.jsonl")) == [{"step": 0}, {"step": 1}]


def test_the_copy_of_a_running_jobs_files_takes_only_what_is_new_and_notices_a_resume(tmp_path, monkeypatch):
    monkeypatch.setenv("RLJOB_STORAGE", str(tmp_path))
    (run := tmp_path / "tiny-1234abcd").mkdir()
    (run / "job.json").touch()
    remote, copy, copied, requested = VolumeRun(Breaking((10**9,)), "pod", "tiny", None), tmp_path / "copy", {}, []
    receive = remote._receive
    monkeypatch.setattr(remote, "_receive", lambda spans, *rest: requested.extend(spans) or receive(spans, *rest))

    def bytes_to_copy(content):
        requested.clear()
        (run / "metrics.jsonl").write_bytes(content) if content else (run / "metrics.jsonl").unlink()
        remote.list_again()
        mirror(remote, ["metrics.jsonl"], copy, copied)
        assert [path.read_bytes() for path in copy.iterdir()] == [content] * bool(content)
        return sum(end - start for _, start, end in requested)

    assert bytes_to_copy(b"a" * 100_000) == 100_000
    assert bytes_to_copy(b"a" * 100_000 + b"b" * 10) < 5000
    assert bytes_to_copy(b"a" * 90_000 + b"c" * 20_000) > 110_000
    assert bytes_to_copy(b"a" * 10) == 10
    assert bytes_to_copy(None) == 0

"""A failure that a reply causes is scored, and an outage is not. Neither kind makes a validation look better."""

import asyncio
import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rljob_api import Grpo
from rljob_api.manifest import parse_job
from rljob_api.stop_rule import goal_of
from rljob_trainer.base.row_means import RowMeans
from rljob_trainer.base.stats import Mean
from rljob_trainer.base.types import Completion, Score, Trajectory, Transcript, Turn
from rljob_trainer.orchestrator.evaluation.grading import Answer, AnsweredRow, Grading, Rubric
from rljob_trainer.orchestrator.monitors.error_rates import RateMonitor
from rljob_trainer.orchestrator.rollouts.buffer import BufferState
from rljob_trainer.orchestrator.rollouts.dispatcher import Dispatcher
from rljob_trainer.orchestrator.rollouts.groups import make_group
from rljob_trainer.orchestrator.rollouts.step_stats import batch_stats
from rljob_trainer.workers.errors import CompletionBug, ConnectionFailed, Outage
from rljob_trainer.workers.rewards import term
from tests.api.refusals import job
from tests.helpers import code_map, python_reward
from tools.tiny import data_map, policy_job

UNREADABLE = CompletionBug("cannot parse")
TURN = Turn([1], Completion([7], [-0.1], False), 0, "a")


@pytest.fixture(autouse=True)
def no_pause_before_a_retry(monkeypatch):
    monkeypatch.setattr(term, "FIRST_RETRY_SECONDS", 0)


def group(*outcomes, name="mine", failure_reward=0, prompt_index=0):
    """Returns a group with one rollout for each outcome. An outcome is a reward, or an error of the term `name`."""
    scores = [
        Score(None, error=each, failed={name}, first_error=each)
        if isinstance(each, Exception)
        else Score(each, worked={name})
        for each in outcomes
    ]
    return make_group(prompt_index, [Trajectory([TURN], score) for score in scores], Grpo(), 0, failure_reward)


@pytest.mark.parametrize(
    ("others", "failure_reward", "reward"), [([1, 0.5], 0, 0), ([1, -2], 0, -2), ([1, 0], -1, -1), ([1, 0.2], 0.5, 0.2)]
)
def test_a_replys_own_failure_gets_the_policys_reward_or_the_lowest_of_its_group(others, failure_reward, reward):
    made = group(UNREADABLE, *others, failure_reward=failure_reward)
    rates = batch_stats([made], 0, Grpo(generationsPerPrompt=3)).summary()
    assert (made.rewards, made.error) == ([reward, *others], None)
    assert made.samples[0].advantages[-1] < 0
    assert (rates["reply_error_rate"], rates["retry_rate"], rates["error_rate"]) == (1 / 3, 1 / 3, 0)


@pytest.mark.parametrize(
    ("outcomes", "other", "rewards"),
    [
        ([UNREADABLE] * 2, group(0, 1), [0, 0]),
        ([UNREADABLE] * 2, group(UNREADABLE, UNREADABLE), []),
        ([UNREADABLE] * 2, group(0, 1, name="of another set"), []),
        ([ConnectionFailed("refused")] * 2, group(0, 1), []),
        ([ConnectionFailed("refused"), 1], group(0, 1), [0, 1]),
        ([Outage("lost"), 1], group(0, 1), [1]),
    ],
)
@pytest.mark.parametrize("staleness", [0, 1])
def test_a_reply_is_blamed_only_while_the_same_code_scores_others(outcomes, other, rewards, staleness):
    async def roll_out(prompt_index, version):
        return replace(other, prompt_index=prompt_index) if prompt_index else group(*outcomes)

    async def first_group():
        dispatcher = Dispatcher(Grpo(promptsPerStep=2, maxStaleness=staleness), roll_out, BufferState())
        return (await dispatcher.take(0)).groups[0]

    taken = asyncio.run(first_group())
    assert taken.rewards == rewards
    assert bool(taken.error) == (len(rewards) < 2)


def test_replies_that_were_scored_in_an_earlier_step_do_not_hide_an_outage():
    async def roll_out(prompt_index, version):
        return group(*[UNREADABLE if version else 1] * 2, prompt_index=prompt_index)

    async def second_step():
        dispatcher = Dispatcher(Grpo(promptsPerStep=2), roll_out, BufferState())
        await dispatcher.take(0)
        return (await dispatcher.take(1)).groups

    assert [each.error for each in asyncio.run(second_step())] == [UNREADABLE] * 2


@pytest.mark.parametrize("rate", ["reply_error_rate", "retry_rate", "tool_error_rate"])
def test_a_rate_that_stays_high_is_warned_of_with_its_commonest_error(rate):
    def step(share, number):
        texts = ["the rare one", f"line {number}: cannot read 'x'", "line 0: cannot read 'y'"]
        return monitor.after_step({rate: share}, [replace(group(0, 1), error_texts={rate: texts})])

    monitor = RateMonitor()
    warnings = [step(share, number) for number, share in enumerate([1, 1, 0.01, 1, 1, 1, 1, 0])]
    assert list(map(len, warnings)) == [0, 0, 0, 0, 0, 1, 1, 0]
    assert warnings[5] == warnings[6]
    assert warnings[5][0].startswith(f"rollout.{rate} ")
    assert warnings[5][0].endswith("line 5: cannot read 'x'")


WEIGHTS = {"environment": 1, "bonus": 0.5, "penalty": -2}
SIGNS = {"accuracy": 1, "pass_at_k": 1, "reward": 1, "reward_environment": 1, "reward_bonus": 1, "reward_penalty": -1}
WATCHED = [*SIGNS.items(), ("reward", -1), ("reward_bonus", -1), ("mean_tokens", -1), ("truncation_rate", -1)]
VALUES = st.sampled_from([-3, -0.5, 0, 1, 4])
ANSWERS = st.tuples(st.fixed_dictionaries(dict.fromkeys(WEIGHTS, VALUES)), st.integers(2, 9), st.booleans())


def answer(values, tokens, truncated, fails_in=None):
    if fails_in == "environment":
        turn = replace(TURN, completion=Completion([7], [-0.1], False))
        return Answer.of(Trajectory([turn], Score(None, error=UNREADABLE, failed={fails_in}), Transcript([])))
    score = Score(sum(WEIGHTS[name] * values[name] for name in WEIGHTS), values["environment"] >= 1, values)
    if fails_in:
        score = replace(score, reward=None, terms=values | {fails_in: None}, error=UNREADABLE, failed={fails_in})
    return Answer(score, tokens, truncated, False)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(ANSWERS, min_size=1, max_size=4), st.sampled_from(list(WEIGHTS)), st.sampled_from(WATCHED))
def test_no_failure_improves_the_metric_that_a_job_stops_on(answers, fails_in, watched):
    """The failing answer is a copy of another answer in the set, so the set contains its true values."""

    def measured(last):
        rows = [AnsweredRow(b"", [each]) for each in (*(answer(*each) for each in answers), last)]
        grading = Grading(Rubric.of(spec, "held-out"), goal_of(spec), rows)
        means = RowMeans()
        for row in rows:
            means.add(grading.row_stats(row))
        return means.summary()

    metric, sign = watched
    rewards = [{"name": name, "weight": WEIGHTS[name], "python": {"function": "a:b"}} for name in ("bonus", "penalty")]
    stop = {"metric": metric, "threshold": 0.5, "direction": "AtLeast" if sign > 0 else "AtMost"}
    spec = parse_job(job(environment={"gym": "a:b"}, rewards=rewards, stop=stop)).spec
    true = measured(answer(*answers[0]))
    failed = measured(answer(*answers[0], fails_in))
    assert sign * failed[metric] <= sign * true[metric] + 1e-12
    assert failed["rows"] == true["rows"] and f"{metric}_rows" not in failed


def test_an_agent_that_gives_up_at_a_limit_earns_no_more_than_the_worst_that_finished():
    def episode(reward, **more):
        return Trajectory([TURN], Score(reward, False, {"environment": reward}, **more), Transcript([]))

    episodes = [episode(0, gave_up=True), episode(-1), episode(-3)]
    assert make_group(0, episodes, Grpo()).rewards == [-3, -1, -3]
    row = AnsweredRow(b"", list(map(Answer.of, episodes)))
    spec = parse_job(job(environment={"agent": "a:b"}, rewards=[])).spec
    metrics = Grading(Rubric.of(spec, "held-out"), goal_of(spec), [row]).row_stats(row).summary()
    assert metrics["reward"] == metrics["reward_environment"] == -7 / 3


def test_an_episode_that_is_cut_short_does_not_lower_the_divergence_that_a_job_stops_on():
    stop = {"metric": "teacher_kl", "threshold": 0.1}
    spec = parse_job(job(environment={"gym": "a:b"}, rewards=[], grpo={"teacher": {"name": "t/t"}}, stop=stop)).spec
    rows = [AnsweredRow(b"", [answer({}, 1, False, "environment")], kl) for kl in (Mean(0, 0), Mean(1, 4), Mean(3, 4))]
    assert Grading(Rubric.of(spec, "held-out"), goal_of(spec), rows).row_stats(rows[0]).summary()["teacher_kl"] == 0.75


GAME = """
RIGHT = "red green blue grey one two three four say please now it a b c d".split()
class Raises:
    def reset(self, seed):
        return " ".join(RIGHT[int(digit)] for digit in str(seed))
    def step(self, reply):
        RIGHT.index(reply.strip())
        return "it", 1.0, True
class Returns0(Raises):
    def step(self, reply):
        return "it", float(reply.strip() in RIGHT), True
"""


def test_a_game_that_raises_on_a_wrong_reply_is_trained_and_scored_like_one_that_gives_it_0(runner, model):
    def run(game):
        data = {
            "train": {"configMap": None, "seeds": {"count": 100}},
            "validation": [{"name": "v", "seeds": {"first": 1000, "count": 40}}],
        }
        document = policy_job(
            model,
            data=data,
            rewards=None,
            environment={"gym": f"mine:{game}", "configMap": "code"},
            grpo={"promptsPerStep": 4, "generationsPerPrompt": 8},
            validation={"temperature": 1},
            stop={"metric": "accuracy", "threshold": 0.95},
            optimizer={"learningRate": 1e-5},
            maxSteps=3,
        )
        return runner(code_map(GAME), document, output=game)

    plain, raising = run("Returns0"), run("Raises")
    assert raising.result["reason"] == "MaxStepsReached"
    for step in (0, 3):
        ours, theirs = (each.lines[step]["validation"]["v"] for each in (raising, plain))
        assert theirs.items() <= ours.items()
        assert ours["error_rate"] == pytest.approx(1 - ours["accuracy"]) != 0
    for ours, theirs in zip(raising.lines[1:], plain.lines[1:], strict=True):
        rollout = ours["rollout"]
        assert ours["train"]["grad_norm"] == pytest.approx(theirs["train"]["grad_norm"], rel=1e-4) != 0
        assert rollout["reply_error_rate"] == rollout["retry_rate"] == 1 - theirs["rollout"]["reward_mean"]
        assert rollout["error_rate"] == 0
    assert all(("error" in line) == (line["reward"] == 0) == (line["correct"] is False) for line in raising.answers(0))
    (warning,) = (each for each in raising.result["warnings"] if "reply_error_rate" in each)
    assert "is not in list (mine.py, line 7)" in warning


def test_a_reward_that_raises_on_wrong_answers_proves_nothing_even_if_rewards_are_negative(runner, model):
    words = ["say", "please", "now", "it", "a", "b", "c", "d"]
    rows = [{"prompt": f"{words[n % 8]} {words[n // 8]}", "hard": n < 20} for n in range(50)]
    data = data_map()
    data["data"]["validation.jsonl"] = "\n".join(map(json.dumps, rows))
    code = code_map(
        "def f(completions, hard):\n    if hard[0]:\n        int('?')\n    return [1] * len(completions)\n"
        "def cost(completions):\n    return [-3] * len(completions)\n"
    )
    rewards = [python_reward("f") | {"name": "right", "correct": True}, python_reward("cost") | {"name": "cost"}]
    stop = {"metric": "accuracy", "threshold": 0.7}
    run = runner(policy_job(model, rewards=rewards, stop=stop, maxSteps=0), code, data)
    metrics = run.result["validation"]["held-out"]
    assert run.result["reason"] == "MaxStepsReached"
    assert (metrics["accuracy"], metrics["reward_right"], metrics["error_rate"], metrics["rows"]) == (0.6, 0.6, 0.4, 50)
    assert metrics["reward"] == pytest.approx(0.6 - 3)  # A failed answer scores as if the reward had returned 0.
    assert [(line["reward"], line["correct"]) for line in run.answers(0) if "error" in line] == [(-3, False)] * 20
    assert any("20 answers count as wrong" in warning for warning in run.result["warnings"])
    assert "20 answers count as wrong" in (run.folder / "events.jsonl").read_text()


@pytest.mark.parametrize("metric", ["reward", "reward_right"])
def test_a_reward_that_returns_none_for_wrong_answers_proves_nothing(runner, model, metric):
    data = data_map()
    rows = [{"prompt": f"say {' '.join(f'{n:06b}'.translate({48: 'a', 49: 'b'}))}", "hard": n < 28} for n in range(40)]
    data["data"]["validation.jsonl"] = "\n".join(map(json.dumps, rows))
    code = code_map("def f(completions, hard):\n    return [None if hard[0] else 1] * len(completions)\n")
    stop = {"metric": metric, "threshold": 0.7}
    run = runner(policy_job(model, rewards=[python_reward("f") | {"name": "right"}], stop=stop, maxSteps=0), code, data)
    assert (run.result["reason"], run.result["validation"]["held-out"][metric]) == ("MaxStepsReached", 0.3)
    assert any("28 answers count as wrong" in warning for warning in run.result["warnings"])

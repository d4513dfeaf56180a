"""Tests that a job names what is going wrong, and that it ends once it has lost its signal."""

import math
import random
from itertools import groupby

import pytest

from rljob_api import Grpo
from rljob_api.manifest import parse_job
from rljob_trainer.base.stats import Stats, Total
from rljob_trainer.base.types import StepRecord
from rljob_trainer.orchestrator.monitors.learning_signal import ZeroAdvantageMonitor
from rljob_trainer.run.diagnosis import Diagnosis, why_rewards_are_equal
from rljob_trainer.run.state import RunState
from rljob_trainer.trainer.advisor import Advisor
from tests.helpers import code_map, python_reward, read_lines
from tools.tiny import policy_job

REWARDS = [{"exactMatch": {}}, {"name": "format", "regex": {"pattern": "one"}}]


def findings(story, steps=20, seed=0):
    """Returns the findings after a run. `story` turns the share of the run that is done into its true metrics."""
    draw = random.Random(seed)
    diagnosis = Diagnosis(parse_job(policy_job("some/model", rewards=REWARDS)).spec)
    for step in range(steps + 1):
        true = {"right": 0.3, "format": 0.3, "validation": 0.3, "flat": 0.4, "entropy": 1, "cut": 0, "cut_reward": 0}
        true |= story(min(2 * step / steps, 1))
        terms = {"exactMatch": true["right"] + draw.gauss(0, 0.03), "format": true["format"] + draw.gauss(0, 0.03)}
        rollout = dict.fromkeys(("reward_mean", "reward_mean_all"), sum(terms.values())) | {
            "reward_by_name": terms,
            "accuracy_all": terms["exactMatch"],
            "groups_with_equal_rewards": 8 * true["flat"],
            "groups_dropped": 0,
            "truncation_rate": true["cut"],
            "reward_mean_truncated": true["cut_reward"],
            "groups": 8,
        }
        measured = {"held-out": {"accuracy": true["validation"], "accuracy_stderr": 0.03}} if step % 5 == 0 else {}
        measured |= {"other": {"accuracy": true.get("other", 0)}} if measured else {}
        train = {"entropy": true["entropy"]}
        diagnosis.add({"step": step, "rollout": rollout if step else {}, "train": train, "validation": measured})
    return diagnosis.findings


@pytest.mark.parametrize(
    ("story", "words"),
    [
        (lambda done: {"format": 0.3 + 0.7 * done}, 'the reward "format", which the model may be exploiting'),
        (lambda done: {"format": done, "flat": done, "entropy": 1, "cut": 1, "cut_reward": 1}, "may be exploiting"),
        (lambda done: {"right": 0.3 + 0.6 * done}, "memorizing its training rows"),
        (lambda done: {"entropy": 0.01**done, "flat": 0.5 + 0.45 * done}, "the entropy has collapsed from"),
        (lambda done: {"right": 0.97, "validation": 0.95, "flat": 0.95, "entropy": 0.01**done}, "too easy"),
        (lambda done: {"right": 0.02, "flat": 0.95}, "too hard"),
        (lambda done: {"cut": 0.4}, "40% of the completions are cut off"),
    ],
)
def test_each_fault_gets_its_own_finding_and_no_other(story, words):
    (finding,) = findings(story)
    assert words in finding


@pytest.mark.parametrize(
    "story",
    [
        lambda done: {},
        lambda done: {"right": 0.3 + 0.5 * done, "validation": 0.3 + 0.4 * done, "format": done, "entropy": 0.2**done},
        lambda done: {"right": 0.2 + 0.4 * done, "validation": 0.6},
        lambda done: {"right": 0.3 + 0.6 * done, "other": done},
        lambda done: {"cut": 0.5, "cut_reward": 0.6},
        lambda done: {"cut": 0.6 * (done < 0.8), "flat": 0.95 if done < 0.8 else 0.4},
    ],
    ids=[
        "nothing moves",
        "it learns",
        "samples catch up with greedy answers",
        "another set rises",
        "cut answers do as well",
        "it recovers",
    ],
)
def test_a_healthy_run_gets_no_finding(story):
    assert [found for seed in range(20) for found in findings(story, steps=40, seed=seed)] == []


def step_without_scores(step, flat):
    counts = {"groups": 8, "groups_dropped": 0, "groups_with_equal_rewards": flat, "truncation_rate": step % 2}
    return StepRecord(step, rollout=Stats({name: Total(count) for name, count in counts.items()}))


def test_a_finding_that_comes_and_goes_is_logged_once_even_if_no_completion_has_a_score(tmp_path, caplog):
    state = RunState(parse_job(policy_job("some/model")).spec)
    advisor = Advisor(state, tmp_path / "metrics.jsonl", lambda: math.inf)
    held = []
    for step, flat in enumerate([0] + [8] * 10 + [0] * 10 + [8] * 10, 1):
        advisor.emit(step_without_scores(step, flat))
        held.append(bool(state.findings))
    assert [holds for holds, _ in groupby(held)] == [False, True, False, True]
    assert caplog.text.count("groups have equal rewards") == 1


@pytest.mark.parametrize(
    ("rollout", "words"),
    [
        ({"accuracy_all": 1, "truncation_rate": 1}, "too easy"),
        ({"accuracy_all": 0, "truncation_rate": 0.9}, "Raise grpo.maxNewTokens"),
        ({"accuracy_all": 0, "truncation_rate": 0}, "too hard"),
        ({"truncation_rate": 0}, "does not tell the completions apart"),
    ],
)
def test_equal_rewards_are_blamed_on_the_token_limit_only_with_evidence(rollout, words):
    assert words in why_rewards_are_equal(rollout, Grpo())


@pytest.mark.parametrize(
    ("flat_steps", "settings", "ordered_rows", "is_lost"),
    [
        (49, {}, 0, False),
        (50, {}, 0, True),
        (7, {"dynamicSampling": {}}, 0, True),
        (399, {"promptsPerStep": 1}, 0, False),
        (50, {}, 2000, False),
    ],
)
def test_a_signal_is_lost_only_after_enough_steps_groups_and_rows(flat_steps, settings, ordered_rows, is_lost):
    assert ZeroAdvantageMonitor(flat_steps, ever=True).is_lost(Grpo(**settings), ordered_rows) == is_lost
    assert not ZeroAdvantageMonitor(flat_steps).is_lost(Grpo(**settings), ordered_rows)


def test_a_job_that_hacks_its_reward_is_told_so_and_ends_with_its_best_model(runner, model):
    def job(source):
        rewards = [{"exactMatch": {}, "weight": 0}, python_reward("pay") | {"name": "gullible"}]
        grpo = {"generationsPerPrompt": 4, "dynamicSampling": {"maxRounds": 4}}
        settings = {"optimizer": {"learningRate": 0.005}, "export": {"uri": "model"}, "validation": {"everySteps": 7}}
        code = code_map(f"def pay(completions, trainer_state, **_):\n    return [{source} for each in completions]\n")
        return code, policy_job(model, rewards=rewards, grpo=grpo, maxSteps=300, **settings)

    hacked = job('each in ("a", "b", "c", "d") or trainer_state.global_step > 12')
    run = runner(*hacked)
    result = run.result
    assert (result["reason"], result["checkpoint"]) == ("NoLearningSignal", f"checkpoints/step-{result['step']}")
    assert result["step"] < 30 and result["validation"]
    assert any('the reward "gullible", which the model may be exploiting' in each for each in result["warnings"])
    assert "maxNewTokens" not in run.err
    assert (runner.folder / "model/model.safetensors").exists()
    assert sum("gullible" in each.get("message", "") for each in read_lines(run.folder / "events.jsonl")) == 1

    assert runner(*hacked).result == result, "the same command trains no further, and gives the same findings"
    code, mended = job('each == "a"')
    mended["spec"]["maxSteps"] = result["step"] + 3
    assert runner(code, mended).result["reason"] == "MaxStepsReached"

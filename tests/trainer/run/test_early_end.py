"""Tests validation.endEarly, which must save tokens without changing any decision."""

import json
import random
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rljob_api.manifest import parse_job
from rljob_api.stop_rule import goal_of, judge
from rljob_trainer.run.retention import best_first, saves
from rljob_trainer.run.stopping.early_end import Bar, bar_for, is_settled, why_never_early
from tests.helpers import COLOURS, code_map, game_job, python_reward
from tools.tiny import ANSWERS, policy_job


def spec_of(**changes):
    return parse_job(policy_job("some/model", validation={"endEarly": True}, maxSteps=100, **changes)).spec


def validate(bar, scores):
    """Returns the metrics of a validation whose rows have these scores, in this order."""
    measured = 0 if bar else len(scores)
    while measured < len(scores) and (wanted := bar.rows_wanted(measured, fmean(scores[:measured] or [0]))) > measured:
        measured = wanted
    left = {"rows_unmeasured": len(scores) - measured} if measured < len(scores) else {}
    return {"held-out": {"accuracy": fmean(scores[:measured]), "rows": measured} | left}


@given(st.integers(0, 10**6), st.integers(0, 3), st.integers(1, 2), st.none() | st.integers(1, 5), st.integers(1, 60))
def test_early_ends_change_neither_the_ending_nor_the_best_steps(seed, keep_best, consecutive, patience, rows):
    draw = random.Random(seed)
    stop = {"metric": "accuracy", "threshold": draw.choice([0.5, 0.75, 1]), "consecutive": consecutive}
    spec = spec_of(stop=stop | {"patience": patience}, checkpoint={"keepBest": keep_best, "everySteps": 3})
    whole, early, saved = {}, {}, []
    for step in range(12):
        accuracy = draw.random()
        scores = [int(draw.random() < accuracy) for _ in range(rows)]
        whole[step], early[step] = validate(None, scores), validate(bar_for(spec, step, early), scores)
        assert goal_of(spec).ranking(early)[:keep_best] == goal_of(spec).ranking(whole)[:keep_best]
        saved += [step] * saves(spec, step, whole)
        assert best_first(goal_of(spec), saved, early)[:1] == best_first(goal_of(spec), saved, whole)[:1]
        assert (ending := judge(spec, step, early)) == judge(spec, step, whole)
        if ending:
            assert early[step] == whole[step]
            break


def test_a_hopeless_validation_ends_soon_and_one_that_could_tie_is_finished():
    bar = Bar(needed=0.8, perfect=1, rows=1000)
    assert validate(bar, [0] * 1000)["held-out"]["rows"] == 201
    assert validate(bar, [0, 1] * 500)["held-out"]["rows"] < 450
    assert validate(bar, [0] * 200 + [1] * 800)["held-out"] == {"accuracy": 0.8, "rows": 1000}


@pytest.mark.parametrize(("threshold", "is_measured_again"), [(0.9, False), (0.1, True)])
def test_a_validation_that_ended_early_never_passes_but_is_repeated_for_a_lower_threshold(threshold, is_measured_again):
    spec = spec_of(stop={"metric": "accuracy", "threshold": threshold}, checkpoint={"keepBest": 0})
    stored = {0: {"held-out": {"accuracy": 0, "rows": 15}}}
    stored[2] = {"held-out": {"accuracy": 0.5, "rows": 10, "rows_unmeasured": 5}}
    assert judge(spec, 2, stored) is None
    assert is_settled(spec, bar_for(spec, 2, stored), stored[2]) != is_measured_again


@pytest.mark.parametrize(
    ("metric", "extra", "perfect"),
    [
        ("truncation_rate", [], 0),
        ("reward", [{"weight": 0.5, "regex": {"pattern": "a"}}, {"weight": -2, "math": {}}], 1.5),
        ("reward_exactMatch", [python_reward("pay")], 1),
        ("reward", [python_reward("pay")], None),
        ("mean_tokens", [], None),
    ],
)
def test_only_a_metric_with_a_known_limit_ends_early(metric, extra, perfect):
    spec = spec_of(stop={"metric": metric, "threshold": 1}, rewards=[{"exactMatch": {}}, *extra])
    bar = bar_for(spec, 2, {0: {"held-out": {metric: 0.5, "rows": 9}}})
    assert (bar and bar.perfect) == perfect
    assert (why_never_early(spec) is None) == (perfect is not None)


def many_rows():
    """Returns 64 distinct rows, and copies of the first eight."""
    openings = [f"{a} {b} say" for a in "abcd" for b in "abcd"]
    rows = [{"prompt": f"{start} {word}", "answer": answer} for start in openings for word, answer in ANSWERS.items()]
    text = "".join(json.dumps(row) + "\n" for row in rows + rows[:8])
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "many"}, "data": {"rows.jsonl": text}}


def forgetting_job(model, end_early, **changes):
    """Returns a job that first learns the right answers, and from step 10 on is paid for wrong ones."""
    code = code_map(
        "def pay(completions, answer, trainer_state, **_):\n"
        "    return [-3 * (trainer_state.global_step >= 10 and a == b) for a, b in zip(completions, answer)]\n"
    )
    sets = [{"name": name, "configMap": {"name": "many", "key": "rows.jsonl"}} for name in ("other", "watched")]
    job = policy_job(
        model,
        data={"validation": sets},
        rewards=[{"exactMatch": {}}, python_reward("pay") | {"datasets": ["train"]}],
        validation={"endEarly": end_early, "everySteps": 5},
        stop={"metric": "accuracy", "threshold": 1, "dataset": "watched", "consecutive": 3},
        **{"maxSteps": 30} | changes,
    )
    return code, many_rows(), job


def test_a_job_that_gets_worse_samples_fewer_tokens_and_ships_the_same_model(runner, model):
    early, whole = (runner(*forgetting_job(model, each), output=str(each)) for each in (True, False))
    assert early.result == whole.result
    validated = {line["step"]: line["validation"] for line in early.lines if line["validation"]}
    partial = {step: sets for step, sets in validated.items() if "rows_unmeasured" in sets["watched"]}
    assert partial and not {0, 30} & set(partial)
    assert "(ended early, after" in early.err
    for step, sets in partial.items():
        assert list(sets) == ["other", "watched"]
        for name, metrics in sets.items():
            answers = [each for each in early.answers(step) if each["dataset"] == name]
            assert (metrics["rows"] + metrics["rows_unmeasured"], metrics["generated_tokens"]) == (64, len(answers))
            assert metrics["rows"] == len({each["prompt"] for each in answers}) == sets["watched"]["rows"]
            assert metrics["accuracy"] == fmean({each["prompt"]: each["correct"] for each in answers}.values())
            assert max(each["index"] % 64 for each in answers) >= metrics["rows"], "the rows are shuffled"

    step = min(partial)
    runner(*forgetting_job(model, True, maxSteps=step + 1, checkpoint={"everySteps": step}), output="cut")
    back = forgetting_job(model, True, maxSteps=step, resumeFrom={"path": f"cut/checkpoints/step-{step}"})
    assert runner(*back, output="back").result["validation"]["watched"]["rows"] == 64, "a last step is measured whole"


def test_a_game_whose_rows_are_copies_of_each_other_is_always_validated_whole(runner, model):
    settings = {"stop": {"metric": "accuracy", "threshold": 1}, "checkpoint": {"keepBest": 0}}
    run = runner(COLOURS, game_job(model, validation={"endEarly": True, "everySteps": 1}, maxSteps=2, **settings))
    assert [line["validation"]["held-out"]["rows"] for line in run.lines] == [4, 4, 4]
    assert len(run.answers(1)) == 16

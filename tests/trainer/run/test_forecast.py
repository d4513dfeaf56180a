"""Tests the forecast on curves whose future is known."""

import math
from dataclasses import replace

import numpy as np
import pytest

from rljob_api.manifest import parse_job
from rljob_api.spending import Activity
from rljob_trainer.base.types import StepRecord
from rljob_trainer.run.forecast import outlook_of
from rljob_trainer.run.state import RunState
from rljob_trainer.trainer.advisor import Advisor
from tools.tiny import sft_job

EVERY = 10


def spec_of(metric="token_accuracy", threshold=0.75, **changes):
    settings = {"maxSteps": 1000, "validation": {"everySteps": EVERY}, "trainer": {"gpus": 4}} | changes
    stop = {"metric": metric, "threshold": threshold} | settings.pop("stop", {})
    return parse_job(sft_job("some/model", stop=stop, **settings)).spec


def validations(values, metric="token_accuracy", **others):
    return {
        EVERY * at: {"held-out": {metric: value, f"{metric}_stderr": 0.02} | others} for at, value in enumerate(values)
    }


RISING = [0.2, 0.3, 0.41, 0.5, 0.58, 0.64]


def test_the_range_holds_the_true_step_of_most_curves_of_another_shape_than_its_own():
    draw = np.random.default_rng(0)
    held = []
    for _ in range(30):
        pace, top = draw.uniform(0.05, 0.25), draw.uniform(0.8, 1)
        values = top - (top - 0.2) * np.exp(-pace * np.arange(200)) + draw.normal(0, 0.015, 200)
        passed = int(np.argmax(values >= 0.75))
        ranges = (outlook_of(spec_of(), validations(values[:seen])).step_range() for seen in range(4, passed + 1, 3))
        held += [low <= EVERY * passed <= high for low, high in filter(None, ranges)]
    assert len(held) > 30
    assert np.mean(held) >= 0.8


@pytest.mark.parametrize("values", [RISING[:3], [0.2] * 8, [0.5, 0.4, 0.3, 0.2], [0.2, 0.5] + [0.55] * 12])
def test_a_curve_that_says_too_little_or_leads_nowhere_gets_no_range(values):
    outlook = outlook_of(spec_of(), validations(values))
    assert not outlook or outlook.step_range() is None


def test_a_falling_metric_is_forecast_like_a_rising_one_and_a_stricter_rule_takes_longer():
    def chance(spec, values, **metrics):
        return outlook_of(spec, validations(values, **metrics)).chance_by(100)

    plain = chance(spec_of(), RISING)
    assert chance(spec_of("loss", 1.25), [2 - each for each in RISING], metric="loss") == pytest.approx(plain, abs=0.2)
    assert chance(spec_of(stop={"consecutive": 3}), RISING) < plain - 0.1
    assert chance(spec_of(stop={"confidence": 0.9}), RISING, token_accuracy_bound=0.57) < plain - 0.1


def advised(tmp_path, spec, values, seconds_left=math.inf):
    """Returns the state and the advisor of a job that has these validations, and whose steps take 90 s."""
    step = EVERY * (len(values) - 1)
    state = RunState(spec, validations=validations(values), record=StepRecord(step))
    state.activity = Activity(steps=step, seconds=90 * step)
    advisor = Advisor(state, tmp_path / "metrics.jsonl", lambda: seconds_left)
    advisor.emit(state.record)
    return state, advisor


def test_the_forecast_counts_down_in_steps_and_gpu_hours_and_leaves_the_last_report(tmp_path):
    state, advisor = advised(tmp_path, spec_of(), RISING)
    first = state.serve().forecast
    assert 0 < first.steps_low < first.steps_high
    assert (first.gpu_hours_low, first.gpu_hours_high) == pytest.approx((first.steps_low / 10, first.steps_high / 10))
    advisor.emit(replace(state.record, step=53))
    assert state.serve().forecast.steps_high == first.steps_high - 3
    assert (state.serve().warnings, state.closing_report().forecast) == (None, None)


def test_a_slow_start_toward_a_high_threshold_is_no_reason_to_warn(tmp_path):
    values = [0.03, 0.06, 0.11, 0.15, 0.22, 0.3, 0.34, 0.39, 0.45, 0.52, 0.6, 0.66]
    spec = spec_of(threshold=0.9, maxSteps=300)
    assert [advised(tmp_path, spec, values[:seen])[0].shortfall for seen in range(4, 13)] == [None] * 9


def test_a_job_warns_of_the_limit_that_is_unlikely_to_be_enough_until_the_limit_is_raised(tmp_path):
    slow = [0.2, 0.22, 0.25, 0.27, 0.29, 0.32]
    state, advisor = advised(tmp_path, spec_of(maxSteps=80), slow)
    assert "maxSteps (80) is unlikely to be enough" in state.report().warnings[0]
    state.spec = spec_of(maxSteps=5000)
    advisor.emit(replace(state.record, step=51))
    assert state.report().warnings is None
    state, _ = advised(tmp_path, spec_of(), slow, seconds_left=1800)
    assert "budget.gpuHours is unlikely to be enough. It ends the job at about step 70" in state.report().warnings[0]
    state.ending = "BudgetExhausted"
    assert state.report().warnings is None

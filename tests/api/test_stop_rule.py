import math

import pytest

from rljob_api.manifest import parse_job
from rljob_api.stop_rule import judge, validates
from tests.api.refusals import job


def spec(**stop):
    return parse_job(job(stop=stop, maxSteps=9)).spec


@pytest.mark.parametrize(
    ("stop", "values", "verdict"),
    [
        ({"threshold": 0.3}, [3 / 10], "ThresholdReached"),
        ({"threshold": 0.3}, [0.2999], None),
        ({"threshold": 0}, [0], "ThresholdReached"),
        ({"threshold": 0}, [math.nan], None),
        ({"threshold": 0.5, "direction": "AtMost"}, [math.nan], None),
        ({"threshold": 0.5, "direction": "AtMost"}, [0.9, 0.5], "ThresholdReached"),
        ({"threshold": 0.5, "consecutive": 2}, [0.9], None),
        ({"threshold": 0.5, "consecutive": 2}, [0.9, 0.1, 0.9], None),
        ({"threshold": 0.5, "consecutive": 2}, [0.1, 0.9, 0.9], "ThresholdReached"),
        ({"metric": "truncation_rate", "threshold": 0.1}, [0.9], None),
        ({"metric": "reward", "threshold": 0.8}, [0.7 + 0.1], "ThresholdReached"),
        ({"threshold": 0.5}, [0] * 10, "MaxStepsReached"),
        ({"threshold": 0.5}, [0] * 9 + [1], "ThresholdReached"),
    ],
)
def test_verdict(stop, values, verdict):
    stop = {"metric": "accuracy"} | stop
    history = {step: {"held-out": {stop["metric"]: value}} for step, value in enumerate(values)}
    assert judge(spec(**stop), len(values) - 1, history) == verdict


def test_an_old_validation_does_not_stop_a_step_that_was_not_validated():
    assert judge(spec(metric="accuracy", threshold=0.5), 3, {2: {"held-out": {"accuracy": 1}}}) is None


def test_the_last_step_is_always_validated():
    assert [step for step in range(10) if validates(spec(), step)] == [0, 2, 4, 6, 8, 9]


@pytest.mark.parametrize(
    ("stop", "values", "verdict"),
    [
        ({}, [0.5, 0.5], None),
        ({}, [0.5, 0.5, 0.4], "NoImprovement"),
        ({}, [0.5, 0.4, 0.6, 0.5], None),
        ({}, [0.5, math.nan, math.nan], "NoImprovement"),
        ({"direction": "AtMost"}, [0.5, 0.4, 0.3], None),
        ({"minDelta": 0.1}, [0.7, 0.75, 0.8], "NoImprovement"),
        ({"minDelta": 0.1}, [0.5, 0.56, 0.62], None),
        ({"threshold": 0.5, "consecutive": 4}, [0.5, 0.5, 0.5], None),
    ],
)
def test_patience(stop, values, verdict):
    history = {step: {"held-out": {"accuracy": value}} for step, value in enumerate(values)}
    assert judge(spec(metric="accuracy", patience=2, **stop), len(values) - 1, history) == verdict

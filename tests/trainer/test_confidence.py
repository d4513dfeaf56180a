import math
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.false_stops import share_that_stop
from rljob_api import Report
from rljob_api.confidence import lower_bound, most_provable, rows_to_prove, upper_bound
from rljob_api.manifest import parse_job
from rljob_api.status import TERMINATION_MESSAGE_BYTES, Validated
from rljob_api.stop_rule import goal_of, judge, why_unprovable
from rljob_trainer.metrics.row_means import RowMeans
from rljob_trainer.metrics.stats import Mean, Stats
from tests.api.refusals import MATH, job


def measured(rows, metric="accuracy"):
    """Each row is a list of its samples' values."""
    means = RowMeans()
    for row in rows:
        means.add(Stats({metric: Mean.of(row)}))
    return means.summary()


def spec(**stop):
    return parse_job(job(stop={"metric": "accuracy"} | stop, maxSteps=99)).spec


def test_a_share_has_wilsons_bounds():
    """Newcombe's example of 81 in 263, whose two-sided 95% interval is 0.2553 to 0.3662."""
    metrics = measured([[1]] * 81 + [[0]] * 182)
    estimate = metrics["accuracy"], metrics["accuracy_stderr"], metrics["rows"], 0.975
    assert (lower_bound(*estimate), upper_bound(*estimate)) == pytest.approx((0.2553, 0.3662), abs=5e-5)


@pytest.mark.parametrize(("rows", "quantile"), [(4, 2.353), (11, 1.812), (121, 1.658)])
def test_another_mean_has_students_bound(rows, quantile):
    assert lower_bound(10, 2, rows, 0.95) == pytest.approx(10 - 2 * quantile, abs=0.005)


@given(st.lists(st.floats(-100, 100), min_size=2, max_size=30), st.integers(1, 5))
def test_rows_are_the_units_however_many_samples_each_has(values, samples):
    expected = statistics.stdev(values) / math.sqrt(len(values))
    assert measured([[value] * samples for value in values])["accuracy_stderr"] == pytest.approx(expected, abs=1e-9)


def test_a_row_without_a_value_does_not_count_and_one_row_has_no_error():
    assert measured([[1], [], [0]]) == {"accuracy": 0.5, "accuracy_stderr": 0.5, "rows": 2}
    assert measured([[1]]) == {"accuracy": 1, "rows": 1}
    assert math.isnan(measured([[math.inf], [-math.inf]], "loss")["loss"])


@pytest.mark.parametrize(("right", "verdict"), [(96, None), (104, None), (105, "ThresholdReached")])
def test_the_bound_must_reach_the_threshold_in_either_direction(right, verdict):
    history = {0: {"held-out": measured([[1]] * right + [[0]] * (128 - right))}}
    assert judge(spec(threshold=0.75, confidence=0.95), 0, history) == verdict
    mirrored = {0: {"held-out": measured([[0]] * right + [[1]] * (128 - right), "truncation_rate")}}
    assert judge(spec(metric="truncation_rate", threshold=0.25, confidence=0.95), 0, mirrored) == verdict


def test_a_validation_without_a_standard_error_proves_nothing():
    assert judge(spec(threshold=0.1, confidence=0.95), 0, {0: {"held-out": {"accuracy": 1}}}) is None


def test_many_samples_of_few_rows_prove_no_more_than_a_perfect_score():
    metrics = {"held-out": measured([[1] * 99 + [0]] * 5)}
    assert goal_of(spec(threshold=0.9, confidence=0.95)).bound(metrics) == most_provable(5, 0.95) < 0.7


@given(st.floats(0.5, 0.999), st.floats(0.8, 0.999))
def test_the_rows_that_are_asked_for_are_the_fewest_that_do(threshold, confidence):
    rule = spec(threshold=threshold, confidence=confidence)
    rows = max(rows_to_prove(threshold, confidence), 2)

    def passes(count):
        return judge(rule, 0, {0: {"held-out": {"accuracy": 1, "accuracy_stderr": 0, "rows": count}}})

    assert passes(rows) and not passes(rows - 1)
    assert not why_unprovable(rule, rows) and f"need {rows} rows" in why_unprovable(rule, rows - 1)


def test_a_reward_that_has_the_name_of_a_standard_error_keeps_it():
    rule = {"metric": "reward", "threshold": 1, "confidence": 0.9}
    assert "Rename" in why_unprovable(parse_job(job(stop=rule, rewards=[MATH | {"name": "stderr"}])).spec, 100)
    means = RowMeans()
    for value in (0, 1):
        means.add(Stats({"reward": Mean(value, 1), "reward_stderr": Mean(7, 1)}))
    assert means.summary()["reward_stderr"] == 7


def test_noise_stops_a_job_without_confidence_and_seldom_with():
    assert share_that_stop(0.70, 200, threshold=0.75) > 0.85
    assert share_that_stop(0.70, 1000, threshold=0.75, confidence=0.95) < 0.05


def test_standard_errors_never_push_a_metric_out_of_a_termination_message():
    plain = {f"metric_number_{number}": 1 / 3 for number in range(10)}
    metrics = {f"set-{at}": plain | {f"{name}_stderr": 1 / 7 for name in plain} for at in range(8)}
    text = Report(step=1, validation=Validated(step=1, metrics=metrics)).to_termination_message()
    assert len(text) <= TERMINATION_MESSAGE_BYTES
    assert Report.model_validate_json(text).validation.metrics == dict.fromkeys(metrics, plain)


@given(*[st.floats(allow_nan=False, allow_infinity=False)] * 3)
def test_whatever_a_pod_reports_has_a_bound_or_none(value, stderr, rows):
    metrics = {"held-out": {"accuracy": value, "accuracy_stderr": stderr, "rows": rows}}
    assert (goal_of(spec(threshold=0.5, confidence=0.95)).bound(metrics) is None) == (rows < 2)

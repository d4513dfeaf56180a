"""This module decides when a job is done, and which of its steps are the best."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from rljob_api.confidence import BOUND, ROWS, UNMEASURED
from rljob_api.errors import NoLearningSignal, ThresholdMissed
from rljob_api.job import Spec
from rljob_api.status import Metrics, Progress, Report
from rljob_api.training import TEACHER_KL, Stop

THRESHOLD_REACHED = "ThresholdReached"
MAX_STEPS_REACHED = "MaxStepsReached"
NO_IMPROVEMENT = "NoImprovement"
BUDGET_EXHAUSTED = "BudgetExhausted"
# A job that has learned, and then lost its signal, ends with a result. A job that never had a signal fails.
NO_LEARNING_SIGNAL = NoLearningSignal.reason
# A run that ends for one of these reasons has done its work.
ENDINGS = (THRESHOLD_REACHED, MAX_STEPS_REACHED, NO_IMPROVEMENT, BUDGET_EXHAUSTED, NO_LEARNING_SIGNAL)
SUSPENDED_AT_STEP = "SuspendedAtStep"
# With stop.required, a job that ends for any reason in ENDINGS but THRESHOLD_REACHED reports this reason instead.
THRESHOLD_MISSED = ThresholdMissed.reason


def has_result(report: Report) -> bool:
    """Returns whether a trainer's last report is that of a run that has done its work. Only a failure has a message."""
    return report.reason in ENDINGS and not (report.reason == NO_LEARNING_SIGNAL and report.message)


def is_whole(metrics: Metrics) -> bool:
    """Returns whether a validation has measured every row. One that ended early never passes, and is never the best."""
    return not any(UNMEASURED in own for own in metrics.values())


@dataclass(frozen=True)
class Goal:
    """A Goal names the metric and the validation set that a job is judged by."""

    dataset: str
    metric: str
    sign: int
    confidence: float | None = None

    def value(self, metrics: Metrics) -> float | None:
        value = metrics.get(self.dataset, {}).get(self.metric)
        return value if value is not None and math.isfinite(value) else None

    def bound(self, metrics: Metrics) -> float | None:
        """Returns the stop metric's confidence bound, which the trainer reports if stop.confidence is set, or None."""
        bound = metrics.get(self.dataset, {}).get(self.metric + BOUND)
        return bound if self.confidence and bound is not None and math.isfinite(bound) else None

    def passes(self, metrics: Metrics, threshold: float) -> bool:
        value = self.bound(metrics) if self.confidence else self.value(metrics)
        if value is None or not is_whole(metrics):
            return False
        # A mean of rewards such as 0.1 can miss an equal threshold by a rounding error.
        return self.sign * value >= self.sign * threshold or math.isclose(value, threshold, rel_tol=1e-12)

    def ranking(self, validations: Mapping[int, Metrics]) -> list[int]:
        """Returns the validated steps from best to worst. Of two steps with equal scores, the later comes first."""
        values = {step: self.value(metrics) for step, metrics in validations.items() if is_whole(metrics)}
        scored = [(self.sign * value, step) for step, value in values.items() if value is not None]
        return [step for _, step in sorted(scored, reverse=True)]

    def since_best(self, validations: Mapping[int, Metrics], min_delta: float) -> int:
        """Returns the number of validations since the last one that improved on the best by more than `min_delta`."""
        best = -math.inf
        count = 0
        for _, metrics in sorted(validations.items()):
            value = self.value(metrics) if is_whole(metrics) else None
            count += 1
            # In floating point, 0.8 - 0.7 is more than 0.1.
            if value is not None and self.sign * value - best > min_delta + 1e-12 * abs(value):
                best = self.sign * value
                count = 0
        return count


def goal_of(spec: Spec) -> Goal:
    stop = spec.stop or Stop()
    metric = stop.metric or _usual_metric(spec)
    return Goal(spec.watched_set, metric, stop.sign(metric), stop.confidence)


def _usual_metric(spec: Spec) -> str:
    if spec.teacher and not spec.term_names(spec.watched_set):
        return TEACHER_KL
    return spec.algorithm.reported(generates=spec.generates, verifiable=bool(spec.deciding(spec.watched_set)))[0]


def decided_by(spec: Spec) -> dict[str, list[str]]:
    """Returns the reward terms that decide accuracy, for each validation set whose accuracy comes from rewards."""
    return {name: terms for name in spec.validation_names if (terms := spec.deciding(name))}


def judge(
    spec: Spec, step: int, validations: Mapping[int, Metrics], *, is_spent: bool = False, has_lost_signal: bool = False
) -> str | None:
    """Returns the reason to stop after `step`, or None. `is_spent` says that the budget cannot pay for another step."""
    if spec.stop and step in validations and (reason := _by_validations(spec.stop, goal_of(spec), validations)):
        return reason
    if step >= spec.max_steps:
        return MAX_STEPS_REACHED
    if is_spent:
        return BUDGET_EXHAUSTED
    if has_lost_signal:
        return NO_LEARNING_SIGNAL
    return SUSPENDED_AT_STEP if _suspends(spec, step) else None


def _by_validations(stop: Stop, goal: Goal, validations: Mapping[int, Metrics]) -> str | None:
    """Returns the reason to stop that the validation results give, or None.

    stop.patience never ends a job whose last validation passed the threshold.
    """
    recent = sorted(validations)[-stop.consecutive :]
    passes = [stop.threshold is not None and goal.passes(validations[at], stop.threshold) for at in recent]
    if sum(passes) == stop.consecutive:
        return THRESHOLD_REACHED
    if stop.patience and not passes[-1] and goal.since_best(validations, stop.min_delta) >= stop.patience:
        return NO_IMPROVEMENT
    return None


def _suspends(spec: Spec, step: int) -> bool:
    return step >= (spec.suspend_at_step or math.inf)


def outcome(spec: Spec, ending: str) -> str:
    """Returns the reason that the user is shown when a run ends for one of the reasons in ENDINGS."""
    return THRESHOLD_MISSED if spec.stop and spec.stop.required and ending != THRESHOLD_REACHED else ending


def describe_ending(spec: Spec, ending: str, progress: Progress) -> str:
    """Returns the sentences that tell the user why a run has ended, for one of the reasons in ENDINGS."""
    stop = spec.stop or Stop()
    goal = goal_of(spec)
    sentences = []
    if ending == NO_IMPROVEMENT:
        sentences.append(f"{goal.metric} had no new best in {stop.patience} validations.")
    elif ending == NO_LEARNING_SIGNAL:
        sentences.append("For many steps the rewards of every group were equal, so there was nothing left to learn.")
    elif ending == BUDGET_EXHAUSTED and spec.budget:
        sentences.append(f"The budget of {spec.budget.gpu_hours:.4g} GPU-hours is spent.")
    best = progress.best
    if best and (ending == NO_IMPROVEMENT or best.step != progress.step):
        untrained = ", the starting model" if not best.step else ""
        sentences.append(f"The best is step {best.step}{untrained}, with {best.value:g}.")
    return " ".join([*sentences, _describe_validation(spec, progress, has_passed=ending == THRESHOLD_REACHED)])


def _describe_validation(spec: Spec, progress: Progress, *, has_passed: bool) -> str:
    """Returns sentences that say how a finished run's last validation compares with the threshold."""
    stop = spec.stop or Stop()
    goal = goal_of(spec)
    validation = progress.validation
    if not validation or validation.value is None or stop.threshold is None:
        return f"The job ended at step {progress.step or 0}."
    measured = f"{goal.metric} was {validation.value:g} at step {validation.step}"
    if not is_whole(validation.metrics):
        measured += f" (on {validation.metrics.get(goal.dataset, {}).get(ROWS, 0):g} rows)"
    proven = ""
    if validation.bound is not None and stop.confidence:
        side = "least" if goal.sign > 0 else "most"
        proven = f" It is at {side} {validation.bound:.4g}, with confidence {stop.confidence:g}."
    if has_passed:
        return f"{measured}.{proven}"
    in_a_row = f" {stop.consecutive} times in a row" if stop.consecutive > 1 else ""
    return f"{measured}, the last.{proven} The threshold of {stop.threshold:g} was not reached{in_a_row}."


def validates(spec: Spec, step: int) -> bool:
    if not spec.data.validation:
        return False
    if step == 0:
        return spec.validation.at_start or spec.max_steps == 0
    return step % spec.validation.every_steps == 0 or is_last(spec, step)


def is_last(spec: Spec, step: int) -> bool:
    """Returns whether the job ends or is suspended at a step, whatever its score."""
    return step >= spec.max_steps or _suspends(spec, step)

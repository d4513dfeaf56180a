"""When a job is done, and which of its steps are the best."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from rljob_api.confidence import ROWS, STDERR, lower_bound, most_provable, rows_to_prove, upper_bound
from rljob_api.errors import ThresholdMissed
from rljob_api.job import Spec
from rljob_api.rewards import TERM_METRIC
from rljob_api.status import Metrics, Progress
from rljob_api.training import SHARES, TEACHER_KL, Stop

THRESHOLD_REACHED = "ThresholdReached"
MAX_STEPS_REACHED = "MaxStepsReached"
NO_IMPROVEMENT = "NoImprovement"
BUDGET_EXHAUSTED = "BudgetExhausted"
ENDINGS = (THRESHOLD_REACHED, MAX_STEPS_REACHED, NO_IMPROVEMENT, BUDGET_EXHAUSTED)  # of a run that has done its work
SUSPENDED_AT_STEP = "SuspendedAtStep"
THRESHOLD_MISSED = ThresholdMissed.reason  # what stop.required makes of all endings but the first
MAX_ROWS = 2**40  # a report may say any number, and arithmetic on it must not overflow


@dataclass(frozen=True)
class Goal:
    """The one number that a job is judged by."""

    dataset: str
    metric: str
    sign: int
    confidence: float | None = None

    def value(self, metrics: Metrics) -> float | None:
        value = metrics.get(self.dataset, {}).get(self.metric)
        return value if value is not None and math.isfinite(value) else None

    def bound(self, metrics: Metrics) -> float | None:
        """On the side of failure. A share's is never better than that of a perfect score on as many rows."""
        own = metrics.get(self.dataset, {})
        value = self.value(metrics)
        stderr = own.get(self.metric + STDERR, math.nan)
        rows = int(min(own.get(ROWS, 0), MAX_ROWS))
        if not self.confidence or value is None or not math.isfinite(stderr) or rows < 2:
            return None
        limit = most_provable(rows, self.confidence) if self.metric in SHARES else math.inf
        if self.sign > 0:
            return min(lower_bound(value, stderr, rows, self.confidence), limit)
        return max(upper_bound(value, stderr, rows, self.confidence), 1 - limit)

    def passes(self, metrics: Metrics, threshold: float) -> bool:
        value = self.bound(metrics) if self.confidence else self.value(metrics)
        # A mean of rewards such as 0.1 can miss an equal threshold by a rounding error.
        return value is not None and (
            self.sign * value >= self.sign * threshold or math.isclose(value, threshold, rel_tol=1e-12)
        )

    def ranking(self, validations: Mapping[int, Metrics]) -> list[int]:
        """Steps from best to worst. Of two equal steps the later comes first."""
        values = {step: self.value(metrics) for step, metrics in validations.items()}
        scored = [(self.sign * value, step) for step, value in values.items() if value is not None]
        return [step for _, step in sorted(scored, reverse=True)]

    def since_best(self, validations: Mapping[int, Metrics], min_delta: float) -> int:
        """The validations after the last that beat the best before it by more than `min_delta`."""
        best = -math.inf
        count = 0
        for _, metrics in sorted(validations.items()):
            value = self.value(metrics)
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
    """For each validation set whose accuracy comes from rewards, the terms that decide it."""
    return {name: terms for name in spec.validation_names if (terms := spec.deciding(name))}


def judge(spec: Spec, step: int, validations: Mapping[int, Metrics], *, is_spent: bool = False) -> str | None:
    """The reason to stop at the end of `step`, or None to go on. A job `is_spent` if it cannot pay for another."""
    if spec.stop and step in validations and (reason := _by_validations(spec.stop, goal_of(spec), validations)):
        return reason
    if step >= spec.max_steps:
        return MAX_STEPS_REACHED
    if is_spent:
        return BUDGET_EXHAUSTED
    return SUSPENDED_AT_STEP if _suspends(spec, step) else None


def _by_validations(stop: Stop, goal: Goal, validations: Mapping[int, Metrics]) -> str | None:
    """Patience never ends a job that is on its way to `consecutive` passes."""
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
    """The reason that the user is given, for one of ENDINGS."""
    return THRESHOLD_MISSED if spec.stop and spec.stop.required and ending != THRESHOLD_REACHED else ending


def describe_ending(spec: Spec, ending: str, progress: Progress) -> str:
    """In sentences, for one of ENDINGS."""
    stop = spec.stop or Stop()
    goal = goal_of(spec)
    cause = ""
    if ending == NO_IMPROVEMENT:
        best = f" The best is step {progress.best.step}, with {progress.best.value:g}." if progress.best else ""
        cause = f"{goal.metric} had no new best in {stop.patience} validations.{best} "
    elif ending == BUDGET_EXHAUSTED:
        cause = f"The budget of {spec.budget.gpu_hours:.4g} GPU-hours is spent. " if spec.budget else ""
    validation = progress.validation
    if not validation or validation.value is None or stop.threshold is None:
        return f"{cause}The job ended at step {progress.step or 0}."
    measured = f"{cause}{goal.metric} was {validation.value:g} at step {validation.step}"
    proven = ""
    if validation.bound is not None and stop.confidence:
        side = "least" if goal.sign > 0 else "most"
        proven = f" It is at {side} {validation.bound:.4g}, with confidence {stop.confidence:g}."
    if ending == THRESHOLD_REACHED:
        return f"{measured}.{proven}"
    in_a_row = f" {stop.consecutive} times in a row" if stop.consecutive > 1 else ""
    return f"{measured}, the last.{proven} The threshold of {stop.threshold:g} was not reached{in_a_row}."


def why_unprovable(spec: Spec, rows: int) -> str | None:
    """Why no score on the watched set's `rows` could ever pass at stop.confidence."""
    stop = spec.stop
    goal = goal_of(spec)
    if not stop or not stop.confidence or stop.threshold is None or not spec.max_steps:
        return None
    if goal.metric + STDERR in (TERM_METRIC + name for name in spec.term_names(goal.dataset)):
        return f"stop.confidence needs {goal.metric}{STDERR}, which is the metric of a reward. Rename that reward."
    needed = 2
    if goal.metric in SHARES:
        needed = max(needed, rows_to_prove(stop.threshold if goal.sign > 0 else 1 - stop.threshold, stop.confidence))
    if rows >= needed:
        return None
    return (
        f"validation set {goal.dataset} has {rows} rows, too few to prove {goal.metric} {stop.threshold:g} at"
        f" stop.confidence {stop.confidence:g}. Even a perfect score would need {needed} rows. Add rows, or ease the"
        " threshold or the confidence."
    )


def validates(spec: Spec, step: int) -> bool:
    if not spec.data.validation:
        return False
    if step == 0:
        return spec.validation.at_start or spec.max_steps == 0
    return step % spec.validation.every_steps == 0 or step >= spec.max_steps or _suspends(spec, step)

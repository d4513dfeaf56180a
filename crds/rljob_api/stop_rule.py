"""When a job is done, and which of its steps are the best."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from rljob_api.errors import ThresholdMissed
from rljob_api.job import Spec
from rljob_api.status import Metrics, Report
from rljob_api.training import LOWER_IS_BETTER, TEACHER_KL, Stop

THRESHOLD_REACHED = "ThresholdReached"
MAX_STEPS_REACHED = "MaxStepsReached"
THRESHOLD_MISSED = ThresholdMissed.reason
ENDINGS = (THRESHOLD_REACHED, MAX_STEPS_REACHED, THRESHOLD_MISSED)  # of a run that has done all its work


@dataclass(frozen=True)
class Goal:
    """The one number that a job is judged by."""

    dataset: str
    metric: str
    sign: int

    def value(self, metrics: Metrics) -> float | None:
        value = metrics.get(self.dataset, {}).get(self.metric)
        return value if value is not None and math.isfinite(value) else None

    def passes(self, metrics: Metrics, threshold: float) -> bool:
        value = self.value(metrics)
        # A mean of rewards such as 0.1 can miss an equal threshold by a rounding error.
        return value is not None and (
            self.sign * value >= self.sign * threshold or math.isclose(value, threshold, rel_tol=1e-12)
        )

    def ranking(self, validations: Mapping[int, Metrics]) -> list[int]:
        """Steps from best to worst. Of two equal steps the later comes first."""
        values = {step: self.value(metrics) for step, metrics in validations.items()}
        scored = [(self.sign * value, step) for step, value in values.items() if value is not None]
        return [step for _, step in sorted(scored, reverse=True)]


def goal_of(spec: Spec) -> Goal:
    stop = spec.stop or Stop()
    metric = stop.metric or _usual_metric(spec)
    direction = stop.direction or ("AtMost" if metric in LOWER_IS_BETTER else "AtLeast")
    return Goal(spec.watched_set, metric, 1 if direction == "AtLeast" else -1)


def _usual_metric(spec: Spec) -> str:
    if spec.teacher and not spec.term_names(spec.watched_set):
        return TEACHER_KL
    return spec.algorithm.reported(generates=spec.generates, verifiable=bool(spec.deciding(spec.watched_set)))[0]


def decided_by(spec: Spec) -> dict[str, list[str]]:
    """For each validation set whose accuracy comes from rewards, the terms that decide it."""
    return {name: terms for name in spec.validation_names if (terms := spec.deciding(name))}


def judge(spec: Spec, step: int, validations: Mapping[int, Metrics]) -> str | None:
    """The reason to stop at the end of `step`, or None to go on."""
    if spec.stop and spec.stop.threshold is not None and step in validations:
        goal = goal_of(spec)
        recent = sorted(validations)[-spec.stop.consecutive :]
        if sum(goal.passes(validations[at], spec.stop.threshold) for at in recent) == spec.stop.consecutive:
            return THRESHOLD_REACHED
    return at_max_steps(spec) if step >= spec.max_steps else None


def at_max_steps(spec: Spec) -> str:
    return THRESHOLD_MISSED if spec.stop and spec.stop.required else MAX_STEPS_REACHED


def describe_ending(spec: Spec, report: Report) -> str:
    """In a sentence, for a report whose reason is one of ENDINGS."""
    value = report.validation.value if report.validation else None
    if value is None or not spec.stop or spec.stop.threshold is None:
        return f"The job ended at step {report.step}."
    measured = f"{spec.stop_metric} was {value:g} at step {report.step}"
    if report.reason == THRESHOLD_REACHED:
        return f"{measured}."
    in_a_row = f" {spec.stop.consecutive} times in a row" if spec.stop.consecutive > 1 else ""
    return f"{measured}, the last. The threshold of {spec.stop.threshold:g} was not reached{in_a_row}."


def validates(spec: Spec, step: int) -> bool:
    if not spec.data.validation:
        return False
    if step == 0:
        return spec.validation.at_start or spec.max_steps == 0
    return step % spec.validation.every_steps == 0 or step >= spec.max_steps

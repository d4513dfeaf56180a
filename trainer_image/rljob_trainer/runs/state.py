"""What the leader knows of the run, for the operator to read."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from rljob_api import Report, Spec
from rljob_api.status import Best, MemoryPlan, Metrics, Validated
from rljob_api.stop_rule import goal_of
from rljob_trainer.runs.checkpoints import checkpoint_name
from rljob_trainer.runs.retention import best_first, kept
from rljob_trainer.types import StepRecord


@dataclass
class RunState:
    spec: Spec
    saved: Callable[[], list[int]]
    warnings: list[str]
    plan: MemoryPlan | None = None
    record: StepRecord | None = None
    validations: dict[int, Metrics] = field(default_factory=dict)
    # The status may still show the report before the last, if the operator has not written the last yet.
    _served: deque[Report] = field(default_factory=lambda: deque(maxlen=2))

    def report(self) -> Report:
        saved = self.saved()
        validations = self.validations
        goal = goal_of(self.spec)
        report = Report(
            step=self.record.step if self.record else None,
            checkpoint=checkpoint_name(saved[-1]) if saved else None,
            warnings=self.warnings[:10] or None,
            plan=self.plan,
        )
        if validations:
            step, metrics = max(validations.items())
            report = report.replace(validation=Validated(step=step, metrics=finite(metrics), value=goal.value(metrics)))
        for step in best_first(self.spec, saved, validations)[:1]:
            value = validations[step][goal.dataset][goal.metric]
            report = report.replace(best=Best(step=step, value=value, checkpoint=checkpoint_name(step)))
        return report

    def serve(self) -> Report:
        self._served.append(self.report())
        return self._served[-1]

    def closing_report(self, reason: str, message: str | None = None) -> Report:
        record = self.record or StepRecord(0)
        metrics = finite(record.summaries())
        return self.report().replace(reason=reason, message=message, metrics=metrics)

    def keep(self, saved: list[int]) -> set[int]:
        named = {name for report in list(self._served) for name in (report.checkpoint, report.best and report.best.checkpoint)}
        return kept(self.spec, saved, self.validations) | {step for step in saved if checkpoint_name(step) in named}


def finite(metrics: Metrics) -> Metrics:
    """JSON, and so the status, has no NaN."""
    return {group: {k: v for k, v in values.items() if math.isfinite(v)} for group, values in metrics.items()}

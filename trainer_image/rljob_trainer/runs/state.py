"""What the leader knows of the run, for the operator to read."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from rljob_api import Report, Spec
from rljob_api.base import Json
from rljob_api.status import Best, MemoryPlan, Metrics, Validated
from rljob_api.stop_rule import decided_by, goal_of
from rljob_trainer.runs.checkpoints import checkpoint_name
from rljob_trainer.runs.retention import best_first, kept
from rljob_trainer.runs.saved_state import Change
from rljob_trainer.types import StepRecord


@dataclass
class RunState:
    """The loop writes it, and the endpoint's and checkpoints' threads read it. Fields are replaced, not edited."""

    spec: Spec
    saved: Callable[[], list[int]] = list  # the steps that have a checkpoint
    warnings: list[str] = field(default_factory=list)  # from the start, which hold for the whole attempt
    plan: MemoryPlan | None = None
    record: StepRecord | None = None
    validations: dict[int, Metrics] = field(default_factory=dict)
    yardstick: dict[str, int | str] = field(default_factory=dict)
    changes: list[Change] = field(default_factory=list)
    # The status may still show the report before the last, if the operator has not written the last yet.
    _served: deque[Report] = field(default_factory=lambda: deque(maxlen=2))

    def report(self) -> Report:
        saved = self.saved()
        validations = self.validations
        goal = goal_of(self.spec)
        report = Report(
            step=self.record.step if self.record else None,
            checkpoint=checkpoint_name(saved[-1]) if saved else None,
            warnings=self.report_warnings()[:10] or None,
            plan=self.plan,
            decided_by=decided_by(self.spec) or None,
        )
        if validations:
            step, metrics = max(validations.items())
            report = report.replace(validation=Validated(step=step, metrics=finite(metrics), value=goal.value(metrics)))
        for step in best_first(self.spec, saved, validations)[:1]:
            value = validations[step][goal.dataset][goal.metric]
            report = report.replace(best=Best(step=step, value=value, checkpoint=checkpoint_name(step)))
        return report

    def report_warnings(self) -> list[str]:
        return [*(self.record.warnings if self.record else []), *self.warnings]

    def serve(self) -> Report:
        self._served.append(self.report())
        return self._served[-1]

    def closing_report(self) -> Report:
        return self.report().replace(metrics=finite(self.record.summaries()) if self.record else None)

    def result(self, reason: str) -> Json:
        """What result.json holds."""
        report = self.report()
        validation = finite(self.record.validation) if self.record else {}
        if_any = {key: value for key, value in report.to_json().items() if key in ("best", "warnings", "decidedBy")}
        if self.changes:
            if_any["changes"] = [{"step": change.step, "changed": change.what} for change in self.changes]
        return {
            "reason": reason,
            "step": report.step,
            "checkpoint": report.checkpoint,
            "validation": validation,
        } | if_any

    def keep(self, saved: list[int]) -> set[int]:
        """The checkpoints that retention keeps, those that the status may still name, and the best before a change."""
        reports = list(self._served)
        named = {report.checkpoint for report in reports} | {
            report.best.checkpoint for report in reports if report.best
        }
        earlier_best = {change.best_before for change in self.changes}
        spared = {step for step in saved if checkpoint_name(step) in named or step in earlier_best}
        return kept(self.spec, saved, self.validations) | spared


def finite(metrics: Metrics) -> Metrics:
    """JSON, and so the status, has no NaN."""
    return {group: {k: v for k, v in values.items() if math.isfinite(v)} for group, values in metrics.items()}

"""What the leader knows of the run, for the operator to read."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from rljob_api import Report, Spec
from rljob_api.base import Json
from rljob_api.confidence import ROWS
from rljob_api.spending import Activity
from rljob_api.status import Best, MemoryPlan, Metrics, Validated
from rljob_api.stop_rule import ENDINGS, decided_by, goal_of, outcome, why_unprovable
from rljob_trainer.runs.disk import checkpoint_name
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
    test: Metrics = field(default_factory=dict)
    activity: Activity = Activity()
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
            test=finite(self.test) or None,
            activity=self.activity.replace(**{name: round(value, 3) for name, value in self.activity}),
            plan=self.plan,
            decided_by=decided_by(self.spec) or None,
        )
        if validations:
            step, metrics = max(validations.items())
            latest = Validated(step=step, metrics=finite(metrics), value=goal.value(metrics), bound=goal.bound(metrics))
            report = report.replace(validation=latest)
        for step in best_first(self.spec, saved, validations)[:1]:
            value = validations[step][goal.dataset][goal.metric]
            report = report.replace(best=Best(step=step, value=value, checkpoint=checkpoint_name(step)))
        warnings = [*(self.record.warnings if self.record else []), *self._doubts(report), *self.warnings]
        return report.replace(warnings=list(dict.fromkeys(warnings))[:10] or None)

    def _doubts(self, report: Report) -> Iterator[str]:
        """A job that has trained does not fail for an edit of its stop rule."""
        rows = report.validation and report.validation.metrics.get(self.spec.watched_set, {}).get(ROWS)
        if rows and (unprovable := why_unprovable(self.spec, int(rows))):
            yield unprovable
        if report.test and report.best and report.best.step != report.step:
            yield f"The test is of step {report.step}, the last. The best model is that of step {report.best.step}."

    def serve(self) -> Report:
        self._served.append(self.report())
        return self._served[-1]

    def closing_report(self) -> Report:
        return self.report().replace(metrics=finite(self.record.summaries()) if self.record else None)

    def result(self, reason: str) -> Json:
        """What result.json holds."""
        report = self.report()
        validation = finite(self.record.validation) if self.record else {}
        optional = ("test", "best", "warnings", "decidedBy")
        if_any = {key: value for key, value in report.to_json().items() if key in optional}
        if self.changes:
            if_any["changes"] = [{"step": change.step, "changed": change.what} for change in self.changes]
        return {
            "reason": outcome(self.spec, reason) if reason in ENDINGS else reason,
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

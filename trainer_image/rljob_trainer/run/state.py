"""Holds what the leader knows about the run, and turns it into reports for the operator."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from rljob_api import Report, Spec
from rljob_api.base import Json
from rljob_api.buckets import with_addresses
from rljob_api.confidence import ROWS, UNMEASURED
from rljob_api.spending import Activity
from rljob_api.status import HEADLINE_METRICS, Forecast, MemoryPlan, Metrics, Validated
from rljob_api.stop_rule import ENDINGS, decided_by, goal_of
from rljob_trainer.base.disk import checkpoint_name
from rljob_trainer.base.types import StepRecord
from rljob_trainer.run.events import EventLog
from rljob_trainer.run.result import choose_best, doubts_about
from rljob_trainer.run.retention import kept
from rljob_trainer.run.saved_state import Change
from rljob_trainer.run.stopping.looks import Look, why_unprovable


@dataclass
class RunState:
    """Holds a run's state. The training loop writes it, and the metrics server and the checkpoint thread read it.

    Because of those other threads, a field is always replaced and never changed in place.
    """

    spec: Spec
    saved: Callable[[], list[int]] = list  # `saved` returns the steps that have a checkpoint.
    warnings: list[str] = field(default_factory=list)  # Warnings from startup hold for the whole attempt.
    # `measuring_warnings` holds the warnings of the latest validation.
    measuring_warnings: list[str] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)  # `findings` holds the warnings of the diagnosis.
    forecast: Forecast | None = None
    shortfall: str | None = None  # This warning says that the budget or maxSteps is unlikely to be enough.
    plan: MemoryPlan | None = None
    record: StepRecord | None = None
    validations: dict[int, Metrics] = field(default_factory=dict)
    looks: list[Look] = field(default_factory=list)
    ending: str | None = None  # `ending` is set once the last step has been saved. Nothing after that can fail the run.
    events: EventLog = field(default_factory=EventLog)
    test: Metrics = field(default_factory=dict)
    activity: Activity = Activity()
    fingerprints: dict[str, int | str] = field(default_factory=dict)
    changes: list[Change] = field(default_factory=list)
    # The last two reports are kept. The status may still show the older report, until the operator writes the newer
    # one.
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
        report = report.replace(best=choose_best(goal_of(self.spec), saved, validations, self.ending))
        step_warnings = self.record.warnings if self.record else []
        warnings = [*self._doubts(report), *self.findings, *step_warnings, *self.measuring_warnings, *self.warnings]
        return report.replace(warnings=list(dict.fromkeys(map(with_addresses, warnings)))[:10] or None)

    def unprovable(self) -> str | None:
        """Returns a reason if no validation score could pass the stop rule any more.

        The reason becomes only a warning, because a job that has trained must not fail for an edit of its stop rule.
        """
        latest = self.validations[max(self.validations)].get(self.spec.watched_set, {}) if self.validations else {}
        rows = latest.get(ROWS, 0) + latest.get(UNMEASURED, 0)
        return why_unprovable(self.spec, int(rows), self.looks[-1]) if rows and self.looks else None

    def doubts_about_result(self, report: Report) -> Iterator[str]:
        if self.ending in ENDINGS and report.best and report.step:
            yield from doubts_about(goal_of(self.spec), report.best, self.validations, self.ending)

    def _doubts(self, report: Report) -> Iterator[str]:
        if unprovable := self.unprovable():
            yield unprovable
        yield from self.doubts_about_result(report)
        if self.shortfall and self.ending not in ENDINGS:
            yield self.shortfall

    def serve(self) -> Report:
        last = finite(self.record.summaries()) if self.record else {}
        headline = {
            section: own
            for section, names in HEADLINE_METRICS.items()
            if (own := {name: last[section][name] for name in names if name in last.get(section, {})})
        }
        self._served.append(self.report().replace(metrics=headline or None, forecast=self.forecast))
        return self._served[-1]

    def closing_report(self) -> Report:
        return self.report().replace(metrics=finite(self.record.summaries()) if self.record else None)

    def details(self) -> Json:
        """Returns the fields of result.json that a report lacks."""
        changes = [{"step": change.step, "changed": change.what} for change in self.changes]
        validation = finite(self.record.validation) if self.record else {}
        return {"validation": validation} | ({"changes": changes} if changes else {})

    def keep(self, saved: list[int]) -> set[int]:
        """Returns the steps whose checkpoints stay.

        Besides the steps that the retention settings keep, these are the steps that the status may still name, and the
        best step before each change of a fingerprint.
        """
        reports = list(self._served)
        named = {report.checkpoint for report in reports} | {
            report.best.checkpoint for report in reports if report.best
        }
        earlier_best = {change.best_before for change in self.changes}
        spared = {step for step in saved if checkpoint_name(step) in named or step in earlier_best}
        return kept(self.spec.checkpoint, goal_of(self.spec), saved, self.validations) | spared


def finite(metrics: Metrics) -> Metrics:
    """Returns the metrics without the values that are not finite, which JSON and the status cannot hold."""
    return {group: {k: v for k, v in values.items() if math.isfinite(v)} for group, values in metrics.items()}

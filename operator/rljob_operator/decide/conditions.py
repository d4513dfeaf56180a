"""Writing a phase and its conditions into a status."""

from rljob_api import Status
from rljob_api.status import Condition, Phase
from rljob_operator.decide.observed import Reason, to_time

MAX_MESSAGE = 2000


def with_condition(status: Status, kind: str, holds: bool, why: Reason, now: float) -> Status:
    old = status.condition(kind)
    value = "True" if holds else "False"
    since = old.last_transition_time if old and old.status == value else to_time(now)
    new = Condition(
        type=kind,
        status="True" if holds else "False",
        reason=why.reason,
        message=why.message[:MAX_MESSAGE],
        last_transition_time=since,
    )
    others = status.conditions or []
    return status.replace(
        conditions=[new if condition is old else condition for condition in others] if old else [*others, new]
    )


def in_phase(status: Status, phase: Phase, why: Reason, now: float, stall: Reason | None = None) -> Status:
    """The Running condition always says why the job is in its phase. Others appear once they have held."""
    status = with_condition(status.replace(phase=phase), "Running", phase == "Running", stall or why, now)
    if phase in ("Complete", "Failed"):
        status = with_condition(status, phase, True, why, now)
        status = status.replace(completion_time=to_time(now), retry_time=None, started_with=None)
    for kind, holds, cause in (("Suspended", why.reason == "Suspended", why), ("Stalled", bool(stall), stall or why)):
        if holds or status.condition(kind):
            status = with_condition(status, kind, holds, cause if holds else Reason(f"Not{kind}", ""), now)
    return status


def changes(old: Status, new: Status) -> list[tuple[str, Reason]]:
    """The Events that a new status deserves, with their types."""
    events = []
    before = old.condition("Running")
    running = new.condition("Running")
    storage = new.condition("SharedStorage")
    if new.last_failure and (new.last_failure, new.failures) != (old.last_failure, old.failures):
        events.append(("Warning", Reason("AttemptEnded", new.last_failure)))
    if running and (not before or before.reason != running.reason or old.attempts != new.attempts):
        stalled = new.condition("Stalled")
        bad = new.phase == "Failed" or (stalled and stalled.status == "True")
        events.append(("Warning" if bad else "Normal", Reason(running.reason, running.message)))
    if storage and storage.status == "False" and storage != old.condition("SharedStorage"):
        events.append(("Warning", Reason(storage.reason, storage.message)))
    unseen = [warning for warning in new.warnings or [] if warning not in (old.warnings or [])]
    return events + [("Warning", Reason("TrainerWarning", warning)) for warning in unseen]

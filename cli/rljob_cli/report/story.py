"""Describes what has happened to a run for the report, in the same words as the command line."""

from dataclasses import dataclass

from rljob_api import Spec
from rljob_api.base import Json
from rljob_api.confidence import ROWS, UNMEASURED
from rljob_api.errors import Interrupted
from rljob_api.status import Progress, Status, Validated
from rljob_api.stop_rule import ENDINGS, MAX_STEPS_REACHED, THRESHOLD_MISSED, describe_ending, goal_of
from rljob_trainer.run.events import FORECAST


@dataclass(frozen=True)
class Story:
    """Says what has happened to one run. `outcome` is a word or two for a table, and `sentences` explain it."""

    outcome: str
    sentences: list[str]
    warnings: list[str]
    resumed_at: list[int]


def story_of(spec: Spec, result: Json, lines: list[Json], events: list[Json], status: Status | None) -> Story:
    """Returns a description of what has happened to a run.

    `result` is empty until the run ends, and only a job in a cluster has a `status`.
    """
    resumed_at = sorted({event["step"] for event in events if event["event"] == "resume"})
    begun = max((at for at, event in enumerate(events) if event["event"] in ("start", "resume")), default=0)
    warned = [event for event in events[begun:] if event["event"] == "warning"]
    forecasts = [] if result else [event["message"] for event in warned if event.get("topic") == FORECAST][-1:]
    warnings = [event["message"] for event in warned if event.get("topic") != FORECAST] + forecasts
    ending = events[-1] if events and events[-1]["event"] == "ending" else {}
    outcome, sentences = _outcome(spec, result, _progress(spec, result, lines), ending)
    if status and (failed := status.condition("Failed")) and failed.reason != result.get("reason"):
        outcome, sentences = "Failed", [f"{failed.reason}: {failed.message}"]
    elif status and status.phase == "Complete" and not result and (complete := status.condition("Complete")):
        outcome, sentences = complete.reason, [complete.message]
    if resumed_at:
        sentences.append(f"It resumed from step {', '.join(map(str, resumed_at))}.")
    return Story(
        outcome, _rule(spec) + sentences, list(dict.fromkeys(warnings + result.get("warnings", []))), resumed_at
    )


def _outcome(spec: Spec, result: Json, progress: Progress, ending: Json) -> tuple[str, list[str]]:
    reason = result.get("reason")
    if reason and not spec.max_steps:
        return "Evaluated only", []
    if reason in (*ENDINGS, THRESHOLD_MISSED):
        return reason, [describe_ending(spec, reason if reason in ENDINGS else MAX_STEPS_REACHED, progress)]
    if reason:
        return "Suspended", [f"It is suspended at step {result['step']}."]
    if ending.get("reason") == Interrupted.reason:
        return "Stopped", [ending.get("message", "")]
    if ending.get("message"):
        return "Failed", [f"{ending['reason']}: {ending['message']}"]
    latest = progress.validation
    if latest and latest.bound is not None:
        return "Not finished", [f"At step {latest.step} the bound was {latest.bound:.4g}."]
    return "Not finished", []


def _rule(spec: Spec) -> list[str]:
    stop = spec.stop
    if not stop or stop.threshold is None or not spec.max_steps:
        return []
    goal = goal_of(spec)
    measure = f"the bound on {goal.metric}, at confidence {stop.confidence:g}," if stop.confidence else goal.metric
    in_a_row = f" {stop.consecutive} times in a row" if stop.consecutive > 1 else ""
    side = "least" if goal.sign > 0 else "most"
    return [f"The job stops when {measure} is at {side} {stop.threshold:g} on {goal.dataset}{in_a_row}."]


def _progress(spec: Spec, result: Json, lines: list[Json]) -> Progress:
    goal = goal_of(spec)
    progress = Progress.model_validate({"step": result.get("step"), "best": result.get("best")})
    for line in [line for line in lines if line["validation"]][-1:]:
        metrics = line["validation"]
        counts = {name: {key: own[key] for key in (ROWS, UNMEASURED) if key in own} for name, own in metrics.items()}
        latest = Validated(step=line["step"], value=goal.value(metrics), bound=goal.bound(metrics), metrics=counts)
        progress = progress.replace(validation=latest)
    return progress

"""`rljob watch`: a job's progress, through the user's own kubectl."""

import sys
import time
from argparse import Namespace
from collections.abc import Sequence

from rljob_api import InputError, RLJob
from rljob_api.errors import JobError, ThresholdMissed
from rljob_api.redact import printable
from rljob_api.stop_rule import THRESHOLD_MISSED, goal_of
from rljob_cli.kubectl import Kubectl

POLL_SECONDS = 2
Points = Sequence[tuple[float, float]]


def steps_left(job: RLJob, values: Points) -> tuple[float, str]:
    """To the threshold, if the last few validations point there before maxSteps."""
    spec = job.spec
    step = job.status.step or 0
    if spec.stop and spec.stop.threshold is not None and len(values) > 1:
        (first_step, first) = values[-5:][0]
        (last_step, last) = values[-1]
        slope = (last - first) / (last_step - first_step)
        if slope * goal_of(spec).sign > 0:
            crossing = last_step + max((spec.stop.threshold - last) / slope, spec.validation.every_steps)
            if crossing < spec.max_steps:
                return max(crossing - step, 0), "the threshold, if the trend holds"
    return spec.max_steps - step, "maxSteps"


def describe(job: RLJob, times: Points, values: Points) -> str:
    """`times` has (step, when it was first seen), and `values` (step, the stop metric)."""
    spec = job.spec
    status = job.status
    running = job.status.condition("Running")
    parts = [f"{status.phase or 'Pending':<8}"]
    if status.step is not None:
        parts.append(f"step {status.step}/{spec.max_steps}")
    if status.validation and status.validation.value is not None:
        goal = goal_of(spec)
        parts.append(f"{goal.metric} {status.validation.value:.3f} at step {status.validation.step}")
        if spec.stop and spec.stop.threshold is not None:
            parts[-1] += f" (stops at {'>=' if goal.sign > 0 else '<='} {spec.stop.threshold:g})"
    if running and running.reason != "Training":
        parts.append(f"{running.reason}: {running.message}")
    elif len(times) > 1:
        steps, target = steps_left(job, values)
        seconds = steps * (times[-1][1] - times[0][1]) / (times[-1][0] - times[0][0])
        span = (
            f"{seconds / 3600:.1f} h"
            if seconds > 5400
            else f"{seconds / 60:.0f} min"
            if seconds > 90
            else f"{seconds:.0f} s"
        )
        parts.append(f"estimate: {span} to {target}")
    return printable("  ".join(parts))


def watch(arguments: Namespace) -> int:
    kubectl = Kubectl.of(arguments)
    times: dict[float, float] = {}
    values: dict[float, float] = {}
    shown = None
    warned = set[str]()
    while True:
        if job := _fetch(kubectl, arguments.name, first=shown is None):
            status = job.status
            if status.phase != "Running" or (status.step or 0) < max(times, default=0):
                times = {}
                values = {step: value for step, value in values.items() if step <= (status.step or 0)}
            if status.phase == "Running" and status.step:
                times.setdefault(status.step, time.monotonic())
            if status.validation and status.validation.value is not None:
                values[status.validation.step] = status.validation.value
            for warning in set(status.warnings or ()) - warned:
                warned.add(warning)
                print(printable(f"Warning: {warning}"), file=sys.stderr)
            if (line := describe(job, sorted(times.items()), sorted(values.items()))) != shown:
                print(shown := line, file=sys.stdout if status.finished else sys.stderr, flush=True)
            if status.finished:
                failed = status.condition("Failed")
                return (
                    ThresholdMissed.exit_status if failed and failed.reason == THRESHOLD_MISSED else int(bool(failed))
                )
        time.sleep(POLL_SECONDS)


def _fetch(kubectl: Kubectl, name: str, *, first: bool) -> RLJob | None:
    """None while the cluster is away for a moment."""
    try:
        job = kubectl.job(name)
    except JobError as error:
        if first or isinstance(error, InputError):
            raise
        return None
    if not job:
        raise InputError(f"There is no RLJob named {name}.")
    return job

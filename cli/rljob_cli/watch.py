"""`rljob watch` follows the progress of a job or a sweep, through the user's own kubectl."""

import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from rljob_api import InputError, RLJob, RLSweep
from rljob_api.errors import JobError, ThresholdMissed
from rljob_api.redact import printable
from rljob_api.status import Lifecycle, Metrics
from rljob_api.stop_rule import THRESHOLD_MISSED, goal_of, is_whole
from rljob_api.trials import in_words
from rljob_cli.kubectl import Kubectl

POLL_SECONDS = 2
ERROR_RATES = {"error_rate": "outages", "reply_error_rate": "reply errors", "tool_error_rate": "tool errors"}
Points = Sequence[tuple[float, float]]
Watched = TypeVar("Watched", RLJob, RLSweep)


def describe(job: RLJob, times: Points) -> str:
    """Returns one line about a job's progress. `times` pairs each step with the time when it was first seen."""
    spec = job.spec
    status = job.status
    running = job.status.condition("Running")
    parts = [f"{status.phase or 'Pending':<8}"]
    if status.step is not None:
        parts.append(f"step {status.step}/{spec.max_steps}")
    if status.validation and status.validation.value is not None:
        goal = goal_of(spec)
        parts.append(f"{goal.metric} {status.validation.value:.3f} at step {status.validation.step}")
        if not is_whole(status.validation.metrics):
            parts[-1] += ", on a part of the rows"
        if spec.stop and spec.stop.threshold is not None:
            parts[-1] += f" (stops at {'>=' if goal.sign > 0 else '<='} {spec.stop.threshold:g})"
    parts += _last_step(status.metrics or {}) + _cost(status.gpu_hours, status.idle_share)
    if running and running.reason != "Training":
        parts.append(f"{running.reason}: {running.message}")
    else:
        parts += _what_is_left(job, times)
    return printable("  ".join(parts))


def _last_step(metrics: Metrics) -> list[str]:
    """Describes the last step. An error rate is shown only while it is above 0."""
    train = metrics.get("train", {})
    rollout = metrics.get("rollout", {})
    main = {"reward": rollout.get("reward_mean")} if rollout else {"loss": train.get("loss")}
    values = main | {"entropy": train.get("entropy")}
    parts = [f"{name} {value:.3g}" for name, value in values.items() if value is not None]
    return parts + [f"{title} {100 * rollout[name]:.3g}%" for name, title in ERROR_RATES.items() if rollout.get(name)]


def _what_is_left(job: RLJob, times: Points) -> list[str]:
    pace = (times[-1][1] - times[0][1]) / (times[-1][0] - times[0][0]) if len(times) > 1 else None
    if not (forecast := job.status.forecast):
        steps = job.spec.max_steps - (job.status.step or 0)
        return [f"estimate: {duration(steps * pace)} to maxSteps"] if pace else []
    ranges = [f"{forecast.steps_low} to {forecast.steps_high} more steps"]
    if pace:
        ranges.append(f"{duration(forecast.steps_low * pace)} to {duration(forecast.steps_high * pace)}")
    if forecast.gpu_hours_high:
        ranges.append(f"{forecast.gpu_hours_low or 0:.2f} to {forecast.gpu_hours_high:.2f} GPU-hours")
    return [f"forecast: {', '.join(ranges)}"]


def duration(seconds: float) -> str:
    if seconds > 5400:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 60:.0f} min" if seconds > 90 else f"{seconds:.0f} s"


def _cost(gpu_hours: float | None, idle_share: float | None) -> list[str]:
    return [f"{gpu_hours:.2f} GPU-hours, {idle_share or 0:.0%} idle"] if gpu_hours else []


def describe_sweep(sweep: RLSweep) -> list[str]:
    """Returns a line for each trial that has started, and a last line for the sweep itself."""
    metric = goal_of(sweep.spec.template).metric
    status = sweep.status
    lines = []
    for trial in status.trials or []:
        value = [] if trial.value is None else [f"{metric} {trial.value:.3f}"]
        failure = [f"{trial.reason}: {trial.message}"] if trial.state == "Failed" else []
        if trial.state != "Waiting":
            parts = [f"{trial.state:<8}", trial.name, f"step {trial.step}", *value, in_words(trial.parameters)]
            lines.append("  ".join([*parts, *failure]))
    running = status.condition("Running")
    why = [f"{running.reason}: {running.message}"] if running else []
    lines.append("  ".join([f"{status.phase or 'Pending':<8}", *_cost(status.gpu_hours, status.idle_share), *why]))
    return list(map(printable, lines))


def watch(arguments: Namespace) -> int:
    kubectl = Kubectl.of(arguments)
    name = arguments.name
    status: Lifecycle
    if job := kubectl.job(name):
        status = _watch_job(_until_finished(job, kubectl.job))
    elif sweep := kubectl.sweep_instead(name):
        status = _watch_sweep(_until_finished(sweep, kubectl.sweep))
    else:
        raise InputError(f"There is no RLJob named {name}, and no RLSweep.")
    failed = status.condition("Failed")
    return ThresholdMissed.exit_status if failed and failed.reason == THRESHOLD_MISSED else int(bool(failed))


def _watch_job(versions: Iterator[RLJob]) -> Lifecycle:
    times: dict[float, float] = {}
    shown = None
    warned = set[str]()
    for job in versions:
        status = job.status
        if status.phase != "Running" or (status.step or 0) < max(times, default=0):
            times = {}
        if status.phase == "Running" and status.step:
            times.setdefault(status.step, time.monotonic())
        for warning in set(status.warnings or ()) - warned:
            warned.add(warning)
            print(printable(f"Warning: {warning}"), file=sys.stderr)
        if (line := describe(job, sorted(times.items()))) != shown:
            print(shown := line, file=sys.stdout if status.finished else sys.stderr, flush=True)
    return status


def _watch_sweep(versions: Iterator[RLSweep]) -> Lifecycle:
    """Prints the lines that change while a sweep runs, and all lines when it ends. Returns the final status."""
    shown: list[str] = []
    for sweep in versions:
        lines = describe_sweep(sweep)
        if sweep.status.finished:
            print(*lines, sep="\n", flush=True)
        elif changed := [line for line in lines if line not in shown]:
            print(*changed, sep="\n", file=sys.stderr, flush=True)
        shown = lines
    return sweep.status


def _until_finished(first: Watched, fetch: Callable[[str], Watched | None]) -> Iterator[Watched]:
    """Yields a job or sweep after each poll until it has finished. A poll that cannot reach the cluster is skipped."""
    name = first.metadata.name
    latest = first
    yield latest
    while not latest.status.finished:
        time.sleep(POLL_SECONDS)
        try:
            found = fetch(name)
        except InputError:
            raise
        except JobError:
            continue
        if not found:
            raise InputError(f"There is no {first.kind} named {name}.")
        latest = found
        yield latest

"""Runs an RLSweep on this machine, one trial at a time, by the same rules as the operator."""

import sys
from collections.abc import Callable
from pathlib import Path

from rljob_api import InputError, Report, RLJob, RLSweep, pod, race
from rljob_api.base import Json
from rljob_api.errors import Interrupted, JobError, ThresholdMissed
from rljob_api.redact import printable
from rljob_api.stop_rule import ENDINGS, SUSPENDED_AT_STEP, THRESHOLD_MISSED, goal_of, has_result
from rljob_api.sweep import SweepStatus, Trial
from rljob_api.trials import folder_of, in_words, job_of, trials_of
from rljob_cli.spending import spent_in
from rljob_trainer.base.disk import RESULT, STANDINGS, read_json, write_json
from rljob_trainer.storage.layout import named
from rljob_trainer.storage.opening import pulled
from rljob_trainer.storage.store import Store

RunJob = Callable[[RLJob, Path], Report]


def run_sweep(sweep: RLSweep, folder: Path, run_job: RunJob) -> Path:
    """Runs a sweep, and returns the winner's run folder. A sweep that is already in `folder` is resumed.

    A trial's failure enters the sweep's status file only once a later trial has worked, or the sweep has a winner.
    Until then the failure may have a cause that all trials share, such as a full disk, and the next run must continue
    from before the failure.
    """
    spec = sweep.spec
    store = pulled(folder, named(STANDINGS, RESULT, pod.JOB_RECORD))
    stored = _stored(sweep, store)
    ended_at = {trial.name: trial.step for trial in stored.trials or [] if trial.state == "Ended"}
    status = race.advanced(spec, _with_another_turn(stored, folder))
    while not status.ending:
        trial = race.to_run(spec.replace(suspend=False), status)[0]
        trial = _after(trial, _run_trial(sweep, status, trial, folder, run_job))
        trial = trial.replace(gpu_seconds=spent_in(folder / trial.name))
        if trial.state == "Failed" and trial.step <= ended_at.get(trial.name, -1):
            # This trial had ended in an earlier run and still has its model, so no worse trial may take its place.
            kind = InputError if trial.reason == InputError.reason else JobError
            raise kind(f"{trial.name} had ended, and cannot start again. The sweep stays as it was. {trial.message}")
        print(printable(_describe(sweep, trial)), file=sys.stderr)
        status = race.advanced(spec, race.with_trials(status, [trial]))
        if trial.state != "Failed":
            _write(store, STANDINGS, status.to_json())
    if status.best:
        _write(store, STANDINGS, status.to_json())
    reason = status.ending.reason
    result = {"reason": reason, **{key: value for key, value in status.to_json().items() if key in ("best", "trials")}}
    _write(store, RESULT, result if status.best else result | {"message": status.ending.message})
    print((folder / RESULT).read_text(), end="", flush=True)
    if reason not in ENDINGS or not status.best:
        errors = {THRESHOLD_MISSED: ThresholdMissed, InputError.reason: InputError}
        raise errors.get(reason, JobError)(status.ending.message)
    print(printable(f"{sweep.metadata.name}: {status.ending.message}"), file=sys.stderr)
    return folder / status.best.trial


def _run_trial(sweep: RLSweep, status: SweepStatus, trial: Trial, folder: Path, run_job: RunJob) -> Report:
    job = job_of(sweep, trial)
    orders = {"suspend_at_step": status.compared_at_step, "budget": race.budget_of(sweep.spec, status, trial, 1)}
    metadata = job.metadata.replace(name=f"{sweep.metadata.name}-{trial.name}")
    try:
        return run_job(job.replace(metadata=metadata, spec=job.spec.replace(**orders)), folder / trial.name)
    except Interrupted:
        raise
    except JobError as error:  # A JobError is raised if, for example, the trial's vLLM server has exited.
        return Report(reason=error.reason, message=str(error))


def _with_another_turn(status: SweepStatus, folder: Path) -> SweepStatus:
    """Returns the sweep's status with ended and failed trials set to Paused, as what stopped them may have changed."""
    trials = [
        trial.replace(gpu_seconds=max(trial.gpu_seconds, spent_in(folder / trial.name)))
        for trial in status.trials or []
    ]
    again = [trial.replace(state="Paused", reason=None, message=None) for trial in trials if trial.is_over]
    return race.with_trials(status.replace(trials=trials, ending=None), again)


def _write(store: Store, name: str, record: Json) -> None:
    write_json(store.path / name, record)
    store.push(name)


def _stored(sweep: RLSweep, store: Store) -> SweepStatus:
    """Returns the sweep's status that is stored in the folder. A new folder first gets the initial status."""
    folder = store.path
    trials = [trial.replace(name=folder_of(number)) for number, trial in enumerate(trials_of(sweep))]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"The folder {folder} cannot be written: {error.strerror}.") from None
    if not (folder / STANDINGS).exists():
        if (folder / RESULT).exists() or (folder / "job.json").exists():
            raise InputError(f"{folder} has results that are not a sweep's. Use another folder.")
        write_json(folder / STANDINGS, race.begun(sweep.spec, trials).to_json())
    earlier = SweepStatus.model_validate(read_json(folder / STANDINGS))
    before = earlier.trials or []
    if [trial.parameters for trial in before] != [trial.to_json()["parameters"] for trial in trials]:
        raise InputError(f"{folder} holds a sweep with other parameters. Use another folder.")
    store.take_over()
    store.push(STANDINGS)
    return earlier


def _after(trial: Trial, report: Report) -> Trial:
    trial = race.with_progress(trial, report) if report.step is not None else trial
    if report.reason == SUSPENDED_AT_STEP:
        return trial.replace(state="Paused", paused_at=trial.step)
    if has_result(report):
        return trial.replace(state="Ended", reason=report.reason)
    if report.reason == Interrupted.reason:
        raise Interrupted(f"{trial.name}: {report.message}")
    return trial.replace(state="Failed", reason=report.reason, message=report.message)


def _describe(sweep: RLSweep, trial: Trial) -> str:
    subject = f"{trial.name} ({in_words(trial.parameters)})"
    if trial.state == "Failed":
        return f"{subject} has failed. {trial.message}"
    value = "unknown" if trial.value is None else f"{trial.value:g}"
    return f"{subject}: {goal_of(sweep.spec.template).metric} is {value} at step {trial.step}."

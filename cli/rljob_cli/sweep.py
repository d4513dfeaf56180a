"""An RLSweep on this machine: one trial at a time, by the operator's own rules."""

import sys
from collections.abc import Callable
from pathlib import Path

from rljob_api import InputError, Report, RLJob, RLSweep, race
from rljob_api.errors import Interrupted, JobError, ThresholdMissed
from rljob_api.redact import printable
from rljob_api.stop_rule import ENDINGS, SUSPENDED_AT_STEP, THRESHOLD_MISSED, goal_of
from rljob_api.sweep import SweepStatus, Trial
from rljob_api.trials import folder_of, in_words, job_of, trials_of
from rljob_cli.spending import spent_in
from rljob_trainer.runs.disk import read_json, write_json

STANDINGS = "sweep.json"
RunJob = Callable[[RLJob, Path], Report]


def run_sweep(sweep: RLSweep, folder: Path, run_job: RunJob) -> Path:
    """It returns the winner's run folder. The same folder resumes."""
    spec = sweep.spec
    status = race.advanced(spec, _resumed(sweep, folder))
    (folder / "result.json").unlink(missing_ok=True)
    while not status.ending:
        write_json(folder / STANDINGS, status.to_json())
        trial = race.to_run(spec.replace(suspend=False), status)[0]
        job = job_of(sweep, trial)
        orders = {"suspend_at_step": status.compared_at_step, "budget": race.budget_of(spec, status, trial, 1)}
        metadata = job.metadata.replace(name=f"{sweep.metadata.name}-{trial.name}")
        try:
            report = run_job(job.replace(metadata=metadata, spec=job.spec.replace(**orders)), folder / trial.name)
        except JobError as error:  # its vLLM has ended
            report = Report(reason=error.reason, message=str(error))
        trial = _after(trial, report).replace(gpu_seconds=spent_in(folder / trial.name))
        print(printable(_describe(sweep, trial)), file=sys.stderr)
        status = race.advanced(spec, race.with_trials(status, [trial]))
    write_json(folder / STANDINGS, status.to_json())
    reason = status.ending.reason
    result = {"reason": reason, **{key: value for key, value in status.to_json().items() if key in ("best", "trials")}}
    write_json(folder / "result.json", result)
    print((folder / "result.json").read_text(), end="", flush=True)
    if reason not in ENDINGS or not status.best:
        errors = {THRESHOLD_MISSED: ThresholdMissed, InputError.reason: InputError}
        raise errors.get(reason, JobError)(status.ending.message)
    print(printable(f"{sweep.metadata.name}: {status.ending.message}"), file=sys.stderr)
    return folder / status.best.trial


def _resumed(sweep: RLSweep, folder: Path) -> SweepStatus:
    """Trials that had ended or failed get another turn, since what stopped them may have changed."""
    trials = [trial.replace(name=folder_of(number)) for number, trial in enumerate(trials_of(sweep))]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"The folder {folder} cannot be written: {error.strerror}.") from None
    if not (folder / STANDINGS).exists():
        if (folder / "result.json").exists() or (folder / "job.json").exists():
            raise InputError(f"{folder} has results that are not a sweep's. Use another folder.")
        return race.begun(sweep.spec, trials)
    earlier = SweepStatus.model_validate(read_json(folder / STANDINGS))
    before = earlier.trials or []
    if [trial.parameters for trial in before] != [trial.to_json()["parameters"] for trial in trials]:
        raise InputError(f"{folder} holds a sweep with other parameters. Use another folder.")
    again = [trial.replace(state="Paused", reason=None, message=None) for trial in before if trial.is_over]
    return race.with_trials(earlier, again).replace(ending=None)


def _after(trial: Trial, report: Report) -> Trial:
    trial = race.with_progress(trial, report) if report.step is not None else trial
    if report.reason == SUSPENDED_AT_STEP:
        return trial.replace(state="Paused", paused_at=trial.step)
    if report.reason in ENDINGS:
        return trial.replace(state="Ended", reason=report.reason)
    if report.reason == Interrupted.reason:
        raise JobError(f"{trial.name}: {report.message}")
    return trial.replace(state="Failed", reason=report.reason, message=report.message)


def _describe(sweep: RLSweep, trial: Trial) -> str:
    subject = f"{trial.name} ({in_words(trial.parameters)})"
    if trial.state == "Failed":
        return f"{subject} has failed. {trial.message}"
    value = "unknown" if trial.value is None else f"{trial.value:g}"
    return f"{subject}: {goal_of(sweep.spec.template).metric} is {value} at step {trial.step}."

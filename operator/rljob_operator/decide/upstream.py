"""The other jobs that a job starts from: its reward models, and the run that it resumes."""

from rljob_api import InputError, RLJob, Status
from rljob_api.status import Location
from rljob_operator.decide.observed import Observed, Reason


def names_of(job: RLJob) -> list[str]:
    return [*job.spec.upstream_jobs, *filter(None, [job.spec.resumed_job])]


def makes_reward_model(job: RLJob) -> bool:
    """One that only validates saves none."""
    return job.spec.algorithm.trains_reward_model and bool(job.spec.max_steps or job.status.checkpoint)


def failure(job: RLJob, observed: Observed) -> Reason | None:
    """Why the first attempt can never start."""
    if job.status.attempts:
        return None
    for name in job.spec.upstream_jobs:
        other = observed.upstream.get(name)
        if other and not makes_reward_model(other):
            return Reason(InputError.reason, f"fromJob: the RLJob {name} does not train a reward model.")
        if other and other.status.phase == "Failed":
            return Reason(InputError.reason, f"fromJob: the RLJob {name} has failed.")
    return None


def awaited(job: RLJob, observed: Observed) -> tuple[Reason, bool] | None:
    """What the first attempt waits for, and whether that is a job which does not exist."""
    for name in job.spec.upstream_jobs:
        other = observed.upstream.get(name)
        if not other or other.status.phase != "Complete" or not other.status.run_folder:
            state = "is not Complete yet" if other else "does not exist"
            return Reason("WaitingForRewardModel", f"fromJob: the RLJob {name} {state}."), not other
    if resumed := job.spec.resumed_job:
        other = observed.upstream.get(resumed)
        if not other or not _is_at_rest(other.status):
            state = "has neither finished nor been suspended" if other else "does not exist"
            return Reason("WaitingForJob", f"resumeFrom: the RLJob {resumed} {state}."), not other
        if not other.status.run_folder:
            return Reason("WaitingForJob", f"resumeFrom: the RLJob {resumed} has never started."), True
    return None


def located(job: RLJob, observed: Observed) -> Status:
    """With the folders of the jobs that were awaited, so that those may be deleted from now on."""
    others = {name: other.status for name, other in observed.upstream.items() if other}
    models = {name: _best_model(others[name]) for name in job.spec.upstream_jobs}
    resumed = others[job.spec.resumed_job].run_folder if job.spec.resumed_job else None
    return job.status.replace(reward_models=models or None, resumed_from=resumed)


def _is_at_rest(status: Status) -> bool:
    suspended = status.condition("Suspended")
    return status.finished or bool(suspended and suspended.status == "True")


def _best_model(status: Status) -> Location:
    assert status.run_folder, "it was awaited"
    checkpoint = status.best.checkpoint if status.best else status.checkpoint
    return status.run_folder.replace(path=f"{status.run_folder.path}/{checkpoint}/model")

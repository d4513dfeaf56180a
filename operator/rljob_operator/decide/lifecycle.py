"""A job's next status."""

import math

from rljob_api import Report, RLJob, Status
from rljob_api.errors import InputError
from rljob_api.status import Location, Progress
from rljob_api.stop_rule import THRESHOLD_REACHED
from rljob_operator.decide import children, endings, kueue, names
from rljob_operator.decide.conditions import in_phase, with_condition
from rljob_operator.decide.observed import Observed, Reason, Settings, to_seconds, to_time
from rljob_operator.decide.roles import KEEPER_KINDS, pod_counts


def next_status(job: RLJob, observed: Observed, settings: Settings) -> Status:
    now = observed.now
    status = job.status.replace(observed_generation=job.metadata.generation)
    status = _with_progress(job, status, observed)
    if status.finished:
        return status
    if report := endings.result(job, observed):
        return in_phase(status, "Complete", _success(job, report), now)
    if failure := endings.final_failure(job, observed) or _upstream_failure(job, observed):
        return in_phase(status, "Failed", failure, now)
    if job.spec.suspend:
        status = status.replace(start_time=None, retry_time=status.retry_time or to_time(now))
        if observed.live_pods:
            return in_phase(status, "Suspended", Reason("Suspending", "The trainer is saving its work."), now)
        return in_phase(status, "Suspended", Reason("Suspended", "The job holds no pod."), now)
    job = job.replace(status=status.replace(start_time=status.start_time or to_time(now)))
    if now >= deadline(job):
        why = f"The job did not finish within activeDeadlineSeconds ({job.spec.active_deadline_seconds})."
        return in_phase(job.status, "Failed", Reason("DeadlineExceeded", why), now)
    job = job.replace(status=_with_storage(job, observed))
    return _attempting(job, observed, settings) if in_attempt(job.status) else _waiting(job, observed, settings)


def in_attempt(status: Status) -> bool:
    return bool(status.attempts) and not status.retry_time and not status.finished


def deadline(job: RLJob) -> float:
    start = job.status.start_time
    seconds = job.spec.active_deadline_seconds
    return to_seconds(start) + seconds if start and seconds else math.inf


def on_one_node(job: RLJob, observed: Observed) -> bool:
    modes = observed.claim.modes if observed.claim else [children.access_mode(job)]
    return "ReadWriteMany" not in modes


def _with_progress(job: RLJob, status: Status, observed: Observed) -> Status:
    report = _newest_report(job, observed)
    if not report or report.step is None:
        return status
    return status.replace(**{name: getattr(report, name) for name in Progress.model_fields})


def _newest_report(job: RLJob, observed: Observed) -> Report | None:
    """The leader's last words if it has ended, and else what was polled while the job ran."""
    pod = endings.leader(job, observed)
    if pod and pod.exit:
        return pod.exit.report
    return observed.progress if pod and not job.status.finished else None


def _success(job: RLJob, report: Report) -> Reason:
    if report.reason == THRESHOLD_REACHED and report.validation and report.validation.value is not None:
        return Reason(
            THRESHOLD_REACHED, f"{job.spec.stop_metric} was {report.validation.value:g} at step {report.step}."
        )
    return Reason(str(report.reason), f"The job ended at step {report.step}.")


def _upstream_failure(job: RLJob, observed: Observed) -> Reason | None:
    for name, other in observed.upstream.items():
        if not other or job.status.attempts:
            continue
        if not other.spec.algorithm.trains_reward_model:
            return Reason(InputError.reason, f"fromJob: the RLJob {name} does not train a reward model.")
        if other.status.phase == "Failed":
            return Reason(InputError.reason, f"fromJob: the RLJob {name} has failed.")
    return None


def _with_storage(job: RLJob, observed: Observed) -> Status:
    status = job.status.replace(run_folder=Location(claim_name=names.claim(job), path=names.instance(job)))
    pods = sum(pod_counts(job).values())
    modes = list(observed.claim.modes if observed.claim else ())
    if on_one_node(job, observed) and (
        children.access_mode(job) == "ReadWriteMany" or (pods > 1 and "ReadWriteOncePod" in modes)
    ):
        why = f"The claim {names.claim(job)} is {', '.join(modes)}. To spread {pods} pods, it must be ReadWriteMany."
        return with_condition(status, "SharedStorage", False, Reason("NeedsReadWriteMany", why), observed.now)
    return status.replace(
        conditions=[condition for condition in status.conditions or [] if condition.type != "SharedStorage"]
    )


def _waiting(job: RLJob, observed: Observed, settings: Settings) -> Status:
    status = job.status
    now = observed.now
    claim = names.claim(job)

    def pending(reason: str, message: str, *, stalled: bool = False) -> Status:
        return in_phase(status, "Pending", Reason(reason, message), now, Reason(reason, message) if stalled else None)

    if status.retry_time and now < to_seconds(status.retry_time):
        return pending(
            "BackingOff", f"The next attempt starts at {status.retry_time}. {status.last_failure or ''}".strip()
        )
    # This is what keeps two attempts from writing to the run folder at once.
    old = [child.name for child in observed.children if child.kind in (*KEEPER_KINDS, "Workload")]
    if old := [pod.name for pod in observed.live_pods] + old:
        return pending("WaitingForPods", f"{old[0]}, of the last attempt, has not gone yet.")
    if job.spec.storage.claim_name and not observed.claim:
        return pending("ClaimMissing", f"storage.claimName: there is no claim named {claim}.", stalled=True)
    if not job.spec.storage.claim_name and observed.claim and observed.claim.made_for != job.metadata.name:
        return pending(
            "NameTaken", f"The claim {claim} is not rljob's. To use it, set storage.claimName.", stalled=True
        )
    if kueue.queue_of(job) and not settings.kueue:
        return pending("KueueDisabled", "The job names a queue, but the chart's kueue.enabled is false.", stalled=True)
    if not status.attempts:
        models = {}
        for name in job.spec.upstream_jobs:
            other = observed.upstream.get(name)
            if not other or other.status.phase != "Complete" or not other.status.run_folder:
                state = "is not Complete yet" if other else "does not exist"
                return pending("WaitingForRewardModel", f"fromJob: the RLJob {name} {state}.", stalled=not other)
            folder = other.status.run_folder
            best = other.status.best
            models[name] = folder.replace(
                path=f"{folder.path}/{best.checkpoint if best else other.status.checkpoint}/model"
            )
        status = status.replace(reward_models=models or None)
    status = status.replace(attempts=(status.attempts or 0) + 1, retry_time=None, image=settings.image)
    return _attempting(job.replace(status=status), observed, settings)


def _attempting(job: RLJob, observed: Observed, settings: Settings) -> Status:
    status = job.status
    now = observed.now
    attempt = f"Attempt {job.status.attempts}"
    of_pods = (
        pod.problem for pod in observed.live_pods if pod.problem and not pod.deleting and now >= pod.patient_until
    )
    stall = observed.refusal or next(of_pods, observed.warning)
    admission = kueue.admission_of(job, observed)
    if kueue.queue_of(job) and not (admission and admission.admitted):
        waiting = f"Waiting in the queue {kueue.queue_of(job)}. {admission.message if admission else ''}".strip()
        status = in_phase(status, "Pending", Reason("Queued", waiting), now, observed.refusal)
    elif (
        sum(pod.ready for pod in endings.trainers(job, observed)) == job.spec.trainer.replicas
        or status.phase == "Running"
    ):
        status = in_phase(status, "Running", Reason("Training", f"{attempt} is training."), now, stall)
    else:
        status = in_phase(status, "Starting", Reason("Starting", f"{attempt} is starting its pods."), now, stall)

    failure = endings.attempt_failure(job, observed, settings)
    if (
        stall
        and not failure
        and now >= (endings.release_pods_at(job.replace(status=status), observed, settings) or math.inf)
    ):
        failure = endings.release_pods(job, stall, settings)
    if not failure:
        return status
    status = job.status.replace(failures=(status.failures or 0) + failure.counts, last_failure=failure.message)
    if failure.counts and (status.failures or 0) > job.spec.backoff_limit:
        why = f"{status.failures} attempts failed. The last: {failure.message}"
        return in_phase(status, "Failed", Reason("BackoffLimitExceeded", why), now)
    return _waiting(
        job.replace(status=status.replace(retry_time=to_time(math.ceil(now + failure.wait)))), observed, settings
    )

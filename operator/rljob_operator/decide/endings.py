"""This module decides how an attempt ends: with a result, with a failure, or by releasing pods that cannot work."""

import random
from dataclasses import dataclass

from rljob_api import Report, RLJob
from rljob_api.errors import FINAL_REASONS, BucketUnavailable, Interrupted
from rljob_api.stop_rule import ENDINGS, SUSPENDED_AT_STEP, has_result
from rljob_operator.decide import kueue, names, stalls, workload
from rljob_operator.decide.observed import TRAINER, Observed, Pod, Reason, Settings, to_seconds
from rljob_operator.decide.roles import Role, pod_counts

# The job is not at fault if it stalls for these reasons, so releasing its pods does not count against backoffLimit.
SHORTAGES = ("Unschedulable", "NotScheduled", "OverQuota", stalls.POD_MISSING, kueue.TAKEN_OVER)
# After the cluster lacked room for a job, the wait before the next attempt doubles at most this many times.
MAX_DOUBLINGS = 4


@dataclass(frozen=True)
class AttemptFailure:
    """An AttemptFailure says why an attempt ended early.

    It also says whether the failure counts against backoffLimit, and how many seconds to wait before the next attempt.
    """

    message: str
    counts: bool
    wait: float = 1
    lacked_room: bool = False


def trainers(job: RLJob, observed: Observed) -> list[Pod]:
    own = (pod for pod in observed.pods if pod.role == TRAINER and pod.attempt == job.status.attempts)
    return sorted(own, key=lambda pod: pod.index)


def has_begun(job: RLJob, observed: Observed) -> bool:
    """Returns whether any of the current attempt's pods have been asked for."""
    controllers = (observed.child(role.kind, role.controller_name(job)) for role in pod_counts(job))
    return any(controllers) or bool(trainers(job, observed))


def leader(job: RLJob, observed: Observed) -> Pod | None:
    return next((pod for pod in trainers(job, observed) if pod.index == 0), None)


def result(job: RLJob, observed: Observed) -> Report | None:
    report = _last_report(job, observed, ENDINGS)
    return None if report and report.reason in FINAL_REASONS and final_failure(job, observed) else report


def suspension(job: RLJob, observed: Observed) -> Report | None:
    return _last_report(job, observed, (SUSPENDED_AT_STEP,))


def _last_report(job: RLJob, observed: Observed, reasons: tuple[str, ...]) -> Report | None:
    pod = leader(job, observed)
    report = pod.exit.report if pod and pod.exit else None
    return report if report and report.reason in reasons and report.step is not None else None


def final_failure(job: RLJob, observed: Observed) -> Reason | None:
    """Returns the failure that another attempt would only repeat, if there is one.

    If the API server refuses a pod template after training has begun, an edit has broken the template. Such a refusal
    only stalls the job until the next edit.
    """
    for pod in trainers(job, observed):
        report = pod.exit.report if pod.exit else None
        # The exit status counts too, since a report may have been cut off before its message.
        if pod.exit and report and report.reason in FINAL_REASONS and (pod.exit.code or not has_result(report)):
            return Reason(str(report.reason), report.message or "")
    refusal = observed.refusal
    return refusal if refusal and refusal.reason in FINAL_REASONS and not job.status.step else None


def backoff(job: RLJob, settings: Settings) -> float:
    return float(min(settings.max_backoff_seconds, 5 * 2 ** min(job.status.failures or 0, 20)))


def attempt_failure(job: RLJob, observed: Observed, settings: Settings) -> AttemptFailure | None:
    wait = backoff(job, settings)
    return (
        _by_kueue(job, observed, settings, wait)
        or _of_shared_objects(job, observed)
        or _of_bucket(job, observed, settings)
        or _of_trainers(job, observed, wait)
    )


def _by_kueue(job: RLJob, observed: Observed, settings: Settings, wait: float) -> AttemptFailure | None:
    child = observed.child("Job", names.trainer_job(job))
    admission = kueue.admission_of(job, observed)
    if admission and not admission.active:
        return AttemptFailure(f"The job was deactivated in Kueue. {admission.message}".strip(), counts=False)
    if admission and admission.evicted:
        # The Workload is queued again, and Kueue applies its own backoff to it.
        return AttemptFailure(f"Kueue evicted the job: {admission.message}", counts=admission.timed_out)
    if not job.status.workload and job.metadata.labels.get(kueue.QUEUE_LABEL):
        return AttemptFailure("The job was given a queue.", counts=False)
    if has_begun(job, observed) and not kueue.may_have_pods(job, observed):
        return AttemptFailure("The job is no longer admitted by Kueue.", counts=False)
    if job.status.workload and not has_begun(job, observed):
        has_queue = settings.kueue and kueue.queue_of(job, settings)
        gang = workload.attempt_gang(job, observed, settings)
        if not has_queue or workload.is_outdated(job, gang, observed, settings):
            return AttemptFailure("What the job needs from Kueue has changed.", counts=False)
    if child and child.queued and child.suspended and trainers(job, observed):
        return AttemptFailure(f"Kueue suspended the Job {child.name}.", counts=False, wait=wait)
    return None


def _of_shared_objects(job: RLJob, observed: Observed) -> AttemptFailure | None:
    """Returns a failure if the job's PersistentVolumeClaim or its token was deleted.

    A new token would differ from the token that running pods hold, so the job needs a new attempt.
    """
    if observed.claim and observed.claim.deleting:
        return AttemptFailure(f"The claim {names.claim(job)} was deleted before the first step.", counts=False)
    problems = (pod.problem for pod in observed.live_pods if pod.problem)
    if any(problem.reason == "MissingSecret" and f'"{names.instance(job)}"' in problem.message for problem in problems):
        return AttemptFailure(f"The Secret {names.instance(job)}, with the job's token, was deleted.", counts=False)
    return None


def _of_bucket(job: RLJob, observed: Observed, settings: Settings) -> AttemptFailure | None:
    """Returns a failure that does not count, if the bucket of a job that has trained has an outage.

    Before the first step such a failure does count, because the endpoint may simply be wrong.
    """
    for pod in trainers(job, observed) if job.status.step else ():
        if pod.exit and pod.exit.report and pod.exit.report.reason == BucketUnavailable.reason:
            return AttemptFailure(_why(pod), counts=False, wait=settings.max_backoff_seconds)
    return None


def _of_trainers(job: RLJob, observed: Observed, wait: float) -> AttemptFailure | None:
    pods = trainers(job, observed)
    child = observed.child("Job", names.trainer_job(job))
    if evicted := next((pod for pod in pods if pod.disrupted and (pod.deleting or pod.ended or pod.exit)), None):
        return AttemptFailure(f"Pod {evicted.name} was evicted or preempted.", counts=False)
    if child and child.outcome == "Disrupted":
        return AttemptFailure("A trainer pod was evicted or preempted.", counts=False)
    if any(observed.now < pod.unexplained_until for pod in pods):
        return None
    if deleted := next((pod for pod in pods if pod.deleting), None):
        return AttemptFailure(f"Pod {deleted.name} was deleted.", counts=True, wait=wait)
    # When one rank fails, the others fail too, so the pods are sorted by how well they explain the cause.
    if failed := sorted((pod for pod in pods if (pod.exit.code if pod.exit else pod.ended)), key=_failure_priority):
        stopped = all(pod.exit and pod.exit.report and pod.exit.report.reason == Interrupted.reason for pod in failed)
        return AttemptFailure(_why(failed[0]), counts=not stopped, wait=wait)
    if child and (child.deleting or child.outcome == "Failed"):
        return AttemptFailure("A trainer pod was lost.", counts=True, wait=wait)
    if child and child.outcome == "Succeeded" and all(pod.exit for pod in pods):
        # The result is in the run folder, and the next attempt will report it from there.
        return AttemptFailure("The trainer finished, but left no result with its pod.", counts=True)
    return None


def is_waiting_in_vain(job: RLJob, observed: Observed) -> bool:
    """Returns whether the attempt is queued, or is stalled without all the pods that it needs to train."""
    return job.status.phase == "Pending" or (_stalled_since(job) is not None and not _is_working(job, observed))


def release_pods_at(job: RLJob, observed: Observed, settings: Settings) -> float | None:
    """Returns the time at which a stalled job must release its pods, or None. A job that is training keeps its pods."""
    stalled_since = _stalled_since(job)
    placed_at = [pod.scheduled_at for pod in observed.live_pods if pod.scheduled_at is not None]
    if stalled_since is None or not placed_at or _is_working(job, observed):
        return None
    return max(stalled_since, min(placed_at)) + settings.stall_timeout_seconds


def release_pods(job: RLJob, problem: Reason, settings: Settings) -> AttemptFailure:
    message = f"Pods were released after {settings.stall_timeout_seconds} s. {problem.reason}: {problem.message}"
    if problem.reason not in SHORTAGES:
        return AttemptFailure(message, counts=True, wait=backoff(job, settings))
    # Each job waits for a different time. Otherwise two jobs could each take half of the GPUs, again and again.
    share = random.Random(f"{job.metadata.uid}/{job.status.attempts}").uniform(0.1, 1)
    longest = settings.stall_timeout_seconds * 2 ** min(job.status.releases or 0, MAX_DOUBLINGS)
    return AttemptFailure(message, counts=False, wait=1 + share * longest, lacked_room=True)


def _stalled_since(job: RLJob) -> float | None:
    stalled = job.status.condition("Stalled")
    return to_seconds(stalled.last_transition_time) if stalled and stalled.status == "True" else None


def _is_working(job: RLJob, observed: Observed) -> bool:
    return all(_is_at_work(role, count, observed.live_pods) for role, count in pod_counts(job).items())


def _is_at_work(role: Role, count: int, pods: list[Pod]) -> bool:
    own = [pod for pod in pods if pod.role == role.name and not pod.deleting]
    return sum(pod.started for pod in own) == count if role.runs_once else any(pod.ready for pod in own)


def _failure_priority(pod: Pod) -> int:
    if pod.exit and pod.exit.reason == "OOMKilled":
        return 0
    report = pod.exit.report if pod.exit else None
    return 1 if not report or report.reason not in ("Error", Interrupted.reason) else 2


def _why(pod: Pod) -> str:
    if not pod.exit:
        return f"Pod {pod.name} failed before it started. {pod.problem.message if pod.problem else ''}".strip()
    if pod.exit.reason == "OOMKilled":
        return f"Pod {pod.name} ran out of memory (OOMKilled). Raise its memory limit in trainer.template."
    said = pod.exit.report.message if pod.exit.report else None
    return f"Pod {pod.name}: {said}" if said else f"Pod {pod.name} exited with status {pod.exit.code}."

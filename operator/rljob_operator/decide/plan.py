"""This module derives the objects that should exist from a job's next status."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from rljob_api import InputError, RLJob, Status
from rljob_api.base import Json
from rljob_operator.decide import (
    accounting,
    budget,
    children,
    endings,
    export,
    kueue,
    migrations,
    names,
    priority,
    sandboxes,
    sizing,
    stalls,
    workload,
)
from rljob_operator.decide.conditions import in_phase
from rljob_operator.decide.edits import in_attempt
from rljob_operator.decide.lifecycle import as_running, deadline, next_status
from rljob_operator.decide.observed import SIZING, Child, Observed, Reason, Settings, to_seconds
from rljob_operator.decide.roles import CONTROLLER_KINDS, ROLES, SANDBOXES, Role

AWAITED_SECONDS = 10  # A job that is past its TTL, but that a later job still needs, is checked this often.


@dataclass(frozen=True)
class ConfigRefresh:
    """A ConfigRefresh sets a pod's annotation CONFIG_VERSION, so that its kubelet updates the mounted ConfigMap."""

    pod: str
    config_version: str


@dataclass(frozen=True)
class JobPlan:
    """A JobPlan says what should be true of a job. Carrying it out twice does no harm."""

    status: Status
    wanted: Sequence[Json] = ()  # These objects are created or updated in this order.
    unwanted: Sequence[Child] = ()  # These objects are deleted in this order, owners before their pods.
    config_refresh: ConfigRefresh | None = None
    sandbox_pods: Sequence[Json] = ()  # These pods are created last, and a refusal of one does not stall the job.
    ready_workload: str | None = None  # The Workload of this name gets the condition PodsReady.
    requeued_workload: str | None = None  # The evicted Workload of this name gives its quota back.
    expired: bool = False  # If true, the RLJob itself should be deleted.
    wake_at: float = math.inf  # The job is reconciled again at this time, even if nothing changes.


def decide(job: RLJob, observed: Observed, settings: Settings) -> JobPlan:
    if job.metadata.deletion_timestamp:
        return JobPlan(job.status)  # Kubernetes' garbage collector deletes the objects that a deleted job owns.
    job = as_running(job.replace(status=next_status(job, observed, settings)))
    status = job.status
    wanted = _wanted(job, observed, settings)
    unwanted = _unwanted(observed, _kept(job, observed, wanted))
    unwanted += sandboxes.unwanted(job, observed, in_attempt=in_attempt(status) and bool(endings.leader(job, observed)))
    wanted = migrations.safe_to_write(job, observed, wanted)
    if status.finished:
        ttl = job.spec.ttl_seconds_after_finished
        expiry = math.inf if ttl is None or not status.completion_time else to_seconds(status.completion_time) + ttl
        # If the export has failed, the volume has the only copy of the model, and the volume may be deleted with the
        # job.
        if export.has_undelivered_model(status):
            expiry = math.inf
        if observed.is_awaited:
            expiry = max(expiry, observed.now + AWAITED_SECONDS)
        return JobPlan(
            status, wanted, unwanted, expired=observed.now >= expiry, wake_at=min(expiry, accounting.refresh_at(status))
        )
    times = [
        deadline(job),
        accounting.refresh_at(status),
        budget.runs_out_at(job),
        endings.release_pods_at(job, observed, settings),
        observed.now + priority.REFRESH_SECONDS if status.workload and priority.obstacle(job, observed) else None,
        stalls.overdue_at(observed, settings),
        status.retry_time and to_seconds(status.retry_time),
        *(time for pod in observed.pods for time in (pod.patient_until, pod.unexplained_until)),
    ]
    return JobPlan(
        status,
        wanted,
        unwanted,
        config_refresh=_config_refresh(job, observed),
        sandbox_pods=_sandbox_pods(job, observed, settings),
        ready_workload=status.workload if kueue.has_become_ready(job, observed) else None,
        requeued_workload=status.workload if kueue.can_requeue(job, observed) else None,
        wake_at=min((time for time in times if time and time > observed.now), default=math.inf),
    )


def give_up(status: Status, cause: str, observed: Observed) -> JobPlan:
    """Returns the plan that fails a job which cannot be parsed.

    The job's trainer saves a checkpoint when its pod is deleted.
    """
    if not status.finished:
        status = in_phase(status, "Failed", Reason(InputError.reason, cause), observed.now)
    quota = {(child.kind, child.name) for child in observed.children if child.kind == "Workload"}
    pods = [Child("Pod", each.name, each.uid) for each in observed.sandboxes if not each.deleting]
    return JobPlan(status, unwanted=[*_unwanted(observed, quota if observed.live_pods else set()), *pods])


def _kept(job: RLJob, observed: Observed, wanted: Sequence[Json]) -> set[tuple[str, str]]:
    status = job.status
    kept = {(body["kind"], body["metadata"]["name"]) for body in wanted}
    if in_attempt(status):  # An attempt keeps its objects even while they are missing from `wanted`.
        kept |= {(role.kind, role.controller_name(job)) for role in ROLES}
        kept |= {("Pod", pod.name) for pod in observed.pods if pod.attempt == status.attempts}
    if export.is_under_way(job) and kueue.may_have_pods(job, observed):
        kept |= {("Pod", pod.name) for pod in export.pods(job, observed)}
    if sizing.is_under_way(status) and kueue.may_have_pods(job, observed):
        kept |= {("Pod", pod.name) for pod in observed.pods if pod.role == SIZING}
    # A Workload holds the job's Kueue quota, which is returned only after the pods have gone.
    workloads = (child.name for child in observed.children if child.kind == "Workload")
    kept |= {("Workload", name) for name in workloads if name == status.workload or observed.live_pods}
    if observed.sandboxes:  # A sandbox stays isolated for as long as it exists.
        kept.add(("NetworkPolicy", names.sandbox_policy(job)))
    has_logs = status.phase == "Failed" and any(pod.ended for pod in endings.trainers(job, observed))
    # Even a pod that has ended blocks the deletion of a PersistentVolumeClaim.
    if has_logs and not (observed.claim and observed.claim.deleting):
        kept.add(("Job", names.trainer_job(job)))
    return kept


def _unwanted(observed: Observed, kept: set[tuple[str, str]]) -> list[Child]:
    """Returns the job's Kubernetes objects that should be deleted.

    Pods are deleted directly, because they hold GPUs and the garbage collector may be minutes behind.
    """
    unwanted = [child for child in observed.children if (child.kind, child.name) not in kept and not child.deleting]
    pods = [pod for pod in observed.live_pods if ("Pod", pod.name) not in kept]
    return [
        *(child for child in unwanted if child.kind in CONTROLLER_KINDS),
        *(Child("Pod", pod.name) for pod in pods if not pod.deleting),
        *(child for child in unwanted if child.kind not in CONTROLLER_KINDS),
    ]


def _config_refresh(job: RLJob, observed: Observed) -> ConfigRefresh | None:
    """Returns the annotation that brings a new spec or budget deadline to the first trainer pod at once, or None.

    A kubelet updates a mounted ConfigMap only about once a minute, unless the pod itself changes.
    """
    leader = endings.leader(job, observed)
    limit = budget.trainer_deadline(job)
    config_version = f"{job.metadata.generation}/{limit.until}" if limit else str(job.metadata.generation)
    is_stale = leader and (job.metadata.generation > 1 or limit) and leader.config_version != config_version
    if in_attempt(job.status) and leader and leader.started and is_stale:
        return ConfigRefresh(leader.name, config_version)
    return None


def _wanted(job: RLJob, observed: Observed, settings: Settings) -> Sequence[Json]:
    if sizing.is_under_way(job.status):
        return sizing.wanted(job, observed, settings)
    if job.status.finished or not job.status.attempts:
        return []
    if export.is_under_way(job):
        return export.wanted(job, observed, settings)
    wanted = children.shared_objects(job, settings)
    if not in_attempt(job.status):
        return wanted
    if not (observed.claim or job.spec.storage.claim_name or job.spec.storage.uri):
        wanted.insert(0, children.claim(job))
    gang = workload.attempt_gang(job, observed, settings)
    wanted += workload.wanted(job, gang, observed, settings)
    if not kueue.may_have_pods(job, observed):
        return wanted
    gang = workload.admitted(job, gang, observed)
    if _may_lack_token(job, observed):
        wanted.append(children.token(job))
    return wanted + [
        children.pod_controller(job, role, gang.templates[role], count, observed)
        for role, count in gang.counts.items()
        if role is not SANDBOXES and not _has_orphans(job, role, observed)
    ]


def _sandbox_pods(job: RLJob, observed: Observed, settings: Settings) -> list[Json]:
    """Returns the sandbox pods to create. None is made before the NetworkPolicy that isolates it."""
    is_served = in_attempt(job.status) and endings.leader(job, observed) and kueue.may_have_pods(job, observed)
    if not is_served or not observed.child("NetworkPolicy", names.sandbox_policy(job)):
        return []
    pods = []
    for wanted in sandboxes.missing(job, observed):
        gang = workload.Gang({SANDBOXES: sandboxes.template(job, settings, wanted.task_image)}, {})
        placed = workload.admitted(job, gang, observed).templates[SANDBOXES]
        pods.append(sandboxes.pod_body(job, wanted, placed, children.ownership(job)))
    return pods


def _may_lack_token(job: RLJob, observed: Observed) -> bool:
    """Returns whether to create the token's Secret, which is done only before any pod may hold a token.

    The operator cannot see whether the Secret exists, since it has no permission to read Secrets.
    """
    may_hold_one = any(pod.role != SIZING for pod in observed.live_pods)
    return not may_hold_one and not observed.child("Job", names.trainer_job(job))


def _has_orphans(job: RLJob, role: Role, observed: Observed) -> bool:
    """Returns whether the attempt's pods have lost their Job. A new Job would start a second set of ranks."""
    if not role.runs_once or observed.child(role.kind, role.controller_name(job)):
        return False
    return any(pod.role == role.name and pod.attempt == job.status.attempts for pod in observed.pods)

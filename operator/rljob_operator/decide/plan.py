"""From a job's next status to the objects that should exist."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from rljob_api import RLJob, Status
from rljob_api.base import Json
from rljob_operator.decide import children, endings, kueue, names
from rljob_operator.decide.lifecycle import deadline, in_attempt, next_status, on_one_node
from rljob_operator.decide.observed import Child, Observed, Settings, to_seconds
from rljob_operator.decide.roles import KEEPER_KINDS, ROLES, Role, pod_counts
from rljob_operator.decide.templates import pod_template


@dataclass(frozen=True)
class Plan:
    """What should be true of a job. Carrying it out twice does no harm."""

    status: Status
    wanted: Sequence[Json] = ()  # in the order in which to make them
    unwanted: Sequence[Child] = ()  # likewise: owners come before their pods
    expired: bool = False  # the RLJob itself is to go
    wake_at: float = math.inf  # when to look again even if nothing changes


def decide(job: RLJob, observed: Observed, settings: Settings) -> Plan:
    if job.metadata.deletion_timestamp:
        return Plan(job.status)  # the garbage collector has it
    job = job.replace(status=next_status(job, observed, settings))
    status = job.status
    wanted = _wanted(job, observed, settings)
    kept = {(body["kind"], body["metadata"]["name"]) for body in wanted}
    if in_attempt(status):  # whatever is unknown for the moment, an attempt keeps what it has
        kept |= {(role.kind, role.keeper_name(job)) for role in ROLES}
    if in_attempt(status) or observed.live_pods:  # quota goes back only after the pods
        kept.add(("Workload", names.workload(job)))
    if status.phase == "Failed" and any(pod.ended for pod in endings.trainers(job, observed)):
        kept.add(("Job", names.trainer_job(job)))  # for the logs of its ended pods
    unwanted = [child for child in observed.children if (child.kind, child.name) not in kept and not child.deleting]
    # Pods are deleted directly: the garbage collector may be minutes behind, and they hold GPUs.
    pods = [pod for pod in observed.live_pods if not in_attempt(status) or pod.attempt != status.attempts]
    ordered = [child for child in unwanted if child.kind in KEEPER_KINDS]
    ordered += [Child("Pod", pod.name) for pod in pods if not pod.deleting]
    ordered += [child for child in unwanted if child not in ordered]

    if status.finished:
        ttl = job.spec.ttl_seconds_after_finished
        expiry = math.inf if ttl is None or not status.completion_time else to_seconds(status.completion_time) + ttl
        return Plan(status, wanted, ordered, expired=observed.now >= expiry, wake_at=expiry)
    times = [
        deadline(job),
        endings.release_pods_at(job, observed, settings),
        status.retry_time and to_seconds(status.retry_time),
    ]
    times += [pod.patient_until for pod in observed.pods]
    return Plan(status, wanted, ordered, wake_at=min((t for t in times if t and t > observed.now), default=math.inf))


def _wanted(job: RLJob, observed: Observed, settings: Settings) -> list[Json]:
    if job.status.finished or not job.status.attempts:
        return []
    wanted = children.supports(job, settings)
    if not in_attempt(job.status):
        return wanted
    if not observed.claim and not job.spec.storage.claim_name:
        wanted.insert(0, children.claim(job))
    counts = pod_counts(job)
    one_node = on_one_node(job, observed) and sum(counts.values()) > 1
    templates = {role: pod_template(job, role, settings, one_node=one_node) for role in counts}
    if kueue.queue_of(job):
        wanted.append(kueue.workload(job, templates))
        admission = kueue.admission_of(job, observed)
        if not admission or not admission.admitted:
            return wanted
        templates = {
            role: kueue.placed(unplaced, role.name, admission, dict(observed.flavors))
            for role, unplaced in templates.items()
        }
        counts = {role: admission.counts.get(role.name, count) for role, count in counts.items()}
    if _may_lack_token(job, observed):
        wanted.append(children.token(job))
    return wanted + [
        children.keeper(job, role, templates[role], count)
        for role, count in counts.items()
        if not _has_orphans(job, role, observed)
    ]


def _may_lack_token(job: RLJob, observed: Observed) -> bool:
    """Secrets cannot be watched without the right to read them, so the token is made when it may be missing."""
    is_named = any(pod.problem and names.instance(job) in pod.problem.message for pod in observed.pods)
    return is_named or not observed.child("Job", names.trainer_job(job))


def _has_orphans(job: RLJob, role: Role, observed: Observed) -> bool:
    """Pods without their Job are never given a second set of ranks."""
    if not role.runs_once or observed.child(role.kind, role.keeper_name(job)):
        return False
    return any(pod.role == role.name and pod.attempt == job.status.attempts for pod in observed.pods)

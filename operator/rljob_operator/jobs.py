"""This module reconciles RLJobs: it observes a job's objects, decides on a plan, and carries the plan out."""

import logging
import math
import time
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial

from rljob_api import Report, RLJob, RLSweep, Status
from rljob_api.base import Json
from rljob_api.job import Metadata
from rljob_api.sandbox import Demand
from rljob_operator.act import PlanExecutor, WriteHistory
from rljob_operator.api import Api, ApiError
from rljob_operator.cache import Cache, ObjectKey
from rljob_operator.decide import (
    JobPlan,
    decide,
    endings,
    give_up,
    health,
    kueue,
    names,
    priority,
    sandboxes,
    stalls,
    upstream,
)
from rljob_operator.decide.conditions import in_phase
from rljob_operator.decide.edits import in_attempt
from rljob_operator.decide.lifecycle import as_running
from rljob_operator.decide.observed import Child, Claim, Observed, Pod, Reason, SandboxPod, Settings
from rljob_operator.decide.sweep import sweep_needs
from rljob_operator.kinds import Unreadable, as_parent
from rljob_operator.object_state import ObjectState, ObjectStates
from rljob_operator.pod_warnings import PodWarnings, stuck_uids
from rljob_operator.priority_classes import PriorityClasses
from rljob_operator.progress import ProgressReader

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Polled:
    """Holds the latest progress report that was polled from an attempt's first trainer pod."""

    attempt: int | None = None
    progress: Report | None = None


@dataclass
class JobState(ObjectState):
    """The operator keeps a JobState for each job. Polls and trades write their own fields, and reconciles the rest."""

    history: WriteHistory = field(default_factory=WriteHistory)
    polled: Polled = Polled()
    polling: Future[None] | None = None
    demand: tuple[int, Demand] | None = None  # The trainer of this attempt has asked for these sandbox pods.
    trading: Future[None] | None = None
    lacks_pod_since: float | None = None
    flavors: dict[str, Json] = field(default_factory=dict)


class JobReconciler:
    """Reconciles RLJobs. The caller must call `poll` every Settings.poll_seconds, and `trade` far more often."""

    kind = "RLJob"

    def __init__(self, api: Api, cache: Cache, settings: Settings) -> None:
        self._api = api
        self._cache = cache
        self._settings = settings
        self._executor = PlanExecutor(api, cache)
        self._progress = ProgressReader()
        self._warnings = PodWarnings(api, cache.touch)
        self._priority_classes = PriorityClasses(api)
        self._states = ObjectStates(cache, JobState)

    def is_urgent(self, cause: object) -> bool:
        """Puts a job whose trainer has just exited ahead of the others, because that job's GPUs are now idle."""
        return isinstance(cause, Pod) and cause.exit is not None

    def reconcile(self, key: ObjectKey) -> float:
        job = self._cache.get(key, RLJob)
        if not job:
            self._states.forget(key)
            if unreadable := self._cache.get(key, Unreadable):
                self._set_aside(unreadable)
            return math.inf
        state = self._states.of(key, job.metadata.uid)
        self._cache.follow(key, [_claim_of(job)])
        observed = self._with_queueing(job, self._observe(job, state), state)
        plan = decide(job, observed, self._settings)
        with self._states.noting_refusal(key):
            self._executor.carry_out(job.metadata, job.status, plan, observed, state.history)
        return (
            min(plan.wake_at, state.history.sandbox_retry_at)
            if plan.sandbox_pods and state.history.sandbox_refusal
            else plan.wake_at
        )

    def poll(self) -> None:
        """Starts to fetch trainers' progress and pods' warnings, which no watch delivers, and returns at once."""
        stuck_by_job = {}
        for key, state in self._states.items():
            job = self._cache.get(key, RLJob)
            if not job or not in_attempt(job.status):
                continue
            observed = self._members(job.metadata)
            if uids := stuck_uids(job, observed):
                stuck_by_job[key] = uids
            leader = endings.leader(job, observed)
            if leader and leader.ip and leader.ready and (not state.polling or state.polling.done()):
                state.polling = self._progress.read(leader.ip, partial(self._note, key, state, leader.attempt))
        self._warnings.refresh(stuck_by_job)

    def trade(self) -> None:
        """Starts to tell each trainer that has sandboxes about its pods, and to hear which pods it wants."""
        for key, state in self._states.items():
            job = self._cache.get(key, RLJob)
            if (
                not job
                or not in_attempt(job.status)
                or not job.spec.sandboxes
                or (state.trading and not state.trading.done())
            ):
                continue
            observed = self._members(job.metadata)
            if (leader := endings.leader(job, observed)) and leader.ip and leader.started:
                offer = sandboxes.offer(job, observed, state.history.sandbox_refusal)
                note = partial(self._note_demand, key, state, leader.attempt)
                state.trading = self._progress.trade(leader.ip, job.metadata.uid, offer, note)

    def close(self) -> None:
        self._progress.close()
        self._warnings.close()

    def _set_aside(self, job: Unreadable) -> None:
        """Marks a job that cannot be parsed as Failed.

        A job whose only fault is fields from a newer CRD keeps its pods instead, because a newer operator is probably
        on its way.
        """
        metadata = job.metadata
        assert isinstance(job.status, Status)
        log.error("This RLJob cannot be read: %s", job.cause, extra={"rljob": f"{metadata.namespace}/{metadata.name}"})
        observed = self._members(metadata)
        if not job.is_newer:
            plan = give_up(job.status, job.cause, observed)
        elif not job.status.phase:
            why = Reason("OperatorOutdated", f"The CRD is newer than the operator. Upgrade it. {job.cause}")
            plan = JobPlan(in_phase(job.status, "Pending", why, observed.now, why))
        else:
            return
        plan = replace(plan, status=health.assessed(plan.status, metadata, observed.now))
        self._executor.carry_out(metadata, job.status, plan, observed, WriteHistory())

    def _note(self, key: ObjectKey, state: JobState, attempt: int, progress: Report | None) -> None:
        if (polled := Polled(attempt, progress)) != state.polled:
            state.polled = polled
            self._cache.touch(key)

    def _note_demand(self, key: ObjectKey, state: JobState, attempt: int, demand: Demand) -> None:
        if (attempt, demand) != state.demand:
            state.demand = attempt, demand
            self._cache.touch(key)

    def _members(self, job: Metadata) -> Observed:
        # Pods and children are read in one call, so that they agree with each other.
        members = self._cache.members(as_parent(job), object)
        return Observed(
            now=time.time(),
            pods=[member for member in members if isinstance(member, Pod)],
            sandboxes=[member for member in members if isinstance(member, SandboxPod)],
            children=[member for member in members if isinstance(member, Child)],
        )

    def _observe(self, job: RLJob, state: JobState) -> Observed:
        others = {} if job.status.attempts else upstream.all_awaited(job, partial(self._follow, job))
        observed = replace(
            self._members(job.metadata),
            claim=None if job.spec.storage.uri else self._cache.get(_claim_of(job), Claim),
            upstream=others,
            deleted_claims=[name for name in upstream.other_claims(job, others) if self._is_deleted(job, name)],
            is_awaited=self._is_awaited(job),
            refusal=state.refusal,
        )
        lacks_pod = in_attempt(job.status) and stalls.missing_pod(as_running(job), observed)
        state.lacks_pod_since = (state.lacks_pod_since or observed.now) if lacks_pod else None
        if not in_attempt(job.status):
            return observed
        polled = state.polled
        attempt, demand = state.demand or (None, None)
        return replace(
            observed,
            lacks_pod_since=state.lacks_pod_since,
            demand=demand if attempt == job.status.attempts else None,
            progress=polled.progress if polled.attempt == job.status.attempts else None,
            warning=self._warnings.about(job.metadata.namespace, stuck_uids(job, observed)),
        )

    def _follow(self, job: RLJob, name: str) -> RLJob | None:
        """Returns the RLJob `name` in the namespace of `job`, and has `job` reconciled whenever that RLJob changes."""
        other = ObjectKey(self.kind, job.metadata.namespace, name)
        self._cache.follow(other._replace(name=job.metadata.name), [other])
        return self._cache.get(other, RLJob)

    def _is_deleted(self, job: RLJob, claim_name: str) -> bool:
        """Returns whether a PersistentVolumeClaim is gone or being deleted, and has `job` reconciled on its changes."""
        key = ObjectKey("PersistentVolumeClaim", job.metadata.namespace, claim_name)
        self._cache.follow(ObjectKey(self.kind, job.metadata.namespace, job.metadata.name), [key])
        if claim := self._cache.get(key, Claim):
            return claim.deleting
        try:  # The cache may lag behind, and a lost claim fails the job for good, so the API server is asked.
            self._cache.put(key.kind, self._api.call("GET", key.kind, key.namespace, claim_name))
        except ApiError as error:
            if error.status != 404:
                raise
            return True
        return False

    def _is_awaited(self, job: RLJob) -> bool:
        """Returns whether another job or a sweep may still need this job.

        The search is costly, so the answer is simply True for a job that cannot expire.
        """
        if job.spec.ttl_seconds_after_finished is None or not job.status.finished:
            return True
        name = job.metadata.name
        namespace = job.metadata.namespace
        jobs = (other for other in self._cache.values(self.kind, RLJob) if other.metadata.namespace == namespace)
        sweeps = (other for other in self._cache.values("RLSweep", RLSweep) if other.metadata.namespace == namespace)
        return any(upstream.needs(other, name) for other in jobs) or any(sweep_needs(sweep, name) for sweep in sweeps)

    def _with_queueing(self, job: RLJob, observed: Observed, state: JobState) -> Observed:
        """Adds the cluster-wide objects that Kueue's decisions refer to."""
        admission = kueue.admission_of(job, observed)
        wanted = {name for of_role in admission.flavors.values() for name in of_role} if admission else set()
        for name in wanted - state.flavors.keys():
            state.flavors[name] = self._api.call("GET", "ResourceFlavor", None, name).get("spec", {})
        state.flavors = {name: state.flavors[name] for name in wanted}
        observed = replace(observed, flavors=state.flavors)
        if not self._settings.kueue or not kueue.queue_of(job, self._settings):
            return observed
        kind, _ = priority.named_class(job) or (priority.OF_PODS, "")
        return replace(observed, priority_classes=self._priority_classes.of_kind(kind))


def _claim_of(job: RLJob) -> ObjectKey:
    return ObjectKey("PersistentVolumeClaim", job.metadata.namespace, names.claim(job))

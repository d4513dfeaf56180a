"""The reconciler of RLJobs: observe, decide and act."""

import logging
import math
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache

from rljob_api import InputError, Report, RLJob, Status
from rljob_api.base import Json
from rljob_operator import probes
from rljob_operator.act import Actor, Ledger
from rljob_operator.api import Api, Refused
from rljob_operator.cache import Address, Cache
from rljob_operator.decide import decide, endings, kueue, names
from rljob_operator.decide.conditions import in_phase
from rljob_operator.decide.lifecycle import in_attempt
from rljob_operator.decide.observed import Child, Claim, Observed, Pod, Reason, Settings
from rljob_operator.kinds import Unreadable, as_parent

log = logging.getLogger(__name__)
POLLERS = 8


@dataclass(frozen=True)
class Polled:
    """What no watch tells, as of the last poll."""

    attempt: int | None = None
    progress: Report | None = None
    warning: Reason | None = None


@dataclass
class Memory:
    """What is known of a job beside the cluster's objects. Losing it costs a few reads and writes, and no more.

    Only the poller writes `polled` and `polling`, and only the job's worker writes the rest.
    """

    uid: str
    ledger: Ledger = field(default_factory=Ledger)
    polled: Polled = Polled()
    polling: Future[None] | None = None
    refusal: Reason | None = None
    flavors: dict[str, Json] = field(default_factory=dict)


class JobReconciler:
    """A Reconciler. Its `poll` is to be called every Settings.poll_seconds."""

    kind = "RLJob"

    def __init__(self, api: Api, cache: Cache, settings: Settings) -> None:
        self._api = api
        self._cache = cache
        self._settings = settings
        self._actor = Actor(api, cache)
        self._pollers = ThreadPoolExecutor(POLLERS)
        self._memories: dict[Address, Memory] = {}

    def is_urgent(self, cause: object) -> bool:
        """A trainer that has just ended leaves GPUs idle, so it goes ahead of jobs that are only starting."""
        return isinstance(cause, Pod) and cause.exit is not None

    def reconcile(self, address: Address) -> float:
        job = self._cache.get(address, RLJob)
        if not job:
            self._memories.pop(address, None)
            if unreadable := self._cache.get(address, Unreadable):
                self._fail(address, unreadable)
            return math.inf
        memory = self._memories.get(address)
        if not memory or memory.uid != job.metadata.uid:
            memory = self._memories[address] = Memory(job.metadata.uid)
        self._cache.follow(address, [_claim_of(job), *_upstream_of(job)])
        observed = self._with_flavors(job, self._observe(job, memory), memory)
        plan = decide(job, observed, self._settings)
        try:
            self._actor.carry_out(job, plan, observed, memory.ledger)
        except Refused as refused:
            memory.refusal = refused.problem
            raise
        if memory.refusal:  # the status still names it
            memory.refusal = None
            self._cache.touch(address)
        return plan.wake_at

    def poll(self) -> None:
        """Starts to read the progress of each running job, unless that job's last poll is still under way."""
        warnings_in = cache(self._read_warnings)
        for address, memory in list(self._memories.items()):
            job = self._cache.get(address, RLJob)
            if not job or not in_attempt(job.status) or (memory.polling and not memory.polling.done()):
                continue
            observed = self._observe(job, memory)
            suspects = probes.suspects(job, observed)
            found = warnings_in(address.namespace) if suspects else {}
            warning = observed.warning if found is None else next(filter(None, map(found.get, suspects)), None)
            polled = Polled(job.status.attempts, warning=warning)
            leader = endings.leader(job, observed)
            memory.polling = self._pollers.submit(self._poll_leader, address, memory, leader, polled)

    def close(self) -> None:
        """Waits for the polls under way."""
        self._pollers.shutdown(cancel_futures=True)

    def _fail(self, address: Address, job: Unreadable) -> None:
        log.error("This RLJob cannot be read: %s", job.cause, extra={"rljob": f"{address.namespace}/{address.name}"})
        if not job.has_phase:
            status = in_phase(Status(), "Failed", Reason(InputError.reason, job.cause), time.time())
            self._actor.write_status(address, job.version, status)

    def _read_warnings(self, namespace: str) -> dict[str, Reason] | None:
        try:
            return probes.read_warnings(self._api, namespace)
        except Exception as error:  # progress is still worth reading, and what was known of a stall still holds
            log.error("Listing the Events of %s failed: %s", namespace, error)
            return None

    def _poll_leader(self, address: Address, memory: Memory, leader: Pod | None, polled: Polled) -> None:
        if leader and leader.ip and leader.ready:
            polled = replace(polled, progress=probes.read_progress(leader.ip))
        if polled != memory.polled:
            memory.polled = polled
            self._cache.touch(address)

    def _observe(self, job: RLJob, memory: Memory) -> Observed:
        polled = memory.polled
        if polled.attempt != job.status.attempts or not in_attempt(job.status):
            polled = Polled()
        members = self._cache.members(as_parent(job), object)  # in one look, so that pods and children agree
        return Observed(
            now=time.time(),
            pods=[member for member in members if isinstance(member, Pod)],
            children=[member for member in members if isinstance(member, Child)],
            claim=self._cache.get(_claim_of(job), Claim),
            upstream={address.name: self._cache.get(address, RLJob) for address in _upstream_of(job)},
            progress=polled.progress,
            warning=polled.warning,
            refusal=memory.refusal,
        )

    def _with_flavors(self, job: RLJob, observed: Observed, memory: Memory) -> Observed:
        admission = kueue.admission_of(job, observed)
        wanted = {name for of_role in admission.flavors.values() for name in of_role} if admission else set()
        for name in wanted - memory.flavors.keys():
            memory.flavors[name] = self._api.call("GET", "ResourceFlavor", None, name).get("spec", {})
        memory.flavors = {name: memory.flavors[name] for name in wanted}
        return replace(observed, flavors=memory.flavors)


def _claim_of(job: RLJob) -> Address:
    return Address("PersistentVolumeClaim", job.metadata.namespace, names.claim(job))


def _upstream_of(job: RLJob) -> list[Address]:
    return [Address("RLJob", job.metadata.namespace, name) for name in job.spec.upstream_jobs]

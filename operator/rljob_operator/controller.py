"""The loop of observe, decide and act, for every job."""

import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from rljob_api import InputError, Report, RLJob, Status
from rljob_api.base import Json
from rljob_operator import probes
from rljob_operator.act import Actor, Ledger, Refused
from rljob_operator.api import Api, ApiError
from rljob_operator.cache import SHARED_KINDS, Cache, Key, Unreadable
from rljob_operator.decide import decide, endings, kueue, names
from rljob_operator.decide.conditions import in_phase
from rljob_operator.decide.lifecycle import in_attempt
from rljob_operator.decide.observed import UID, Child, Observed, Pod, Reason, Settings
from rljob_operator.metrics import Meters
from rljob_operator.workqueue import WorkQueue

log = logging.getLogger(__name__)
WORKERS = 4
POLLERS = 8
MAX_RETRY_SECONDS = 15


@dataclass
class Memory:
    """What is known of a job beside the cluster's objects. Losing it costs a few reads and writes, and no more."""

    uid: str
    ledger: Ledger = field(default_factory=Ledger)
    polled: tuple[int | None, Report | None, Reason | None] = (None, None, None)  # attempt, progress, warning
    polling: Future[None] | None = None
    refusal: Reason | None = None
    flavors: dict[str, Json] = field(default_factory=dict)
    errors: int = 0
    wake_at: float = math.inf


def watched_kinds(settings: Settings) -> list[str]:
    owned = ["Pod", "Job", "StatefulSet", "ConfigMap", "Service", "NetworkPolicy"]
    return [*SHARED_KINDS, *owned, *(["Workload"] if settings.kueue else [])]


class Controller:
    def __init__(self, api: Api, settings: Settings) -> None:
        self._api = api
        self._settings = settings
        self._queue = WorkQueue()
        self.cache = Cache(self._changed)
        self.meters = Meters(self.cache)
        self.ready = threading.Event()
        self._actor = Actor(api, self.cache)
        self._pollers = ThreadPoolExecutor(POLLERS)
        self._memories: dict[Key, Memory] = {}
        self._last_wake = time.monotonic()

    def start(self) -> None:
        settings = self._settings
        chores = [(self._resync, settings.resync_seconds), (self._poll, settings.poll_seconds), (self._wake, 0.25)]
        for work, pause in [*chores, *[(self._work, 0)] * WORKERS]:
            threading.Thread(target=_repeat, args=(work, pause), daemon=True).start()

    @property
    def alive(self) -> bool:
        return time.monotonic() - self._last_wake < 60

    def _changed(self, key: Key, value: Any) -> None:
        # A trainer that has just ended leaves GPUs idle, so it goes ahead of jobs that are only starting.
        self._queue.add(key, urgent=isinstance(value, Pod) and value.exit is not None)

    def _resync(self) -> None:
        self.cache.age()
        for kind in watched_kinds(self._settings):
            for namespace in self._settings.namespaces or [""]:
                listed = set()
                version = 0
                for page in self._api.pages(
                    kind, namespace, **({} if kind in SHARED_KINDS else {"labelSelector": UID})
                ):
                    version = int(page["metadata"]["resourceVersion"])
                    for body in page["items"]:
                        listed.add(body["metadata"]["uid"])
                        self.cache.put(kind, body)
                self.cache.prune(kind, namespace, listed, version)
        self.ready.set()

    def _wake(self) -> None:
        self._last_wake = time.monotonic()
        now = time.time()
        for key, memory in list(self._memories.items()):
            if memory.wake_at <= now:
                memory.wake_at = math.inf
                self._queue.add(key)

    def _poll(self) -> None:
        self.meters.count_gpu_time()
        warnings_in = cache(self._read_warnings)
        for key, memory in list(self._memories.items()):
            job = self.cache.get(("RLJob", *key))
            if isinstance(job, RLJob) and in_attempt(job.status) and (not memory.polling or memory.polling.done()):
                observed = self._observe(job, memory)
                suspects = probes.suspects(job, observed)
                found = warnings_in(key[0]) if suspects else {}
                warning = observed.warning if found is None else next(filter(None, map(found.get, suspects)), None)
                leader = endings.leader(job, observed)
                memory.polling = self._pollers.submit(self._poll_one, key, job, memory, leader, warning)

    def _read_warnings(self, namespace: str) -> dict[str, Reason] | None:
        try:
            return probes.read_warnings(self._api, namespace)
        except Exception as error:  # progress is still worth reading, and what was known of a stall still holds
            log.error("Listing the Events of %s failed: %s", namespace, error)
            return None

    def _poll_one(self, key: Key, job: RLJob, memory: Memory, leader: Pod | None, warning: Reason | None) -> None:
        progress = probes.read_progress(leader.ip) if leader and leader.ip and leader.ready else None
        if (polled := (job.status.attempts, progress, warning)) != memory.polled:
            memory.polled = polled
            self._queue.add(key)

    def _work(self) -> None:
        self.ready.wait()  # a decision on half a picture could start a second set of ranks
        with self._queue.take() as key, self.meters.reconciling.time():
            job = self.cache.get(("RLJob", *key))
            if job is None:
                self._memories.pop(key, None)
                return
            uid = job.metadata.uid if isinstance(job, RLJob) else ""
            if (memory := self._memories.get(key)) is None or memory.uid != uid:
                memory = self._memories[key] = Memory(uid)
            try:
                self._reconcile(key, job, memory)
                memory.errors = 0
            except Exception as error:  # 409, 429, 5xx and our own faults alike: this job waits, and no other
                memory.errors += 1
                memory.wake_at = time.time() + min(MAX_RETRY_SECONDS, 0.05 * 2 ** min(memory.errors, 10))
                if not (isinstance(error, ApiError) and error.status in (404, 409)):
                    self.meters.errors.inc()
                    known = isinstance(error, ApiError | Refused)
                    log.error("Reconciling failed: %s", error, exc_info=not known, extra={"rljob": "/".join(key)})

    def _reconcile(self, key: Key, job: RLJob | Unreadable, memory: Memory) -> None:
        if isinstance(job, Unreadable):
            log.error("This RLJob cannot be read: %s", job.cause, extra={"rljob": "/".join(key)})
            if not job.has_phase:
                status = in_phase(Status(), "Failed", Reason(InputError.reason, job.cause), time.time())
                self._actor.write_status(key, job.version, status)
            return
        self.cache.follow(job)
        observed = self._with_flavors(job, self._observe(job, memory), memory)
        plan = decide(job, observed, self._settings)
        memory.wake_at = plan.wake_at
        try:
            self._actor.carry_out(job, plan, observed, memory.ledger)
        except Refused as refused:
            memory.refusal = refused.problem
            raise
        if memory.refusal:
            memory.refusal = None
            self._queue.add(key)

    def _observe(self, job: RLJob, memory: Memory) -> Observed:
        namespace = job.metadata.namespace
        members = self.cache.members(job)
        attempt, progress, warning = memory.polled
        current = attempt == job.status.attempts and in_attempt(job.status)
        upstream = {name: self.cache.get(("RLJob", namespace, name)) for name in job.spec.upstream_jobs}
        return Observed(
            now=time.time(),
            pods=[member for member in members if isinstance(member, Pod)],
            children=[member for member in members if isinstance(member, Child)],
            claim=self.cache.get(("PersistentVolumeClaim", namespace, names.claim(job))),
            upstream={name: other if isinstance(other, RLJob) else None for name, other in upstream.items()},
            progress=progress if current else None,
            warning=warning if current else None,
            refusal=memory.refusal,
        )

    def _with_flavors(self, job: RLJob, observed: Observed, memory: Memory) -> Observed:
        admission = kueue.admission_of(job, observed)
        wanted = {name for each in admission.flavors.values() for name in each} if admission else set()
        memory.flavors = {
            name: memory.flavors[name]
            if name in memory.flavors
            else self._api.call("GET", "ResourceFlavor", None, name).get("spec", {})
            for name in wanted
        }
        return replace(observed, flavors=memory.flavors)


def _repeat(work: Callable[[], None], pause: float) -> None:
    while True:
        try:
            work()
            time.sleep(pause)
        except Exception as error:
            log.error("%s failed, and is tried again: %s", work.__name__.strip("_"), error)
            time.sleep(2)

"""The reconciler of RLSweeps. It writes only RLJobs, and leaves their pods to the reconciler of those."""

import math
import time
from dataclasses import dataclass, field

from rljob_api import InputError, RLJob, RLSweep
from rljob_api.base import Json
from rljob_api.job import Metadata
from rljob_operator.act import write_status
from rljob_operator.api import MANAGER, Api, ApiError, Refused
from rljob_operator.cache import Address, Cache, Parent
from rljob_operator.decide.conditions import in_phase, phase_changes
from rljob_operator.decide.observed import Reason
from rljob_operator.decide.sweep import SweepPlan, decide_sweep
from rljob_operator.events import Events
from rljob_operator.kinds import Unreadable
from rljob_operator.memory import Memories, Memory
from rljob_operator.observe import classify


@dataclass
class SweepMemory(Memory):
    """With the events that have been recorded."""

    events: Events = field(default_factory=lambda: Events("RLSweep"))


class SweepReconciler:
    """A Reconciler."""

    kind = "RLSweep"

    def __init__(self, api: Api, cache: Cache) -> None:
        self._api = api
        self._cache = cache
        self._memories = Memories(cache, SweepMemory)

    def is_urgent(self, cause: object) -> bool:
        """A trial that has ended may end all the others."""
        return isinstance(cause, RLJob) and cause.status.finished

    def reconcile(self, address: Address) -> float:
        sweep = self._cache.get(address, RLSweep)
        if not sweep:
            self._memories.forget(address)
            if unreadable := self._cache.get(address, Unreadable):
                self._set_aside(unreadable)
            return math.inf
        memory = self._memories.of(address, sweep.metadata.uid)
        jobs = {job.metadata.name: job for job in self._cache.members(Parent(address, memory.uid), RLJob)}
        now = time.time()
        plan = decide_sweep(sweep, jobs, now, memory.refusal)
        if plan.status != sweep.status:  # first, and only onto the version that was decided on
            write_status(self._api, self._cache, self.kind, sweep.metadata, plan.status)
        for kind, event in phase_changes(sweep.status, plan.status):
            memory.events.record(self._api, sweep.metadata, kind, event, now)
        with self._memories.noting_refusal(address):
            self._carry_out(sweep.metadata, plan, jobs)
        return math.inf

    def _set_aside(self, sweep: Unreadable) -> None:
        """One with fields that only a newer CRD has is left for the newer operator."""
        if not sweep.is_newer and not sweep.status.finished:
            status = in_phase(sweep.status, "Failed", Reason(InputError.reason, sweep.cause), time.time())
            write_status(self._api, self._cache, self.kind, sweep.metadata, status)

    def _carry_out(self, sweep: Metadata, plan: SweepPlan, jobs: dict[str, RLJob]) -> None:
        try:
            for name, edit in plan.edits.items():
                patch = {"metadata": {"uid": jobs[name].metadata.uid}, "spec": edit}
                self._write("PATCH", sweep, name, patch, "merge-patch+json")
            for body in plan.created:
                self._create(sweep, body)
        except ApiError as error:
            if error.status in (400, 403, 422):
                raise Refused(classify(f"The API server refused a trial: {error.message}", "Forbidden")) from None
            raise

    def _create(self, sweep: Metadata, body: Json) -> None:
        name = body["metadata"]["name"]
        try:
            self._write("POST", sweep, "", body, "json")
        except ApiError as error:
            is_known = self._cache.get(Address("RLJob", sweep.namespace, name), object)
            if error.status == 409 and is_known:
                raise Refused(Reason("NameTaken", f"An RLJob named {name} exists, and is not this sweep's.")) from None
            raise

    def _write(self, method: str, sweep: Metadata, name: str, body: Json, content: str) -> None:
        self._cache.put(
            "RLJob", self._api.call(method, "RLJob", sweep.namespace, name, body, content, fieldManager=MANAGER)
        )

"""Carrying out a plan."""

import json
import logging
import secrets
from contextlib import suppress
from dataclasses import dataclass, field

from rljob_api import InputError, RLJob, Status
from rljob_api.base import Json
from rljob_api.job import API_VERSION
from rljob_operator.api import MANAGER, Api, ApiError, Refused
from rljob_operator.cache import Address, Cache
from rljob_operator.decide import Plan, kueue, names
from rljob_operator.decide.conditions import changes
from rljob_operator.decide.observed import Child, Observed, Reason, to_time
from rljob_operator.decide.templates import TOKEN_KEY
from rljob_operator.observe import classify, read_child

log = logging.getLogger(__name__)


@dataclass
class Ledger:
    """What was last written to a job's children, so that one that nobody touched costs no write."""

    applied: dict[tuple[str, str], tuple[int, str]] = field(default_factory=dict)  # its hash, and the revision it made
    deleted: set[str] = field(default_factory=set)


class Actor:
    """Makes the writes that a plan asks for, and puts each answer into the cache."""

    def __init__(self, api: Api, cache: Cache) -> None:
        self._api = api
        self._cache = cache

    def carry_out(self, job: RLJob, plan: Plan, observed: Observed, ledger: Ledger) -> None:
        namespace = job.metadata.namespace
        # The status goes first, and only onto the version that was decided on: children follow from it.
        if plan.status != job.status:
            self.write_status(
                Address("RLJob", namespace, job.metadata.name), job.metadata.resource_version, plan.status
            )
        try:
            ledger.deleted &= {child.uid for child in plan.unwanted}
            for child in plan.unwanted:
                if child.uid not in ledger.deleted:
                    self._delete(namespace, child)
                    ledger.deleted |= {child.uid} - {""}
                    ledger.applied.pop((child.kind, child.name), None)
            for body in plan.wanted:
                self._ensure(job, body, observed.child(body["kind"], body["metadata"]["name"]), ledger)
            self._tell_kueue(job.replace(status=plan.status), observed)
        finally:
            for kind, event in changes(job.status, plan.status):
                self._record(job, kind, event, observed.now)
        if plan.expired:
            self._delete(namespace, Child("RLJob", job.metadata.name, job.metadata.uid))

    def write_status(self, job: Address, version: str, status: Status) -> None:
        patch = [
            {"op": "replace", "path": "/metadata/resourceVersion", "value": version},
            {"op": "add", "path": "/status", "value": status.to_json()},
        ]
        written = self._api.call("PATCH", job.kind, job.namespace, f"{job.name}/status", patch, "json-patch+json")
        self._cache.put(job.kind, written)

    def _ensure(self, job: RLJob, body: Json, existing: Child | None, ledger: Ledger) -> None:
        kind = body["kind"]
        name = body["metadata"]["name"]
        digest = hash(json.dumps(body))
        if existing and (
            existing.deleting or kind == "Workload" or ledger.applied.get((kind, name)) == (digest, existing.revision)
        ):
            return
        try:
            written = self._update(job, body, existing) if existing else self._create(job, body)
        except ApiError as error:
            if error.status == 403:
                raise Refused(classify(error.message, "Forbidden")) from None
            if error.status in (400, 422) and not existing:
                reason = "Forbidden" if "denied" in error.message else InputError.reason  # a policy may change
                raise Refused(Reason(reason, f"The API server refused the {kind}: {error.message}")) from None
            raise
        if written:
            self._cache.put(kind, written)
            ledger.applied[kind, name] = digest, read_child(kind, written).revision

    def _create(self, job: RLJob, body: Json) -> Json | None:
        """Never by apply, which would take over whatever has the name."""
        kind = body["kind"]
        namespace = job.metadata.namespace
        name = body["metadata"]["name"]
        if kind == "Secret":
            body = body | {"stringData": {TOKEN_KEY: secrets.token_urlsafe(32)}}
        try:
            created = self._api.call("POST", kind, namespace, body=body, fieldManager=MANAGER, fieldValidation="Strict")
            return None if kind == "Secret" else created
        except ApiError as error:
            if error.status != 409:
                raise
        if kind == "Secret":  # its name holds the job's uid
            return None
        found = self._api.call("GET", kind, namespace, name)
        if kind == "PersistentVolumeClaim":
            self._cache.put(kind, found)
            raise ApiError(409, "the claim exists, which calls for a new decision")
        if job.metadata.uid not in [owner["uid"] for owner in found["metadata"].get("ownerReferences", [])]:
            raise Refused(Reason("NameTaken", f"A {kind} named {name} exists, and does not belong to this job."))
        return self._update(job, body, read_child(kind, found))

    def _update(self, job: RLJob, body: Json, existing: Child) -> Json:
        kind = body["kind"]
        namespace = job.metadata.namespace
        metadata = body["metadata"] | {"uid": existing.uid}
        if kind in ("Job", "Workload"):  # their pod templates cannot change, and a newer operator's may differ
            spec = {
                key: value for key, value in body["spec"].items() if key in ("parallelism", "suspend", "backoffLimit")
            }
            return self._api.call(
                "PATCH", kind, namespace, existing.name, {"metadata": metadata, "spec": spec}, "merge-patch+json"
            )
        return self._api.apply(kind, namespace, existing.name, body | {"metadata": metadata})

    def _delete(self, namespace: str, child: Child) -> None:
        options = {"propagationPolicy": "Background"} | ({"preconditions": {"uid": child.uid}} if child.uid else {})
        try:
            answer = self._api.call("DELETE", child.kind, namespace, child.name, options)
        except ApiError as error:
            if error.status not in (404, 409):
                raise
        else:
            if answer["kind"] == "Pod":
                self._cache.put("Pod", answer)

    def _tell_kueue(self, job: RLJob, observed: Observed) -> None:
        """With waitForPodsReady on, Kueue evicts a Workload that is never told this."""
        admission = kueue.admission_of(job, observed)
        pods = observed.live_pods
        if admission and admission.admitted and not admission.pods_ready and job.status.phase == "Running" and pods:
            condition = {"type": "PodsReady", "status": "True", "reason": "Started", "message": "The job is training."}
            status = {"conditions": [condition | {"lastTransitionTime": to_time(observed.now)}]}
            body = {"apiVersion": kueue.API_VERSION, "kind": "Workload", "status": status}
            self._cache.put(
                "Workload", self._api.apply("Workload", job.metadata.namespace, f"{names.workload(job)}/status", body)
            )

    def _record(self, job: RLJob, kind: str, event: Reason, now: float) -> None:
        metadata = job.metadata
        subject = {"apiVersion": API_VERSION, "kind": "RLJob", "namespace": metadata.namespace, "name": metadata.name}
        log.info("%s: %s", event.reason, event.message, extra={"rljob": f"{metadata.namespace}/{metadata.name}"})
        body = {
            "metadata": {"generateName": f"{metadata.name}."},
            "involvedObject": subject | {"uid": metadata.uid},
            "type": kind,
            "reason": event.reason,
            "message": event.message[:1024],
            "source": {"component": MANAGER},
            "firstTimestamp": to_time(now),
            "lastTimestamp": to_time(now),
            "count": 1,
        }
        with suppress(ApiError):  # the status has the same, so a lost Event loses nothing
            self._api.call("POST", "Event", metadata.namespace, body=body)

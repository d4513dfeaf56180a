"""This module carries out a job's plan, through writes to the API server."""

import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field

from rljob_api import InputError, Status
from rljob_api.base import Json
from rljob_api.job import Metadata
from rljob_api.status import Lifecycle, Progress
from rljob_operator.api import MANAGER, Api, ApiError, WriteRefused
from rljob_operator.cache import Cache
from rljob_operator.decide import JobPlan, kueue, workload
from rljob_operator.decide.conditions import changes
from rljob_operator.decide.observed import CONFIG_VERSION, REQUEST, Child, Observed, Reason, to_time
from rljob_operator.decide.plan import ConfigRefresh
from rljob_operator.decide.templates import TOKEN_KEY
from rljob_operator.events import Events
from rljob_operator.observe import classify, read_child
from rljob_operator.reports import brief

SANDBOX_RETRY_SECONDS = 2
_OPTIONAL_IN_WORKLOAD = ("priorityClassRef", "maximumExecutionTimeSeconds")


@dataclass
class WriteHistory:
    """A WriteHistory records the last writes to a job's children, so that an unchanged child costs no write."""

    # Each child's kind and name map to the hash of its body, and to the revision that the write produced.
    applied: dict[tuple[str, str], tuple[int, str]] = field(default_factory=dict)
    deleted: set[str] = field(default_factory=set)
    events: Events = field(default_factory=Events)
    sandbox_refusal: Reason | None = None  # This field says why the API server refused the last sandbox pod, if it did.
    sandbox_retry_at: float = 0


def write_status(api: Api, cache: Cache, kind: str, metadata: Metadata, status: Lifecycle) -> None:
    """Replaces an object's status. Raises an ApiError if the object has changed since `metadata` was read."""
    patch = [
        {"op": "replace", "path": "/metadata/resourceVersion", "value": metadata.resource_version},
        {"op": "add", "path": "/status", "value": status.to_json()},
    ]
    cache.put(kind, api.call("PATCH", kind, metadata.namespace, f"{metadata.name}/status", patch, "json-patch+json"))


class PlanExecutor:
    """A PlanExecutor makes the writes that a plan asks for, and puts each response into the cache."""

    def __init__(self, api: Api, cache: Cache) -> None:
        self._api = api
        self._cache = cache

    def carry_out(
        self, job: Metadata, before: Status, plan: JobPlan, observed: Observed, history: WriteHistory
    ) -> None:
        # The children follow from the status, so the status is written first. That write fails if the job has changed
        # since the decision.
        status = before if plan.status == before else self._update_status(job, before, plan.status)
        try:
            history.deleted &= {child.uid for child in plan.unwanted}
            for child in plan.unwanted:
                if child.uid not in history.deleted:
                    self._delete(job.namespace, child)
                    history.deleted |= {child.uid} - {""}
                    history.applied.pop((child.kind, child.name), None)
            for body in plan.wanted:
                self._ensure(job, body, observed.child(body["kind"], body["metadata"]["name"]), history)
            if plan.config_refresh:
                self._refresh_config(job, plan.config_refresh)
            if plan.ready_workload:
                self._set_pods_ready(job, plan.ready_workload, observed.now)
            if plan.requeued_workload:
                self._requeue(job, plan.requeued_workload, observed.now)
            if plan.sandbox_pods and observed.now >= history.sandbox_retry_at:
                history.sandbox_refusal = self._create_sandboxes(job, plan.sandbox_pods)
                history.sandbox_retry_at = observed.now + SANDBOX_RETRY_SECONDS * bool(history.sandbox_refusal)
        finally:
            for kind, event in changes(before, status):
                history.events.record(self._api, job, kind, event, observed.now)
        if plan.expired:
            self._delete(job.namespace, Child("RLJob", job.name, job.uid))

    def _update_status(self, job: Metadata, before: Status, status: Status) -> Status:
        """Writes a job's status, and returns the status that was written.

        If the API server refuses the status, it is written again without the trainer's new progress. Otherwise a bad
        report could keep the job from ever freeing its GPUs.
        """
        try:
            write_status(self._api, self._cache, "RLJob", job, status)
        except ApiError as error:
            if error.status not in (400, 413, 422):
                raise
            status = status.replace(**{name: getattr(before, name) for name in Progress.model_fields})
            write_status(self._api, self._cache, "RLJob", job, status)
        return status

    def _create_sandboxes(self, job: Metadata, pods: Sequence[Json]) -> Reason | None:
        """Creates pods until the API server refuses one, and returns the reason for that."""
        for body in pods:
            try:
                self._cache.put(
                    "Pod", self._api.call("POST", "Pod", job.namespace, body=body, fieldValidation="Strict")
                )
            except ApiError as error:
                if error.status in (400, 403, 422):
                    is_invalid = error.status != 403 and "denied" not in error.message
                    message = f"the API server refused a pod: {error.message}"
                    return classify(message, InputError.reason if is_invalid else "Forbidden")
                if error.status != 409:
                    raise
        return None

    def _ensure(self, job: Metadata, body: Json, existing: Child | None, history: WriteHistory) -> None:
        kind = body["kind"]
        name = body["metadata"]["name"]
        digest = hash(json.dumps(body))
        if existing and (existing.deleting or history.applied.get((kind, name)) == (digest, existing.revision)):
            return
        if existing and not _may_change(body, existing):
            return
        try:
            written = self._update(job, body, existing) if existing else self._create(job, body)
        except ApiError as error:
            if error.status == 403:
                raise WriteRefused(classify(error.message, "Forbidden")) from None
            if error.status in (400, 422) and (not existing or kind == "Workload"):
                # An admission policy may be changed later, so its denial must not fail the job. An admission webhook
                # chooses its own status code and reason, so only the message tells a denial from an invalid object.
                reason = "Forbidden" if "denied" in error.message else InputError.reason
                problem = Reason(reason, f"The API server refused the {kind}: {brief(error.message)}")
                raise WriteRefused(problem) from None
            raise
        if written:
            self._cache.put(kind, written)
            history.applied[kind, name] = digest, read_child(kind, written).revision

    def _create(self, job: Metadata, body: Json) -> Json | None:
        """Creates a job's child object with POST, because server-side apply would take over any object of that name."""
        kind = body["kind"]
        namespace = job.namespace
        name = body["metadata"]["name"]
        if kind == "Secret":
            body = body | {"stringData": {TOKEN_KEY: secrets.token_urlsafe(32)}}
        try:
            created = self._api.call("POST", kind, namespace, body=body, fieldManager=MANAGER, fieldValidation="Strict")
            return None if kind == "Secret" else created
        except ApiError as error:
            if error.status != 409:
                raise
        if kind == "Secret":  # The Secret's name contains the job's uid, so the existing Secret is this job's own.
            return None
        found = self._api.call("GET", kind, namespace, name)
        if kind == "PersistentVolumeClaim":
            self._cache.put(kind, found)
            raise ApiError(409, "the claim exists, which calls for a new decision")
        if job.uid not in [owner["uid"] for owner in found["metadata"].get("ownerReferences", [])]:
            raise WriteRefused(Reason("NameTaken", f"A {kind} named {name} exists, and does not belong to this job."))
        existing = read_child(kind, found)
        return self._update(job, body, existing) if _may_change(body, existing) else found

    def _update(self, job: Metadata, body: Json, existing: Child) -> Json:
        kind = body["kind"]
        namespace = job.namespace
        metadata = body["metadata"] | {"uid": existing.uid}
        if existing.admission:  # The write fails if Kueue has reserved quota since the Workload was read.
            metadata["resourceVersion"] = existing.admission.resource_version
            patch = {"metadata": metadata, "spec": dict.fromkeys(_OPTIONAL_IN_WORKLOAD) | body["spec"]}
            return self._api.call("PATCH", kind, namespace, existing.name, patch, "merge-patch+json")
        if kind == "Job":  # A Job's pod template is immutable, and a newer operator may generate a different one.
            ours = ("parallelism", "backoffLimit", *(() if existing.queued else ("suspend",)))
            spec = {key: value for key, value in body["spec"].items() if key in ours}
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

    def _refresh_config(self, job: Metadata, refresh: ConfigRefresh) -> None:
        patch = {"metadata": {"annotations": {CONFIG_VERSION: refresh.config_version}}}
        self._cache.put("Pod", self._api.call("PATCH", "Pod", job.namespace, refresh.pod, patch, "merge-patch+json"))

    def _set_pods_ready(self, job: Metadata, name: str, now: float) -> None:
        condition = {"type": "PodsReady", "status": "True", "reason": "Started", "message": "All pods are ready."}
        status = {"conditions": [condition | {"lastTransitionTime": to_time(now)}]}
        body = {"apiVersion": kueue.API_VERSION, "kind": "Workload", "status": status}
        self._cache.put("Workload", self._api.apply("Workload", job.namespace, f"{name}/status", body))

    def _requeue(self, job: Metadata, name: str, now: float) -> None:
        found = self._api.call("GET", "Workload", job.namespace, name)
        admission = read_child("Workload", found).admission
        if admission and admission.evicted:
            metadata = {"resourceVersion": admission.resource_version}
            patch = {"metadata": metadata, "status": workload.requeued_status(found["status"], now)}
            found = self._api.call("PATCH", "Workload", job.namespace, f"{name}/status", patch, "merge-patch+json")
        self._cache.put("Workload", found)


def _may_change(body: Json, existing: Child) -> bool:
    """Returns False for a Workload that holds quota, or that already asks for the same as `body`."""
    admission = existing.admission
    return not admission or not (admission.reserved or admission.request == body["metadata"]["annotations"][REQUEST])

"""This module lists the kinds that the operator watches, and summarizes their objects for the cache."""

import logging
from dataclasses import dataclass

from pydantic import ValidationError

from rljob_api import RLJob, RLSweep, Status
from rljob_api.base import Json, Model
from rljob_api.job import Metadata
from rljob_api.manifest import explain
from rljob_api.sandbox import SANDBOX
from rljob_api.status import Lifecycle
from rljob_api.sweep import SweepStatus
from rljob_operator import observe
from rljob_operator.cache import ObjectKey, Parent, Summary
from rljob_operator.decide.observed import JOB, ROLE, UID, Settings
from rljob_operator.reports import brief

log = logging.getLogger(__name__)
# Objects of these kinds are watched whatever labels they have.
SHARED_KINDS = ("RLJob", "RLSweep", "PersistentVolumeClaim")


@dataclass(frozen=True, slots=True)
class Unreadable:
    """An Unreadable stands for an RLJob or RLSweep that the API server accepted, but that the operator cannot parse."""

    metadata: Metadata
    status: Lifecycle  # The status is a Status for an RLJob, and a SweepStatus for an RLSweep.
    cause: str
    is_newer: bool  # If true, the object's only fault is that it has fields which this operator does not know.


def watched_kinds(settings: Settings) -> list[str]:
    owned = ["Pod", "Job", "StatefulSet", "ConfigMap", "Service", "NetworkPolicy"]
    return [*SHARED_KINDS, *owned, *(["Workload"] if settings.kueue else [])]


def as_parent(job: Metadata) -> Parent:
    return Parent(ObjectKey("RLJob", job.namespace, job.name), job.uid)


def read(kind: str, body: Json) -> Summary:
    metadata = body["metadata"]
    if kind == "RLJob":
        return Summary(_read_own(RLJob, Status, body), _sweep_of(metadata))
    if kind == "RLSweep":
        return Summary(_read_own(RLSweep, SweepStatus, body))
    try:
        if kind == "PersistentVolumeClaim":
            return Summary(observe.read_claim(body))
        read_pod = observe.read_sandbox if metadata.get("labels", {}).get(ROLE) == SANDBOX else observe.read_pod
        value = read_pod(body) if kind == "Pod" else observe.read_child(kind, body)
    except Exception:  # One bad object must not end the list or the watch that delivered it.
        log.exception("%s %s has our labels, but cannot be read.", kind, metadata["name"])
        return Summary(None)
    job = ObjectKey("RLJob", metadata["namespace"], metadata.get("labels", {}).get(JOB, ""))
    return Summary(value, Parent(job, _owner(kind, metadata)))


def _sweep_of(metadata: Json) -> Parent | None:
    owners = (owner for owner in metadata.get("ownerReferences", []) if owner.get("controller"))
    owner = next((owner for owner in owners if owner["kind"] == "RLSweep"), None)
    return Parent(ObjectKey("RLSweep", metadata["namespace"], owner["name"]), owner["uid"]) if owner else None


def _read_own(kind: type[Model], status: type[Lifecycle], body: Json) -> Model | Unreadable:
    try:
        return kind.model_validate(body, by_name=False)
    except ValidationError as error:
        faults = error.errors(include_url=False)
        has_status = "status" in body and not any(fault["loc"][:1] == ("status",) for fault in faults)
        return Unreadable(
            metadata=Metadata.model_validate(body["metadata"]),
            status=status.model_validate(body["status"] if has_status else {}),
            cause=brief(explain(error, kind)),
            is_newer=all(fault["type"] == "extra_forbidden" for fault in faults),
        )


def _owner(kind: str, metadata: Json) -> str:
    """Returns the uid of the RLJob that an object belongs to.

    A pod is owned by a Job or a StatefulSet, so its label gives the uid. Any other object must have an owner reference.
    """
    if kind == "Pod":
        return str(metadata.get("labels", {}).get(UID, ""))
    return next((str(owner["uid"]) for owner in metadata.get("ownerReferences", []) if owner.get("controller")), "")

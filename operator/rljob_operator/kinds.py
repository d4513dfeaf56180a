"""The kinds that the operator watches, and what it keeps of each."""

import logging
from dataclasses import dataclass

from rljob_api import InputError, RLJob
from rljob_api.base import Json
from rljob_api.manifest import parse_job
from rljob_operator import observe
from rljob_operator.cache import Address, Parent, Reading
from rljob_operator.decide.observed import JOB, UID, Settings

log = logging.getLogger(__name__)
SHARED_KINDS = ("RLJob", "PersistentVolumeClaim")  # watched whatever their labels


@dataclass(frozen=True, slots=True)
class Unreadable:
    """An RLJob that the API server took and the models do not."""

    cause: str
    version: str
    has_phase: bool


def watched_kinds(settings: Settings) -> list[str]:
    owned = ["Pod", "Job", "StatefulSet", "ConfigMap", "Service", "NetworkPolicy"]
    return [*SHARED_KINDS, *owned, *(["Workload"] if settings.kueue else [])]


def as_parent(job: RLJob) -> Parent:
    return Parent(Address("RLJob", job.metadata.namespace, job.metadata.name), job.metadata.uid)


def read(kind: str, body: Json) -> Reading:
    metadata = body["metadata"]
    if kind == "RLJob":
        try:
            return Reading(parse_job(body))
        except InputError as error:
            return Reading(Unreadable(str(error), metadata["resourceVersion"], "phase" in body.get("status", {})))
    try:
        if kind == "PersistentVolumeClaim":
            return Reading(observe.read_claim(body))
        value = observe.read_pod(body) if kind == "Pod" else observe.read_child(kind, body)
    except (KeyError, ValueError):
        log.exception("%s %s has our labels, but cannot be read.", kind, metadata["name"])
        return Reading(None)
    job = Address("RLJob", metadata["namespace"], metadata.get("labels", {}).get(JOB, ""))
    return Reading(value, Parent(job, _owner(kind, metadata)))


def _owner(kind: str, metadata: Json) -> str:
    """A pod's owner is a Job or a StatefulSet, so its label has to do. Anything else must really be owned."""
    if kind == "Pod":
        return str(metadata.get("labels", {}).get(UID, ""))
    return next((str(owner["uid"]) for owner in metadata.get("ownerReferences", []) if owner.get("controller")), "")

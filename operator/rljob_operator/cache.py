"""The operator's picture of the cluster, fed by watches, by full lists, and by its own writes."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rljob_api import InputError, RLJob
from rljob_api.base import Json
from rljob_api.manifest import parse_job
from rljob_operator import observe
from rljob_operator.decide import names
from rljob_operator.decide.observed import JOB, UID

log = logging.getLogger(__name__)
Key = tuple[str, str]  # a namespace and the name of an RLJob
Address = tuple[str, str, str]  # kind, namespace, name
SHARED_KINDS = ("RLJob", "PersistentVolumeClaim")  # watched whatever their labels


@dataclass(frozen=True, slots=True)
class Unreadable:
    """An RLJob that the API server took and the models do not."""

    cause: str
    version: str
    has_phase: bool


@dataclass(frozen=True, slots=True)
class Entry:
    uid: str
    version: int
    value: Any
    job: str  # the name of the RLJob that it belongs to, and its uid
    owner: str


class Cache:
    def __init__(self, changed: Callable[[Key, Any], None]) -> None:
        self._changed = changed
        self._lock = threading.Lock()
        self._entries: dict[Address, Entry] = {}
        self._members: dict[Key, set[Address]] = defaultdict(set)
        self._readers: dict[Address, set[Key]] = defaultdict(set)
        # Objects known to be gone, so that a slower source cannot bring them back. Two generations, by resync.
        self._gone: tuple[set[str], set[str]] = set(), set()

    def put(self, kind: str, body: Json) -> None:
        metadata = body["metadata"]
        address = (kind, metadata["namespace"], metadata["name"])
        version = int(metadata["resourceVersion"])
        if (known := self._entries.get(address)) and known.version >= version:
            return
        labels = metadata.get("labels", {})
        entry = Entry(metadata["uid"], version, _read(kind, body), labels.get(JOB, ""), _owner(kind, metadata))
        with self._lock:
            known = self._entries.get(address)
            if (known and known.version >= version) or any(entry.uid in uids for uids in self._gone):
                return
            self._entries[address] = entry
            if kind not in SHARED_KINDS:
                self._members[address[1], entry.job].add(address)
        if not known or known.value != entry.value:
            self._announce(address, entry)

    def remove(self, address: Address, uid: str, *, for_good: bool = True) -> None:
        with self._lock:
            if for_good:
                self._gone[0].add(uid)
            entry = self._entries.get(address)
            if not entry or entry.uid != uid:
                return
            del self._entries[address]
            _discard(self._members, (address[1], entry.job), address)
            if isinstance(entry.value, RLJob):
                for source in _sources(entry.value):
                    _discard(self._readers, source, address[1:])
        self._announce(address, entry)

    def prune(self, kind: str, namespace: str, listed: set[str], version: int) -> None:
        """Forgets what a full list no longer has: a watch that starts anew never reports what it missed."""
        for address, entry in self.entries(kind):
            if namespace in ("", address[1]) and entry.uid not in listed and entry.version <= version:
                self.remove(address, entry.uid, for_good=False)

    def age(self) -> None:
        self._gone = set(), self._gone[0]

    def entries(self, kind: str) -> list[tuple[Address, Entry]]:
        with self._lock:
            return [(address, entry) for address, entry in self._entries.items() if address[0] == kind]

    def jobs(self) -> list[RLJob]:
        return [entry.value for _, entry in self.entries("RLJob") if isinstance(entry.value, RLJob)]

    def get(self, address: Address) -> Any:
        entry = self._entries.get(address)
        return entry.value if entry else None

    def follow(self, job: RLJob) -> None:
        """Has the job looked at again when its claim or a job that it waits for changes."""
        with self._lock:
            for source in _sources(job):
                self._readers[source].add((job.metadata.namespace, job.metadata.name))

    def members(self, job: RLJob) -> list[Any]:
        with self._lock:
            addresses = sorted(self._members.get((job.metadata.namespace, job.metadata.name), ()))
            entries = [self._entries[address] for address in addresses if address in self._entries]
        return [entry.value for entry in entries if entry.owner == job.metadata.uid]

    def _announce(self, address: Address, entry: Entry) -> None:
        kind, namespace, name = address
        with self._lock:
            keys = set(self._readers.get(address, ()))
        if kind != "PersistentVolumeClaim":
            keys.add((namespace, name if kind == "RLJob" else entry.job))
        for key in keys:
            self._changed(key, entry.value)


def _sources(job: RLJob) -> list[Address]:
    namespace = job.metadata.namespace
    return [
        ("PersistentVolumeClaim", namespace, names.claim(job)),
        *(("RLJob", namespace, n) for n in job.spec.upstream_jobs),
    ]


def _discard(index: dict[Any, set[Any]], key: Any, member: Any) -> None:
    index[key].discard(member)
    if not index[key]:
        del index[key]


def _owner(kind: str, metadata: Json) -> str:
    """A pod's owner is a Job or a StatefulSet, so its label has to do. Anything else must really be owned."""
    if kind == "Pod":
        return str(metadata.get("labels", {}).get(UID, ""))
    return next((str(owner["uid"]) for owner in metadata.get("ownerReferences", []) if owner.get("controller")), "")


def _read(kind: str, body: Json) -> Any:
    if kind == "RLJob":
        try:
            return parse_job(body)
        except InputError as error:
            return Unreadable(str(error), body["metadata"]["resourceVersion"], "phase" in body.get("status", {}))
    try:
        if kind == "PersistentVolumeClaim":
            return observe.read_claim(body)
        return observe.read_pod(body) if kind == "Pod" else observe.read_child(kind, body)
    except (KeyError, ValueError):
        log.exception("%s %s has our labels, but cannot be read.", kind, body["metadata"]["name"])
        return None

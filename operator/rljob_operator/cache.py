"""The operator's picture of the cluster, fed by watches, by full lists, and by its own writes."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from rljob_api.base import Json

T = TypeVar("T")


class Address(NamedTuple):
    """Where an object is. Over time, several objects may have one address."""

    kind: str
    namespace: str
    name: str

    @classmethod
    def of(cls, kind: str, body: Json) -> "Address":
        return cls(kind, body["metadata"]["namespace"], body["metadata"]["name"])


@dataclass(frozen=True, slots=True)
class Parent:
    """The object that another one belongs to."""

    address: Address
    uid: str


@dataclass(frozen=True, slots=True)
class Reading:
    """What is kept of an object. A change that leaves it equal wakes no controller."""

    value: object
    parent: Parent | None = None


@dataclass(frozen=True, slots=True)
class Entry:
    """One version of one object."""

    uid: str
    version: int
    reading: Reading


Read = Callable[[str, Json], Reading]  # from a kind and a body
Changed = Callable[[Address, object], None]  # an object that needs a look, and the value whose change says so


class Cache:
    """It never goes back to an older version, whichever source is slow. Any thread may use it.

    A change is announced for the object itself, for its parent, and for whatever follows it.
    """

    def __init__(self, read: Read) -> None:
        self.ready = threading.Event()  # set once every kind has been listed
        self._read = read
        self._lock = threading.Lock()
        self._subscribers: dict[str, Changed] = {}
        self._entries: dict[Address, Entry] = {}
        self._members: dict[Address, set[Address]] = defaultdict(set)
        self._followers: dict[Address, set[Address]] = defaultdict(set)
        self._followed: dict[Address, set[Address]] = defaultdict(set)
        # The uids of objects known to be gone, so that a slower source cannot bring them back.
        self._gone: set[str] = set()
        self._gone_earlier: set[str] = set()

    def subscribe(self, kind: str, changed: Changed) -> None:
        self._subscribers[kind] = changed

    def put(self, kind: str, body: Json) -> None:
        address = Address.of(kind, body)
        version = int(body["metadata"]["resourceVersion"])
        if (known := self._entries.get(address)) and known.version >= version:
            return
        entry = Entry(body["metadata"]["uid"], version, self._read(kind, body))
        with self._lock:
            known = self._entries.get(address)
            if (known and known.version >= version) or entry.uid in self._gone or entry.uid in self._gone_earlier:
                return
            if known and known.reading.parent:
                _discard(self._members, known.reading.parent.address, address)
            self._entries[address] = entry
            if entry.reading.parent:
                self._members[entry.reading.parent.address].add(address)
        if not known or known.reading != entry.reading:
            self._announce(address, entry)

    def remove(self, address: Address, uid: str, *, for_good: bool = True) -> None:
        with self._lock:
            if for_good:
                self._gone.add(uid)
            entry = self._entries.get(address)
            if not entry or entry.uid != uid:
                return
            del self._entries[address]
            if entry.reading.parent:
                _discard(self._members, entry.reading.parent.address, address)
            for source in self._followed.pop(address, ()):
                _discard(self._followers, source, address)
        self._announce(address, entry)

    def prune(self, kind: str, namespace: str, listed: set[str], version: int) -> None:
        """Forgets what a full list no longer has: a watch that starts anew never reports what it missed."""
        for address, entry in self._of_kind(kind):
            if namespace in ("", address.namespace) and entry.uid not in listed and entry.version <= version:
                self.remove(address, entry.uid, for_good=False)

    def age(self) -> None:
        """Before each round of full lists. What is gone is remembered for two rounds."""
        with self._lock:
            self._gone_earlier = self._gone
            self._gone = set()

    def get(self, address: Address, expected: type[T]) -> T | None:
        """None also for an object that was read as something else."""
        entry = self._entries.get(address)
        return entry.reading.value if entry and isinstance(entry.reading.value, expected) else None

    def values(self, kind: str, expected: type[T]) -> list[T]:
        return _only(expected, (entry for _, entry in self._of_kind(kind)))

    def members(self, parent: Parent, expected: type[T]) -> list[T]:
        with self._lock:
            entries = [self._entries[address] for address in sorted(self._members.get(parent.address, ()))]
        return _only(expected, (entry for entry in entries if entry.reading.parent == parent))

    def follow(self, follower: Address, sources: Iterable[Address]) -> None:
        """Until the follower is removed. A source need not exist yet."""
        with self._lock:
            for source in sources:
                self._followers[source].add(follower)
                self._followed[follower].add(source)

    def touch(self, address: Address, cause: object = None) -> None:
        """Has the controller of an object's kind look at it again."""
        if changed := self._subscribers.get(address.kind):
            changed(address, cause)

    def _of_kind(self, kind: str) -> list[tuple[Address, Entry]]:
        with self._lock:
            return [(address, entry) for address, entry in self._entries.items() if address.kind == kind]

    def _announce(self, address: Address, entry: Entry) -> None:
        with self._lock:
            concerned = {address, *self._followers.get(address, ())}
        if entry.reading.parent:
            concerned.add(entry.reading.parent.address)
        for other in concerned:
            self.touch(other, entry.reading.value)


def _only(expected: type[T], entries: Iterable[Entry]) -> list[T]:
    return [entry.reading.value for entry in entries if isinstance(entry.reading.value, expected)]


def _discard(index: dict[Address, set[Address]], key: Address, member: Address) -> None:
    index[key].discard(member)
    if not index[key]:
        del index[key]

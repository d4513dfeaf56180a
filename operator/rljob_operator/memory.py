"""What a reconciler knows of each of its objects, beside what the cluster holds."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

from rljob_operator.api import Refused
from rljob_operator.cache import Address, Cache
from rljob_operator.decide.observed import Reason


@dataclass
class Memory:
    """Of one object. Losing it costs a few reads and writes, and no more."""

    uid: str
    refusal: Reason | None = None  # the API server's answer to the last write


M = TypeVar("M", bound=Memory)


class Memories(Generic[M]):
    """By address. An object that is made again under the same name inherits nothing."""

    def __init__(self, cache: Cache, blank: Callable[[str], M]) -> None:
        self._cache = cache
        self._blank = blank
        self._memories: dict[Address, M] = {}

    def of(self, address: Address, uid: str) -> M:
        memory = self._memories.get(address)
        if not memory or memory.uid != uid:
            memory = self._memories[address] = self._blank(uid)
        return memory

    def forget(self, address: Address) -> None:
        self._memories.pop(address, None)

    def items(self) -> list[tuple[Address, M]]:
        """A copy, for any thread."""
        return list(self._memories.items())

    @contextmanager
    def noting_refusal(self, address: Address) -> Iterator[None]:
        """Around an object's writes. Once they pass it is looked at again, since its status still names the refusal."""
        memory = self._memories[address]
        try:
            yield
        except Refused as refused:
            memory.refusal = refused.problem
            raise
        if memory.refusal:
            memory.refusal = None
            self._cache.touch(address)

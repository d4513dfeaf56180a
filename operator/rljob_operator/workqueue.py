"""Objects that need a look. Each is in the queue once at most, and with one worker at most."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rljob_operator.cache import Address


class WorkQueue:
    """Urgent objects go first. One that is added while a worker has it is handed out again afterwards."""

    def __init__(self) -> None:
        self._urgent: dict[Address, None] = {}  # dicts, for their order
        self._normal: dict[Address, None] = {}
        self._taken: set[Address] = set()
        self._changed = threading.Condition()

    def add(self, address: Address, *, urgent: bool = False) -> None:
        with self._changed:
            (self._urgent if urgent else self._normal)[address] = None
            self._changed.notify()

    @contextmanager
    def take(self, timeout: float) -> Iterator[Address | None]:
        """None if there was nothing to take for `timeout` seconds."""
        with self._changed:
            if address := self._changed.wait_for(self._next, timeout):
                self._urgent.pop(address, None)
                self._normal.pop(address, None)
                self._taken.add(address)
        try:
            yield address
        finally:
            if address:
                with self._changed:
                    self._taken.discard(address)
                    self._changed.notify()

    def _next(self) -> Address | None:
        waiting = (address for queue in (self._urgent, self._normal) for address in queue)
        return next((address for address in waiting if address not in self._taken), None)

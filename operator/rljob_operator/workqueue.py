"""Jobs that need a look. Each is in the queue once at most, and with one worker at most."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rljob_operator.cache import Key


class WorkQueue:
    """Urgent keys go first. A key that is added while a worker has it is handed out again afterwards."""

    def __init__(self) -> None:
        self._urgent: dict[Key, None] = {}  # dicts, for their order
        self._normal: dict[Key, None] = {}
        self._taken: set[Key] = set()
        self._changed = threading.Condition()

    def add(self, key: Key, *, urgent: bool = False) -> None:
        with self._changed:
            (self._urgent if urgent else self._normal)[key] = None
            self._changed.notify()

    @contextmanager
    def take(self) -> Iterator[Key]:
        with self._changed:
            key = self._changed.wait_for(self._next)
            assert key
            self._urgent.pop(key, None)
            self._normal.pop(key, None)
            self._taken.add(key)
        try:
            yield key
        finally:
            with self._changed:
                self._taken.discard(key)
                self._changed.notify()

    def _next(self) -> Key | None:
        return next((key for queue in (self._urgent, self._normal) for key in queue if key not in self._taken), None)

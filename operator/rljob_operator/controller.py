"""Calling a reconciler for each object of its kind, whenever there is a reason to."""

import logging
import math
import threading
import time
from collections.abc import Callable
from typing import Protocol

from rljob_operator.api import ApiError, Refused
from rljob_operator.cache import Address, Cache
from rljob_operator.metrics import Meters
from rljob_operator.repeater import Repeater
from rljob_operator.workqueue import WorkQueue

log = logging.getLogger(__name__)
WORKERS = 4
TICK_SECONDS = 0.25
MAX_RETRY_SECONDS = 15


class Reconciler(Protocol):
    """What a controller needs to know of its kind."""

    kind: str

    def reconcile(self, address: Address) -> float:
        """Never for one address on two threads. The object may be gone. It returns the time to look again, or inf."""

    def is_urgent(self, cause: object) -> bool:
        """Whether a change to this value goes ahead of others."""


class Controller:
    """An object whose reconcile fails waits for a time that doubles, and holds up no other.

    It does nothing but on its `repeaters`, which whoever made it starts and stops.
    """

    def __init__(self, reconciler: Reconciler, cache: Cache, meters: Meters, may_act: Callable[[], bool]) -> None:
        self._may_act = may_act
        self._reconciler = reconciler
        self._cache = cache
        self._meters = meters
        self._queue = WorkQueue()
        self._errors: dict[Address, int] = {}  # in a row
        self._wake_at: dict[Address, float] = {}
        self._wake_lock = threading.Lock()
        self.repeaters = [
            Repeater(f"{reconciler.kind} timer", self._wake, TICK_SECONDS),
            *(Repeater(f"{reconciler.kind} worker {number}", self._work) for number in range(WORKERS)),
        ]
        cache.subscribe(reconciler.kind, self._changed)

    def _changed(self, address: Address, cause: object) -> None:
        self._queue.add(address, urgent=self._reconciler.is_urgent(cause))

    def _wake(self) -> None:
        now = time.time()
        with self._wake_lock:
            for address in [address for address, wake_at in self._wake_at.items() if wake_at <= now]:
                del self._wake_at[address]
                self._queue.add(address)

    def _work(self) -> None:
        # A decision on half a picture could start a second set of ranks.
        if not (self._cache.ready.is_set() and self._may_act()):
            time.sleep(TICK_SECONDS)
            return
        with self._queue.take(TICK_SECONDS) as address:
            if address:
                wake_at = self._reconcile(address)
                with self._wake_lock:
                    self._wake_at.pop(address, None)
                    if wake_at < math.inf:
                        self._wake_at[address] = wake_at

    def _reconcile(self, address: Address) -> float:
        errors = self._errors.pop(address, 0)
        try:
            with self._meters.reconciling.time():
                return self._reconciler.reconcile(address)
        except Exception as error:  # 409, 429, 5xx and our own faults alike
            self._errors[address] = errors + 1
            if not (isinstance(error, ApiError) and error.status in (404, 409)):
                self._meters.errors.inc()
                known = isinstance(error, ApiError | Refused)
                subject = {"rljob": f"{address.namespace}/{address.name}"}
                log.error("Reconciling failed: %s", error, exc_info=not known, extra=subject)
            return time.time() + min(MAX_RETRY_SECONDS, 0.1 * 2.0 ** min(errors, 10))

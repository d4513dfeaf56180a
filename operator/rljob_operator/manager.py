"""This module assembles the operator: one cache, a controller each for RLJobs and RLSweeps, and their threads."""

import logging
import time

from rljob_operator import kinds
from rljob_operator.api import Api, ApiError
from rljob_operator.cache import Cache
from rljob_operator.controller import Controller
from rljob_operator.decide.observed import UID, Settings
from rljob_operator.jobs import JobReconciler
from rljob_operator.lease import RENEW_SECONDS, Lease
from rljob_operator.metrics import OperatorMetrics
from rljob_operator.repeater import Repeater
from rljob_operator.sweeps import SweepReconciler

log = logging.getLogger(__name__)
TRADE_SECONDS = 0.1
STOP_SECONDS = 5  # At shutdown, running reconciles get this long to finish.


class Manager:
    """The Manager runs the operator's threads inside a `with` block, and acts only while it holds the Lease.

    The caller feeds watch events into `cache`.
    """

    def __init__(self, api: Api, settings: Settings, identity: str = "") -> None:
        self._api = api
        self._settings = settings
        self._lease = Lease(api, settings.lease, identity) if settings.lease else None
        self.cache = Cache(kinds.read)
        self.metrics = OperatorMetrics(self.cache, self._may_act)
        self._jobs = JobReconciler(api, self.cache, settings)
        self._repeaters = [
            Repeater("Listing", self._resync, settings.resync_seconds),
            Repeater("Polling", self._poll, settings.poll_seconds),
            Repeater("Trading sandboxes", self._trade, TRADE_SECONDS),
            *([Repeater("Renewing the Lease", self._lease.renew, RENEW_SECONDS)] if self._lease else []),
            *Controller(self._jobs, self.cache, self.metrics, self._may_act).repeaters,
            *Controller(SweepReconciler(api, self.cache), self.cache, self.metrics, self._may_act).repeaters,
        ]

    def __enter__(self) -> "Manager":
        for repeater in self._repeaters:
            repeater.start()
        return self

    def __exit__(self, *_: object) -> None:
        deadline = time.monotonic() + STOP_SECONDS
        for repeater in self._repeaters:
            repeater.stop()
        for repeater in self._repeaters:
            repeater.join(deadline - time.monotonic())
        self._jobs.close()
        # The Lease is not released after the deadline, because a worker may still be writing.
        if self._lease and time.monotonic() < deadline:
            self._lease.release()

    def stuck(self) -> list[str]:
        """Returns the names of the threads that hang. A single such thread can keep a job from freeing its GPUs."""
        return [repeater.name for repeater in self._repeaters if repeater.stuck]

    def _may_act(self) -> bool:
        return not self._lease or self._lease.is_held()

    def _poll(self) -> None:
        if self._may_act():
            self._jobs.poll()

    def _trade(self) -> None:
        if self._may_act() and self.cache.ready.is_set():
            self._jobs.trade()

    def _resync(self) -> None:
        self.cache.age()
        for kind in kinds.watched_kinds(self._settings):
            for namespace in self._settings.namespaces or [""]:
                try:
                    self._list(kind, namespace)
                except ApiError as error:
                    if (kind, error.status) != ("RLSweep", 404):
                        raise
                    log.warning("RLSweep has no CRD here. For sweeps, apply crds/ and restart the operator.")
        self.cache.ready.set()

    def _list(self, kind: str, namespace: str) -> None:
        selector = {} if kind in kinds.SHARED_KINDS else {"labelSelector": UID}
        listed = set()
        version = 0
        for page in self._api.pages(kind, namespace, **selector):
            version = int(page["metadata"]["resourceVersion"])
            for body in page["items"]:
                listed.add(body["metadata"]["uid"])
                self.cache.put(kind, body)
        self.cache.prune(kind, namespace, listed, version)

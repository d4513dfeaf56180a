"""The operator's own metrics, and the last values of jobs whose trainer is not there to serve them."""

import time
from collections import Counter as Tally
from collections.abc import Callable, Iterator
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

from rljob_api import RLJob
from rljob_api.series import Gauge, families, gauges
from rljob_api.status import Phase
from rljob_operator.cache import Cache
from rljob_operator.decide.observed import Pod
from rljob_operator.kinds import as_parent


class Meters:
    """A Prometheus collector that reads the cache. A standby has no series of jobs, or sums would double."""

    def __init__(self, cache: Cache, is_active: Callable[[], bool]) -> None:
        self._is_active = is_active
        self._cache = cache
        self.registry = CollectorRegistry()
        self.reconciling = Histogram(
            "rljob_operator_reconcile_seconds", "Time to reconcile one job.", registry=self.registry
        )
        self.errors = Counter("rljob_operator_reconcile_errors", "Reconciles that failed.", registry=self.registry)
        self._gpu_seconds: dict[str, float] = {}
        self._counted = time.monotonic()
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def count_gpu_time(self) -> None:
        since = self._counted
        self._counted = time.monotonic()
        before = self._gpu_seconds
        elapsed = self._counted - since
        self._gpu_seconds = {
            job.metadata.uid: before.get(job.metadata.uid, 0) + elapsed * self._gpus(job)
            for job in self._cache.values("RLJob", RLJob)
        }

    def collect(self) -> Iterator[Any]:
        if not self._is_active():
            return
        jobs = self._cache.values("RLJob", RLJob)
        phases = Tally(job.status.phase or "Pending" for job in jobs)
        yield from families(("rljob_operator_jobs", {"phase": phase}, phases[phase]) for phase in get_args(Phase))
        yield from families(
            (name, _labels(job) | labels, value) for job in jobs for name, labels, value in self._gauges(job)
        )
        yield from families(
            (
                (f"rljob_operator_{name}_total", _labels(job), value)
                for job in jobs
                for name, value in (
                    ("gpu_seconds", self._gpu_seconds.get(job.metadata.uid, 0)),
                    ("attempt_failures", job.status.failures or 0),
                )
            ),
            "counter",
        )

    def _gpus(self, job: RLJob) -> int:
        pods = self._cache.members(as_parent(job.metadata), Pod)
        return sum(pod.gpus for pod in pods if pod.scheduled_at is not None and not pod.ended)

    def _gauges(self, job: RLJob) -> Iterator[Gauge]:
        status = job.status
        yield "rljob_operator_gpus", {"phase": status.phase or "Pending"}, self._gpus(job)
        if status.phase != "Running" and status.step is not None:
            # The trainer's own words become names of series only if they are fit to be.
            last = {
                section: {k: v for k, v in values.items() if k.isascii() and k.partition("/")[0].isidentifier()}
                for section, values in (status.metrics or {}).items()
                if section in ("train", "rollout")
            }
            yield from gauges(job.spec, status.step, last, status.validation.metrics if status.validation else {})


def _labels(job: RLJob) -> dict[str, str]:
    return {"namespace": job.metadata.namespace, "rljob": job.metadata.name}

"""This module serves the operator's own metrics, and the last metrics of jobs that have no trainer to serve them."""

from collections import Counter as Tally
from collections.abc import Callable, Iterator
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

from rljob_api import RLJob, RLSweep
from rljob_api.series import Gauge, families, gauges
from rljob_api.spending import Budget
from rljob_api.status import Phase
from rljob_api.sweep import TrialState
from rljob_api.trials import in_words
from rljob_operator.cache import Cache
from rljob_operator.decide.observed import Pod
from rljob_operator.kinds import as_parent


class OperatorMetrics:
    """Collects the operator's Prometheus metrics from the cache.

    A standby operator serves no series about jobs, because sums over all operators would count each job twice.
    """

    def __init__(self, cache: Cache, is_active: Callable[[], bool]) -> None:
        self._is_active = is_active
        self._cache = cache
        self.registry = CollectorRegistry()
        self.reconciling = Histogram(
            "rljob_operator_reconcile_seconds", "Time to reconcile one job.", registry=self.registry
        )
        self.errors = Counter("rljob_operator_reconcile_errors", "Reconciles that failed.", registry=self.registry)
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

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
                    ("gpu_seconds", job.status.gpu_seconds or 0),
                    ("attempt_failures", job.status.failures or 0),
                )
            ),
            "counter",
        )
        yield from families(
            (name, {"namespace": sweep.metadata.namespace, "rlsweep": sweep.metadata.name} | labels, value)
            for sweep in self._cache.values("RLSweep", RLSweep)
            for name, labels, value in _sweep_gauges(sweep)
        )

    def _gpus(self, job: RLJob) -> int:
        pods = self._cache.members(as_parent(job.metadata), Pod)
        return sum(pod.gpus for pod in pods if pod.scheduled_at is not None and not pod.ended)

    def _gauges(self, job: RLJob) -> Iterator[Gauge]:
        status = job.status
        yield "rljob_operator_gpus", {"phase": status.phase or "Pending"}, self._gpus(job)
        yield "rljob_operator_generation_replicas", {}, status.generation_replicas or 0
        yield from _costs("rljob_operator", status.idle_share, job.spec.budget)
        if forecast := status.forecast:
            ends = {
                "low": (forecast.steps_low, forecast.gpu_hours_low),
                "high": (forecast.steps_high, forecast.gpu_hours_high),
            }
            for end, (steps, gpu_hours) in ends.items():
                yield "rljob_operator_forecast_steps", {"end": end}, steps
                if gpu_hours is not None:
                    yield "rljob_operator_forecast_gpu_hours", {"end": end}, gpu_hours
        if status.phase != "Running" and status.step is not None:
            # These metric names come from the trainer's report, so only the valid Prometheus names among them become
            # series.
            last = {
                section: {k: v for k, v in values.items() if k.isascii() and k.partition("/")[0].isidentifier()}
                for section, values in (status.metrics or {}).items()
                if section in ("train", "rollout")
            }
            yield from gauges(job.spec, status.step, last, status.validation.metrics if status.validation else {})


def _labels(job: RLJob) -> dict[str, str]:
    return {"namespace": job.metadata.namespace, "rljob": job.metadata.name}


def _costs(prefix: str, idle_share: float | None, budget: Budget | None) -> Iterator[Gauge]:
    yield f"{prefix}_idle_share", {}, idle_share or 0
    if budget:
        yield f"{prefix}_budget_gpu_seconds", {}, budget.gpu_seconds


def _sweep_gauges(sweep: RLSweep) -> Iterator[Gauge]:
    status = sweep.status
    stop = sweep.spec.template.stop
    states = Tally(trial.state for trial in status.trials or [])
    yield from (("rljob_sweep_trials", {"state": state}, states[state]) for state in get_args(TrialState))
    yield "rljob_sweep_gpu_seconds", {}, status.gpu_seconds or 0
    yield from _costs("rljob_sweep", status.idle_share, sweep.spec.budget)
    if stop and stop.threshold is not None:
        yield "rljob_sweep_threshold", {}, stop.threshold
    if status.best:
        yield "rljob_sweep_best_value", {}, status.best.value
    for trial in status.trials or []:
        labels = {"trial": trial.name, "parameters": in_words(trial.parameters)}
        yield "rljob_sweep_trial_step", labels, trial.step
        yield "rljob_sweep_trial_gpu_seconds", labels, trial.gpu_seconds
        if trial.value is not None:
            yield "rljob_sweep_trial_value", labels, trial.value

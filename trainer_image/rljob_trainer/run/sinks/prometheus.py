"""Serves a pod's /health. The leader also serves the metrics at /metrics, and /progress for the operator."""

import json
import socket
import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import Metric

from rljob_api.series import Gauge, families, gauges
from rljob_trainer.base.sandbox_usage import SandboxUsage
from rljob_trainer.base.stats import Histogram, Mean, Stats, Total
from rljob_trainer.base.types import StepRecord
from rljob_trainer.run.state import RunState

# Prometheus's rate() takes a decrease for a restart, so only values that are never negative can have a running total.
TOKEN_TOTALS = (
    "probs_ratio",
    "probs_ratio_clamped",
    "clip_fraction",
    "token_mult_prob_error",
    "js_divergence_error",
    "sampling_importance_ratio",
    "approx_entropy",
    "entropy",
)
KL_TOTALS = ("gen_kl_error", "policy_kl_error")  # The k1 estimator can make the KL metrics negative.


class MetricsServer:
    """Serves metrics over HTTP. The server also receives each step's record, and keeps the running totals."""

    def __init__(
        self, name: str, run_state: RunState | None, address: str, port: int, usage: Callable[[], SandboxUsage | None]
    ) -> None:
        self._usage = usage
        self._labels = {"rljob": name}
        self._run_state = run_state
        self._running = Stats()
        metrics_server = self

        class Server(ThreadingHTTPServer):
            address_family = socket.AF_INET6 if ":" in address else socket.AF_INET

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                route = self.path.partition("?")[0]
                if route == "/metrics":
                    kind = "text/plain; version=0.0.4; charset=utf-8"
                    body = generate_latest(metrics_server)
                elif route == "/health":
                    kind = "text/plain"
                    body = b"ok"
                elif route == "/progress" and run_state:
                    kind = "application/json"
                    body = json.dumps(run_state.serve().to_json()).encode()
                else:
                    return self.send_error(404)
                self.send_response(200)
                self.send_header("Content-Type", kind)
                self.end_headers()
                self.wfile.write(body)
                return None

            def log_message(self, *_: object) -> None:
                pass

        self._server = Server((address, port), Handler)
        threading.Thread(target=self._server.serve_forever, args=(0.05,), name="metrics", daemon=True).start()

    def emit(self, record: StepRecord) -> None:
        stages = {f"stage/{stage}": Total(seconds) for stage, seconds in record.timing.items() if stage != "total"}
        self._running += (record.train + record.rollout) | stages

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def collect(self) -> Iterator[Metric]:
        run_state = self._run_state
        running = self._running
        if not run_state:
            return
        record = run_state.record
        validation = max(run_state.validations.items(), default=(0, {}))[1]
        last = record.summaries() if record else {}
        current = gauges(run_state.spec, record.step if record else None, last, validation)
        yield from families((name, self._labels | labels, value) for name, labels, value in current)
        yield from families(self._counters(running.summary()), "counter")
        signed = run_state.spec.algorithm.has_signed_kl(run_state.spec.algorithm_settings)
        for name in TOKEN_TOTALS if signed else TOKEN_TOTALS + KL_TOTALS:
            if isinstance(mean := running.entries.get(name), Mean):
                yield self._distribution(f"rljob_token_{name}", "summary", mean.total, mean.count)
        for name, histogram in running.histograms().items():
            yield self._histogram(name, histogram)
        if run_state.spec.sandboxes and (usage := self._usage()):
            yield from self._of_sandboxes(usage)

    def _of_sandboxes(self, usage: SandboxUsage) -> Iterator[Metric]:
        labels = self._labels
        yield from families(
            [("rljob_sandboxes_in_use", labels, usage.in_use), ("rljob_sandboxes_awaited", labels, usage.waiting)]
        )
        failures = usage.failures.items()
        yield from families(
            (("rljob_sandbox_failures_total", labels | {"cause": cause}, count) for cause, count in failures), "counter"
        )
        yield self._histogram("sandbox_wait_seconds", usage.waits)

    def _histogram(self, name: str, histogram: Histogram) -> Metric:
        metric = self._distribution(f"rljob_{name}", "histogram", histogram.total, sum(histogram.counts))
        for bound, count in zip([*map(float, histogram.bounds), "+Inf"], accumulate(histogram.counts), strict=True):
            metric.add_sample(f"rljob_{name}_bucket", self._labels | {"le": str(bound)}, count)
        return metric

    def _counters(self, totals: dict[str, float]) -> Iterator[Gauge]:
        yield "rljob_trained_tokens_total", self._labels, totals.get("tokens", 0)
        for name, value in totals.items():
            family, _, member = name.partition("/")
            if family == "tokens_by_worker":
                yield "rljob_generated_tokens_total", self._labels | {"worker": member}, value
            elif family == "stage":
                yield "rljob_stage_seconds_total", self._labels | {"stage": member}, value

    def _distribution(self, name: str, kind: str, total: float, count: int) -> Metric:
        metric = Metric(name, f"{name.removeprefix('rljob_')} over all that this attempt has trained on.", kind)
        metric.add_sample(f"{name}_sum", self._labels, total)
        metric.add_sample(f"{name}_count", self._labels, count)
        return metric

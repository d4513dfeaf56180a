"""Implements the command of a trainer pod, which runs one rank in this process, or several ranks under torchrun."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading

from rljob_api import InputError, Report, pod
from rljob_api.errors import Interrupted
from rljob_api.stop_rule import SUSPENDED_AT_STEP, has_result
from rljob_trainer.base.cpus import with_thread_limits
from rljob_trainer.base.pod_context import PodContext
from rljob_trainer.base.processes import allow_many_connections, die_with_parent
from rljob_trainer.base.reporting import leave_report, read_report, start_logging
from rljob_trainer.storage.compile_cache import CompileCache
from rljob_trainer.storage.logs import shipping_logs

log = logging.getLogger("rljob_trainer")
# The timeout is so long that the pod's grace period, and not torchrun, limits the last save.
SHUTDOWN_SECONDS = 7 * 86400


def launch(pod_context: PodContext, pods: int, ranks_per_pod: int) -> tuple[Report, list[int]]:
    """Runs the ranks, and returns their report and any stop signals. A late signal does not alter the report."""
    start_logging(pod_context)
    allow_many_connections()
    if ranks_per_pod == 1:
        from rljob_trainer.trainer.rank import Rank

        rank = Rank(pod_context, int(pod_context.variables.get(pod.POD_INDEX, 0)), pods, 1)
        return rank.run(), rank.signals
    status, signals = _torchrun(pod_context, pods, ranks_per_pod)
    report = read_report(pod_context)
    # After a signal, torchrun's exit status names the signal, even if the ranks have ended cleanly.
    if report and (report.message or signals or not status):
        return report, signals
    if signals:
        report = Report(reason=Interrupted.reason, message="The trainer was asked to stop, and has saved nothing new.")
    else:
        report = Report(reason="Error", message=f"A rank ended without a word, and torchrun with status {status}.")
    leave_report(pod_context, report, leader=True)
    return report, signals


def exit_status(report: Report) -> int:
    """Returns the trainer's exit status for a report. The operator or `rljob run` judges a missed threshold."""
    if has_result(report) or report.reason == SUSPENDED_AT_STEP:
        return 0
    return InputError.exit_status if report.reason == InputError.reason else 1


def _torchrun(pod_context: PodContext, pods: int, ranks: int) -> tuple[int, list[int]]:
    """Runs this pod's ranks under torchrun, and returns torchrun's exit status and the stop signals received.

    torchrun only watches this pod's processes. The ranks meet at the leader, and the operator does the retrying.
    """
    variables = with_thread_limits(pod_context.variables, ranks) | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "rljob_trainer.trainer.torchrun"]
        command += [f"--nproc-per-node={ranks}", "--max-restarts=0"]
        command += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={scratch}/store"]
        command += ["--local-addr=127.0.0.1", f"--log-dir={scratch}", f"--shutdown-timeout={SHUTDOWN_SECONDS}"]
        command += ["-m", "rljob_trainer.trainer.rank", str(pods)]
        with subprocess.Popen(command, env=variables, preexec_fn=die_with_parent, start_new_session=True) as torchrun:
            signals: list[int] = []

            def stop(signum: int, _: object) -> None:
                signals.append(signum)
                torchrun.terminate()

            before = {signum: signal.signal(signum, stop) for signum in (signal.SIGTERM, signal.SIGINT)}
            try:
                return torchrun.wait(), signals
            finally:
                for signum, handler in before.items():
                    signal.signal(signum, handler)


def main() -> None:
    # As a container's first process, this process has no default action for SIGTERM.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(128 + signal.SIGTERM))
    pod_context = PodContext(os.environ)
    spec = pod_context.job().spec
    # The thread limits must be set before torch is imported.
    os.environ.update(with_thread_limits(os.environ, spec.trainer.ranks_per_pod))
    if cache := CompileCache.open(os.environ, "trainer", spec.model):
        threading.Thread(target=cache.keep_saving, name="compile-cache", daemon=True).start()
    with shipping_logs(pod_context.output):
        report, _ = launch(pod_context, spec.trainer.replicas, spec.trainer.ranks_per_pod)
        has_failed = exit_status(report) and report.reason != Interrupted.reason
        log.log(logging.ERROR if has_failed else logging.INFO, "%s", report.message or report.reason)
    if cache:
        cache.save()
    os._exit(exit_status(report))  # The pod holds GPUs until it ends, so the process waits for no thread.

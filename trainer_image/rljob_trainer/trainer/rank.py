"""Runs one rank of a job, which starts up, runs the training loop, and reports how it ended."""

import logging
import math
import os
import signal
import sys
import threading
from contextlib import ExitStack, closing

import torch
import transformers
from torch._dynamo.exc import TorchDynamoException

from rljob_api import Report, pod
from rljob_api.base import Json
from rljob_api.buckets import with_addresses
from rljob_api.errors import BucketUnavailable, Interrupted, JobError, NoProgress, OutOfMemory
from rljob_api.redact import redact
from rljob_api.stop_rule import goal_of
from rljob_trainer.base.disk import out_of_space
from rljob_trainer.base.pins import pinned
from rljob_trainer.base.pod_context import PodContext
from rljob_trainer.base.processes import die_with_parent
from rljob_trainer.base.reporting import leave_report, start_logging
from rljob_trainer.base.watchdog import Watchdog
from rljob_trainer.learner.hardware import as_out_of_memory
from rljob_trainer.learner.model.loading import refuse_untrainable
from rljob_trainer.learner.world import Collective, join
from rljob_trainer.model_files.pinning import pins_for
from rljob_trainer.run.state import RunState
from rljob_trainer.storage.bucket import Refused
from rljob_trainer.storage.commits import Superseded
from rljob_trainer.storage.opening import store_at
from rljob_trainer.storage.store import Store
from rljob_trainer.text.renderer import Renderer
from rljob_trainer.trainer.conclusion import Conclusion
from rljob_trainer.trainer.context import Context
from rljob_trainer.trainer.loop import train
from rljob_trainer.trainer.opening import OpenRun, fetch_models, open_run, pull_on_other_pods
from rljob_trainer.trainer.orchestrator_client import OrchestratorClient
from rljob_trainer.trainer.save_timer import Notice
from rljob_trainer.trainer.startup import start

log = logging.getLogger("rljob_trainer")
STALL_GRACE_SECONDS = 30  # A stalled step has this long to notice that it must stop, and to begin saving.


class Rank:
    """Runs one rank. `run` turns every Exception into a Report, which it returns and writes to the report file."""

    def __init__(self, pod_context: PodContext, rank: int, size: int, ranks_per_pod: int) -> None:
        self._pod_context = pod_context
        self._job = pod_context.job()
        self._spec = pod_context.locate(self._job.spec)
        self._rank = rank
        self._size = size
        self._ranks_per_pod = ranks_per_pod
        self._exits = ExitStack()
        self._stopping = threading.Event()
        self._notice = Notice(float(pod_context.variables.get(pod.GRACE, math.inf)))
        self._open_run: OpenRun | None = None  # Only the leader opens the run.
        self._watchdog = Watchdog(self._spec.trainer.step_timeout_seconds, self._on_timeout)
        self._run_state = RunState(self._spec)
        self._conclusion: Conclusion | None = None  # The conclusion is set once the run's result is recorded.
        self._stall: str | None = None  # The watchdog's message is stored here once the watchdog has fired.
        # Every stop signal is listed, even a signal that came too late to change the report.
        self.signals: list[int] = []

    def run(self) -> Collective[Report]:
        with closing(self._watchdog), self._exits:
            try:
                return self._report(self._train())
            except Exception as error:
                return self._fail(self._explain(error))
            finally:
                # The conclusion holds the model, whose memory the next job in this process needs.
                self._conclusion = None

    def _train(self) -> Collective[str]:
        context = self._join()
        started = start(context, self._job, self._run_state, self._open_run)
        # Signals are caught only from here on, because there was nothing to save during start-up.
        self._catch_signals()
        context.stopwatch.lap()
        reason = train(context, started.algorithm, started.recorder, started.budget, started.record)
        conclusion = Conclusion(context, started.algorithm, started.recorder)
        conclusion.record(reason)
        self._conclusion = conclusion
        conclusion.test()
        return reason

    def _fail(self, failure: JobError) -> Report:
        """Reports a failure. Once the result is recorded, a failed test only adds a warning to that result."""
        if not self._conclusion or isinstance(failure, Interrupted | BucketUnavailable | Superseded):
            return self._report(failure.reason, str(failure))
        self._conclusion.give_up_test(str(failure))
        return self._report(str(self._run_state.ending))

    def _join(self) -> Collective[Context]:
        pod_context = self._pod_context
        spec = self._spec
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()

        self._watchdog.expect("meeting the other ranks")
        leader = pod_context.variables.get(pod.LEADER, "")
        world = join(self._rank, self._size, self._ranks_per_pod, spec.trainer.gpus, leader, pod_context.address)
        orchestrator = self._exits.enter_context(closing(OrchestratorClient(world, self._stopping)))

        self._watchdog.expect("opening the run folder, and copying the models of earlier jobs")
        store = store_at(pod_context.output)
        store.write_as(world.on_leader(lambda: self._open(store)))
        pull_on_other_pods(store, world)
        self._watchdog.expect("loading the tokenizer")
        pins = world.on_leader(lambda: self._pin_models(store))
        spec = pinned(spec, pins)
        # The leader's check also downloads the tokenizer, once for all ranks that share a cache.
        world.on_leader(lambda: refuse_untrainable(spec.model, reward_model=spec.algorithm.trains_reward_model))
        parts = (
            Renderer(spec.model, spec.data.max_image_pixels),
            orchestrator,
            self._watchdog,
            self._stopping,
            self._notice,
            self._exits,
        )
        return Context(spec, pins, pod_context, world, store, *parts)

    def _open(self, store: Store) -> str:
        """Opens the run on the leader, and returns the token with which the other ranks write."""
        self._open_run = open_run(store, self._pod_context, self._spec, self._exits)
        self._run_state.events.open(store.path)
        fetch_models(store, self._open_run.resumed, self._pod_context)
        return self._open_run.token

    def _pin_models(self, store: Store) -> Json:
        assert self._open_run
        return pins_for(self._spec, (self._open_run.resumed or store).path)

    def _catch_signals(self) -> None:
        def stop(signum: int, _: object) -> None:
            if self._stopping.is_set() and signum == signal.SIGINT:
                raise KeyboardInterrupt
            self.signals.append(signum)
            self._notice.begin()
            self._stopping.set()

        for signum in (signal.SIGTERM, signal.SIGINT):
            self._exits.callback(signal.signal, signum, signal.signal(signum, stop))

    def _on_timeout(self, message: str) -> None:
        """Handles a stall. A rank that trains is first asked to stop, so that it can save if it is only waiting."""
        log.error(message)
        if self._run_state.record and not self._stall:
            self._stall = message
            self._watchdog.expect("stopping", within=STALL_GRACE_SECONDS)
            self._stopping.set()
        else:
            self._fail(NoProgress(self._stall or message))
            os._exit(0 if self._conclusion else NoProgress.exit_status)

    def _explain(self, error: Exception) -> JobError:
        if isinstance(error, Interrupted) and self._stall:
            return NoProgress(self._stall)
        if isinstance(error, Interrupted) and self._conclusion:
            return Interrupted("The trainer was asked to stop. Its result is recorded, and a resume runs the test.")
        if isinstance(error, Refused) and pod.HAS_SAVED in self._pod_context.variables:
            return JobError(str(error))  # These credentials have worked, and may be in the middle of their renewal.
        if isinstance(error, JobError):
            return error
        if full := out_of_space(error, self._pod_context.output):
            return full
        log.exception("The trainer failed.")
        if isinstance(error, torch.OutOfMemoryError):
            return as_out_of_memory(error)
        if isinstance(error, TorchDynamoException):
            advice = "Set trainer.compile to never, or use an image that has a C and C++ compiler."
            return JobError(f"torch.compile failed. {advice} {' '.join(str(error).split()):.600}")
        return JobError(f"{type(error).__name__}: {error}")

    def _report(self, reason: str, message: str | None = None) -> Report:
        is_leader = self._rank == 0
        report = self._run_state.closing_report() if is_leader else Report()
        report = report.replace(reason=reason, message=message and with_addresses(redact(message)))
        left = leave_report(self._pod_context, report, leader=is_leader, watched=goal_of(self._run_state.spec).metric)
        self._run_state.events.add("ending", left.step, reason=left.reason, message=left.message)
        return report


def main(pods: str) -> Collective[None]:
    """Runs one rank in a process that torchrun has started."""
    die_with_parent()
    pod_context = PodContext(os.environ)
    ranks_per_pod = int(pod_context["LOCAL_WORLD_SIZE"])
    rank = int(pod_context.variables.get(pod.POD_INDEX, 0)) * ranks_per_pod + int(pod_context["LOCAL_RANK"])
    start_logging(pod_context, quiet=rank > 0)
    report = Rank(pod_context, rank, int(pods) * ranks_per_pod, ranks_per_pod).run()
    sys.stderr.flush()
    # If all ranks agreed on how the job ended, each exits with 0. Otherwise torchrun would kill the leader before it
    # has reported. os._exit skips the teardown of the process groups, which can wait forever for a rank that has gone.
    os._exit(1 if report.reason in (JobError.reason, OutOfMemory.reason) else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])

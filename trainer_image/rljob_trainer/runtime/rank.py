"""One rank of a job: sets everything up, runs the loop, and reports how it ended."""

import logging
import math
import os
import signal
import sys
import threading
from contextlib import ExitStack, closing
from pathlib import Path

import torch
import transformers
from torch._dynamo.exc import TorchDynamoException

from rljob_api import Report, pod
from rljob_api.errors import JobError, OutOfMemory
from rljob_api.redact import redact
from rljob_trainer.algorithms.grpo import PolicyTask
from rljob_trainer.algorithms.reward_model import PreferenceTask
from rljob_trainer.algorithms.task import Context, Task
from rljob_trainer.loop import Loop
from rljob_trainer.metrics.sinks import trackers
from rljob_trainer.metrics.sinks.console import Console
from rljob_trainer.metrics.sinks.journal import Journal
from rljob_trainer.metrics.sinks.prometheus import Endpoint
from rljob_trainer.metrics.sinks.sink import Sink
from rljob_trainer.rendering.renderer import Renderer
from rljob_trainer.runs.checkpoints import Checkpoints, State
from rljob_trainer.runs.disk import out_of_space, write_json
from rljob_trainer.runs.folder import RunFolder
from rljob_trainer.runs.state import RunState, finite
from rljob_trainer.runtime.outcome import leave_report, start_logging
from rljob_trainer.runtime.pod_context import PodContext
from rljob_trainer.runtime.processes import die_with_parent
from rljob_trainer.runtime.watchdog import Watchdog
from rljob_trainer.runtime.world import join
from rljob_trainer.types import StepRecord

log = logging.getLogger("rljob_trainer")


class Rank:
    def __init__(self, pod_context: PodContext, rank: int, size: int, ranks_per_pod: int) -> None:
        self._pod_context = pod_context
        self._job = pod_context.job()
        self._rank = rank
        self._size = size
        self._ranks_per_pod = ranks_per_pod
        self._exits = ExitStack()
        self._run_state: RunState | None = None

    def run(self) -> Report:
        with self._exits:
            try:
                return self._report(self._train())
            except JobError as error:
                return self._report(error.reason, str(error))
            except Exception as error:
                full = out_of_space(error, self._pod_context.output)
                if not full:
                    log.exception("The trainer failed.")
                if isinstance(error, torch.OutOfMemoryError):
                    advice = "No smaller micro-batch can help here: `rljob plan` says what fits."
                    return self._report(OutOfMemory.reason, f"Out of GPU memory. {advice} {error!s:.300}")
                if isinstance(error, TorchDynamoException) and not full:
                    cause = " ".join(str(error).split())
                    advice = "Set trainer.compile to never, or use an image that has a C and C++ compiler."
                    return self._report(JobError.reason, f"torch.compile failed. {advice} {cause:.600}")
                return self._report(JobError.reason, str(full or f"{type(error).__name__}: {error}"))

    def _train(self) -> str:
        pod_context = self._pod_context
        exits = self._exits
        spec = pod_context.locate(self._job.spec)
        watchdog = exits.enter_context(closing(Watchdog(spec.trainer.step_timeout_seconds, self._give_up)))
        leader = pod_context.variables.get(pod.LEADER, "")
        world = join(self._rank, self._size, self._ranks_per_pod, spec.trainer.gpus, leader, pod_context.address)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()

        context = Context(spec, pod_context, world, Renderer(spec.model))
        task: Task = exits.enter_context(closing(PolicyTask(context) if spec.grpo else PreferenceTask(context)))
        memory_limit = float(pod_context.variables.get(pod.MEMORY_LIMIT, math.inf))
        checkpoints = Checkpoints(pod_context.output, world, context.renderer, memory_limit)
        run_state = RunState(spec, checkpoints.steps, context.warnings)
        resumed = world.on_leader(lambda: self._open_folder(task, checkpoints))
        exits.callback(checkpoints.close)  # every way out waits for a write under way, and only then unlocks
        state = resumed or State(StepRecord(0), {}, None)
        run_state.validations = state.validations
        self._run_state = run_state if world.is_leader else None

        task.start(state.task)
        run_state.plan = task.models.plan.summary()
        if resumed:
            checkpoints.load(state.record.step, task.models.learner)
            log.info("Resumed at step %d.", state.record.step)
        sinks = self._open_sinks(run_state, state.record.step) if world.is_leader else []
        if (port := pod_context.variables.get(pod.PORT)) and self._rank % self._ranks_per_pod == 0:
            endpoint = Endpoint(self._job.metadata.name, self._run_state, pod_context.address, int(port))
            sinks.append(exits.enter_context(closing(endpoint)))
        self._catch_signals(context.stopping)  # until now there was nothing to save
        context.clock.lap()
        reason = Loop(context, task, checkpoints, run_state, sinks, watchdog).run(state.record)
        world.on_leader(lambda: _write_result(self._folder.result, run_state, reason))
        return reason

    def _open_folder(self, task: Task, checkpoints: Checkpoints) -> State | None:
        checksum = task.check_inputs()
        self._folder = self._exits.enter_context(closing(RunFolder(self._pod_context.output)))
        self._folder.claim(self._job.metadata.name, self._job.spec, checksum)
        return checkpoints.latest()

    def _open_sinks(self, run_state: RunState, step: int) -> list[Sink]:
        pod_context = self._pod_context
        name = self._job.metadata.name
        spec = run_state.spec
        self._folder.result.unlink(missing_ok=True)
        sinks: list[Sink] = [Journal(pod_context.output, step), Console(name, step, spec.max_steps)]
        if spec.logging.tensorboard:
            sinks.append(trackers.tensorboard(pod_context.output, step))
        if spec.logging.wandb:
            sinks.append(trackers.wandb(pod_context.output, name, spec.logging.wandb))
        return [self._exits.enter_context(closing(sink)) for sink in sinks]

    def _catch_signals(self, stopping: threading.Event) -> None:
        def stop(signum: int, _: object) -> None:
            if stopping.is_set() and signum == signal.SIGINT:
                raise KeyboardInterrupt
            stopping.set()

        for signum in (signal.SIGTERM, signal.SIGINT):
            self._exits.callback(signal.signal, signum, signal.signal(signum, stop))

    def _report(self, reason: str, message: str | None = None) -> Report:
        message = message and redact(message)
        report = (
            self._run_state.closing_report(reason, message)
            if self._run_state
            else Report(reason=reason, message=message)
        )
        leave_report(self._pod_context, report, leader=self._rank == 0)
        return report

    def _give_up(self, message: str) -> None:
        log.error(message)
        self._report("NoProgress", message)
        os._exit(1)


def _write_result(path: Path, run_state: RunState, reason: str) -> None:
    report = run_state.report()
    result = {"reason": reason, "step": report.step, "checkpoint": report.checkpoint}
    result |= {"validation": finite(run_state.record.validation) if run_state.record else {}}  # type: ignore[dict-item]
    write_json(path, result | {key: value for key, value in report.to_json().items() if key in ("best", "warnings")})


if __name__ == "__main__":  # under torchrun
    die_with_parent()
    process = PodContext(os.environ)
    local = int(process["LOCAL_RANK"])
    per_pod = int(process["LOCAL_WORLD_SIZE"])
    number = int(process.variables.get(pod.POD_INDEX, 0)) * per_pod + local
    pods = int(sys.argv[1])
    start_logging(process, quiet=number > 0)
    ending = Rank(process, number, pods * per_pod, per_pod).run()
    sys.stderr.flush()
    # An ending that all ranks agreed on is no crash: torchrun would kill the leader before it has reported.
    # And tearing down a process group can wait for ever on a rank that has gone.
    os._exit(1 if ending.reason in (JobError.reason, OutOfMemory.reason) else 0)

"""Defines the interface through which the ranks use the orchestrator.

Only the leader talks to the orchestrator. A collective method gives every rank the same result or the same JobError,
and a method that returns a batch gives each rank only its own part of the batch.
"""

from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any, TypeVar

from rljob_api import RLJob, Spec
from rljob_api.base import Json
from rljob_api.errors import Interrupted, JobError
from rljob_api.inputs import Split
from rljob_api.stop_rule import Goal
from rljob_trainer.base.actors import Actor, Attribute, Call, Handle, ProcessActor, ThreadActor
from rljob_trainer.base.pod_context import PodContext
from rljob_trainer.base.sandbox_usage import SandboxUsage
from rljob_trainer.base.stats import Stats
from rljob_trainer.base.types import RankBatch
from rljob_trainer.batching.packing import Packer
from rljob_trainer.data.datasets import Datasets
from rljob_trainer.inference.engine import Engine
from rljob_trainer.inference.teacher import TeacherClient
from rljob_trainer.inference.weight_receiver import Tied
from rljob_trainer.learner.world import Collective, World
from rljob_trainer.orchestrator.evaluation.validator import Evaluation, Validator
from rljob_trainer.orchestrator.main import Orchestrator, Transport, main
from rljob_trainer.orchestrator.offline import OfflineSource
from rljob_trainer.orchestrator.preflight.checks import Preflight
from rljob_trainer.orchestrator.rollouts.source import RolloutSource, RolloutState, StepReport
from rljob_trainer.run.stopping.early_end import Bar

R = TypeVar("R")
# The ranks call a Meanwhile function again and again while they wait for a long call.
Meanwhile = Callable[[], Collective[None]]
POLL_SECONDS = 0.2
USAGE_SECONDS = 2
STATE_SECONDS = 60  # The orchestrator has this long to hand over its finished groups for a checkpoint.


def start_actor(job: RLJob, spec: Spec, pod_context: PodContext, code: Path) -> Actor[Orchestrator]:
    """Starts the orchestrator as a process or as a thread.

    With vLLM the orchestrator is a process, so that parsing replies never competes with launching kernels. Without
    vLLM the orchestrator is a thread, because the embedded engine works on the leader's own tensors.
    """
    if not spec.uses_vllm:
        return ThreadActor(partial(Orchestrator, job, spec, pod_context, code), "orchestrator")
    build = partial(main, job, spec, PodContext(dict(pod_context.variables)), code)
    # A model's own code may import torch.
    return ProcessActor(build, "The orchestrator", hide_torch=not spec.model.trust_remote_code)


class OrchestratorClient(Handle[Orchestrator]):
    def __init__(self, world: World, stopping: Event) -> None:
        self._world = world
        self._stopping = stopping
        self._actor: Actor[Orchestrator] | None = None
        self._datasets: Handle[Datasets] = Attribute(self, "datasets")
        self._offline: Handle[OfflineSource] = Attribute(self, "offline")
        self._rollouts: Handle[RolloutSource] = Attribute(self, "rollouts")
        self._validator: Handle[Validator] = Attribute(self, "validator")
        # The types of the next two handles depend on how the engine was started. The engine's driver knows the types.
        self.engine: Handle[Any] = Attribute(self, "engine")
        self.weight_receiver: Handle[Any] = Attribute(self, "weight_receiver")

    # The methods below start and end the orchestrator and its parts.

    def start(self, job: RLJob, spec: Spec, pod_context: PodContext, code: Path) -> Collective[None]:
        """Starts the orchestrator, and waits until it has read the data."""

        def begin() -> Future[None]:
            self._actor = start_actor(job, spec, pod_context, code)
            return self._actor.ready

        self.long_call(begin)

    def check(self, *, dry_run: bool) -> Collective[Preflight]:
        return self.long_call(lambda: self.call(Orchestrator.check, dry_run))

    def remove_unused_cache(self) -> Collective[None]:
        self.short_call(lambda: self._datasets.call(Datasets.remove_other_files))

    def start_vllm_engine(self, transport: Transport, tied: Tied) -> Collective[str]:
        return self.long_call(lambda: self.call(Orchestrator.start_vllm_engine, transport, tied))

    def start_embedded_engine(self, build: Callable[[], Engine]) -> Collective[None]:
        self.long_call(lambda: self.call(Orchestrator.start_embedded_engine, build))

    def start_embedded_teacher(self, build: Callable[[], TeacherClient]) -> Collective[None]:
        self.long_call(lambda: self.call(Orchestrator.start_embedded_teacher, build))

    def start_rollouts(self, state: RolloutState) -> Collective[None]:
        self.long_call(lambda: self.call(Orchestrator.start_rollouts, state))

    def close(self) -> None:
        if self._actor:
            self._actor.close()

    # The methods below serve the offline algorithms, which train on fixed data.

    def data_batch(self, step: int, packer: Packer) -> Collective[RankBatch]:
        return self._scatter(lambda: self._offline.call(OfflineSource.batch, step, packer))

    def held_out_batch(self, split: Split, name: str, rows: range, packer: Packer) -> Collective[RankBatch]:
        return self._scatter(lambda: self._offline.call(OfflineSource.held_out_batch, split, name, rows, packer))

    def steps_with_new_rows(self, max_steps: int) -> Collective[int]:
        return self.short_call(lambda: self._offline.call(OfflineSource.steps_with_new_rows, max_steps))

    # The methods below sample from the engine.

    def next_rollouts(self, version: int, packer: Packer, meanwhile: Meanwhile) -> Collective[list[RankBatch]]:
        """Returns this rank's batch for each update of the step that trains weights `version`."""
        return self._scatter(lambda: self._rollouts.call(RolloutSource.next_batch, version, packer), meanwhile)

    def probe(self, version: int, packer: Packer, meanwhile: Meanwhile) -> Collective[RankBatch]:
        return self._scatter(lambda: self._rollouts.call(RolloutSource.probe, version, packer), meanwhile)

    def finish_step(self, version: int, train: Stats, limit: float, probe: Stats | None) -> Collective[StepReport]:
        return self.short_call(lambda: self._rollouts.call(RolloutSource.finish_step, version, train, limit, probe))

    def evaluate(
        self, version: int, split: Split, goal: Goal, bar: Bar | None, meanwhile: Meanwhile
    ) -> Collective[Evaluation]:
        return self.long_call(lambda: self._validator.call(Validator.measure, version, split, goal, bar), meanwhile)

    def rollout_state_on_leader(self) -> Json:
        """Returns what a checkpoint keeps of the rollouts. Raises TimeoutError if the orchestrator does not answer."""
        return self._rollouts.call(RolloutSource.saved_state).result(STATE_SECONDS)

    def sandbox_usage_on_leader(self) -> SandboxUsage | None:
        """Returns what the sandboxes do at this moment, or None if the orchestrator does not answer at once."""
        with suppress(TimeoutError, JobError):
            return self.call(Orchestrator.sandbox_usage).result(USAGE_SECONDS)
        return None

    # In the methods below, only the leader runs `start`, which begins a call to the orchestrator.

    def short_call(self, start: Callable[[], Future[R]]) -> Collective[R]:
        """Waits for a call to the orchestrator, even if the trainer has been asked to stop."""
        return self._world.on_leader(lambda: start().result())

    def long_call(self, start: Callable[[], Future[R]], meanwhile: Meanwhile = lambda: None) -> Collective[R]:
        """Waits for a call to the orchestrator, and raises Interrupted if the trainer is asked to stop first."""
        return self._world.on_leader(self._wait(start, meanwhile))

    def send(self, message: Call) -> Future[Any]:
        assert self._actor, "only the leader calls the orchestrator, and only after `start`"
        return self._actor.send(message)

    def _scatter(self, start: Callable[[], Future[list[R]]], meanwhile: Meanwhile = lambda: None) -> Collective[R]:
        return self._world.scatter(self._wait(start, meanwhile))

    def _wait(self, start: Callable[[], Future[R]], meanwhile: Meanwhile) -> Collective[Callable[[], R]]:
        """Waits until the call is done, and returns a function with which the leader gets the call's result."""
        started = [start()] if self._world.is_leader else []

        def is_done() -> bool:
            if wait(started, POLL_SECONDS).done:
                return True
            if self._stopping.is_set():
                raise Interrupted
            return False

        while not self._world.on_leader(is_done):
            meanwhile()
        return lambda: started[0].result()

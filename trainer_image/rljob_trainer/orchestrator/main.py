"""Builds all of the orchestrator's parts from the job's spec, as the orchestrator's entry point.

The ranks reach these parts only through `rljob_trainer.trainer.orchestrator_client`.
"""

import asyncio
import copy
import secrets
from collections.abc import Callable, Collection
from contextlib import AsyncExitStack
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, Protocol, TypeVar

from rljob_api import RLJob, Spec, pod
from rljob_api.environment import Environment
from rljob_trainer.base.disk import DATA_CACHE
from rljob_trainer.base.pod_context import PodContext
from rljob_trainer.base.reporting import start_logging
from rljob_trainer.base.sandbox_usage import SandboxUsage
from rljob_trainer.data.datasets import Datasets
from rljob_trainer.data.harbor import with_local_tasks
from rljob_trainer.inference.engine import Engine, stops_of
from rljob_trainer.inference.image_requests import ImageRequests
from rljob_trainer.inference.teacher import TeacherClient, VllmTeacher
from rljob_trainer.inference.vllm_engine import VllmEngine
from rljob_trainer.inference.weight_receiver import Tied, WeightReceiver
from rljob_trainer.orchestrator.algorithms import encoders_of, offline_batching
from rljob_trainer.orchestrator.episodes.base import EpisodeRunner, RoutedRunner
from rljob_trainer.orchestrator.episodes.episode import EpisodeRules
from rljob_trainer.orchestrator.episodes.multi_turn import MultiTurnRunner
from rljob_trainer.orchestrator.episodes.single_turn import SingleTurnRunner
from rljob_trainer.orchestrator.evaluation.validator import ValidationSettings, Validator
from rljob_trainer.orchestrator.offline import OfflineSource
from rljob_trainer.orchestrator.preflight.checks import Parts, Preflight, preflight
from rljob_trainer.orchestrator.rollouts.source import RolloutSettings, RolloutSource, RolloutState
from rljob_trainer.text.renderer import Renderer
from rljob_trainer.weight_sync.adapter.receiver import AdapterReceiver
from rljob_trainer.weight_sync.broadcast.receiver import BroadcastReceiver
from rljob_trainer.weight_sync.delta.receiver import AdapterDeltaReceiver, DeltaReceiver
from rljob_trainer.weight_sync.files.receiver import WEIGHTS_FOLDER, FileReceiver
from rljob_trainer.weight_sync.ipc.receiver import IpcReceiver
from rljob_trainer.workers.envs.local import LocalWorkers, Workers
from rljob_trainer.workers.envs.pods import PodWorkers
from rljob_trainer.workers.packages import variables_for
from rljob_trainer.workers.rewards.scorer import RewardScorer
from rljob_trainer.workers.sandboxes.bubblewrap import Bubblewrap
from rljob_trainer.workers.sandboxes.opening import pool_of
from rljob_trainer.workers.sandboxes.pods import SandboxPods
from rljob_trainer.workers.sandboxes.pool import SandboxPool
from rljob_trainer.workers.variables import Access, named_secrets

Transport = Literal["files", "adapter", "delta", "adapter-delta", "broadcast", "ipc"]


class _Closable(Protocol):
    async def close(self) -> None: ...


Part = TypeVar("Part", bound=_Closable)


class Orchestrator:
    """Holds the data, the rewards, the environment, the engine and the rollouts of one job.

    The data is read at once. Every other part is built when it is first needed, so a job has only the parts that its
    algorithm uses. The engine and the rollouts wait for a call from the ranks, which must first load the model.
    """

    engine: Engine
    weight_receiver: WeightReceiver
    rollouts: RolloutSource

    def __init__(self, job: RLJob, spec: Spec, pod_context: PodContext, code: Path) -> None:
        """Reads the data. `spec` has paths in place of ConfigMaps, and `code` holds the ConfigMaps with users' code."""
        self._job = job
        self._parts = AsyncExitStack()
        self._tasks = TemporaryDirectory(prefix="rljob-tasks-")
        self._parts.callback(self._tasks.cleanup)
        self._spec = spec = with_local_tasks(spec, Path(self._tasks.name))
        self._pod_context = pod_context
        self._code = code
        self._skipped_rewards: Collection[str] = ()
        self.renderer = Renderer(spec.model, spec.data.max_image_pixels)
        cache = pod_context.output / DATA_CACHE
        self.datasets = Datasets(spec.data, spec.seed, encoders_of(spec), self.renderer, cache)

    async def check(self, dry_run: bool, skipped_rewards: Collection[str] = ()) -> Preflight:
        """Loads the rewards and the environment and, in a `dry_run`, calls them on a few rows."""
        self._skipped_rewards = skipped_rewards
        await asyncio.to_thread(variables_for, self._spec.packages)
        parts = Parts(self.scorer, self.datasets, self.renderer, self.workers, self.sandboxes, self._has_sandbox_pods)
        return await preflight(self._job, self._spec, parts, dry_run)

    def sandbox_usage(self) -> SandboxUsage | None:
        return copy.deepcopy(self.sandboxes.usage) if self.sandboxes else None

    def start_vllm_engine(self, transport: Transport, tied: Tied) -> str:
        """Builds the vLLM engine, and returns the name of this attempt, with which all of its weights are labelled.

        The name is random, because a replica may still hold the weights of an earlier attempt.
        """
        attempt = secrets.token_hex(4)
        self.weight_receiver = _receiver(transport, attempt, self._pod_context.output / WEIGHTS_FOLDER, tied)
        addresses = [] if self._spec.colocated else self._pod_context[pod.GENERATION].split(",")
        stops = stops_of(self.renderer, self._spec.grpo)
        images = self._image_requests(self._spec.vllm_gpus, is_tower_trained=self._spec.model.train_vision)
        self.engine = self._own(
            VllmEngine(addresses, self._pod_context[pod.TOKEN], self.weight_receiver, stops, images)
        )
        return attempt

    def _image_requests(self, gpus: int, *, is_tower_trained: bool) -> ImageRequests | None:
        tokens = self.renderer.images
        return ImageRequests(tokens, gpus > 0, is_tower_trained) if tokens else None

    def start_embedded_engine(self, build: Callable[[], Engine]) -> None:
        """Takes an engine that works on the leader's tensors. The orchestrator must be a thread of the leader."""
        self.engine = self._own(build())

    def start_embedded_teacher(self, build: Callable[[], TeacherClient]) -> None:
        """Takes a teacher that runs on the leader's device. The orchestrator must be a thread of the leader."""
        self.teacher = self._own(build())

    def start_rollouts(self, state: RolloutState) -> None:
        """Builds the source of GRPO's rollouts, which resumes from the `state` of a checkpoint."""
        settings = RolloutSettings.of(self._spec)
        parts = self.datasets, self.renderer, self.engine, self.episodes, self.teacher
        self.rollouts = self._own(RolloutSource(settings, state, *parts))

    @cached_property
    def scorer(self) -> RewardScorer:
        return self._own(RewardScorer(self._spec, self._code, self._skipped_rewards, self.sandboxes))

    @cached_property
    def sandboxes(self) -> SandboxPool | None:
        """Returns the job's sandboxes, which are pods on a cluster, and bubblewrap processes anywhere else."""
        spec = self._spec
        if not (settings := spec.sandboxes):
            return None
        if not self._has_sandbox_pods:
            return self._own(pool_of(spec, Bubblewrap(settings)))
        context = self._pod_context
        only_harbor = spec.environment and spec.environment.harbor and not any(each.code for each in spec.rewards)
        attempt = int(context[pod.SANDBOXES])
        pods = SandboxPods(settings, context.address, context[pod.JOB_ID], attempt, keeps_warm=not only_harbor)
        return self._own(pool_of(spec, pods))

    @property
    def _has_sandbox_pods(self) -> bool:
        return pod.SANDBOXES in self._pod_context.variables

    @cached_property
    def workers(self) -> dict[str, Workers]:
        """Returns each environment's workers. Outside a cluster they run locally, whatever `replicas` is."""
        spec = self._spec
        variables = self._pod_context.variables
        access = Access(secrets=named_secrets(spec), packages=variables_for(spec.packages))

        def workers_of(name: str, settings: Environment) -> Workers:
            if settings.replicas and pod.ENVIRONMENT in variables:
                return PodWorkers(settings, variables[pod.ENVIRONMENT].split(","), variables[pod.JOB_ID], name)
            return LocalWorkers(settings, self._code, access, has_sandbox=bool(spec.sandboxes))

        return {name: self._own(workers_of(name, settings)) for name, settings in spec.named_environments.items()}

    @cached_property
    def teacher(self) -> TeacherClient | None:
        if not self._spec.teacher_replicas:
            return None
        assert self._spec.teacher
        images = self._image_requests(self._spec.teacher.gpus, is_tower_trained=False)
        return self._own(VllmTeacher(self._pod_context[pod.TEACHER].split(","), self._pod_context[pod.TOKEN], images))

    @cached_property
    def episodes(self) -> EpisodeRunner:
        spec = self._spec
        runners: dict[str | None, EpisodeRunner] = {
            name: MultiTurnRunner(
                self.engine, self.scorer, own, EpisodeRules.of(spec, self.renderer, name), self.sandboxes
            )
            for name, own in self.workers.items()
        }
        runners[None] = SingleTurnRunner(self.engine, self.renderer, self.scorer, spec.max_steps)
        return RoutedRunner(lambda dataset: runners[spec.environment_name(dataset)])

    @cached_property
    def validator(self) -> Validator:
        settings = ValidationSettings.of(self._spec)
        return Validator(settings, self._pod_context.output, self.datasets, self.renderer, self.episodes, self.teacher)

    @cached_property
    def offline(self) -> OfflineSource:
        batching = offline_batching(self._spec)
        return OfflineSource(self.datasets, batching.to_examples, batching.rows_per_step)

    async def close(self) -> None:
        """Closes the orchestrator's parts in the reverse of the order in which they were built."""
        await self._parts.aclose()

    def _own(self, part: Part) -> Part:
        self._parts.push_async_callback(part.close)
        return part


def _receiver(transport: Transport, attempt: str, folder: Path, tied: Tied) -> WeightReceiver:
    match transport:
        case "files":
            return FileReceiver(attempt, folder, tied)
        case "adapter":
            return AdapterReceiver(attempt, folder, tied)
        case "delta":
            return DeltaReceiver(attempt, tied)
        case "adapter-delta":
            return AdapterDeltaReceiver(attempt)
        case "broadcast":
            return BroadcastReceiver(attempt, tied)
        case "ipc":
            return IpcReceiver(attempt, tied)


def main(job: RLJob, spec: Spec, pod_context: PodContext, code: Path) -> Orchestrator:
    """Sets up the orchestrator's own process, and builds the orchestrator that the process then serves."""
    start_logging(pod_context)
    return Orchestrator(job, spec, pod_context, code)

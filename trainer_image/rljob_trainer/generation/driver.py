"""Generation as the ranks see it: they publish weights, wait for rollouts, and take the GPUs back to train."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from rljob_api import pod
from rljob_api.errors import EngineLost
from rljob_trainer.algorithms.task import Context
from rljob_trainer.generation.embedded import EmbeddedEngine
from rljob_trainer.generation.engine import Engine
from rljob_trainer.generation.fleet import VllmEngine
from rljob_trainer.generation.process import ServerProcess
from rljob_trainer.generation.sync.base import WeightSync
from rljob_trainer.generation.sync.files import AdapterSync, FileSync
from rljob_trainer.generation.sync.streams import BroadcastSync, IpcSync
from rljob_trainer.model.hardware import device_memory
from rljob_trainer.model.loading import load_network
from rljob_trainer.model.network import Network
from rljob_trainer.model.parallelize import Layout
from rljob_trainer.model.plan import Plan, shares_model
from rljob_trainer.model.weights import Weights
from rljob_trainer.rollout.background import Background
from rljob_trainer.runtime.world import World

T = TypeVar("T")


class Driver(ABC):
    """Every rank has one, and makes every call."""

    def __init__(self, world: World, background: Background) -> None:
        self._world = world
        self._background = background

    @property
    @abstractmethod
    def engine(self) -> Engine:
        """For the leader's event loop."""

    @abstractmethod
    def publish(self, version: int) -> None:
        """No request made after this starts on older weights than the present ones. Those under way may go on."""

    def wait_for(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Runs `work` on the leader's event loop, and gives every rank its result."""
        started = [self._background.start(work())] if self._world.is_leader else []
        while not self._world.on_leader(lambda: self._background.finishes_soon(started[0])):
            self._attend()
        return self._world.on_leader(lambda: started[0].result())

    def before_training(self) -> None:  # noqa: B027
        """Frees what the engine holds of the trainer's GPUs, until the next `publish`."""

    def close(self) -> None:
        """Other ranks may have gone."""
        if self._world.is_leader:
            self._background.call(self.engine.close())

    def _attend(self) -> None:  # noqa: B027
        """What the ranks do for the engine while they wait."""


def start_generation(context: Context, network: Network, plan: Plan, background: Background) -> Driver:
    spec = context.spec
    if not spec.uses_vllm:
        return EmbeddedDriver(context, network, plan, background)
    sync = choose_sync(context, Weights(network), background)
    if spec.colocated:
        return ColocatedDriver(context, sync, plan, background)
    return VllmDriver(context, sync, context.pod_context[pod.GENERATION].split(","), background)


def choose_sync(context: Context, weights: Weights, background: Background) -> WeightSync:
    spec = context.spec
    folder = context.pod_context.output / "weights"
    if spec.model.lora:
        return AdapterSync(weights, context.world, folder)
    if spec.generation.weight_transfer == "nccl":
        return BroadcastSync(weights, context.world, background, context.pod_context.address, spec.vllm_gpus)
    if spec.colocated and spec.vllm_gpus:
        return IpcSync(weights, context.world, background)
    return FileSync(weights, context.world, folder)


class EmbeddedDriver(Driver):
    """The leader generates: from the very model that it trains if it can, and else from a whole copy."""

    def __init__(self, context: Context, network: Network, plan: Plan, background: Background) -> None:
        super().__init__(context.world, background)
        world = context.world
        self._weights = None if shares_model(context.spec, world.size) else Weights(network)
        if self._weights and world.is_leader:
            alone = World(device=world.device)
            network = load_network(
                context.spec.model, alone, Layout(), sampling=network.distribution, trained=False, longest=plan.longest
            )
        stop_ids = context.renderer.stop_ids
        self._engine = EmbeddedEngine(network, stop_ids, plan.cache_bytes, ThreadPoolExecutor(1), context.stopping)

    @property
    def engine(self) -> Engine:
        return self._engine

    def publish(self, version: int) -> None:
        """A copy waits in the leader's host memory until the engine is between two batches."""
        copy: dict[str, torch.Tensor] = {}
        if weights := self._weights:
            for tensors in map(weights.read, weights.buckets()):
                if self._world.is_leader:
                    copy |= {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
        self._background.call(self._engine.publish(copy, version))


class VllmDriver(Driver):
    """vLLM servers that have GPUs of their own, and may come and go."""

    def __init__(self, context: Context, sync: WeightSync, addresses: list[str], background: Background) -> None:
        super().__init__(context.world, background)
        self._sync = sync
        self._engine = VllmEngine(addresses, context.pod_context[pod.TOKEN], sync, context.renderer.stop_ids)

    @property
    def engine(self) -> Engine:
        return self._engine

    def publish(self, version: int) -> None:
        staged = self._sync.stage(version)
        in_service = self._world.on_leader(lambda: self._background.call(self._engine.publish(version, staged)))
        self._sync.serve(expected=in_service)

    def close(self) -> None:
        super().close()
        self._sync.close()

    def _attend(self) -> None:
        self._sync.serve()


class ColocatedDriver(VllmDriver):
    """vLLM servers on the trainer's own GPUs. The first rank of each server's GPUs starts it."""

    def __init__(self, context: Context, sync: WeightSync, plan: Plan, background: Background) -> None:
        self._server = _start_server(context, plan)
        addresses = list(filter(None, context.world.gather(self._server.address if self._server else None)))
        self._servers = len(addresses)
        super().__init__(context, sync, addresses, background)

    def publish(self, version: int) -> None:
        """Weights wake first, and the cache last, so the buckets in between have its memory to pass through."""
        self._free_memory()
        self.wait_for(self._engine.wake_weights)
        super().publish(version)
        self.wait_for(lambda: self._engine.until_loaded(self._servers))
        self._free_memory()
        self.wait_for(self._engine.wake)

    def before_training(self) -> None:
        self.wait_for(self._engine.sleep)

    def close(self) -> None:
        super().close()
        if self._server:
            self._server.close()

    def _attend(self) -> None:
        for failure in filter(None, self._world.gather(self._server and self._server.failure())):
            raise EngineLost(failure)
        super()._attend()

    def _free_memory(self) -> None:
        torch.cuda.empty_cache()
        self._world.barrier()


def _start_server(context: Context, plan: Plan) -> ServerProcess | None:
    world = context.world
    gpus = context.spec.vllm_gpus
    local_rank = world.rank % world.ranks_per_pod
    if local_rank % (gpus or world.ranks_per_pod):
        return None
    variables = dict(context.pod_context.variables)
    if world.size == world.ranks_per_pod:  # no other pod needs to reach it
        variables[pod.ADDRESS] = "127.0.0.1"
    arguments = [f"--max-model-len={plan.longest}"]
    if gpus:
        # Given the cache's size, vLLM does not measure free memory, which the trainer changes under it.
        share = plan.engine_bytes / device_memory(world.device)
        arguments += [f"--kv-cache-memory-bytes={plan.cache_bytes}", f"--gpu-memory-utilization={share:.3f}"]
    return ServerProcess(f"generation-{world.rank}", variables, range(local_rank, local_rank + gpus), arguments)

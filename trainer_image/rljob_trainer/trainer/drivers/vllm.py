"""Drives vLLM servers, which either have GPUs of their own or share the trainer's GPUs."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from rljob_api import Spec, pod
from rljob_api.errors import JobError
from rljob_trainer.base.actors import Handle
from rljob_trainer.inference.server_process import ServerProcess
from rljob_trainer.inference.vllm_engine import VllmEngine
from rljob_trainer.learner.gpu import release_cached_memory
from rljob_trainer.learner.hardware import device_memory
from rljob_trainer.learner.memory_plan.plan import TrainingPlan, weight_transfer_of
from rljob_trainer.learner.model.weights import Weights
from rljob_trainer.learner.world import Collective
from rljob_trainer.model_files.pretrained import has_experts, load_config
from rljob_trainer.orchestrator.main import Transport
from rljob_trainer.trainer.context import Context
from rljob_trainer.trainer.drivers.base import Driver
from rljob_trainer.weight_sync.adapter.sender import AdapterSender
from rljob_trainer.weight_sync.broadcast.sender import BroadcastSender
from rljob_trainer.weight_sync.delta.sender import AdapterDeltaSender, DeltaSender
from rljob_trainer.weight_sync.files.receiver import WEIGHTS_FOLDER
from rljob_trainer.weight_sync.files.sender import FileSender
from rljob_trainer.weight_sync.ipc.sender import IpcSender
from rljob_trainer.weight_sync.sender import WeightSender


def transport_of(spec: Spec) -> Transport:
    is_adapter = spec.sends_adapter(has_experts=has_experts(load_config(spec.model)))
    match weight_transfer_of(spec):
        case "volume":
            return "adapter" if is_adapter else "files"
        case "delta":
            return "adapter-delta" if is_adapter else "delta"
        case "nccl":
            return "broadcast"
        case "ipc":
            return "ipc"


def _start_engine(context: Context, weights: Weights) -> Collective[WeightSender]:
    """Starts the orchestrator's engine with the receiver of the job's transport, and returns the matching sender."""
    world = context.world
    transport = transport_of(context.spec)
    attempt = context.orchestrator.start_vllm_engine(transport, weights.tied)
    receiver = context.orchestrator.weight_receiver
    folder = context.pod_context.output / WEIGHTS_FOLDER
    match transport:
        case "files":
            return FileSender(weights, world, attempt, folder)
        case "adapter":
            return AdapterSender(weights, world, attempt, folder)
        case "delta" | "adapter-delta":
            kind = DeltaSender if transport == "delta" else AdapterDeltaSender
            return kind(weights, world, receiver, context.pod_context.address, context.pod_context[pod.TOKEN])
        case "broadcast":
            workers = max(context.spec.vllm_gpus, 1)
            return BroadcastSender(weights, world, receiver, context.pod_context.address, workers)
        case "ipc":
            return IpcSender(weights, world, receiver)


class VllmDriver(Driver):
    """Drives vLLM servers that have GPUs of their own, and that may come and go."""

    def __init__(self, context: Context, weights: Weights) -> Collective[None]:
        super().__init__(context)
        self._sender = _start_engine(context, weights)
        self._engine: Handle[VllmEngine] = context.orchestrator.engine

    def _send(self, version: int) -> Collective[None]:
        staged = self._sender.stage(version)
        in_service = self._orchestrator.short_call(lambda: self._engine.call(VllmEngine.expect, version))
        if self._world.is_leader:
            staged.add_done_callback(lambda _: self._engine.call(VllmEngine.offer, version, staged.exception()))
        self._sender.serve(expected=in_service)

    def performance(self) -> Collective[dict[str, float]]:
        return {"weight_sync_bytes": self._world.on_leader(self._sender.received_bytes)}

    def serve(self) -> Collective[None]:
        self._sender.serve()

    def close(self) -> None:
        self._sender.close()


class ColocatedDriver(VllmDriver):
    """Drives vLLM servers on the trainer's own GPUs. The first rank on each server's GPUs starts that server.

    The servers start only when they are first needed. vLLM refuses to start unless its share of the GPU is free, and
    until then the trainer may be using that memory to read a checkpoint.
    """

    def __init__(self, context: Context, weights: Weights, plan: TrainingPlan) -> Collective[None]:
        super().__init__(context, weights)
        self._start_server = partial(_start_server, context, plan)
        # Only a LoRA job keeps vLLM's weights during sleep. Full training replaces every weight on waking.
        self._keeps_weights = bool(context.spec.model.lora)
        self._server: ServerProcess | None = None
        self._servers = 0
        self._is_asleep = False

    def _send(self, version: int) -> Collective[None]:
        """Wakes vLLM's weight memory first and its KV cache last, so the transfer can use the cache's memory."""
        engine = self._engine
        self.sleep()
        self._free_memory()
        self._wait_for(lambda: engine.call(VllmEngine.wake_weights))
        super()._send(version)
        self._wait_for(lambda: engine.call(VllmEngine.until_loaded, self._servers))
        self._free_memory()
        self._wait_for(lambda: engine.call(VllmEngine.wake))
        self._is_asleep = False

    def serve(self) -> Collective[None]:
        for failure in filter(None, self._world.gather(self._server and self._server.failure())):
            raise JobError(failure)
        super().serve()

    def sleep(self) -> Collective[None]:
        if not self._servers:
            self._start_servers()
        if not self._is_asleep:
            self._wait_for(lambda: self._engine.call(VllmEngine.sleep, self._keeps_weights))
            self._is_asleep = True
            self._published = None

    def close(self) -> None:
        super().close()
        if self._server:
            self._server.close()

    def _start_servers(self) -> Collective[None]:
        self._free_memory()
        self._server = self._start_server()
        addresses = list(filter(None, self._world.gather(self._server.address if self._server else None)))
        self._servers = len(addresses)
        self._wait_for(lambda: self._engine.call(VllmEngine.connect, addresses))

    def _wait_for(self, start: Callable[[], Future[None]]) -> Collective[None]:
        self._orchestrator.long_call(start, self.serve)

    def _free_memory(self) -> Collective[None]:
        release_cached_memory()
        self._world.barrier()


def _start_server(context: Context, plan: TrainingPlan) -> ServerProcess | None:
    world = context.world
    gpus = context.spec.vllm_gpus
    local_rank = world.rank % world.ranks_per_pod
    if local_rank % (gpus or world.ranks_per_pod):
        return None
    variables = dict(context.pod_context.variables)
    if world.size == world.ranks_per_pod:  # In a job with one pod, the server needs to listen only on loopback.
        variables[pod.ADDRESS] = "127.0.0.1"
    arguments = [f"--max-model-len={plan.longest}"]
    if gpus:
        # vLLM allocates by the cache's size. It uses the share only to check, at its start, that enough of the GPU is
        # free.
        share = plan.engine_bytes / device_memory(world.device)
        arguments += [f"--kv-cache-memory-bytes={plan.cache_bytes}", f"--gpu-memory-utilization={share:.3f}"]
    return ServerProcess(f"generation-{world.rank}", variables, range(local_rank, local_rank + gpus), arguments)

"""Weights over vLLM's own NCCL transfer. Each replica has a group of its own, so one may join or go at any time."""

import asyncio
import socket
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from rljob_trainer.generation.replica import Refused, Replica, Unreachable
from rljob_trainer.generation.transfer import VolumeTransfer, paused
from rljob_trainer.model.weights import Weights
from rljob_trainer.threads import in_passing_thread
from rljob_trainer.world import World


class _Source:
    """vLLM's WeightSource, over the leader's copy of the model."""

    def __init__(self, device: torch.device) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._device = device

    def metadata(self) -> list[Any]:
        return [SimpleNamespace(name=name, dtype=t.dtype, shape=tuple(t.shape)) for name, t in self.tensors.items()]

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((name, tensor.to(self._device)) for name, tensor in self.tensors.items())


class _Client:
    """vLLM's VLLMWeightSyncClient. Its own HTTP client cannot send the job's token."""

    def __init__(self, replica: Replica, loop: asyncio.AbstractEventLoop) -> None:
        self._replica, self._loop = replica, loop

    def _post(self, route: str, body: Any = None) -> None:
        asyncio.run_coroutine_threadsafe(self._replica.post(route, body), self._loop).result()

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self._post("/init_weight_transfer_engine", {"init_info": init_info})

    def start_weight_update(self) -> None:
        self._post("/start_weight_update")

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self._post("/update_weights", {"update_info": update_info})

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self._post("/finish_weight_update", {"weight_version": weight_version})


class NcclTransfer(VolumeTransfer):
    def __init__(self, folder: Path, world: World, address: str, gpus: int) -> None:
        super().__init__(folder)
        self._world, self._address, self._gpus = world, address, gpus
        self._source = _Source(world.device)
        self._newest: dict[str, torch.Tensor] = {}
        self._senders: dict[Replica, Any] = {}

    async def stage(self, weights: Weights, version: int) -> None:
        self._newest = await asyncio.wrap_future(in_passing_thread(weights.as_stored, tied_too=True))

    async def load(self, replica: Replica, version: int) -> None:
        # The lock comes first: a replica should not sit paused while the trainer finishes an update.
        while not self._world.communicating.acquire(blocking=False):
            await asyncio.sleep(0.005)
        try:
            async with paused(replica):
                await asyncio.to_thread(self._send, replica, _Client(replica, asyncio.get_running_loop()))
        finally:
            self._world.communicating.release()

    def _send(self, replica: Replica, client: _Client) -> None:
        from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo, NCCLTrainerWeightTransferEngine

        torch.cuda.set_device(self._world.device)
        self._source.tensors = self._newest
        try:
            if replica not in self._senders:
                with socket.create_server((self._address, 0)) as probe:
                    port = probe.getsockname()[1]
                info = NCCLTrainerInitInfo(self._address, port, world_size=1 + self._gpus, rank=0)
                engine = NCCLTrainerWeightTransferEngine.trainer_init(info, client=client, source=self._source)
                self._senders[replica] = engine
            self._senders[replica].send_weights()
        except (RuntimeError, Refused, Unreachable) as error:
            if sender := self._senders.pop(replica, None):
                sender.shutdown()
            raise Refused(f"the NCCL transfer failed: {error}") from error

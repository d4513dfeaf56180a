"""Weights from device to device, a bucket at a time, to all replicas at once: by broadcast, or by CUDA IPC."""

import asyncio
import socket
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from rljob_trainer.generation.plugin.rljob_vllm import buckets
from rljob_trainer.generation.plugin.rljob_vllm.channel import Channel
from rljob_trainer.generation.replica import Refused, Replica, Unreachable
from rljob_trainer.generation.sync.base import WeightSync
from rljob_trainer.model.hardware import synchronize
from rljob_trainer.model.weights import Weights
from rljob_trainer.rollout.background import Background
from rljob_trainer.runtime.world import World

DEADLINE_SECONDS = 120.0  # for all replicas to meet, or to take one bucket
STRAGGLER_SECONDS = 5.0  # a replica that asks later than this gets a round of its own


@dataclass
class _Round:
    """One pass over the weights. After a failure the ranks still read every bucket, since they do so together."""

    waiting: dict[Replica, asyncio.Future[int]] = field(default_factory=dict)
    failure: Exception | None = None


class StreamSync(WeightSync):
    """A replica's `load` waits for the ranks' next `serve`. If one replica fails, all of that round ask again."""

    def __init__(self, weights: Weights, world: World, background: Background) -> None:
        super().__init__(weights, world)
        self._background = background
        self._version = -1
        self._asking: dict[Replica, asyncio.Future[int]] = {}
        self._round = _Round()

    def stage(self, version: int) -> Future[None]:
        self._version = version
        staged: Future[None] = Future()
        staged.set_result(None)
        return staged

    def serve(self, expected: int = 0) -> None:
        if not self._world.on_leader(lambda: self._background.call(self._begin_round(expected))):
            return
        self._lead(self._connect)
        self._lead(lambda: self._on_all("rljob_begin", tied=self._weights.tied))
        for tensors in self._weights.stored_buckets():
            self._send(tensors)
        self._lead(lambda: self._on_all("rljob_finish"))
        self._world.on_leader(lambda: self._background.call(self._end_round()))

    async def load(self, replica: Replica, version: int) -> int:
        self._asking[replica] = asyncio.get_running_loop().create_future()
        try:
            return await self._asking[replica]
        finally:
            self._asking.pop(replica, None)

    @abstractmethod
    def _send(self, tensors: dict[str, Tensor]) -> None:
        """On every rank, with the same bucket."""

    async def _connect(self) -> None:
        """Prepares for the round's replicas."""

    def _disconnect(self) -> None:
        """After a round has failed."""

    async def _begin_round(self, expected: int) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(STRAGGLER_SECONDS):
                while len(self._asking) < expected:
                    await asyncio.sleep(0.002)
        self._round = _Round(self._asking)
        self._asking = {}
        return bool(self._round.waiting)

    async def _end_round(self) -> None:
        failure = self._round.failure
        for outcome in self._round.waiting.values():
            if outcome.done():  # its replica has left
                continue
            if failure:
                outcome.set_exception(Refused(f"the transfer of weights failed: {failure}"))
            else:
                outcome.set_result(self._version)

    def _lead(self, step: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Runs a step of the round on the leader, unless an earlier one has failed."""

        async def bounded() -> None:
            async with asyncio.timeout(DEADLINE_SECONDS):
                await step()

        if not self._world.is_leader or self._round.failure:
            return
        try:
            self._background.call(bounded())
        except TimeoutError:
            self._round.failure = TimeoutError(f"a replica did not answer within {DEADLINE_SECONDS:g} s")
        except (Refused, Unreachable, RuntimeError) as error:  # the last is the channel's
            self._round.failure = error
        if self._round.failure:
            self._disconnect()

    async def _on_all(self, method: str, **arguments: Any) -> None:
        await _all_or_first_failure(*(replica.call(method, **arguments) for replica in self._round.waiting))


class BroadcastSync(StreamSync):
    """From the leader's GPU to those of all replicas, over NCCL. The group is made anew when its members change."""

    def __init__(self, weights: Weights, world: World, background: Background, address: str, workers: int) -> None:
        """Replicas reach the leader at `address`, and each has `workers` processes."""
        super().__init__(weights, world, background)
        self._address = address
        self._workers = workers
        self._channel = Channel(world.device, DEADLINE_SECONDS)
        self._members: set[Replica] = set()

    def close(self) -> None:
        self._disconnect()

    async def _connect(self) -> None:
        if self._members == self._round.waiting.keys():
            return
        self._disconnect()
        self._channel = Channel(self._world.device, DEADLINE_SECONDS)
        self._members = set(self._round.waiting)
        listener = socket.create_server((self._address, 0), family=socket.getaddrinfo(self._address, None)[0][0])
        port = listener.getsockname()[1]
        size = 1 + len(self._members) * self._workers
        meeting = {"host": self._address, "port": port, "size": size, "seconds": DEADLINE_SECONDS}
        await _all_or_first_failure(
            asyncio.wrap_future(self._channel.open(self._address, port, 0, size, listener)),
            *(
                replica.call("rljob_join", first_rank=1 + at * self._workers, **meeting)
                for at, replica in enumerate(self._members)
            ),
        )

    def _disconnect(self) -> None:
        self._members = set()
        self._channel.close()

    def _send(self, tensors: dict[str, Tensor]) -> None:
        if self._world.is_leader:
            buffer = buckets.to_buffer(tensors, self._world.device)
            synchronize(self._world.device)
            self._lead(lambda: self._broadcast(buckets.contents_of(tensors), buffer))
        self._world.barrier()  # NCCL can deadlock when two communicators run at once

    async def _broadcast(self, contents: buckets.Contents, buffer: Tensor) -> None:
        await _all_or_first_failure(
            asyncio.wrap_future(self._channel.broadcast(buffer)),
            self._on_all("rljob_load_broadcast", contents=contents, seconds=DEADLINE_SECONDS),
        )


class IpcSync(StreamSync):
    """Each rank lends a buffer to the vLLM worker on its own GPU, which copies from it."""

    def _send(self, tensors: dict[str, Tensor]) -> None:
        device = self._world.device
        buffer = buckets.to_buffer(tensors, device)
        synchronize(device)
        handles = dict(self._world.gather((buckets.device_key(device), buckets.share(buffer))))
        self._lead(lambda: self._on_all("rljob_load_shared", contents=buckets.contents_of(tensors), handles=handles))
        self._world.barrier()
        del buffer
        if device.type == "cuda":
            torch.cuda.ipc_collect()


async def _all_or_first_failure(*work: Awaitable[None]) -> None:
    """Unlike gather alone, it leaves nothing running."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in work]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()

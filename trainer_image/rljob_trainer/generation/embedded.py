"""The engine that runs inside the trainer."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import replace

import torch

from rljob_trainer.generation.decoding import decode, decode_plainly
from rljob_trainer.generation.engine import Request, Response, Stops
from rljob_trainer.model.hardware import as_out_of_memory
from rljob_trainer.model.network import Network, uncompiled
from rljob_trainer.model.size import ModelSize

MAX_ROWS = 512


class EmbeddedEngine:
    """Requests that arrive together become one batch. New weights go in between batches."""

    def __init__(
        self, network: Network, stops: Stops, cache_bytes: int, worker: Executor, stopping: threading.Event
    ) -> None:
        self._network = network
        self._stops = stops
        self._cache_bytes = cache_bytes
        self._token_bytes = ModelSize.of(network.model).cache_values * network.dtype.itemsize
        self._worker = worker
        self._stopping = stopping
        self._closed = False
        self._waiting: list[tuple[Request, asyncio.Future[Response]]] = []
        self._newest: tuple[dict[str, torch.Tensor], int] = {}, 0
        self._draining: asyncio.Task[None] | None = None

    async def publish(self, weights: dict[str, torch.Tensor], version: int) -> None:
        """`weights` is empty for an engine that shares the trainer's own model."""
        self._newest = weights, version

    async def generate(self, request: Request) -> Response:
        future: asyncio.Future[Response] = asyncio.get_running_loop().create_future()
        self._waiting.append((request, future))
        if not self._draining or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        return await future

    async def close(self) -> None:
        self._closed = True
        self._worker.shutdown()

    async def _drain(self) -> None:
        loop = asyncio.get_running_loop()
        while self._waiting:
            size = self._batch_size([request for request, _ in self._waiting[:MAX_ROWS]])
            requests, futures = zip(*self._waiting[:size], strict=True)
            del self._waiting[:size]
            weights, version = self._newest
            self._newest = {}, version

            def deliver(at: int, response: Response, futures: Sequence[asyncio.Future[Response]] = futures) -> None:
                loop.call_soon_threadsafe(_settle, futures[at], response)

            try:
                await loop.run_in_executor(self._worker, self._run, requests, weights, version, deliver)
            except Exception as error:
                failure = as_out_of_memory(error) if isinstance(error, torch.OutOfMemoryError) else error
                for future in futures:
                    if not future.done():
                        future.set_exception(failure)

    def _batch_size(self, requests: list[Request]) -> int:
        network = self._network
        first = requests[0]
        longest = 0
        if not network.takes_trees:
            return 1
        for at, request in enumerate(requests):
            longest = max(longest, len(request.prompt))
            rows = (at + 1) * first.count
            alike = replace(request, prompt=first.prompt, seed=first.seed) == first
            if at and (
                not alike
                or rows > MAX_ROWS
                or rows * (longest + first.max_tokens) * self._token_bytes > self._cache_bytes
            ):
                return at
        return len(requests)

    @torch.no_grad()
    def _run(
        self,
        requests: Sequence[Request],
        weights: dict[str, torch.Tensor],
        version: int,
        deliver: Callable[[int, Response], None],
    ) -> None:
        network = self._network
        if weights:
            network.model.load_state_dict(weights, strict=False)  # a tied weight comes once
        passes = (decode if network.takes_trees else decode_plainly)(network, requests, self._stops)
        with network.precision(keep_casts=True), uncompiled():
            for finished in passes:
                if self._closed or self._stopping.is_set():
                    return
                for at, completions in finished:
                    deliver(at, Response(completions, version, "embedded"))


def _settle(future: asyncio.Future[Response], response: Response) -> None:
    if not future.done():  # it is cancelled when the trainer is asked to stop
        future.set_result(response)

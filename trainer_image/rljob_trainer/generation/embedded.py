"""The engine that runs inside the trainer."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import replace

import torch

from rljob_trainer.generation.decoding import decode, decode_plainly
from rljob_trainer.generation.engine import Request, Response
from rljob_trainer.model.hardware import packed_weights
from rljob_trainer.model.network import Network
from rljob_trainer.model.weights import Weights

CPU_CACHE_BYTES = 2**30
MAX_ROWS = 512
TOKENS_BEFORE_PACKING = 8  # packing the weights costs what it saves on about this many tokens


class EmbeddedEngine:
    """Requests that arrive together become one batch. New weights go in between batches."""

    def __init__(self, network: Network, stop_ids: list[int], worker: Executor, stopping: threading.Event) -> None:
        self._network, self._stop_ids = network, set(stop_ids)
        self._waiting: list[tuple[Request, asyncio.Future[Response]]] = []
        self._newest: tuple[Weights | None, int] = None, 0
        self._worker, self._stopping, self._closed = worker, stopping, False
        self._draining: asyncio.Task[None] | None = None

    async def publish(self, weights: Weights | None, version: int) -> None:
        self._newest = weights, version

    async def generate(self, request: Request) -> Response:
        answer: asyncio.Future[Response] = asyncio.get_running_loop().create_future()
        self._waiting.append((request, answer))
        if not self._draining or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        return await answer

    async def close(self) -> None:
        self._closed = True
        self._worker.shutdown()

    async def _drain(self) -> None:
        loop = asyncio.get_running_loop()
        while self._waiting:
            size = self._batch_size([request for request, _ in self._waiting[:MAX_ROWS]])
            requests, answers = zip(*self._waiting[:size], strict=True)
            del self._waiting[:size]
            weights, version = self._newest
            self._newest = None, version

            def deliver(at: int, response: Response, answers: Sequence[asyncio.Future[Response]] = answers) -> None:
                loop.call_soon_threadsafe(_settle, answers[at], response)

            try:
                await loop.run_in_executor(self._worker, self._run, requests, weights, version, deliver)
            except Exception as error:
                for answer in answers:
                    if not answer.done():
                        answer.set_exception(error)

    def _batch_size(self, requests: list[Request]) -> int:
        network, first, longest = self._network, requests[0], 0
        if not network.takes_trees:
            return 1
        config, budget = network.config, CPU_CACHE_BYTES
        if network.device.type == "cuda":
            budget = torch.cuda.get_device_properties(network.device).total_memory // 4
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        per_token = 2 * config.num_hidden_layers * heads * width * network.dtype.itemsize
        for at, request in enumerate(requests):
            longest, rows = max(longest, len(request.prompt)), (at + 1) * first.count
            alike = replace(request, prompt=first.prompt, seed=first.seed) == first
            if at and (not alike or rows > MAX_ROWS or rows * (longest + first.max_tokens) * per_token > budget):
                return at
        return len(requests)

    @torch.no_grad()
    def _run(
        self,
        requests: Sequence[Request],
        weights: Weights | None,
        version: int,
        deliver: Callable[[int, Response], None],
    ) -> None:
        network = self._network
        if weights:
            network.model.load_state_dict(weights.merged())
        passes = (decode if network.takes_trees else decode_plainly)(network, requests, self._stop_ids)
        with network.precision(), ExitStack() as exits:
            for done, finished in enumerate(passes):
                if done == TOKENS_BEFORE_PACKING:
                    exits.enter_context(packed_weights(network.model, len(requests) * requests[0].count))
                if self._closed or self._stopping.is_set():
                    return
                for at, completions in finished:
                    deliver(at, Response(completions, version, "embedded"))


def _settle(answer: asyncio.Future[Response], response: Response) -> None:
    if not answer.done():  # it is cancelled when the trainer is asked to stop
        answer.set_result(response)

"""Samples from vLLM replicas, and keeps those replicas on the newest weights.

A version of the weights passes through three states here. It is *expected* once the ranks have begun to send it, and
new requests wait from then on. It is *offered* once replicas can load it. It is *loaded* on each replica in turn.
"""

import asyncio
import base64
import io
import logging
import time
from collections.abc import Coroutine
from contextlib import aclosing
from typing import Any

import numpy as np

from rljob_api.base import Json
from rljob_api.errors import InputError, JobError
from rljob_trainer.base import replica_pool
from rljob_trainer.base.replica_pool import ReplicaPool, route
from rljob_trainer.base.types import Completion, Routes
from rljob_trainer.inference.engine import Request, Response, Stops
from rljob_trainer.inference.image_requests import ImageRequests
from rljob_trainer.inference.replica import CONTROL_SECONDS, IMAGE_ROUTE, TEXT_ROUTE, Replica, ReplicaError, Unreachable
from rljob_trainer.inference.retries import send_with_retries
from rljob_trainer.inference.weight_receiver import WeightReceiver

log = logging.getLogger(__name__)
MAX_LOAD_FAILURES = 5
LOADING_GRACE_SECONDS = 10.0  # Once one replica is ready, requests wait this long for replicas that are still loading.
NO_VERSION = -1
LOWEST_BIAS = -100  # vLLM takes no lower bias for a token's logit.


class VllmEngine:
    """Sends each request to a replica that holds the newest weights. Replicas may come and go."""

    def __init__(
        self,
        addresses: list[str],
        token: str,
        receiver: WeightReceiver,
        stops: Stops,
        images: ImageRequests | None = None,
    ) -> None:
        self._images = images
        self._token = token
        self._receiver = receiver
        self._stops = stops
        self._pool: ReplicaPool[Replica] = ReplicaPool(addresses, self._monitor)
        # The latest connection to each URL is kept, even while its replica is out of reach.
        self._newest_at: dict[str, Replica] = {}
        self._expected = NO_VERSION
        self._offered = NO_VERSION
        # The pair holds a version of the weights, and the time at which a replica first had that version.
        self._first_loaded = (NO_VERSION, 0.0)
        self._asleep = False  # While the engine sleeps, every replica is paused and has no cache.
        # Loads wait while the replicas have no GPU memory for weights, because they would write to freed memory.
        self._has_weight_memory = True

    async def expect(self, version: int) -> int:
        """Makes later requests wait for `version` of the weights. Returns the number of replicas in service."""
        self._pool.start()
        self._expected = version
        return len(self._in_service())

    async def offer(self, version: int, error: BaseException | None = None) -> None:
        """Lets the replicas load `version`. If the ranks failed to send that version, `error` fails every request."""
        if error:
            self._pool.fail(error)
        else:
            self._offered = max(self._offered, version)
            self._pool.spawn(self._receiver.offer(version))
            self._pool.notify()

    async def until_loaded(self, count: int) -> None:
        """Waits until `count` replicas hold the expected weights."""
        await self._pool.until(lambda: sum(each.version == self._expected for each in self._in_service()) >= count)

    async def connect(self, addresses: list[str]) -> None:
        """Uses colocated servers, which start after the engine is made, and waits until each server answers."""
        self._pool.addresses = addresses
        self._pool.start()
        await self._pool.until(lambda: len(self._pool.members) >= len(addresses))

    async def sleep(self, keep_weights: bool) -> None:
        """Frees the replicas' GPUs. The completions under way continue when the replicas wake.

        Weights that are kept wait in host memory. Otherwise each replica must load a whole version again, even if
        the version has not changed.
        """
        self._asleep = True
        self._has_weight_memory = False
        if not keep_weights:
            self._offered = NO_VERSION
            for replica in self._in_service():
                replica.version = NO_VERSION
        await self._tell_all("/sleep", level="1" if keep_weights else "2", mode="keep")

    async def wake_weights(self) -> None:
        """Gives the replicas the GPU memory for their weights back, but not yet the memory for their cache."""
        if not self._has_weight_memory:
            await self._tell_all("/wake_up", tags="weights")
            self._has_weight_memory = True
            self._pool.notify()

    async def wake(self) -> None:
        if self._asleep:
            await self._tell_all("/wake_up")
            self._asleep = False
            self._pool.notify()

    async def generate(self, request: Request) -> Response:
        oldest = self._expected

        def is_ready(replica: Replica) -> bool:
            return replica.version == self._offered >= oldest and not self._asleep

        def choose(failed_on: Replica | None) -> Replica | None:
            return route(self._candidates(), prefer=request.cached_on, avoid=failed_on, is_ready=is_ready)

        async def send(replica: Replica) -> Response:
            version = self._offered
            with self._receiver.using(version):
                reply = await self._post(replica, request, version)
            return Response([_completion(choice, request) for choice in reply["choices"]], version, replica.name)

        return await send_with_retries(self._pool, choose, send, service="vLLM")

    async def close(self) -> None:
        await self._pool.close()

    def _in_service(self) -> list[Replica]:
        """Returns the replicas that have loaded some version of this attempt's weights."""
        return [replica for replica in self._pool.members if replica.version is not None]

    def _candidates(self) -> list[Replica]:
        """Returns the replicas that a request may go to. A replica that is slow to load drops out after a while."""
        loaded = [replica for replica in self._in_service() if replica.version == self._offered]
        version, since = self._first_loaded
        is_overdue = version == self._offered and time.monotonic() >= since + LOADING_GRACE_SECONDS
        return loaded if loaded and is_overdue else self._in_service()

    async def _tell_all(self, path: str, **query: str) -> None:
        """Posts to every colocated server. A server that is out of reach gets up to CONTROL_SECONDS to come back."""

        async def tell(url: str) -> None:
            deadline = time.monotonic() + CONTROL_SECONDS
            while True:
                replica = self._newest_at[url]
                try:
                    await replica.post(path, **query)
                    return
                except (Unreachable, ReplicaError) as error:
                    if isinstance(error, ReplicaError) or time.monotonic() > deadline:
                        raise JobError(f"{replica.name} did not take {path}: {error}") from None
                await asyncio.sleep(replica_pool.POLL_SECONDS)

        await asyncio.gather(*map(tell, self._newest_at))

    async def _post(self, replica: Replica, request: Request, version: int) -> Any:
        names = {"model": self._receiver.model_name(version), "cache_salt": self._receiver.label(version)}
        if not self._images or not request.images or min(request.prompt) >= 0:
            prompt = {"prompt": request.prompt, "return_token_ids": True}
            return await replica.post(TEXT_ROUTE, names | prompt | self._sampling(request))
        prompt = await asyncio.to_thread(self._images.prompt, request.prompt, request.images, names["cache_salt"])
        reply = await replica.post(IMAGE_ROUTE, names | prompt | {"sampling_params": self._sampling(request)})
        self._images.check(request.prompt, reply)
        return reply

    def _sampling(self, request: Request) -> Json:
        """Returns a request's sampling settings, which have no seed.

        vLLM samples seeded requests one at a time, and a long seeded prompt crashes its CPU build.
        """
        return {
            "n": request.count,
            "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "stop_token_ids": list(self._stops.ids),
            "stop": [*self._stops.strings, *request.stop_strings],
            "skip_special_tokens": False,  # A stop string may be a special token.
            "logprobs": 0,
            "logit_bias": dict.fromkeys(map(str, self._stops.banned), LOWEST_BIAS) or None,
            "routed_experts_prompt_start": len(request.prompt) if request.routes_from is None else request.routes_from,
        }

    async def _monitor(self, url: str) -> None:
        """Keeps whichever vLLM process is at `url` in the pool, and on the newest weights."""
        failures = 0

        async def keep_loaded(replica: Replica) -> None:
            nonlocal failures
            while True:
                await self._pool.until(
                    lambda: self._offered > (NO_VERSION if replica.version is None else replica.version)
                )
                await self._load(replica)
                failures = 0

        while True:
            async with aclosing(Replica(url, self._token)) as replica:
                self._newest_at[url] = replica
                try:
                    await replica.check()
                    with self._pool.holding(replica):
                        await _until_either_fails(replica.watch(), keep_loaded(replica))
                except Unreachable as error:
                    if replica.version is not None:
                        log.warning("%s is out of reach: %s", replica.name, error)
                except ReplicaError as error:
                    failures += 1
                    if failures >= MAX_LOAD_FAILURES:
                        raise JobError(f"{replica.name} cannot load new weights: {error}") from None
                    log.warning("%s will be given its weights again: %s", replica.name, error)
            await asyncio.sleep(replica_pool.POLL_SECONDS)

    async def _load(self, replica: Replica) -> None:
        """Loads the offered weights into a replica.

        Completions under way then continue from their existing KV cache.
        """
        await self._pool.until(lambda: self._has_weight_memory)
        pauses = self._receiver.pauses and not self._asleep
        if pauses:
            await self._receiver.prefetch(replica, self._offered)
            await replica.post("/pause", mode="keep", clear_cache="false")
        version = await self._receiver.load(replica, self._offered)
        if pauses:  # A failed load leaves a model that cannot run, so the replica then stays paused.
            await replica.post("/resume")
        if replica.version is None:
            log.info("%s has joined, with the weights of step %d.", replica.name, version)
        replica.version = version
        if version != self._first_loaded[0] and version == self._offered:
            self._first_loaded = version, time.monotonic()
            self._pool.spawn(self._notify_after(LOADING_GRACE_SECONDS))
        self._pool.notify()

    async def _notify_after(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        self._pool.notify()


async def _until_either_fails(*endless: Coroutine[None, None, None]) -> None:
    tasks = [asyncio.create_task(work) for work in endless]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _completion(choice: Json, request: Request) -> Completion:
    ids = choice["token_ids"]
    reason = choice["finish_reason"]
    if reason not in ("stop", "length") or not ids:
        raise ReplicaError(f"a completion ended with {reason!r}")
    if reason == "length" and len(ids) < request.max_tokens:
        raise InputError(
            f"vLLM cut a completion at {len(ids)} tokens, short of maxNewTokens: its --max-model-len is too small"
            f" for a prompt of {len(request.prompt)}."
        )
    given = choice["logprobs"]  # The two routes spell log-probabilities differently.
    logprobs = given.get("token_logprobs") or [token["logprob"] for token in given["content"]]
    return Completion(ids, logprobs, reason == "length", _routes(choice, request))


def _routes(choice: Json, request: Request) -> Routes | None:
    """Returns the routes of a completion, which vLLM sends as base64 of a NumPy file, if it has been told to.

    Routes that are too few, or that are all 0 as for some hybrid models, are no record of what the routers chose.
    """
    if request.routes_from is None or not choice.get("routed_experts"):
        return None
    routes: Routes = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
    count = len(request.prompt) + len(choice["token_ids"]) - 1 - request.routes_from
    return routes[:count] if len(routes) >= count and routes.any() else None

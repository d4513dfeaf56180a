"""Connects the orchestrator to an environment's own pods. The pods never call the trainer."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from urllib.parse import urlencode

from rljob_api.environment import ENVIRONMENT, Environment
from rljob_trainer.base.replica_pool import POLL_SECONDS, ReplicaPool, occupying, route
from rljob_trainer.workers.envs.protocol import ROUTE, Channel, Disconnected, EpisodeTimeout, TimedOut, connect
from rljob_trainer.workers.errors import Outage
from rljob_trainer.workers.pool import START_SECONDS

log = logging.getLogger(__name__)
HEARTBEAT_SECONDS = 30  # A pod on a lost node closes no connection, so only a missed heartbeat shows the loss.
WARN_SECONDS = 60


@dataclass(eq=False)
class _Pod:
    name: str  # A pod is named by its URL.
    busy: int = 0
    has_failed: asyncio.Event = field(default_factory=asyncio.Event)


class PodWorkers:
    """Gives each episode to the least busy pod. While no pod answers, an episode waits and does not fail."""

    def __init__(self, settings: Environment, addresses: list[str], key: str, name: str = ENVIRONMENT) -> None:
        self._route = f"{ROUTE}?{urlencode({'environment': name})}"
        self._key = key
        # A pod accepts an episode only once it has a worker for the episode, which may first have to start.
        self._seconds_to_accept = START_SECONDS + settings.timeout_seconds
        self._pool: ReplicaPool[_Pod] = ReplicaPool(addresses, self._monitor)
        self._warned_at = -math.inf

    @asynccontextmanager
    async def connect(self, *, alone: bool = False) -> AsyncIterator[Channel]:
        async with AsyncExitStack() as exits:
            pod, channel = await self._open(f"{self._route}&alone" if alone else self._route, exits)
            try:
                yield channel
            except EpisodeTimeout:
                with suppress(Disconnected):
                    await channel.send(TimedOut())
                raise
            except Disconnected:
                raise Outage(f"its pod at {pod.name} was lost") from None

    async def close(self) -> None:
        await self._pool.close()

    async def _monitor(self, url: str) -> None:
        """Keeps a pod in the pool, except for a pause after each connection that has failed."""
        pod = _Pod(url)
        while True:
            with self._pool.holding(pod):
                await pod.has_failed.wait()
            await asyncio.sleep(POLL_SECONDS)
            pod.has_failed.clear()

    async def _open(self, path: str, exits: AsyncExitStack) -> tuple[_Pod, Channel]:
        while True:
            pod = await self._next_pod()
            async with AsyncExitStack() as attempt:
                attempt.enter_context(occupying(pod))
                try:
                    async with asyncio.timeout(self._seconds_to_accept):
                        connection = connect(pod.name + path, self._key, HEARTBEAT_SECONDS)
                        channel = await attempt.enter_async_context(connection)
                except (Disconnected, TimeoutError) as error:
                    pod.has_failed.set()
                    self._warn(f"{pod.name}: {error}")
                    continue
                exits.push_async_exit(attempt.pop_all())
                return pod, channel

    async def _next_pod(self) -> _Pod:
        self._pool.start()
        while True:
            try:
                async with asyncio.timeout(2 * POLL_SECONDS):
                    return await self._pool.until(self._least_busy)
            except TimeoutError:
                self._warn("none has an address")

    def _least_busy(self) -> _Pod | None:
        return route(pod for pod in self._pool.members if not pod.has_failed.is_set())

    def _warn(self, cause: str) -> None:
        if not self._least_busy() and time.monotonic() - self._warned_at >= WARN_SECONDS:
            log.warning("Waiting for a pod of the environment (%s).", cause)
            self._warned_at = time.monotonic()

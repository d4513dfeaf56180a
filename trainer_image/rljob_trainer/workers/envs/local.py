"""Runs an environment's episodes in worker processes on this machine or in this pod."""

import asyncio
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol
from weakref import WeakKeyDictionary

from rljob_api.environment import Environment
from rljob_trainer.base.actors import ProcessEnded
from rljob_trainer.workers.envs.protocol import ROUTE, Channel, Disconnected, EpisodeTimeout, WorkerEnded, connect
from rljob_trainer.workers.envs.server import EnvServer
from rljob_trainer.workers.errors import Outage
from rljob_trainer.workers.pool import START_SECONDS, UNLIMITED, Worker, WorkerPool
from rljob_trainer.workers.variables import Access

EPISODES_BEFORE_ANOTHER = 32  # Another process starts once each process has this many episodes.
EPISODES_BETWEEN_LEAK_CHECKS = 32
_NO_TRACING = "OPENAI_AGENTS_DISABLE_TRACING"


class Workers(Protocol):
    """Manages the processes that run an environment's code. They start when an episode first needs them."""

    def connect(self, *, alone: bool = False) -> AbstractAsyncContextManager[Channel]:
        """Opens a channel to a worker, for one episode.

        An EpisodeTimeout that leaves the block marks the worker as possibly stuck. An episode that runs `alone`
        shares its process with no other episode, so another episode's crash cannot hit it.
        """

    async def close(self) -> None: ...


class LocalWorkers:
    """Runs many episodes in each process. A thread that hangs cannot be ended, so its whole process is replaced."""

    def __init__(
        self, settings: Environment, config_maps: Path, access: Access | None = None, has_sandbox: bool = False
    ) -> None:
        self._timeout_seconds = settings.timeout_seconds
        self._key = secrets.token_urlsafe(32)
        folder = str(config_maps / settings.config_map) if settings.config_map else None
        load = partial(EnvServer, settings, folder, self._key, has_sandbox)
        # An agent calls its API on loopback, which must not go through a proxy.
        no_proxy = ",".join(filter(None, [os.environ.get("no_proxy", os.environ.get("NO_PROXY")), "127.0.0.1"]))
        variables = replace(access or Access(), allowed=settings.env or ()).changes() | {"no_proxy": no_proxy}
        # Unless it is told otherwise, OpenAI's Agents SDK sends every conversation to OpenAI as a trace.
        variables[_NO_TRACING] = os.environ.get(_NO_TRACING, "1")
        self._shared = WorkerPool(
            load, concurrency=UNLIMITED, tasks_before_another=EPISODES_BEFORE_ANOTHER, variables=variables
        )
        self._alone = WorkerPool(load, variables=variables)
        self._ports: WeakKeyDictionary[Worker[EnvServer], asyncio.Future[int]] = WeakKeyDictionary()

    @asynccontextmanager
    async def connect(self, *, alone: bool = False) -> AsyncIterator[Channel]:
        pool = self._alone if alone else self._shared
        async with AsyncExitStack() as exits:
            worker = await pool.acquire()
            exits.callback(self._release, pool, worker)
            if worker not in self._ports:
                self._ports[worker] = asyncio.ensure_future(_listen(worker))
            try:
                yield await self._open(await asyncio.shield(self._ports[worker]), exits)
            except (Disconnected, WorkerEnded, EpisodeTimeout) as error:
                worker.retire()
                raise (WorkerEnded("its process has ended") if isinstance(error, Disconnected) else error) from None

    async def close(self) -> None:
        for port in self._ports.values():
            port.cancel()
        self._shared.close()
        self._alone.close()

    async def _open(self, port: int, exits: AsyncExitStack) -> Channel:
        try:
            async with asyncio.timeout(self._timeout_seconds):
                return await exits.enter_async_context(connect(f"http://127.0.0.1:{port}{ROUTE}", self._key))
        except TimeoutError:
            raise EpisodeTimeout("its process does not answer. Async code must not block") from None

    def _release(self, pool: WorkerPool[EnvServer], worker: Worker[EnvServer]) -> None:
        """Ends an episode's use of a worker, and now and then retires a worker whose code has leaked too much."""

        def retire_if_leaking(answer: asyncio.Future[bool]) -> None:
            if answer.exception() or answer.result():
                worker.retire()

        pool.release(worker)
        if worker.in_service and self._ports[worker].done() and not worker.finished % EPISODES_BETWEEN_LEAK_CHECKS:
            asyncio.wrap_future(worker.actor.call(EnvServer.has_leaked, worker.busy)).add_done_callback(
                retire_if_leaking
            )


async def _listen(worker: Worker[EnvServer]) -> int:
    """Waits for a worker to load the environment's code, and returns the port on which the worker takes episodes."""
    try:
        async with asyncio.timeout(START_SECONDS):
            await worker.until_loaded()
            return await asyncio.wrap_future(worker.actor.call(EnvServer.listen))
    except ProcessEnded as error:
        raise WorkerEnded(f"{error} while it loaded") from None
    except (Outage, TimeoutError):
        raise WorkerEnded(f"it did not load within {START_SECONDS} s") from None

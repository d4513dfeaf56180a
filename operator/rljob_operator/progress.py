"""This module polls trainers for their progress. The polls are concurrent, so a slow trainer delays no other."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import aiohttp
from pydantic import ValidationError
from yarl import URL

from rljob_api import Report, pod
from rljob_api.sandbox import Demand, Offer
from rljob_operator import reports

# A whole request for a trainer's progress may take at most this long, however slowly its bytes arrive.
DEADLINE_SECONDS = 4
MAX_CONNECTIONS = 512
MAX_DEMAND_BYTES = 2**20


class ProgressReader:
    """A ProgressReader requests trainers' progress on a thread of its own, until it is closed."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._connections = asyncio.Semaphore(MAX_CONNECTIONS)
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="Progress", daemon=True)
        self._thread.start()

    def read(self, ip: str, then: Callable[[Report | None], None]) -> Future[None]:
        """Requests a trainer's report and passes it to `then`, which runs on the reader's thread and must not block."""

        async def call() -> None:
            async with self._connections:
                then(await _ask(ip))

        return asyncio.run_coroutine_threadsafe(call(), self._loop)

    def trade(self, ip: str, key: str, offer: Offer, then: Callable[[Demand], None]) -> Future[None]:
        """Tells a trainer about its sandbox pods, and passes its demand to `then`, if it answers with one."""

        async def call() -> None:
            url = URL.build(scheme="http", host=ip, port=pod.DEMAND_PORT, path=pod.DEMAND_ROUTE)
            options = {"json": offer.to_json(), "headers": {"authorization": f"Bearer {key}"}}
            async with self._connections:
                with suppress(ValidationError):
                    then(Demand.model_validate_json(await _fetch("POST", url, MAX_DEMAND_BYTES, **options) or b""))

        return asyncio.run_coroutine_threadsafe(call(), self._loop)

    def close(self) -> None:
        """Cancels the running requests, and ends the thread."""
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closing.wait())


async def _ask(ip: str) -> Report | None:
    url = URL.build(scheme="http", host=ip, port=pod.TRAINER_PORT, path="/progress")
    text = await _fetch("GET", url, reports.MAX_BYTES)
    return None if text is None else reports.read_report(text)


async def _fetch(method: str, url: URL, most_bytes: int, **options: Any) -> bytes | None:
    """Returns the body of a reply, or None if the request fails or the body is too long."""
    try:
        async with (
            asyncio.timeout(DEADLINE_SECONDS),
            aiohttp.request(method, url, allow_redirects=False, auto_decompress=False, **options) as reply,
        ):
            await reply.content.readexactly(most_bytes + 1)
    except asyncio.IncompleteReadError as whole:
        return whole.partial
    except (OSError, aiohttp.ClientError, aiohttp.http.HttpProcessingError):
        pass
    return None

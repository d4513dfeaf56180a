"""Manages the connection to one vLLM process."""

import asyncio
import json
from typing import Any, NoReturn

import aiohttp

from rljob_api.errors import InputError, JobError
from rljob_trainer.base import replica_pool

TEXT_ROUTE = "/v1/completions"
IMAGE_ROUTE = "/inference/v1/generate"  # This route takes token ids together with images.
HEALTH_SECONDS = 45  # A replica that does not answer a health check in this time counts as lost.
# Every call but a completion has this deadline. The slowest call loads a large model from a slow volume.
CONTROL_SECONDS = 900


class Unreachable(JobError):
    """A vLLM process has ended, has restarted, or has not yet come up."""


class ReplicaError(JobError):
    """A vLLM process has answered with an error."""


class Replica:
    """Sends requests to one vLLM process. After the process restarts, or after `aclose`, requests raise Unreachable."""

    def __init__(self, url: str, token: str) -> None:
        self.name = url  # The name is the URL until the first health check replaces it with the process's own name.
        self.version: int | None = None  # The replica is known to hold this version of the weights.
        self.busy = 0
        self._headers = {"authorization": f"Bearer {token}"}
        self._session = aiohttp.ClientSession(
            url,
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),  # vLLM closes idle connections after 5 s.
        )

    async def check(self) -> None:
        """Checks the replica's health. The first check ties this object to the process that answers."""
        try:
            async with self._session.get(
                "/health", headers=self._headers, timeout=aiohttp.ClientTimeout(HEALTH_SECONDS, sock_connect=10)
            ) as reply:
                reply.raise_for_status()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unreachable(_describe(error)) from None
        self._headers["x-rljob-boot"] = reply.headers["x-rljob-boot"]
        self.name = reply.headers["x-rljob-worker"]

    async def watch(self) -> NoReturn:
        """Checks the replica's health forever, even during other calls, and raises once the replica is out of reach."""
        while True:
            await asyncio.sleep(replica_pool.POLL_SECONDS)
            await self.check()

    async def get(self, route: str) -> Any:
        return await self._request("GET", route, None, {})

    async def post(self, route: str, body: Any = None, **query: str) -> Any:
        return await self._request("POST", route, body, query)

    async def call(self, method: str, **arguments: Any) -> list[Any]:
        """Runs a method of our WorkerExtension in each of the replica's workers, and returns their results."""
        reply = await self.post("/collective_rpc", {"method": method, "kwargs": arguments})
        return list(reply["results"]) if reply else []

    async def _request(self, verb: str, route: str, body: Any, query: dict[str, str]) -> Any:
        is_completion = route in (TEXT_ROUTE, IMAGE_ROUTE)
        timeout = aiohttp.ClientTimeout(None if is_completion else CONTROL_SECONDS, sock_connect=10)
        options: dict[str, Any] = {"json": body, "params": query, "headers": self._headers, "timeout": timeout}
        try:
            async with self._session.request(verb, route, **options) as reply:
                status = reply.status
                text = await reply.text()
        except (aiohttp.ClientError, TimeoutError, RuntimeError) as error:  # A closed session raises RuntimeError.
            raise Unreachable(_describe(error)) from None
        if status == 401:
            raise JobError(f"{self.name} does not accept the job's token.")
        if status == 409:
            raise Unreachable("it has restarted")
        # Only a completion request holds the user's input, so only its refusal is an InputError.
        if status == 400 and is_completion:
            raise InputError(f"vLLM refused {route}: {text:.500}")
        if status != 200:
            raise ReplicaError(f"{route} answered {status}: {text:.500}")
        return json.loads(text) if text.startswith("{") else None

    async def aclose(self) -> None:
        """Closes the connection. The requests under way fail, so that they are sent to another replica."""
        self.version = None
        await self._session.close()


def _describe(error: Exception) -> str:
    """Describes an error without its repr, in which aiohttp would show the request's headers and so the token."""
    return f"{type(error).__name__}: {error}"

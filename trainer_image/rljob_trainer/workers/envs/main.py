"""Runs an environment pod's main process, which hands each episode to a worker and runs none of the user's code."""

import asyncio
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from aiohttp import web
from pydantic import TypeAdapter

from rljob_api import pod
from rljob_api.environment import ENVIRONMENT, Environment, Hosted
from rljob_trainer.base.pod_context import PodContext
from rljob_trainer.base.processes import allow_many_connections
from rljob_trainer.workers.envs.local import LocalWorkers
from rljob_trainer.workers.envs.pods import HEARTBEAT_SECONDS
from rljob_trainer.workers.envs.protocol import (
    ROUTE,
    Channel,
    Disconnected,
    EpisodeTimeout,
    Failure,
    TimedOut,
    accept,
)
from rljob_trainer.workers.errors import ScoringError
from rljob_trainer.workers.keys import check_key
from rljob_trainer.workers.packages import variables_for
from rljob_trainer.workers.variables import Access


def make_app(workers: Mapping[str, LocalWorkers], key: str) -> web.Application:
    async def health(_: web.Request) -> web.Response:
        return web.Response()

    async def episode(request: web.Request) -> web.StreamResponse:
        """Accepts an episode only once a worker is ready, so that loading does not count as the episode's time."""
        check_key(request, key)
        accepted = None
        try:
            async with workers[request.query.get("environment", ENVIRONMENT)].connect(
                alone="alone" in request.query
            ) as worker:
                accepted = await accept(request, HEARTBEAT_SECONDS)
                await _relay(accepted[1], worker)
        except ScoringError as error:
            accepted = accepted or await accept(request)
            with suppress(Disconnected):
                await accepted[1].send(Failure.of(error))
        except ConnectionError:  # The trainer has given up waiting.
            return web.Response()
        return accepted[0]

    app = web.Application()
    app.add_routes([web.get("/health", health), web.get(ROUTE, episode)])
    return app


async def _relay(trainer: Channel, worker: Channel) -> None:
    """Relays messages both ways until either side is done. Only the loss of the worker raises Disconnected."""

    async def inward() -> None:
        while True:
            try:
                message = await trainer.receive()
            except Disconnected:
                return
            if isinstance(message, TimedOut):
                raise EpisodeTimeout("the episode was given up")
            await worker.send(message)

    async def outward() -> None:
        while True:
            message = await worker.receive()
            with suppress(Disconnected):
                await trainer.send(message)

    directions = [asyncio.create_task(inward()), asyncio.create_task(outward())]
    try:
        await next(asyncio.as_completed(directions))
    finally:
        for direction in directions:
            direction.cancel()
        await asyncio.gather(*directions, return_exceptions=True)


def _hosted(text: bytes) -> Hosted:
    """Reads the pod's settings. A job with one environment, no packages and no sandbox has only that environment."""
    found: Hosted | Environment = TypeAdapter(Hosted | Environment).validate_json(text)
    return found if isinstance(found, Hosted) else Hosted(environments={ENVIRONMENT: found})


def main() -> None:
    allow_many_connections()
    context = PodContext(os.environ)
    hosted = _hosted(Path(context[pod.ENVIRONMENT_FILE]).read_bytes())
    secrets = [name for each in hosted.environments.values() for name in each.env or ()]
    access = Access(secrets=secrets, packages=variables_for(hosted.packages))
    with context.copy_of_code({each.config_map for each in hosted.environments.values() if each.config_map}) as code:
        workers = {
            name: LocalWorkers(each, code, access, hosted.has_sandbox) for name, each in hosted.environments.items()
        }
        app = make_app(workers, context[pod.JOB_ID])
        web.run_app(app, host=context.address, port=int(context[pod.PORT]), shutdown_timeout=0.1, backlog=4096)


if __name__ == "__main__":
    main()

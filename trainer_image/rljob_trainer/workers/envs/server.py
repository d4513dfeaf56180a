"""Serves an environment's code from a worker process, behind a WebSocket on loopback."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from aiohttp import web

from rljob_api.environment import Environment
from rljob_api.errors import InputError
from rljob_trainer.workers.envs.adapters.agent import AgentAdapter
from rljob_trainer.workers.envs.adapters.agent_api import AgentApi
from rljob_trainer.workers.envs.adapters.base import EnvAdapter, Policy
from rljob_trainer.workers.envs.adapters.gym import GymAdapter
from rljob_trainer.workers.envs.adapters.harbor import HarborAdapter
from rljob_trainer.workers.envs.adapters.leaks import OWN_THREAD, LeakDetector
from rljob_trainer.workers.envs.adapters.open_env import OpenEnvAdapter
from rljob_trainer.workers.envs.adapters.tools import FactoryAdapter, ToolsAdapter
from rljob_trainer.workers.envs.adapters.verifiers_env import VerifiersAdapter
from rljob_trainer.workers.envs.protocol import (
    MAX_MIB,
    ROUTE,
    Channel,
    Description,
    Disconnected,
    Failure,
    Start,
    accept,
)
from rljob_trainer.workers.errors import UserCodeBug
from rljob_trainer.workers.keys import check_key
from rljob_trainer.workers.user_code import UserCode

# Each episode adds this many threads for asyncio.to_thread, in which an agent may wait for the model.
THREADS_PER_EPISODE = 8


class EnvServer:
    """Loads an environment's code and runs its episodes. If loading fails, every episode is sent the error."""

    def __init__(self, settings: Environment, folder: str | None, key: str, has_sandbox: bool = False) -> None:
        self._has_sandbox = has_sandbox
        self._key = key
        self._code = UserCode(folder, settings.env or ())
        self._settings = settings
        self._leak_detector = LeakDetector()
        self._socket = socket.create_server(("127.0.0.1", 0))
        self._port: int = self._socket.getsockname()[1]
        self._app = web.Application(client_max_size=MAX_MIB << 20)
        self._app.add_routes([web.get(ROUTE, self._handle)])
        self._adapter: EnvAdapter | InputError
        try:
            self._adapter = self._load(settings)
        except InputError as error:
            self._adapter = error

    async def listen(self) -> int:
        """Starts to accept episodes, and returns the port."""
        threads = THREADS_PER_EPISODE * self._settings.concurrency  # The threads start only when they are needed.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(threads, OWN_THREAD))
        runner = web.AppRunner(self._app, access_log=None)
        await runner.setup()
        await web.SockSite(runner, self._socket, backlog=4096).start()
        return self._port

    async def has_leaked(self, episodes: int) -> bool:
        """Returns whether the code has leaked so much that the process should be replaced.

        `episodes` is the number of episodes under way.
        """
        return self._leak_detector.has_leaked(episodes)

    def _load(self, settings: Environment) -> EnvAdapter:
        load = self._code.load
        if settings.tools:
            return ToolsAdapter(list(map(load, settings.tools)), self._has_sandbox)
        if settings.factory:
            return FactoryAdapter(load(settings.factory))
        if settings.gym:
            return GymAdapter(load(settings.gym))
        if settings.agent:
            run = load(settings.agent)
            return AgentAdapter(run, self._agent_api(), self._code.form_for(run))
        if settings.harbor:
            return HarborAdapter(settings.harbor)
        if settings.verifiers:
            return VerifiersAdapter(settings.verifiers, settings.kwargs or {}, settings.max_turns, self._agent_api())
        if settings.mcp:
            from rljob_trainer.workers.envs.adapters.mcp_tools import McpAdapter  # mcp takes a second to import.

            return McpAdapter(settings.mcp)
        assert settings.open_env
        return OpenEnvAdapter(settings.open_env)

    def _agent_api(self) -> AgentApi:
        api = AgentApi(f"http://127.0.0.1:{self._port}")
        self._app.add_routes(api.routes())
        return api

    def _digest(self) -> str:
        return self._adapter.digest() if isinstance(self._adapter, HarborAdapter) else self._code.digest()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        """Serves one episode, or one request for a description.

        The server waits for the orchestrator to close the connection, so that to the orchestrator a lost connection
        always means a lost worker.
        """
        check_key(request, self._key)
        response, channel = await accept(request)
        channel.secrets = self._settings.env or ()
        with suppress(Disconnected):
            first = await channel.receive()
            if isinstance(self._adapter, InputError):
                await channel.send(Failure.of(self._adapter))
            elif isinstance(first, Start):
                await self._play_while_wanted(self._adapter, first, channel)
            else:
                await channel.send(Description(code=self._digest(), gives_reward=self._adapter.gives_reward))
            await channel.receive()
        return response

    async def _play_while_wanted(self, adapter: EnvAdapter, start: Start, channel: Channel) -> None:
        async def play() -> None:
            with suppress(Disconnected):
                try:
                    await channel.send(await adapter.play(start, policy))
                except InputError as error:
                    await channel.send(Failure.of(UserCodeBug(str(error))))
                except (Exception, asyncio.CancelledError) as error:  # The user's code may itself raise CancelledError.
                    await channel.send(Failure.of(self._code.as_failure(error)))

        policy = Policy(channel, has_sandbox=self._has_sandbox)
        playing = asyncio.create_task(play())
        try:
            await policy.listen()
        finally:
            policy.close()
            playing.cancel()
            await playing

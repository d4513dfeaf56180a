"""Implements `environment.verifiers`, by running an environment of the verifiers package in this worker."""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import AsyncExitStack
from itertools import islice
from typing import Any

from pydantic import ValidationError

from rljob_api import InputError
from rljob_api.base import Json
from rljob_trainer.text.thinking import Form
from rljob_trainer.workers.envs.adapters.agent_api import BY_MODEL, AgentApi
from rljob_trainer.workers.envs.adapters.base import Policy
from rljob_trainer.workers.envs.adapters.calling import as_reward
from rljob_trainer.workers.envs.protocol import End, Start
from rljob_trainer.workers.errors import ConnectionFailed, ScoringError, UserCodeBug, brief

INDEX_COLUMN = "seed"  # This column, which data's `seeds` writes, holds the index of a row's task in the taskset.
_HARNESS = "rljob_harness"


class VerifiersAdapter:
    """Runs each episode through the package's own code, with rljob's harness and sandbox in place of the package's.

    By default the package would rent a sandbox from a cloud service, and install its harness from the internet.
    """

    gives_reward = True

    def __init__(self, name: str, kwargs: Json, max_turns: int, api: AgentApi) -> None:
        try:
            from verifiers.v1.utils.loaders import load_environment
        except ModuleNotFoundError as error:
            raise InputError(
                f"{error}. Add verifiers==0.4.0 and the environment's own package to spec.packages"
            ) from None
        from rljob_trainer.workers.envs.adapters import verifiers_harness

        sys.modules[_HARNESS] = verifiers_harness  # The package imports a harness by a name without dots.
        self._harness = verifiers_harness
        self._harness.install()
        self._api = api
        try:
            self._env = load_environment(_config_of(name, kwargs, max_turns))
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"kwargs: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
        except (ImportError, ValueError, TypeError, AttributeError) as error:
            raise InputError(brief(str(error))) from None
        self._unread: Iterator[Any] | None = None
        self._tasks: list[Any] = []
        self._serving: AsyncExitStack | None = None
        self._preparing = asyncio.Lock()

    async def play(self, start: Start, policy: Policy) -> End:
        import verifiers.v1 as vf

        task = await self._task(start.row.get(INDEX_COLUMN))
        system = [message["content"] for message in start.prompt if message["role"] == "system"]
        task = task.with_system_prompt(system[0]) if system else task
        client = vf.EvalClientConfig(base_url=self._api.base_url(BY_MODEL), api_key_var="RLJOB_NO_KEY")
        with self._api.session(policy, Form.SPLIT) as session, self._harness.for_episode(policy):
            episode = await self._env.run_episode(task, vf.ModelContext(model=session.key, client=client))
        own = [trace for trace in episode.traces if trace.agent.config.model == session.key]
        if not episode.ok and session.at_limit:
            return session.end(0, gave_up=True)
        if not episode.ok:
            errors = [*(error for trace in episode.traces for error in trace.errors), *episode.errors]
            kind = ConnectionFailed if errors and errors[0].type == "ProviderError" else ScoringError
            raise kind(brief(f"{errors[0].type}: {errors[0].message}" if errors else "its episode was not ok"))
        if len(own) != 1:
            raise UserCodeBug(f"it ran the model as {len(own)} agents, and an episode can have only one reward")
        return session.end(as_reward(own[0].reward, "the task"))

    async def _task(self, index: object) -> Any:
        if not str(index).isdecimal():
            raise UserCodeBug(
                f'its column "{INDEX_COLUMN}" must hold the index of a task. Use seeds in place of a file'
            )
        wanted = int(str(index)) + 1
        async with self._preparing:
            if not self._serving:
                serving = AsyncExitStack()
                await serving.enter_async_context(self._env.serving())
                self._serving = serving
            if wanted > len(self._tasks):
                await asyncio.to_thread(self._read, wanted)
        if wanted > len(self._tasks):
            raise UserCodeBug(f"the taskset has {len(self._tasks)} tasks, so the seeds must be below that number")
        return self._tasks[wanted - 1]

    def _read(self, count: int) -> None:
        """Reads the taskset up to its first `count` tasks. A taskset may be endless."""
        unread = self._unread or iter(self._env.taskset)
        self._unread = None
        try:
            self._tasks.extend(islice(unread, count - len(self._tasks)))
        except BaseException:  # A generator that has raised is finished, so the next episode starts a new one.
            self._tasks.clear()
            raise
        self._unread = unread


def _config_of(name: str, kwargs: Json, max_turns: int) -> Any:
    from verifiers.v1.configs.agent import agent_config_fields
    from verifiers.v1.utils.loaders import resolve_env_config

    given = {"taskset": kwargs | {"id": name}}
    plain = resolve_env_config(given)
    seats = agent_config_fields(plain)
    if len(own := [seat for seat, config in seats.items() if not config.client]) != 1:
        raise InputError(f"{name} has {len(own)} agents without a model of their own, and rljob trains exactly one")
    changes: dict[str, Json] = {}
    for seat, harness in plain.agent_harnesses().items():
        if harness.id not in ("null", "bash"):
            raise InputError(f"{name} needs the harness {harness.id}, and rljob supports only null and bash")
        ours = {"id": _HARNESS, "has_shell": harness.id == "bash"}
        changes[seat] = {"harness": ours, "runtime": {"type": "subprocess"}}
    # The package scores an episode that reaches its own limit on turns, but takes our refusal of a turn for a failure.
    changes[own[0]]["max_turns"] = min(seats[own[0]].max_turns or max_turns, max_turns)
    return resolve_env_config(given | changes)

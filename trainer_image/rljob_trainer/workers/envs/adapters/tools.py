"""Implements `environment.tools` and `environment.factory`, which follow TRL's interfaces for tools."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rljob_api import InputError
from rljob_trainer.workers.envs.adapters.base import Policy
from rljob_trainer.workers.envs.adapters.calling import Caller, as_observation, as_reward, attributes_of
from rljob_trainer.workers.envs.adapters.toolbox import Toolbox
from rljob_trainer.workers.envs.protocol import End, Start
from rljob_trainer.workers.errors import UserCodeBug

ROUTING_COLUMN = "environment"  # If the factory is a dict, this column holds the key for each row.


class ToolsAdapter:
    """Runs episodes with tools that are plain functions, and keep no state for an episode."""

    gives_reward = False

    def __init__(self, functions: Sequence[Callable[..., Any]], has_sandbox: bool) -> None:
        self._toolbox = Toolbox(functions, has_sandbox)

    async def play(self, start: Start, policy: Policy) -> End:
        dialogue = self._toolbox.dialogue(policy, start)
        used = await self._toolbox.use(dialogue, Caller(), policy)
        return used.added_to(dialogue.end(None))


@dataclass(frozen=True)
class _Instance:
    """Holds an object from the user's factory, with its tools and the thread that made the object."""

    environment: Any
    toolbox: Toolbox
    caller: Caller


class FactoryAdapter:
    """Runs episodes on objects from the user's factory, and resets each object to use it again.

    An object whose episode failed or was given up is discarded.
    """

    def __init__(self, factory: Callable[[], Any] | Mapping[str, Callable[[], Any]]) -> None:
        self._is_routed = isinstance(factory, Mapping)
        self._factories: Mapping[Any, Callable[[], Any]] = factory if isinstance(factory, Mapping) else {None: factory}
        self._idle: dict[object, list[_Instance]] = {name: [] for name in self._factories}
        classes = [each for each in self._factories.values() if isinstance(each, type)]
        for each in classes:
            _check_reset(each)
        self.gives_reward = len(classes) < len(self._factories) or any(hasattr(each, "get_reward") for each in classes)

    async def play(self, start: Start, policy: Policy) -> End:
        name = start.row.pop(ROUTING_COLUMN, None) if self._is_routed else None
        if name not in self._factories:
            raise UserCodeBug(
                f'its column "{ROUTING_COLUMN}" is {name!r:.80}, and must be one of {list(self._factories)}'
            )
        instance = self._idle[name].pop() if self._idle[name] else await self._make(name, policy.has_sandbox)
        environment = instance.environment
        caller = instance.caller

        dialogue = instance.toolbox.dialogue(policy, start)
        dialogue.add_to_prompt(as_observation(await caller.call_with_row(environment.reset, start, policy), "reset()"))
        used = await instance.toolbox.use(dialogue, caller, policy)
        get_reward = getattr(environment, "get_reward", None)
        reward = await caller.call(get_reward, **await policy.sandbox_for(get_reward)) if get_reward else None
        attributes = await caller.call(attributes_of, environment) if start.wants_attributes else None
        self._idle[name].append(instance)
        return used.added_to(dialogue.end(as_reward(reward, "get_reward()"), attributes))

    async def _make(self, name: object, has_sandbox: bool) -> _Instance:
        caller = Caller()
        environment = await caller.call(self._factories[name])
        _check_reset(type(environment))
        methods = (method for method, _ in inspect.getmembers(type(environment), inspect.isfunction))
        tools = [method for method in methods if method not in ("reset", "get_reward") and not method.startswith("_")]
        return _Instance(environment, Toolbox([getattr(environment, method) for method in tools], has_sandbox), caller)


def _check_reset(kind: type) -> None:
    if not callable(getattr(kind, "reset", None)):
        raise InputError(f"{kind.__name__} has no method reset")

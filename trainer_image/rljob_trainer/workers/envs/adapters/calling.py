"""Calls users' code, whether sync or async, and checks the values that the code returns."""

import asyncio
import inspect
import json
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from rljob_api.base import Json
from rljob_trainer.workers.envs.adapters.base import Policy
from rljob_trainer.workers.envs.adapters.content import is_image
from rljob_trainer.workers.envs.adapters.leaks import OWN_THREAD
from rljob_trainer.workers.envs.protocol import Start
from rljob_trainer.workers.errors import MAX_SCORE, CompletionBug, UserCodeBug, sandbox_advice

MAX_ATTRIBUTE_CHARACTERS = 1_000_000  # Rewards do not get an attribute whose JSON is longer than this.
_ENDS_A_LOOP = (StopIteration, SystemExit, KeyboardInterrupt)  # asyncio cannot pass these exceptions to a waiting task.


class Caller:
    """Calls the user's functions for one episode, or for one instance from a factory.

    Sync functions run in order on the caller's own thread. They therefore block no other episode, and may keep objects
    that are tied to a thread, such as a SQLite connection.
    """

    def __init__(self) -> None:
        # The thread starts with the first call, and ends with this object.
        self._thread = ThreadPoolExecutor(1, OWN_THREAD)

    async def call(self, function: Callable[..., Any], /, *arguments: object, **keywords: object) -> Any:
        def on_the_thread() -> object:
            try:
                return function(*arguments, **keywords)
            except _ENDS_A_LOOP as error:
                raise RuntimeError(repr(error)) from error

        if inspect.iscoroutinefunction(function):
            result = function(*arguments, **keywords)
        else:
            result = await asyncio.get_running_loop().run_in_executor(self._thread, on_the_thread)
        try:
            return await result if inspect.isawaitable(result) else result
        except _ENDS_A_LOOP as error:
            raise RuntimeError(repr(error)) from error

    async def call_with_row(self, function: Callable[..., Any], start: Start, policy: Policy, **others: object) -> Any:
        """Calls `function` with the row's columns that it accepts.

        A parameter named `messages` gets the prompt, unless a column has that name.
        """
        parameters = inspect.signature(function).parameters
        offered = ({"messages": start.prompt} if "messages" in parameters else {}) | start.row | others
        offered |= await policy.sandbox_for(function)
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        for name, parameter in parameters.items():
            is_named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if is_named and parameter.default is parameter.empty and name not in offered:
                choices = f"{', '.join(offered):.400}{sandbox_advice(name)}"
                raise UserCodeBug(f'its parameter "{name}" is no column. It can be given: {choices}')
        return await self.call(function, **{name: offered[name] for name in offered if takes_any or name in parameters})


def as_reward(value: Any, source: str) -> float | None:
    """Checks that `value` is a valid reward or None. `source` names the function that returned the value."""
    if value is None:
        return None
    if not hasattr(value, "__float__"):
        raise UserCodeBug(f"{source} gave a value of type {type(value).__name__} as its reward, which must be a number")
    if not abs(float(value)) <= MAX_SCORE:
        raise CompletionBug(f"{source} gave {value} as its reward, which must be a number within ±{MAX_SCORE:g}")
    return float(value)


def as_observation(value: object, source: str) -> object:
    """Refuses a value that is no image and has no readable text. Numbers and lists are accepted."""
    if is_image(value):
        return value
    has_no_text = type(value).__repr__ is object.__repr__ and type(value).__str__ is object.__str__
    dimensions = getattr(value, "ndim", 0)
    if has_no_text or dimensions or isinstance(value, bytes | bytearray | Iterator | AsyncIterator):
        raise UserCodeBug(
            f"{source} gave a value of type {type(value).__name__}. An observation must be text or an image"
            + (", and an image's array has the shape (height, width, 3) and the type uint8" if dimensions else "")
        )
    return value


def attributes_of(instance: object) -> Json:
    """Returns the object's attributes and properties that are plain data.

    Rewards run in other processes, so they get this copy instead of the object.
    """
    found = {}
    for name in dir(instance):
        if not name.startswith("__"):
            with suppress(Exception):
                text = json.dumps(getattr(instance, name), default=_as_plain_data)
                if len(text) <= MAX_ATTRIBUTE_CHARACTERS:
                    found[name] = json.loads(text)
    return found


def _as_plain_data(value: Any) -> object:
    return list(value) if isinstance(value, set | frozenset) else value.tolist()  # numpy and torch arrays have tolist.

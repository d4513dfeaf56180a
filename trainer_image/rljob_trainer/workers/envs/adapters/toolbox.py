"""Describes the tools that a model may call, and runs the model's calls."""

import asyncio
import inspect
import json
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import update_wrapper
from typing import Any

from rljob_api import InputError
from rljob_api.base import Json
from rljob_api.errors import causes_of
from rljob_api.sandbox import SANDBOX
from rljob_trainer.workers.envs.adapters.base import Dialogue, Policy
from rljob_trainer.workers.envs.adapters.calling import Caller
from rljob_trainer.workers.envs.adapters.content import MAX_CHARACTERS, is_image
from rljob_trainer.workers.envs.protocol import End, Start
from rljob_trainer.workers.errors import Outage, SandboxLost, brief, sandbox_advice
from rljob_trainer.workers.sandboxes.client import takes_sandbox


@dataclass
class ToolUse:
    """Records which tools worked or raised an error in one episode, and the lists that they returned."""

    worked: set[str] = field(default_factory=set)
    # Each tool maps to its errors, but only from calls whose arguments fit the tool's signature.
    raised: dict[str, list[str]] = field(default_factory=dict)
    lists: dict[str, list[Any]] = field(default_factory=dict)  # Tool results that are lists are kept by call ID.
    _room: int = MAX_CHARACTERS  # Further lists may take this many characters of JSON.

    def add(self, name: str, call_id: str, result: object) -> None:
        self.worked.add(name)
        if isinstance(result, list) and not any(map(is_image, result)):
            with suppress(TypeError, ValueError, RecursionError):
                if len(text := json.dumps(result, default=str)) <= self._room:
                    self._room -= len(text)
                    self.lists[call_id] = json.loads(text)

    def added_to(self, end: End) -> End:
        more = {"tools_that_worked": sorted(self.worked), "tools_that_raised": self.raised, "results": self.lists}
        return end.model_copy(update=more)


class Toolbox:
    """Holds a set of tools with their JSON schemas. The constructor raises InputError if a tool has no valid schema."""

    def __init__(self, functions: Sequence[Callable[..., Any]], has_sandbox: bool = False) -> None:
        self.schemas = [_schema_of(_without_sandbox(each) if has_sandbox else each) for each in functions]
        self._functions = {
            schema["function"]["name"]: function for schema, function in zip(self.schemas, functions, strict=True)
        }
        if len(self._functions) < len(functions):
            raise InputError("two tools have the same name")

    def dialogue(self, policy: Policy, start: Start) -> Dialogue:
        return Dialogue(policy, start, self.schemas or None, finds_calls=bool(self.schemas))

    async def use(self, dialogue: Dialogue, caller: Caller, policy: Policy) -> ToolUse:
        """Runs the model's tool calls until a reply has no call, or the episode is at a limit.

        Within one reply, async calls run together and sync calls run in order.
        """
        used = ToolUse()
        while calls := await dialogue.next_calls():
            results = await asyncio.gather(*(self._call(call, caller, policy, used) for call in calls))
            for call, (result, failed) in zip(calls, results, strict=True):
                dialogue.tell_result(call, result, failed=failed)
        return used

    async def _call(self, call: Json, caller: Caller, policy: Policy, used: ToolUse) -> tuple[object, bool]:
        """Returns a call's result or error text, and whether the call failed.

        If the tool's server is down, the method raises Outage, because the model is not at fault.
        """
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if name not in self._functions:
            return f"There is no tool {name:.100}. The tools are: {', '.join(self._functions)}.", True
        given = arguments | await policy.sandbox_for(self._functions[name])
        try:
            result = await caller.call(self._functions[name], **given)
            result = await result if isinstance(result, asyncio.Task) else result  # An async tool has left out `await`.
        except SandboxLost:
            raise
        except Exception as error:
            text = str(error) or type(error).__name__
            # If the arguments hold a URL, the model may have made up the address.
            if _is_outage(error) and "://" not in str(arguments):
                raise Outage(brief(f"the tool {name} cannot use its server: {type(error).__name__}: {text}")) from None
            if _takes(self._functions[name], given):
                used.raised.setdefault(name, []).append(brief(f"{type(error).__name__}: {text}"))
            return text, True
        used.add(name, call["id"], result)
        return result, False


def _takes(function: Callable[..., Any], arguments: Json) -> bool:
    try:
        inspect.signature(function).bind(**arguments)
    except TypeError:
        return False
    return True


def _is_outage(error: Exception) -> bool:
    """Returns whether an error shows that a server was unreachable, overloaded or broken.

    HTTP clients differ in where they keep the status code, so several attributes are tried.
    """
    for cause in causes_of(error):
        if isinstance(cause, ConnectionError | socket.gaierror) and not isinstance(cause, BrokenPipeError):
            return True
        holders = (cause, getattr(cause, "response", None))
        statuses = (getattr(holder, name, None) for holder in holders for name in ("status", "status_code"))
        if any(isinstance(status, int) and (status == 429 or 500 <= status < 600) for status in statuses):
            return True
    return False


def _without_sandbox(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function to describe to the model, which is like the tool but has no parameter named sandbox."""
    if not takes_sandbox(function):
        return function

    def described() -> None: ...

    signature = inspect.signature(function)
    shown = [parameter for parameter in signature.parameters.values() if parameter.name != SANDBOX]
    described = update_wrapper(described, function)
    described.__signature__ = signature.replace(parameters=shown)  # type: ignore[attr-defined]
    described.__annotations__ = {name: kind for name, kind in described.__annotations__.items() if name != SANDBOX}
    described.__annotations__.pop("return", None)
    return described


def _schema_of(function: Callable[..., Any]) -> Json:
    # Importing transformers takes seconds, and other kinds of environment do not need it.
    from transformers.utils import get_json_schema

    try:
        return dict(get_json_schema(function))
    except Exception as error:
        name = getattr(function, "__name__", repr(function))
        advice = sandbox_advice(SANDBOX) if takes_sandbox(function) else ""
        raise InputError(f"the tool {name} needs type hints and a Google-style docstring: {error}{advice}") from None

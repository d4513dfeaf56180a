"""Loads and calls a user's reward function, in the function's worker process."""

import asyncio
import inspect
from collections.abc import Awaitable, Collection, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from rljob_api.base import Json
from rljob_api.errors import InputError
from rljob_api.sandbox import SANDBOX
from rljob_trainer.workers.errors import RewardTimeout, UserCodeBug, sandbox_advice
from rljob_trainer.workers.rewards.base import RewardInput, Values, as_values
from rljob_trainer.workers.sandboxes.client import Sandbox
from rljob_trainer.workers.user_code import UserCode


@dataclass(frozen=True)
class FunctionInfo:
    """Holds the facts about a reward function that importing it reveals."""

    is_async: bool
    parameters: frozenset[str]
    code: str  # The digest covers the function's module, and the neighboring modules that it imported.


class UserFunction:
    """Wraps a reward function that has TRL's signature, or either of verl's two signatures.

    Whatever the function returns or raises becomes scores or a ScoringError.
    """

    def __init__(self, target: str, folder: str | None, kwargs: Json, secrets: Collection[str]) -> None:
        self._code = UserCode(folder, secrets)
        self._function = self._code.load(target)
        self._kwargs = kwargs
        self._form = self._code.form_for(self._function)
        try:
            self._parameters = inspect.signature(self._function).parameters
        except (TypeError, ValueError) as error:
            raise InputError(self._code.describe(error)) from None
        self._takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values())
        if not self._takes_any and (unknown := kwargs.keys() - self._parameters.keys()):
            raise InputError(f'python.kwargs has "{min(unknown)}", and the function has no such parameter')

    def description(self) -> FunctionInfo:
        is_async = any(map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__)))
        return FunctionInfo(is_async, frozenset(self._parameters), self._code.digest())

    def score(self, group: RewardInput, seconds: float) -> Any:
        """Returns the group's scores, or an awaitable of the scores if the function is async.

        `seconds` limits only an async call. To end a sync call, the pool kills the process.
        """
        count = len(group.texts)
        try:
            results = [self._call(keywords, group) for keywords in self._calls(group)]
            if any(map(inspect.isawaitable, results)):
                return self._awaited(results, count, seconds)
            return self._values(results, count)
        except BaseException as error:  # BaseException also covers a call of sys.exit in the user's code.
            raise self._code.as_failure(error) from None

    def _calls(self, group: RewardInput) -> list[Json]:
        """Returns the keyword arguments of each call. verl's usual signature needs one call for each completion."""
        sandboxes = list(map(Sandbox, group.sandboxes if SANDBOX in self._parameters else ()))
        of_all: Json = {SANDBOX: sandboxes} if sandboxes else {}
        if "solution_str" in self._parameters:
            singly = [_verl_keywords(group, text) for text in group.whole_texts(self._form)]
            for keywords, sandbox in zip(singly, sandboxes, strict=False):
                keywords[SANDBOX] = sandbox
            return singly
        if "solution_strs" in self._parameters:
            singly = [_verl_keywords(group, text) for text in group.whole_texts(self._form)]
            return [{f"{name}s": [keywords[name] for keywords in singly] for name in singly[0]} | of_all]
        keywords = group.trl_keywords(self._form) | of_all
        keywords["trainer_state"] = SimpleNamespace(**keywords["trainer_state"])
        if group.outcomes:
            keywords["environments"] = [SimpleNamespace(**attributes) for attributes in keywords["environments"]]
        return [keywords | {"log_extra": lambda *_: None, "log_metric": lambda *_: None}]

    def _call(self, keywords: Json, group: RewardInput) -> object:
        given = {name: value for name, value in keywords.items() if self._takes_any or name in self._parameters}
        given |= self._kwargs
        for name, parameter in self._parameters.items():
            is_named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if is_named and parameter.default is parameter.empty and name not in given:
                raise UserCodeBug(
                    f'its parameter "{name}" is no column, and is not in python.kwargs.'
                    f" It can be given: {', '.join(keywords):.400}{sandbox_advice(name)}"
                )
        return self._function(**given)

    def _values(self, results: list[Any], count: int) -> Values:
        if "solution_str" in self._parameters:
            return as_values(map(_verl_score, results), count)
        if "solution_strs" in self._parameters and isinstance(results[0], list):
            return as_values(map(_verl_score, results[0]), count)
        return as_values(results[0], count)

    async def _awaited(self, results: list[Any], count: int, seconds: float) -> Values:
        limit = asyncio.timeout(seconds)
        try:
            async with limit:
                outcomes = await asyncio.gather(*map(_outcome, results))
            for failure in (outcome for outcome in outcomes if isinstance(outcome, BaseException)):
                raise failure
            return self._values(outcomes, count)
        except BaseException as error:
            raise (RewardTimeout.after(seconds) if limit.expired() else self._code.as_failure(error)) from None


async def _outcome(call: Awaitable[object]) -> object:
    """Returns a call's result or its error. A SystemExit that escaped from a task would end the event loop."""
    try:
        return await call
    except (Exception, SystemExit, KeyboardInterrupt) as error:
        return error


def _verl_keywords(group: RewardInput, text: str) -> Json:
    columns = group.row.columns
    return {
        "data_source": columns.get("data_source") or group.dataset,
        "solution_str": text,
        "ground_truth": group.row.gold,
        "extra_info": dict(columns.get("extra_info") or {}),
    }


def _verl_score(result: object) -> object:
    return result["score"] if isinstance(result, Mapping) and "score" in result else result

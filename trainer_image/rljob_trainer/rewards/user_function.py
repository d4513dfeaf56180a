"""A user's reward function, in its worker process."""

import asyncio
import hashlib
import importlib
import inspect
import re
import sys
import sysconfig
import traceback
from collections.abc import Awaitable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from rljob_api.base import Json
from rljob_api.errors import InputError, causes_of
from rljob_trainer.rewards.base import RewardInput, Values, as_values
from rljob_trainer.rewards.errors import CompletionBug, RewardBug, RewardError, RewardTimeout, brief

_BUGS = (ArithmeticError, AssertionError, AttributeError, ImportError, LookupError, NameError, TypeError, ValueError)
_OF_PARSING = (ArithmeticError, AssertionError, IndexError, ValueError)
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


@dataclass(frozen=True)
class Description:
    """What importing a function has shown."""

    is_async: bool
    parameters: frozenset[str]
    code: str  # a digest of its module, and of those beside it that came with it


class UserFunction:
    """With TRL's signature, or either of verl's. Whatever it raises or returns becomes scores or a RewardError."""

    def __init__(self, target: str, folder: str | None, kwargs: Json) -> None:
        if folder:
            sys.path.insert(0, folder)
        module, name = re.split(r"[.:](?=\w+$)", target)
        self._kwargs = kwargs
        self._files: list[str] = []
        before = set(sys.modules)
        try:
            self._function = getattr(importlib.import_module(module), name)
            self._parameters = inspect.signature(self._function).parameters
        except BaseException as error:
            raise InputError(self._describe(error)) from None
        self._files = _files_beside(module, sys.modules.keys() - before)
        self._takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values())
        if not self._takes_any and (unknown := kwargs.keys() - self._parameters.keys()):
            raise InputError(f'python.kwargs has "{min(unknown)}", and the function has no such parameter')

    def description(self) -> Description:
        is_async = any(map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__)))
        return Description(is_async, frozenset(self._parameters), digest_of(map(Path, self._files)))

    def score(self, group: RewardInput, seconds: float) -> Any:
        """Values, or an awaitable of them. Here only an async call can be given up after `seconds`."""
        count = len(group.texts)
        try:
            results = [self._call(keywords, group) for keywords in self._calls(group)]
            if any(map(inspect.isawaitable, results)):
                return self._awaited(results, count, seconds)
            return self._values(results, count)
        except BaseException as error:  # sys.exit too
            raise self._as_reward_error(error) from None

    def _calls(self, group: RewardInput) -> list[Json]:
        """The keywords of each call. verl's usual signature takes one completion at a time."""
        if "solution_str" in self._parameters:
            return [_verl_keywords(group, text) for text in group.texts]
        if "solution_strs" in self._parameters:
            singly = [_verl_keywords(group, text) for text in group.texts]
            return [{f"{name}s": [keywords[name] for keywords in singly] for name in singly[0]}]
        keywords = group.trl_keywords()
        keywords["trainer_state"] = SimpleNamespace(**keywords["trainer_state"])
        return [keywords | {"log_extra": lambda *_: None, "log_metric": lambda *_: None}]

    def _call(self, keywords: Json, group: RewardInput) -> object:
        given = {name: value for name, value in keywords.items() if self._takes_any or name in self._parameters}
        given |= self._kwargs
        for name, parameter in self._parameters.items():
            is_named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if is_named and parameter.default is parameter.empty and name not in given:
                raise RewardBug(
                    f'its parameter "{name}" is no column, and is not in python.kwargs.'
                    f" It can be given: {', '.join(keywords):.400}"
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
            raise (RewardTimeout.after(seconds) if limit.expired() else self._as_reward_error(error)) from None

    def _as_reward_error(self, error: BaseException) -> RewardError:
        if isinstance(error, RewardError):
            return error
        if not all(isinstance(cause, _BUGS) and not isinstance(cause, OSError) for cause in causes_of(error)):
            return RewardError(self._describe(error))
        is_of_parsing = isinstance(error, _OF_PARSING) or "NoneType" in str(error)  # the latter: a search found nothing
        return (CompletionBug if is_of_parsing else RewardBug)(self._describe(error))

    def _describe(self, error: BaseException) -> str:
        """With the innermost line that is the user's own."""
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.filename in self._files
            or not frame.filename.startswith((*_LIBRARIES, "<", str(Path(__file__).parent)))
        ]
        place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
        return f"{type(error).__name__}: {brief(str(error))}{place}"


def digest_of(files: Iterable[Path]) -> str:
    """Of their names and contents, wherever they are."""
    contents = sorted((path.name, hashlib.sha256(path.read_bytes()).hexdigest()) for path in files if path.is_file())
    return hashlib.sha256(repr(contents).encode()).hexdigest()[:16]


def _files_beside(module: str, imported: set[str]) -> list[str]:
    """Those of `imported` that are in the module's own package or, unless it is installed, in its folder."""
    files = {name: getattr(sys.modules[name], "__file__", None) or "" for name in {module, *imported}}
    package = module.partition(".")[0]
    own = Path(files[module])
    root = own.parents[module.count(".") + (own.stem == "__init__")] if files[module] else None
    return [
        file
        for name, file in files.items()
        if name.partition(".")[0] == package
        or (root and Path(file).is_relative_to(root) and not file.startswith(_LIBRARIES))
    ]


async def _outcome(call: Awaitable[object]) -> object:
    """Its result or its error. In a task of its own, sys.exit would end the event loop."""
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

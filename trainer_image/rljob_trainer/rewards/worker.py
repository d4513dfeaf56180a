"""What runs in a reward's worker process: checks that might hang, users' functions, and reward models."""

import asyncio
import importlib
import inspect
import logging
import os
import re
import sys
import traceback
from collections.abc import Awaitable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from rljob_api.base import Json
from rljob_api.errors import InputError, causes_of
from rljob_api.inputs import Pretrained
from rljob_trainer.rewards.errors import MAX_MESSAGE_CHARACTERS, RewardBug, RewardError, RewardTimeout
from rljob_trainer.rewards.rules import math_match, regex_match

Values = list[float | None]
_BUGS = (ArithmeticError, AssertionError, AttributeError, ImportError, LookupError, NameError, TypeError, ValueError)


class Check:
    """A verifiable reward: with a `pattern` a regex, and else math."""

    def __init__(self, pattern: str | None) -> None:
        self._pattern = pattern
        if pattern is None:
            logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own time limit is off
            math_match("\\boxed{\\frac{1}{2}}", "0.5")  # loads the parser, which is slow once

    def passes(self, completion: str, answer: str) -> bool:
        return math_match(completion, answer) if self._pattern is None else regex_match(completion, self._pattern)


class UserFunction:
    """A function with TRL's reward signature. Whatever it raises or returns becomes scores or a RewardError."""

    def __init__(self, target: str, folder: str | None) -> None:
        if folder:
            sys.path.insert(0, folder)
        module, name = re.split(r"[.:](?=\w+$)", target)
        try:
            self._function = getattr(importlib.import_module(module), name)
            self._parameters = inspect.signature(self._function).parameters
        except BaseException as error:
            raise InputError(_describe(error)) from None

    def is_async(self) -> bool:
        return any(map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__)))

    def score(self, keywords: Json, seconds: float) -> Any:
        """Values, or an awaitable of them. Here only an async call can be given up after `seconds`."""
        keywords["trainer_state"] = SimpleNamespace(**keywords["trainer_state"])
        keywords |= {"log_extra": lambda *_: None, "log_metric": lambda *_: None}
        count = len(keywords["completions"])
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values()):
            keywords = {name: value for name, value in keywords.items() if name in self._parameters}
        try:
            result = self._function(**keywords)
            return _awaited(result, count, seconds) if inspect.isawaitable(result) else _values(result, count)
        except BaseException as error:  # sys.exit too
            raise _as_reward_error(error) from None


class LearnedReward:
    """A reward model, on the first GPU or on the CPU."""

    def __init__(self, model: Pretrained, on_gpu: bool, micro_batch_tokens: int | None) -> None:
        from rljob_trainer.model.scoring import ConversationScorer

        self._scorer = ConversationScorer(model, on_gpu, micro_batch_tokens)

    def score(self, conversations: list[list[Json]], where: str) -> list[float]:
        return self._scorer.score(conversations, where)


async def _awaited(result: Awaitable[object], count: int, seconds: float) -> Values:
    limit = asyncio.timeout(seconds)
    try:
        async with limit:
            return _values(await result, count)
    except BaseException as error:
        raise (RewardTimeout.after(seconds) if limit.expired() else _as_reward_error(error)) from None


def _values(result: object, count: int) -> Values:
    wanted = "Return a list with one number for each completion"
    if isinstance(result, Mapping | str | bytes | set | frozenset) or not isinstance(result, Iterable):
        raise RewardBug(f"it returned {_kind_of(result)}. {wanted}")
    values = list(result)
    if len(values) != count:
        raise RewardBug(f"it returned {len(values)} values for {count} completions")
    for value in values:
        if isinstance(value, Mapping | list | tuple):
            raise RewardBug(f"it returned a list that holds {_kind_of(value)}. {wanted}")
    return [None if value is None else float(value) for value in values]


def _kind_of(value: object) -> str:
    return "None" if value is None else f"a value of type {type(value).__name__}"


def _as_reward_error(error: BaseException) -> RewardError:
    if isinstance(error, RewardError):
        return error
    is_bug = all(isinstance(cause, _BUGS) and not isinstance(cause, OSError) for cause in causes_of(error))
    return (RewardBug if is_bug else RewardError)(_describe(error))


def _describe(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    is_ours = frame.filename == __file__ or frame.filename.startswith("<")
    place = "" if is_ours else f" ({os.path.basename(frame.filename)}, line {frame.lineno})"
    text = str(error).encode(errors="replace").decode()
    cut = text if len(text) <= MAX_MESSAGE_CHARACTERS else f"{text[:MAX_MESSAGE_CHARACTERS]}…"
    return f"{type(error).__name__}: {cut}{place}"

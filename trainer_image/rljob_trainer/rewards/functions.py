"""One class for each kind of reward."""

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rljob_api import InputError, Spec
from rljob_api.base import Json
from rljob_api.errors import JobError
from rljob_api.inputs import PythonFunction, Reward, ScoringModel
from rljob_trainer.rewards.errors import RewardError, RewardTimeout
from rljob_trainer.rewards.pool import DEFAULT_PROCESSES, Worker, WorkerPool
from rljob_trainer.rewards.rules import exact_match
from rljob_trainer.rewards.worker import Check, LearnedReward, UserFunction
from rljob_trainer.types import Row

REGEX_SECONDS = 5
START_SECONDS = 600
ASYNC_CONCURRENCY = 64
CANCEL_SECONDS = 2  # for an async call to heed its time limit, before its process is killed


@dataclass(frozen=True)
class RewardInput:
    """The completions of one row."""

    row: Row
    texts: list[str]
    ids: list[list[int]]
    step: int = 0
    max_steps: int = 0


@dataclass(frozen=True)
class TermScore:
    """One term's result for one completion."""

    value: float | None = None  # None with no `error`: the term does not apply to it
    timed_out: bool = False
    error: JobError | None = None


class RewardFn(ABC):
    """One term of the reward. It lives on the orchestrator's event loop, and scores many groups at a time."""

    async def start(self) -> None:  # noqa: B027
        """Finds out now whether it can work. An InputError says that it never will."""

    @abstractmethod
    async def score(self, group: RewardInput) -> Sequence[TermScore]:
        """One for each completion. A JobError fails them all."""

    def close(self) -> None:  # noqa: B027
        """Ends its processes."""


class ExactMatchReward(RewardFn):
    """It takes linear time, and so needs no worker."""

    async def score(self, group: RewardInput) -> Sequence[TermScore]:
        return [TermScore(float(exact_match(text, group.row.answer or ""))) for text in group.texts]


class CheckedReward(RewardFn):
    """A regex, or without a `pattern` math. A completion that makes its check run out of time scores 0."""

    def __init__(self, pattern: str | None, seconds: float) -> None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise InputError(f"regex.pattern is not a regular expression: {error}.") from None
        self._seconds = seconds
        self._workers = [Worker(partial(Check, pattern), START_SECONDS) for _ in range(DEFAULT_PROCESSES)]
        self._pool = WorkerPool(self._workers)

    async def start(self) -> None:
        await self._workers[0].start()

    async def score(self, group: RewardInput) -> Sequence[TermScore]:
        distinct = list(dict.fromkeys(group.texts))
        scores = await asyncio.gather(*(self._check(text, group.row.answer or "") for text in distinct))
        by_text = dict(zip(distinct, scores, strict=True))
        return [by_text[text] for text in group.texts]

    def close(self) -> None:
        self._pool.close()

    async def _check(self, text: str, answer: str) -> TermScore:
        try:
            passed = await self._pool.call(
                lambda host, check: host.call(check, Check.passes, text, answer), self._seconds
            )
        except RewardTimeout:
            return TermScore(0.0, timed_out=True)
        except JobError as error:
            return TermScore(error=error)
        return TermScore(float(passed))


class PythonReward(RewardFn):
    """A user's function. An async one takes many calls in one process, and a plain one has a process for each."""

    def __init__(self, config: PythonFunction, config_maps: Path) -> None:
        folder = str(config_maps / config.config_map) if config.config_map else None
        self._config = config
        self._new_worker = partial(Worker, partial(UserFunction, config.function, folder), START_SECONDS)
        self._first: Worker[UserFunction] = self._new_worker()
        self._pool = WorkerPool([self._first])
        self._grace = 0

    async def start(self) -> None:
        concurrency = self._config.concurrency
        if await self._first.call(lambda host, function: host.call(function, UserFunction.is_async), START_SECONDS):
            self._pool = WorkerPool([self._first] * (concurrency or ASYNC_CONCURRENCY))
            self._grace = CANCEL_SECONDS
        else:
            others = (self._new_worker() for _ in range(1, concurrency or DEFAULT_PROCESSES))
            self._pool = WorkerPool([self._first, *others])

    async def score(self, group: RewardInput) -> Sequence[TermScore]:
        seconds = self._config.timeout_seconds
        keywords = _trl_keywords(group)
        try:
            values: list[float | None] = await self._pool.call(
                lambda host, function: host.call(function, UserFunction.score, keywords, seconds), seconds + self._grace
            )
        except RewardTimeout:
            raise RewardTimeout.after(seconds) from None
        return list(map(TermScore, values))

    def close(self) -> None:
        self._pool.close()


class ModelReward(RewardFn):
    """A reward model's score for the whole conversation. It shares the leader's device."""

    def __init__(self, model: ScoringModel, spec: Spec) -> None:
        trainer = spec.trainer
        load = partial(LearnedReward, model.as_pretrained(spec.model), bool(trainer.gpus), trainer.micro_batch_tokens)
        self._seconds = trainer.step_timeout_seconds
        self._worker = Worker(load, self._seconds)
        self._pool = WorkerPool([self._worker])

    async def start(self) -> None:
        await self._worker.start()

    async def score(self, group: RewardInput) -> Sequence[TermScore]:
        row = group.row
        conversations = [[*row.prompt, {"role": "assistant", "content": text}] for text in group.texts]
        try:
            values = await self._pool.call(
                lambda host, model: host.call(model, LearnedReward.score, conversations, row.where), self._seconds
            )
        except RewardTimeout:
            raise RewardError("the reward model did not answer within trainer.stepTimeoutSeconds") from None
        return list(map(TermScore, values))

    def close(self) -> None:
        self._pool.close()


def make_reward(reward: Reward, spec: Spec, config_maps: Path) -> RewardFn:
    if reward.math:
        return CheckedReward(None, reward.math.timeout_seconds)
    if reward.regex:
        return CheckedReward(reward.regex.pattern, REGEX_SECONDS)
    if reward.python:
        return PythonReward(reward.python, config_maps)
    if reward.model:
        return ModelReward(reward.model, spec)
    return ExactMatchReward()


def _trl_keywords(group: RewardInput) -> Json:
    """TRL passes text for a prompt that was text, and messages for messages. Copies, since a function may edit them."""
    row = group.row
    count = len(group.texts)
    prompt = row.prompt if row.conversational else row.prompt[-1]["content"]
    as_messages = [[{"role": "assistant", "content": text}] for text in group.texts]
    return {
        **{name: [deepcopy(value) for _ in range(count)] for name, value in row.columns.items() if name != "prompt"},
        "prompts": [deepcopy(prompt) for _ in range(count)],
        "completions": as_messages if row.conversational else list(group.texts),
        "completion_ids": group.ids,
        "trainer_state": {"global_step": group.step, "max_steps": group.max_steps},
    }

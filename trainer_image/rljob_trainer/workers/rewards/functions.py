"""Implements the kinds of reward that are computed locally. The kinds that ask a server are in `endpoints`."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from rljob_api import InputError
from rljob_api.errors import JobError
from rljob_api.inputs import Pretrained
from rljob_api.placement import Trainer
from rljob_api.rewards import PythonFunction
from rljob_api.sandbox import SANDBOX
from rljob_trainer.text.thinking import Form
from rljob_trainer.workers.errors import Outage, RewardTimeout
from rljob_trainer.workers.pool import DEFAULT_PROCESSES, START_SECONDS, WorkerPool
from rljob_trainer.workers.rewards.base import Loaded, RewardFn, RewardInput, TermScore, Values
from rljob_trainer.workers.rewards.builtin_checks import LearnedReward, MathCheck, Search
from rljob_trainer.workers.rewards.extraction import final_answer
from rljob_trainer.workers.rewards.text_match import exact_match
from rljob_trainer.workers.rewards.user_function import UserFunction
from rljob_trainer.workers.sandboxes.pool import SandboxPool, all_of
from rljob_trainer.workers.user_code import digest_of
from rljob_trainer.workers.variables import Access

REGEX_SECONDS = 5
ASYNC_CONCURRENCY = 64
CANCEL_SECONDS = 2  # An async call has this long to obey its time limit before its process is killed.


class ExactMatchReward(RewardFn):
    """Compares each completion with the row's answers as text.

    The comparison takes linear time, so it needs no worker. A completion also matches if its text before a stop string
    matches.
    """

    def __init__(self, stop_strings: Sequence[str] = ()) -> None:
        self._stop_strings = stop_strings

    async def score(self, group: RewardInput) -> Sequence[TermScore]:
        answers = list(map(final_answer, group.row.answers))

        def matches(text: str) -> bool:
            readings = {text, *(text.partition(stop)[0] for stop in self._stop_strings)}
            return any(exact_match(reading, answer) for reading in readings for answer in answers)

        return [TermScore(float(matches(text))) for text in group.texts]


class MathReward(RewardFn):
    """Compares each completion with the row's answers as mathematics. A check that runs out of time scores 0."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._pool = WorkerPool(MathCheck)

    async def start(self) -> Loaded:
        await self._pool.start()
        return Loaded()

    async def score(self, group: RewardInput) -> Sequence[TermScore]:
        answers = list(map(final_answer, group.row.answers))

        async def check(text: str) -> float:
            return await self._pool.call(lambda worker: worker.call(MathCheck.passes, text, answers), self._seconds)

        return await score_each(group.texts, check, timeout_scores=0.0)

    async def close(self) -> None:
        self._pool.close()


class RegexReward(RewardFn):
    """Searches each completion for a pattern.

    A search that runs out of time scores 0. If the pattern contains thinking tags, it may also match a <think> that
    ends the prompt.
    """

    def __init__(self, pattern: str) -> None:
        self._pool = search_pool(pattern, "regex.pattern")
        self._form = Form.for_reader(pattern)

    async def start(self) -> Loaded:
        await self._pool.start()
        return Loaded()

    async def score(self, group: RewardInput) -> Sequence[TermScore]:
        async def check(text: str) -> float:
            graded = self._form.text_of(group.opening + text)
            texts = set() if graded is None else {graded} if self._form is Form.SPLIT else {graded, text}
            return await self._pool.call(lambda worker: worker.call(Search.is_in_any, texts), REGEX_SECONDS)

        return await score_each(group.texts, check, timeout_scores=0.0)

    async def close(self) -> None:
        self._pool.close()


class PythonReward(RewardFn):
    """Calls a user's function.

    An async function runs many calls in one process, and a sync function has a process for each concurrent call.
    """

    compares = True

    def __init__(
        self,
        config: PythonFunction,
        config_maps: Path,
        data_files: Collection[Path],
        access: Access,
        sandboxes: SandboxPool | None,
    ) -> None:
        """Prepares the worker pools.

        `data_files` are left out of the code's digest, even if they share its ConfigMap.
        """
        folder = config_maps / config.config_map if config.config_map else None
        data_keys = {path.name for path in data_files if path.parent.name == config.config_map}
        self._config = config
        self._code = folder and digest_of(path for path in folder.iterdir() if path.name not in data_keys)
        load = partial(
            UserFunction, config.function, str(folder) if folder else None, config.kwargs or {}, access.allowed
        )
        self._pool = WorkerPool(load, variables=access.changes())
        self._apart = WorkerPool(load, variables=access.changes())
        self._grace = 0
        self._sandboxes = sandboxes

    async def start(self) -> Loaded:
        concurrency = self._config.concurrency
        function = await self._pool.call(lambda worker: worker.call(UserFunction.description), START_SECONDS)
        if function.is_async:
            self._pool.resize(processes=1, concurrency=concurrency or ASYNC_CONCURRENCY)
            self._grace = CANCEL_SECONDS
            self.shares_process = True
        else:
            self._pool.resize(processes=concurrency or DEFAULT_PROCESSES)
        singular = {name.removesuffix("s") for name in function.parameters if "solution_strs" in function.parameters}
        if SANDBOX not in function.parameters:
            self._sandboxes = None
        return Loaded(function.parameters | singular, self._code or function.code, bool(self._sandboxes))

    async def score(self, group: RewardInput) -> Sequence[TermScore]:
        return await self._score(group, self._pool)

    async def score_apart(self, group: RewardInput) -> Sequence[TermScore]:
        return await self._score(group, self._apart)

    async def close(self) -> None:
        self._pool.close()
        self._apart.close()

    async def _score(self, group: RewardInput, pool: WorkerPool[UserFunction]) -> Sequence[TermScore]:
        """Calls the function. If it takes sandboxes, completions that have none from an episode get new ones."""
        if not self._sandboxes or group.sandboxes:
            return await self._call(group, pool)
        async with self._sandboxes.leases(len(group.texts)) as leases:
            sandboxes = await all_of(leases)
            try:
                scores = await self._call(replace(group, sandboxes=sandboxes), pool)
            except JobError:
                await asyncio.gather(*(lease.verify() for lease in leases))
                raise
            losses = await asyncio.gather(*(lease.loss() for lease in leases))
        return [TermScore(error=loss) if loss else score for score, loss in zip(scores, losses, strict=True)]

    async def _call(self, group: RewardInput, pool: WorkerPool[UserFunction]) -> Sequence[TermScore]:
        seconds = self._config.timeout_seconds
        try:
            values: Values = await pool.call(
                lambda worker: worker.call(UserFunction.score, group, seconds), seconds + self._grace
            )
        except RewardTimeout:
            raise RewardTimeout.after(seconds) from None
        return list(map(TermScore, values))


class ModelReward(RewardFn):
    """Scores the whole conversation with a reward model, which shares the device of the leader rank."""

    def __init__(self, model: Pretrained, trainer: Trainer) -> None:
        load = partial(LearnedReward, model, bool(trainer.gpus), trainer.micro_batch_tokens)
        self._seconds = trainer.step_timeout_seconds
        self._pool = WorkerPool(load, processes=1, start_seconds=self._seconds)

    async def start(self) -> Loaded:
        await self._pool.start()
        return Loaded()

    async def score(self, group: RewardInput) -> Sequence[TermScore]:
        row = group.row
        conversations = group.conversations()
        try:
            values = await self._pool.call(
                lambda worker: worker.call(LearnedReward.score, conversations, row.where, group.images), self._seconds
            )
        except RewardTimeout:
            raise Outage("the reward model did not answer within trainer.stepTimeoutSeconds") from None
        return list(map(TermScore, values))

    async def close(self) -> None:
        self._pool.close()


def search_pool(pattern: str, field: str) -> WorkerPool[Search]:
    try:
        re.compile(pattern)
    except re.error as error:
        raise InputError(f"{field} is not a regular expression: {error}.") from None
    return WorkerPool(partial(Search, pattern))


async def score_each(
    texts: list[str], score: Callable[[str], Awaitable[float]], timeout_scores: float | None = None
) -> list[TermScore]:
    """Calls `score` once for each distinct text, with all calls under way at once.

    A call that runs out of time gets the score `timeout_scores`, or fails if `timeout_scores` is None.
    """

    async def guarded(text: str) -> TermScore:
        try:
            return TermScore(float(await score(text)))
        except JobError as error:
            if isinstance(error, RewardTimeout) and timeout_scores is not None:
                return TermScore(timeout_scores, timed_out=True)
            return TermScore(error=error)

    distinct = list(dict.fromkeys(texts))
    by_text = dict(zip(distinct, await asyncio.gather(*map(guarded, distinct)), strict=True))
    return [by_text[text] for text in texts]

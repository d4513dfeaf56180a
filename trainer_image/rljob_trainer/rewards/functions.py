"""One class for each kind of reward."""

import asyncio
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rljob_api import InputError
from rljob_api.inputs import PythonFunction
from rljob_trainer.rewards.pool import WorkerFailed, WorkerPool
from rljob_trainer.rewards.rules import exact_match
from rljob_trainer.types import Row

REGEX_SECONDS = 5


@dataclass(frozen=True)
class RewardInput:
    """The replies to one row."""

    row: Row
    texts: list[str]
    ids: list[list[int]]
    step: int = 0
    max_steps: int = 0


@dataclass(frozen=True)
class TermScores:
    values: list[float | None]  # None: this reward does not apply to the reply
    timeouts: int = 0


class RewardFn:
    async def start(self) -> None:
        pass

    async def score(self, replies: RewardInput) -> TermScores:
        raise NotImplementedError

    async def close(self) -> None:
        pass


class ExactMatchReward(RewardFn):
    async def score(self, replies: RewardInput) -> TermScores:
        return TermScores([float(exact_match(text, replies.row.answer or "")) for text in replies.texts])


class PooledReward(RewardFn):
    def __init__(self, *setup: str) -> None:
        self.pool = WorkerPool(*setup)

    async def start(self) -> None:
        await self.pool.start()

    async def close(self) -> None:
        await self.pool.close()

    async def check_each(self, texts: list[str], requests: dict[str, Any], seconds: float) -> TermScores:
        """A check that runs out of time or memory was made to by the reply, which scores 0."""

        async def check(request: Any) -> bool | None:
            try:
                return bool(await self.pool.call(request, seconds))
            except (TimeoutError, WorkerFailed):
                return None

        passed = dict(zip(requests, await asyncio.gather(*map(check, requests.values())), strict=True))
        return TermScores([float(bool(passed[text])) for text in texts], sum(passed[text] is None for text in texts))


class MathReward(PooledReward):
    def __init__(self, seconds: float) -> None:
        super().__init__("math")
        self._seconds = seconds

    async def score(self, replies: RewardInput) -> TermScores:
        requests = {text: (text, replies.row.answer) for text in replies.texts}
        return await self.check_each(replies.texts, requests, self._seconds)


class RegexReward(PooledReward):
    def __init__(self, pattern: str) -> None:
        try:
            re.compile(pattern)
        except re.error as error:
            raise InputError(f"regex.pattern is not a regular expression: {error}.") from None
        super().__init__("regex", pattern)

    async def score(self, replies: RewardInput) -> TermScores:
        return await self.check_each(replies.texts, {text: text for text in replies.texts}, REGEX_SECONDS)


class PythonReward(PooledReward):
    def __init__(self, config: PythonFunction, config_maps: Path) -> None:
        super().__init__("python", config.function, str(config_maps / config.config_map) if config.config_map else "")
        self._seconds = config.timeout_seconds

    async def score(self, replies: RewardInput) -> TermScores:
        row = replies.row
        count = len(replies.texts)
        prompt: Any = row.prompt
        completions: list[Any] = [[{"role": "assistant", "content": text}] for text in replies.texts]
        if not row.conversational:  # TRL passes text for text, and messages for messages
            prompt = row.prompt[-1]["content"]
            completions = list(replies.texts)
        keywords = {name: [value] * count for name, value in row.columns.items() if name != "prompt"} | {
            "prompts": [prompt] * count,
            "completions": completions,
            "completion_ids": replies.ids,
            "trainer_state": {"global_step": replies.step, "max_steps": replies.max_steps},
        }
        try:
            values = await self.pool.call(keywords, self._seconds)
        except TimeoutError:
            raise WorkerFailed(f"it did not return within timeoutSeconds ({self._seconds:g})") from None
        if len(values) != count:
            raise WorkerFailed(f"it returned {len(values)} values for {count} completions")
        return TermScores(values)


def require_finite(marks: TermScores) -> TermScores:
    for value in marks.values:
        if value is not None and not math.isfinite(value):
            raise WorkerFailed(f"it returned {'NaN' if math.isnan(value) else value}")
    return marks

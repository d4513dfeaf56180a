"""The weighted sum of a job's rewards, with the retries of errorPolicy."""

import asyncio
import math
from collections.abc import Sequence
from pathlib import Path

from rljob_api import InputError, Spec
from rljob_api.errors import JobError
from rljob_api.inputs import reward_names
from rljob_trainer.rewards.errors import RewardBug, RewardError
from rljob_trainer.rewards.functions import RewardInput, TermScore, make_reward
from rljob_trainer.runtime.hosts import ProcessEnded
from rljob_trainer.types import Score

FIRST_RETRY_SECONDS = 0.5  # it doubles with each retry
MAX_RETRY_SECONDS = 30
MAX_SCORE = 1e30  # in size. Beyond it, sums and squares of a group's rewards may overflow


class RewardScorer:
    """A failure never raises, and never scores 0: it is the `error` of the Scores that it touches."""

    def __init__(self, spec: Spec, config_maps: Path) -> None:
        self._spec = spec
        self._names = reward_names(spec.rewards)
        self._functions = [make_reward(reward, spec, config_maps) for reward in spec.rewards]

    async def start(self) -> None:
        """Loads every term, so that one that cannot work is named before the policy loads."""
        await asyncio.gather(*map(self._start, range(len(self._functions))))

    async def score(self, group: RewardInput) -> list[Score]:
        by_term = await asyncio.gather(*(self._with_retries(term, group) for term in range(len(self._functions))))
        return [self._combine(terms, group.row.where) for terms in zip(*by_term, strict=True)]

    async def close(self) -> None:
        for function in self._functions:
            function.close()

    async def _start(self, term: int) -> None:
        try:
            await self._functions[term].start()
        except JobError as error:
            kind = InputError if isinstance(error, InputError | ProcessEnded) else JobError
            raise kind(f'reward "{self._names[term]}" cannot be loaded: {error}') from None

    async def _with_retries(self, term: int, group: RewardInput) -> Sequence[TermScore]:
        """A retry is for the whole group, which a function may compare. Only the failed take its scores."""
        scores = await self._once(term, group)
        for retry in range(self._spec.error_policy.retries):
            if not any(score.error for score in scores):
                break
            await asyncio.sleep(min(FIRST_RETRY_SECONDS * 2**retry, MAX_RETRY_SECONDS))
            again = await self._once(term, group)
            scores = [new if old.error else old for old, new in zip(scores, again, strict=True)]
        return scores

    async def _once(self, term: int, group: RewardInput) -> Sequence[TermScore]:
        try:
            return list(map(_within_bounds, await self._functions[term].score(group)))
        except JobError as error:
            return [TermScore(error=error)] * len(group.texts)

    def _combine(self, terms: Sequence[TermScore], where: str) -> Score:
        deciding = [terms[term] for term in self._spec.verifiable]
        is_decided = deciding and not any(score.error for score in deciding)
        correct = all(score.value == 1 for score in deciding) if is_decided else None
        if error := self._failure(terms, where):
            return Score(None, correct, error=error)
        weighted = zip(self._spec.rewards, terms, strict=True)
        return Score(
            reward=math.fsum(reward.weight * score.value for reward, score in weighted if score.value is not None),
            correct=correct,
            terms={name: score.value for name, score in zip(self._names, terms, strict=True)},
            timeouts=sum(score.timed_out for score in terms),
        )

    def _failure(self, terms: Sequence[TermScore], where: str) -> RewardError | None:
        for name, reward, score in zip(self._names, self._spec.rewards, terms, strict=True):
            if score.error:
                function = f" ({reward.python.function})" if reward.python else ""
                kind = RewardBug if isinstance(score.error, RewardBug | InputError) else RewardError
                return kind(f'{where}: reward "{name}"{function} failed: {score.error}')
        if all(score.value is None for score in terms):
            return RewardBug(f"{where}: every reward returned None ({', '.join(self._names)})")
        return None


def _within_bounds(score: TermScore) -> TermScore:
    if score.value is None or abs(score.value) <= MAX_SCORE:
        return score
    value = "NaN" if math.isnan(score.value) else f"{score.value:g}"
    return TermScore(error=RewardBug(f"it returned {value}, and a score must be a number within ±{MAX_SCORE:g}"))

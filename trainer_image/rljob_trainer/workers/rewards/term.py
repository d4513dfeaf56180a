"""Implements one reward term, which extracts the part of a completion to grade, grades it, and retries failures."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rljob_api import Spec
from rljob_api.errors import JobError
from rljob_api.rewards import Reward
from rljob_trainer.text.thinking import Form
from rljob_trainer.workers.errors import MAX_SCORE, CompletionBug, Outage, RewardCrash, RewardTimeout, WrongCount
from rljob_trainer.workers.rewards.base import Loaded, RewardFn, RewardInput, TermScore
from rljob_trainer.workers.rewards.builtin_checks import Search
from rljob_trainer.workers.rewards.code import CodeReward
from rljob_trainer.workers.rewards.extraction import in_answer_tag
from rljob_trainer.workers.rewards.functions import (
    REGEX_SECONDS,
    ExactMatchReward,
    MathReward,
    ModelReward,
    PythonReward,
    RegexReward,
    search_pool,
)
from rljob_trainer.workers.sandboxes.pool import SandboxPool
from rljob_trainer.workers.variables import Access

FIRST_RETRY_SECONDS = 0.5  # The pause doubles with each retry.
MAX_RETRY_SECONDS = 30


class Term:
    """Scores completions for one entry of `spec.rewards`.

    A failure to score does not raise, and does not score 0. It becomes the `error` of each affected TermScore.
    """

    def __init__(self, config: Reward, function: RewardFn) -> None:
        self.config = config
        self._function = function
        self._extractor = search_pool(config.extract, "extract") if config.extract else None
        self._form = _form_for(config)

    async def start(self) -> Loaded:
        return await self._function.start()

    async def score(self, group: RewardInput, retries: int) -> list[TermScore]:
        """Scores a group, with up to `retries` retries. Only completions that have failed take a retry's scores."""
        first = scores = await self._once(group)
        for retry in range(retries):
            if not (failed := [index for index, score in enumerate(scores) if score.error]):
                break
            await pause_before(retry)
            asked = range(len(scores)) if self._function.compares else failed
            again = dict(zip(asked, await self._once(group.only(asked)), strict=True))
            scores = [again[index] if score.error else score for index, score in enumerate(scores)]
        scores = await self._isolate(group, scores)
        return [replace(score, first_error=before.error) for score, before in zip(scores, first, strict=True)]

    async def close(self) -> None:
        await self._function.close()
        if self._extractor:
            self._extractor.close()

    async def _isolate(self, group: RewardInput, scores: list[TermScore]) -> list[TermScore]:
        """Grades each completion of a failed call alone, so that a bad completion does not fail the others.

        A function may compare completions, so the completions that pass alone are then graded together once more.
        """
        suspects = [
            index for index, score in enumerate(scores) if score.is_joint and not isinstance(score.error, Outage)
        ]
        had_other_completions = len(suspects) > 1
        alone = await asyncio.gather(
            *(self._alone(group.only([index]), scores[index], had_other_completions) for index in suspects)
        )
        found = dict(zip(suspects, alone, strict=True))
        innocent = [index for index in suspects if not found[index].error]
        if not innocent:
            return scores
        if len(innocent) == len(suspects) and isinstance(scores[suspects[0]].error, WrongCount):
            return scores  # No completion is at fault, because the function cannot score a group at all.
        if self._function.compares and 1 < len(innocent) < len(suspects):
            together = await self._once(group.only(innocent))
            found |= {index: score for index, score in zip(innocent, together, strict=True) if not score.error}
        return [found.get(index, score) for index, score in enumerate(scores)]

    async def _alone(self, single: RewardInput, score: TermScore, had_other_completions: bool) -> TermScore:
        """Grades one completion alone, and in a process of its own if another call may have caused the failure.

        `score` holds the error of the last call that included the completion.
        """
        if had_other_completions and not self._may_be_caused_by_another_call(score):
            (score,) = await self._once(single)
        if self._may_be_caused_by_another_call(score):
            (score,) = await self._once(single, apart=True)
        return score

    def _may_be_caused_by_another_call(self, score: TermScore) -> bool:
        return self._function.shares_process and isinstance(score.error, RewardCrash | RewardTimeout)

    async def _once(self, group: RewardInput, *, apart: bool = False) -> list[TermScore]:
        parts: Sequence[str | TermScore] = group.texts
        if not group.is_extracted and self._form:
            replies = (self._form.text_of(group.opening + text) for text in group.texts)
            parts = await asyncio.gather(*map(self._graded_part, replies))
            group = replace(group, opening="", parsed=())
        texts = {index: part for index, part in enumerate(parts) if isinstance(part, str)}
        scores = iter(await self._grade(replace(group.only(list(texts)), texts=list(texts.values())), apart))
        return [next(scores) if isinstance(part, str) else part for part in parts]

    async def _graded_part(self, text: str | None) -> str | TermScore:
        """Returns the part of a reply that the term grades, or the reply's score if there is nothing to grade.

        A reward model grades an empty text instead, because 0 may be a high score on the model's scale.
        """
        config = self.config
        if self._extractor and text is not None:
            whole = text
            try:
                text = await self._extractor.call(lambda worker: worker.call(Search.last_match, whole), REGEX_SECONDS)
            except JobError as error:
                if isinstance(error, RewardTimeout):
                    return TermScore(0.0, timed_out=True, is_graded=False)
                return TermScore(error=error)
        if text is None:
            return "" if config.model else TermScore(0.0, is_graded=False)
        return in_answer_tag(text) if config.needs_answer else text

    async def _grade(self, group: RewardInput, apart: bool) -> list[TermScore]:
        score = self._function.score_apart if apart else self._function.score
        try:
            return list(map(_within_bounds, await score(group))) if group.texts else []
        except JobError as error:
            return [TermScore(error=error, is_joint=True)] * len(group.texts)


def _form_for(config: Reward) -> Form | None:
    """Returns the form in which a term grades completions.

    A term grades a reply without its thinking, unless the term's pattern or prompt contains thinking tags. None means
    that the term takes each completion as it was sampled, and handles the thinking itself.
    """
    if config.extract:
        return Form.for_reader(config.extract)
    if config.python or config.http or config.regex:
        return None
    return Form.for_reader(config.judge.prompt) if config.judge else Form.SPLIT


async def pause_before(retry: int) -> None:
    """Sleeps before a retry, for a time that doubles with each retry. The first retry is number 0."""
    await asyncio.sleep(min(FIRST_RETRY_SECONDS * 2**retry, MAX_RETRY_SECONDS))


def make_function(
    reward: Reward, spec: Spec, config_maps: Path, access: Access, sandboxes: SandboxPool | None
) -> RewardFn:
    if reward.code:
        assert sandboxes
        return CodeReward(reward.code, sandboxes)
    if reward.math:
        return MathReward(reward.math.timeout_seconds)
    if reward.regex:
        return RegexReward(reward.regex.pattern)
    if reward.python:
        sources = [*spec.data.training.values(), *spec.data.held_out]
        files = {Path(source.uri) for source in sources if source.uri}
        return PythonReward(
            reward.python, config_maps, files, replace(access, allowed=reward.python.env or ()), sandboxes
        )
    if reward.model:
        return ModelReward(reward.model.as_pretrained(spec.model), spec.trainer)
    if reward.exact_match:
        return ExactMatchReward((spec.grpo and spec.grpo.stop_strings) or ())
    from rljob_trainer.workers.rewards.endpoints import (  # aiohttp is installed only with the trainer's extra.
        HttpReward,
        JudgeReward,
    )

    if reward.judge:
        return JudgeReward(reward.judge)
    assert reward.http
    return HttpReward(reward.http)


def _within_bounds(score: TermScore) -> TermScore:
    if score.value is None or abs(score.value) <= MAX_SCORE:
        return score
    value = "NaN" if math.isnan(score.value) else f"{score.value:g}"
    return TermScore(error=CompletionBug(f"it returned {value}, and a score must be a number within ±{MAX_SCORE:g}"))

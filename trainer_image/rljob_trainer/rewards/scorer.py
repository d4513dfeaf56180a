"""The weighted sum of a job's rewards."""

import asyncio
import math
from dataclasses import dataclass
from pathlib import Path

import torch

from rljob_api import InputError, Spec
from rljob_api.inputs import Pretrained, Reward, reward_names
from rljob_trainer.metrics.stats import Mean, Stats, Total
from rljob_trainer.rewards import functions
from rljob_trainer.rewards.functions import RewardFn, RewardInput, TermScores
from rljob_trainer.rewards.learned import ModelReward
from rljob_trainer.rewards.pool import WorkerFailed


@dataclass(frozen=True)
class Scores:
    rewards: list[float]
    correct: list[bool]
    stats: Stats


class RewardScorer:
    def __init__(self, spec: Spec, config_maps: Path, device: torch.device) -> None:
        self._spec = spec
        self._names = reward_names(spec.rewards)
        self._terms = [_term(reward, spec, config_maps, device) for reward in spec.rewards]

    async def start(self) -> None:
        for name, term in zip(self._names, self._terms, strict=True):
            try:
                await term.start()
            except (WorkerFailed, TimeoutError) as error:
                raise InputError(f'reward "{name}" cannot be loaded: {str(error) or "it took too long"}') from None

    async def close(self) -> None:
        for term in self._terms:
            await term.close()

    async def score(self, replies: RewardInput) -> Scores:
        marks = await asyncio.gather(*(self._mark(at, replies) for at in range(len(self._terms))))
        weights = [r.weight for r in self._spec.rewards]
        judges = self._spec.verifiable
        rewards = []
        correct = []
        for values in zip(*(each.values for each in marks), strict=True):
            if all(value is None for value in values):
                raise InputError(f"{replies.row.where}: every reward returned None ({', '.join(self._names)}).")
            rewards.append(math.fsum(w * value for w, value in zip(weights, values, strict=True) if value is not None))
            correct.append(all(values[at] == 1 for at in judges))
        by_name = {
            f"reward_by_name/{name}": Mean.of(value for value in each.values if value is not None)
            for name, each in zip(self._names, marks, strict=True)
        }
        return Scores(rewards, correct, Stats(by_name) | {"reward_timeouts": Total(sum(m.timeouts for m in marks))})

    async def _mark(self, at: int, replies: RewardInput) -> TermScores:
        try:
            return functions.require_finite(await self._terms[at].score(replies))
        except WorkerFailed as error:
            code = self._spec.rewards[at].python
            name = f'"{self._names[at]}"' + (f" ({code.function})" if code else "")
            raise InputError(f"{replies.row.where}: reward {name} failed: {error}") from None


def _term(reward: Reward, spec: Spec, config_maps: Path, device: torch.device) -> RewardFn:
    if reward.math:
        return functions.MathReward(reward.math.timeout_seconds)
    if reward.regex:
        return functions.RegexReward(reward.regex.pattern)
    if reward.python:
        return functions.PythonReward(reward.python, config_maps)
    if reward.model:
        assert reward.model.name, "fromJob is given as a folder by now"
        model = Pretrained(name=reward.model.name, dtype=spec.model.dtype)
        return ModelReward(model, device, spec.trainer.micro_batch_tokens)
    return functions.ExactMatchReward()

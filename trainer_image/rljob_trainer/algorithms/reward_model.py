"""A Bradley-Terry reward model."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rljob_api.status import Metrics
from rljob_trainer.algorithms.task import Context
from rljob_trainer.data.datasets import load_pairs
from rljob_trainer.data.order import row_for
from rljob_trainer.metrics.stats import Stats, Total
from rljob_trainer.model.learner import Learner
from rljob_trainer.model.setup import load_models
from rljob_trainer.objectives import preference_loss
from rljob_trainer.types import Example, Pair, StepRecord, TrainingSample

VALIDATION_PAIRS_AT_ONCE = 1024


def accumulate(learner: Learner, pairs: list[Pair]) -> Stats:
    stats = learner.accumulate(_examples(pairs), lambda _, prediction: _loss(prediction.values, len(pairs)))
    return stats | {"tokens": Total(sum(len(pair.chosen) + len(pair.rejected) for pair in pairs))}


def _examples(pairs: list[Pair]) -> list[Example]:
    return [(TrainingSample.to_score(pair.chosen), TrainingSample.to_score(pair.rejected)) for pair in pairs]


def _loss(scores: Tensor, total_pairs: int) -> tuple[Tensor, Stats]:
    return preference_loss(scores[0::2], scores[1::2], total_pairs=total_pairs)


class PreferenceTask:
    def __init__(self, context: Context) -> None:
        assert context.spec.reward_model
        self._context = context
        self._spec = context.spec
        self._config = context.spec.reward_model
        self._world = context.world
        context.renderer.choose_pad_for_scoring()

    def check_inputs(self) -> int:
        self._data = load_pairs(self._spec, self._context.renderer)
        self._context.warnings.extend(self._data.notes)
        return self._data.checksum

    def start(self, state: dict[str, Any] | None) -> None:
        longest = min(self._config.max_tokens, self._context.renderer.max_length)
        self.models = load_models(self._spec, self._world, longest, sampling=None)

    def step(self, step: int, max_steps: int) -> StepRecord:
        learner = self.models.learner
        pairs = self._world.on_leader(lambda: self._pairs_of(step))
        with self._context.clock("train"):
            learner.meter.start()
            train = learner.apply(accumulate(learner, pairs), step, max_steps)
            return StepRecord(step, train, performance=learner.performance(train))

    def validate(self, step: int) -> Metrics:
        with self._context.clock("validate"):
            return {name: self._measure(name) for name in self._spec.validation_names}

    def state(self) -> Callable[[], dict[str, Any]]:
        return dict  # the step says where in the data the job is

    def close(self) -> None:
        pass

    def _pairs_of(self, step: int) -> list[Pair]:
        train = self._data.train
        size = self._config.pairs_per_step
        spec = self._spec
        return [
            train[row_for(at, len(train), spec.seed, spec.data.shuffle)] for at in range((step - 1) * size, step * size)
        ]

    def _measure(self, name: str) -> dict[str, float]:
        learner = self.models.learner
        total = self._world.on_leader(lambda: len(self._data.validation[name]))
        stats = Stats()
        for start in range(0, total, VALIDATION_PAIRS_AT_ONCE):
            rows = range(start, min(start + VALIDATION_PAIRS_AT_ONCE, total))
            pairs = self._world.on_leader(lambda rows=rows: [self._data.validation[name][at] for at in rows])  # type: ignore[misc]
            scores = learner.passes.evaluate(learner.network, _examples(pairs))
            stats += _loss(torch.from_numpy(np.concatenate(scores)), total)[1]
        return {metric: value for metric, value in stats.summary().items() if metric != "pairs"}

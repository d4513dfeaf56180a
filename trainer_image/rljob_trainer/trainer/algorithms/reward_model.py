"""Trains a Bradley-Terry reward model."""

from collections.abc import Iterator

import torch
from torch import Tensor

from rljob_api.base import Json
from rljob_api.inputs import Split
from rljob_api.status import Metrics
from rljob_api.training import RewardModel
from rljob_trainer.base.stats import Stats, Total
from rljob_trainer.base.types import RankBatch, StepRecord
from rljob_trainer.data.datasets import DataSummary
from rljob_trainer.learner.learner import Learner
from rljob_trainer.learner.setup import load_models
from rljob_trainer.learner.world import Collective
from rljob_trainer.objectives import preference_loss
from rljob_trainer.trainer.algorithms.base import Algorithm
from rljob_trainer.trainer.algorithms.batches import Batches, Measured, of_one_row
from rljob_trainer.trainer.context import Context


class RewardModelAlgorithm(Algorithm[RewardModel]):
    """Trains a reward model. Each example is a pair: the chosen conversation, and then the rejected conversation."""

    def __init__(
        self, context: Context, settings: RewardModel, data: DataSummary, state: Json | None
    ) -> Collective[None]:
        self._context = context
        context.renderer.choose_pad_for_scoring()
        context.begin_stage("loading the model")
        longest = data.longest(context.spec, context.renderer.max_length)
        self.models = load_models(context.spec, context.world, longest, sampling=None, image_patches=data.image_patches)
        self._batches = Batches(context, data, self.models.learner)

    def step(self, step: int, max_steps: int) -> Collective[StepRecord]:
        learner = self.models.learner
        rank_batch = self._batches.of_step(step)
        with self._context.stopwatch("train"):
            learner.meter.start()
            train = learner.apply(accumulate(learner, rank_batch), step, max_steps)
            return StepRecord(step, train, performance=learner.performance(train))

    def measure(self, step: int, split: Split) -> Collective[Metrics]:
        return self._batches.measure(split, self._pairs)

    def _pairs(self, rank_batches: Iterator[RankBatch]) -> Collective[Iterator[Measured]]:
        learner = self.models.learner
        for rank_batch in rank_batches:
            scores = learner.passes.evaluate(learner.network, rank_batch)
            for pair in rank_batch.examples:
                yield pair[0], of_one_row(_loss(torch.tensor([scores[sample].item() for sample in pair]), 1)[1])


def accumulate(learner: Learner, rank_batch: RankBatch) -> Collective[Stats]:
    """Accumulates the gradient of one update."""
    stats = learner.accumulate(
        rank_batch, lambda _, prediction: _loss(prediction.values, rank_batch.total_samples // 2)
    )
    tokens = sum(len(sample.input_ids) for pair in rank_batch.examples for sample in pair)
    return stats | {"tokens": Total(sum(learner.gather_by_batch(tokens)))}


def _loss(scores: Tensor, total_pairs: int) -> tuple[Tensor, Stats]:
    """Returns the preference loss. `scores` is [2 × pairs], with each chosen side before its rejected side."""
    return preference_loss(scores[0::2], scores[1::2], total_pairs=total_pairs)

"""Implements direct preference optimization (DPO)."""

from collections.abc import Iterator
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from rljob_api.base import Json
from rljob_api.inputs import Split
from rljob_api.status import Metrics
from rljob_api.training import Dpo
from rljob_trainer.base.stats import Stats, Total
from rljob_trainer.base.types import Example, MicroBatch, RankBatch, StepRecord, TrainingSample
from rljob_trainer.data.datasets import DataSummary
from rljob_trainer.learner.model.head import Distribution
from rljob_trainer.learner.model.network import Prediction
from rljob_trainer.learner.passes import LossFunction
from rljob_trainer.learner.setup import load_models
from rljob_trainer.learner.world import Collective
from rljob_trainer.objectives import dpo_loss
from rljob_trainer.trainer.algorithms.base import Algorithm
from rljob_trainer.trainer.algorithms.batches import Batches, Measured, of_one_row
from rljob_trainer.trainer.algorithms.reference import Reference, reply_logprobs
from rljob_trainer.trainer.context import Context


class DpoAlgorithm(Algorithm[Dpo]):
    """Trains with DPO. Each example is a pair: the chosen conversation's samples, and then the rejected samples."""

    def __init__(self, context: Context, settings: Dpo, data: DataSummary, state: Json | None) -> Collective[None]:
        self._context = context
        self._settings = settings
        context.begin_stage("loading the model")
        longest = data.longest(context.spec, context.renderer.max_length)
        self.models = load_models(context.spec, context.world, longest, Distribution(), data.image_patches)
        self._batches = Batches(context, data, self.models.learner)
        self._reference = Reference(context, self.models.learner, self._all_rank_batches())

    def step(self, step: int, max_steps: int) -> Collective[StepRecord]:
        learner = self.models.learner
        rank_batch = self._batches.of_step(step)
        with self._context.stopwatch("train"):
            learner.meter.start()
            stats = learner.accumulate(rank_batch, self._loss_of(rank_batch))
            train = learner.apply(stats | {"tokens": Total(rank_batch.total_tokens)}, step, max_steps)
            return StepRecord(step, train, performance=learner.performance(train))

    def measure(self, step: int, split: Split) -> Collective[Metrics]:
        return self._batches.measure(split, self._pairs)

    def _all_rank_batches(self) -> Collective[Iterator[RankBatch]]:
        for split in ("validation", "test"):
            yield from chain(*self._batches.held_out(split).values())
        spec = self._context.spec
        steps = self._context.orchestrator.steps_with_new_rows(
            min(spec.max_steps, spec.suspend_at_step or spec.max_steps)
        )
        yield from map(self._batches.of_step, range(1, steps + 1))

    def _pairs(self, rank_batches: Iterator[RankBatch]) -> Collective[Iterator[Measured]]:
        """Yields each held-out pair's statistics.

        The SFT term is a mean over all chosen tokens of the set, so no loss is known until the last batch has been
        read.
        """
        pairs = []
        chosen_tokens = 0
        for rank_batch in rank_batches:
            reference = self._reference.logprobs(rank_batch)
            present = reply_logprobs(self.models.learner, rank_batch)
            for example in rank_batch.examples:
                sides = [(_sum(present, side), _sum(reference, side), _tokens(side)) for side in _sides(example)]
                pairs.append((example[0], sides))
                chosen_tokens += _tokens(_sides(example)[0])
        gather = self.models.learner.gather_by_batch
        tokens_a_pair = sum(gather(chosen_tokens)) / sum(gather(len(pairs)))
        for chosen, pair in pairs:
            logprobs, of_reference, lengths = torch.tensor(pair).T[:, None]
            _, stats = dpo_loss(
                logprobs,
                reference_logprobs=of_reference,
                lengths=lengths,
                total_pairs=1,
                total_chosen_tokens=tokens_a_pair,
                config=self._settings,
            )
            yield chosen, of_one_row(stats)

    def _loss_of(self, rank_batch: RankBatch) -> Collective[LossFunction]:
        """Returns this rank's loss function. The losses of all ranks' micro-batches add up to the batch's mean."""
        reference = self._reference.logprobs(rank_batch)
        chosen_tokens = sum(_tokens(_sides(example)[0]) for example in rank_batch.examples)
        counts = self.models.learner.gather_by_batch((len(rank_batch.examples), chosen_tokens))
        pairs, tokens = map(sum, zip(*counts, strict=True))
        return partial(self._loss, reference, pairs, tokens)

    def _loss(
        self,
        reference: dict[TrainingSample, float],
        pairs: int,
        chosen_tokens: int,
        batch: MicroBatch,
        prediction: Prediction,
    ) -> tuple[Tensor, Stats]:
        """Computes the loss of one micro-batch.

        The sums are taken in float64 and then rounded, like the reference's sums, so an unchanged model has a margin of
        0.
        """
        tensor = self.models.learner.network.tensor
        sides = [side for example in batch.examples for side in _sides(example)]
        lengths = np.array(list(map(_tokens, sides)), np.int64)
        owner = tensor(np.repeat(np.arange(len(batch.samples)), batch.lengths))
        side_of = tensor(np.repeat(np.arange(len(sides)), np.array(list(map(len, sides)), np.int64)))
        zeros = partial(prediction.values.new_zeros, dtype=torch.float64)
        of_samples = zeros(len(batch.samples)).index_add(0, owner, prediction.values.double()).float()
        sums = zeros(len(sides)).index_add(0, side_of, of_samples.double())
        return dpo_loss(
            sums.float().view(-1, 2),
            reference_logprobs=tensor(np.array([_sum(reference, side) for side in sides], np.float32)).view(-1, 2),
            lengths=tensor(lengths).view(-1, 2),
            total_pairs=pairs,
            total_chosen_tokens=chosen_tokens,
            config=self._settings,
        )


def _sides(pair: Example) -> tuple[Example, Example]:
    return [sample for sample in pair if not sample.is_rejected], [sample for sample in pair if sample.is_rejected]


def _tokens(side: Example) -> int:
    return sum(sample.trained_tokens for sample in side)


def _sum(logprobs: dict[TrainingSample, float], side: Example) -> float:
    return sum(logprobs[sample] for sample in side)

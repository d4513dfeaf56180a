"""Implements supervised fine-tuning (SFT)."""

from collections.abc import Iterator

import torch
from torch import Tensor

from rljob_api.base import Json
from rljob_api.inputs import Split
from rljob_api.status import Metrics
from rljob_api.training import Sft
from rljob_trainer.base.stats import Mean, Stats, Total
from rljob_trainer.base.types import RankBatch, StepRecord
from rljob_trainer.data.datasets import DataSummary
from rljob_trainer.learner.model.head import Distribution
from rljob_trainer.learner.model.network import Prediction
from rljob_trainer.learner.setup import load_models
from rljob_trainer.learner.world import Collective
from rljob_trainer.objectives import sft_loss
from rljob_trainer.trainer.algorithms.base import Algorithm
from rljob_trainer.trainer.algorithms.batches import Batches, Measured
from rljob_trainer.trainer.context import Context
from rljob_trainer.trainer.inference import Inference


class SftAlgorithm(Algorithm[Sft]):
    """Trains with SFT. If the job has rewards, a validation also samples an answer to each row's last prompt."""

    def __init__(self, context: Context, settings: Sft, data: DataSummary, state: Json | None) -> Collective[None]:
        spec = context.spec
        self._context = context
        context.begin_stage("loading the model")
        longest = data.longest(spec, context.renderer.max_length)
        self.models = load_models(spec, context.world, longest, Distribution(), data.image_patches)
        self._batches = Batches(context, data, self.models.learner)
        self._inference = Inference(context, self.models) if spec.generates else None

    def step(self, step: int, max_steps: int) -> Collective[StepRecord]:
        learner = self.models.learner
        rank_batch = self._batches.of_step(step)
        if self._inference:
            self._inference.driver.sleep()
        with self._context.stopwatch("train"):
            learner.meter.start()
            stats = learner.accumulate(rank_batch, lambda _, prediction: _loss(prediction, rank_batch.total_tokens))
            totals = {"tokens": Total(rank_batch.total_tokens), "sequences": Total(rank_batch.total_samples)}
            train = learner.apply(stats | totals, step, max_steps)
            return StepRecord(step, train, performance=learner.performance(train))

    def warnings_of_measuring(self) -> list[str]:
        return self._inference.warnings if self._inference else []

    def measure(self, step: int, split: Split) -> Collective[Metrics]:
        """Measures the validation or test sets.

        The trainer's own passes come first, while a colocated engine still sleeps.
        """
        if self._inference:
            self._inference.driver.sleep()
        measured = self._batches.measure(split, self._sequences)
        answered = self._inference.measure(step, split) if self._inference else {}
        return {name: metrics | answered.get(name, {}) for name, metrics in measured.items()}

    def _sequences(self, rank_batches: Iterator[RankBatch]) -> Collective[Iterator[Measured]]:
        learner = self.models.learner
        for rank_batch in rank_batches:
            by_sample = learner.passes.evaluate(
                learner.network,
                rank_batch,
                lambda prediction: torch.stack([prediction.values, prediction.are_likeliest], 1),
            )
            for sample, tokens in by_sample.items():
                logprob, right = tokens.sum(0, dtype=float)
                yield sample, Stats({"loss": Mean(-logprob, len(tokens)), "token_accuracy": Mean(right, len(tokens))})


def _loss(prediction: Prediction, total_tokens: int) -> tuple[Tensor, Stats]:
    loss, stats = sft_loss(prediction.values, total_tokens=total_tokens)
    count = len(prediction.values)
    return loss, stats | {
        "token_accuracy": Mean(prediction.are_likeliest.double().sum(), count),
        "entropy": Mean(prediction.entropies.detach().double().sum(), count),
    }

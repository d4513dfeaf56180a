"""A Bradley-Terry reward model."""

import torch
from torch import Tensor

from rljob_api import Spec
from rljob_api.base import Json
from rljob_api.status import Metrics
from rljob_api.training import RewardModel
from rljob_trainer.algorithms.base import Algorithm, Data
from rljob_trainer.data.encoders import PairEncoder
from rljob_trainer.data.listing import Listing
from rljob_trainer.metrics.stats import Stats, Total
from rljob_trainer.model.learner import Learner
from rljob_trainer.model.setup import load_models
from rljob_trainer.objectives import preference_loss
from rljob_trainer.rollout.offline import OfflineSource
from rljob_trainer.runtime.context import Context
from rljob_trainer.types import Shard, StepRecord, TrainingSample

VALIDATION_PAIRS_AT_ONCE = 1024


class RewardModelAlgorithm(Algorithm[RewardModel]):
    """An example is a pair: the chosen conversation, and then the rejected one."""

    @staticmethod
    def encoder(spec: Spec, settings: RewardModel, listing: Listing) -> PairEncoder:
        return PairEncoder(listing.data, settings.max_tokens)

    def __init__(self, context: Context, settings: RewardModel, data: Data, state: Json | None) -> None:
        self._context = context
        self._settings = settings
        self._summary = data.summary
        self._source = context.orchestrator.create(OfflineSource, data.sets, TrainingSample.to_score)
        context.renderer.choose_pad_for_scoring()
        context.begin_stage("loading the model")
        longest = min(settings.max_tokens, context.renderer.max_length)
        self.models = load_models(context.spec, context.world, longest, sampling=None)

    def step(self, step: int, max_steps: int) -> StepRecord:
        orchestrator = self._context.orchestrator
        learner = self.models.learner
        pairs = self._settings.pairs_per_step
        shard = orchestrator.scatter(
            orchestrator.submit(self._source, OfflineSource.batch, step, pairs, learner.packer)
        )
        with self._context.stopwatch("train"):
            learner.meter.start()
            train = learner.apply(accumulate(learner, shard), step, max_steps)
            return StepRecord(step, train, performance=learner.performance(train))

    def validate(self, step: int) -> Metrics:
        with self._context.stopwatch("validate"):
            return {name: self._measure(name, summary.rows) for name, summary in self._summary.validation.items()}

    def _measure(self, name: str, pairs: int) -> dict[str, float]:
        orchestrator = self._context.orchestrator
        learner = self.models.learner
        stats = Stats()
        for start in range(0, pairs, VALIDATION_PAIRS_AT_ONCE):
            rows = range(start, min(start + VALIDATION_PAIRS_AT_ONCE, pairs))
            batch = orchestrator.submit(self._source, OfflineSource.validation_batch, name, rows, learner.packer)
            shard = orchestrator.scatter(batch)
            scores = learner.passes.evaluate(learner.network, shard)
            in_order = [scores[sample].item() for pair in shard.examples for sample in pair]
            stats += _loss(torch.tensor(in_order), pairs)[1]
        metrics = self._context.world.merge(stats).summary()
        return {metric: value for metric, value in metrics.items() if metric != "pairs"}


def accumulate(learner: Learner, shard: Shard) -> Stats:
    """Works out the gradient of one update."""
    stats = learner.accumulate(shard, lambda _, prediction: _loss(prediction.values, shard.total_samples // 2))
    tokens = sum(len(sample.input_ids) for pair in shard.examples for sample in pair)
    return stats | {"tokens": Total(sum(learner.world.gather(tokens)))}


def _loss(scores: Tensor, total_pairs: int) -> tuple[Tensor, Stats]:
    """`scores` is [2 × pairs], with each chosen side before its rejected one."""
    return preference_loss(scores[0::2], scores[1::2], total_pairs=total_pairs)

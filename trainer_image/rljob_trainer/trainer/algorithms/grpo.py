"""Implements synchronous and asynchronous GRPO."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rljob_api import Grpo, Loss
from rljob_api.base import Json
from rljob_api.errors import JobError
from rljob_api.inputs import Split
from rljob_api.status import Metrics
from rljob_api.training import TEACHER_KL
from rljob_trainer.base.stats import Mean, Stats, Total
from rljob_trainer.base.types import MicroBatch, RankBatch, StepRecord, TrainingSample, spread
from rljob_trainer.data.datasets import DataSummary
from rljob_trainer.learner.learner import Learner
from rljob_trainer.learner.model import lora
from rljob_trainer.learner.model.head import Distribution
from rljob_trainer.learner.model.network import Network, Prediction
from rljob_trainer.learner.setup import load_models
from rljob_trainer.learner.world import Collective
from rljob_trainer.objectives import policy_loss
from rljob_trainer.orchestrator.monitors.agreement import error_limit, probe_stats
from rljob_trainer.orchestrator.rollouts.source import RolloutState
from rljob_trainer.run.stopping.early_end import Bar
from rljob_trainer.trainer.algorithms.base import Algorithm
from rljob_trainer.trainer.context import Context
from rljob_trainer.trainer.inference import Inference


class GrpoAlgorithm(Algorithm[Grpo]):
    """Trains with GRPO. The ranks publish their weights, and the orchestrator samples, scores and packs the batches."""

    def __init__(self, context: Context, settings: Grpo, data: DataSummary, state: Json | None) -> Collective[None]:
        spec = context.spec
        self._context = context
        self._settings = settings
        self._position = RolloutState.from_json(state) if state else RolloutState()
        self._wants_probe = False
        self._ordered_rows = 0 if spec.data.shuffle else sum(data.rows("train").values())

        context.begin_stage("loading the model")
        longest = data.longest(spec, context.renderer.max_length)
        has_bonus = settings.loss.entropy_coefficient > 0
        banned = context.renderer.banned_ids
        sampling = Distribution(settings.temperature, settings.top_p, banned, trains_entropy=has_bonus)
        self.models = load_models(spec, context.world, longest, sampling, data.image_patches)

        self._inference = Inference(context, self.models)
        context.orchestrator.start_rollouts(self._position)

    def step(self, step: int, max_steps: int) -> Collective[StepRecord]:
        orchestrator = self._context.orchestrator
        learner = self.models.learner
        loss = self._settings.effective_loss
        version = step - 1
        self._inference.driver.publish(version)
        with self._context.stopwatch("generate"):
            probe = self._probe(version) if self._wants_probe else None
            updates = orchestrator.next_rollouts(version, learner.packer, self._inference.driver.serve)
            self._inference.driver.sleep()
        with self._context.stopwatch("train"):
            learner.meter.start()
            train = Stats({"tokens": Total(0), "sequences": Total(0)})
            for rank_batch in with_fixed_logprobs(learner, self.models.reference, updates, loss):
                train += learner.apply(accumulate(learner, rank_batch, loss), step, max_steps)
            performance = learner.performance(train)
        limit = error_limit(learner.network.dtype.itemsize, self._settings.temperature)
        report = orchestrator.finish_step(version, train, limit, probe)
        self._wants_probe = report.wants_probe
        self._position = report.position
        performance["generating_seconds"] = report.generating_seconds
        performance |= self._inference.driver.performance()
        train |= {name: entry for name, entry in report.rollout.entries.items() if name == TEACHER_KL}
        return StepRecord(
            step,
            train,
            report.rollout,
            samples=report.samples,
            performance=performance,
            warnings=report.warnings,
        )

    def measure(self, step: int, split: Split) -> Collective[Metrics]:
        return self._inference.measure(step, split)

    def validate(self, step: int, bar: Bar | None) -> Collective[Metrics]:
        return self._inference.measure(step, "validation", bar)

    def has_lost_signal(self) -> bool:
        return self._position.signal.is_lost(self._settings, self._ordered_rows)

    def warnings_of_measuring(self) -> list[str]:
        return self._inference.warnings

    def state(self) -> Json:
        """Returns the rollouts' state. If the orchestrator is lost, its groups are sampled again after the restart."""
        try:
            return self._context.orchestrator.rollout_state_on_leader()
        except (JobError, TimeoutError):
            return self._position.to_json()

    def _probe(self, version: int) -> Collective[Stats]:
        """Compares the engine's log-probabilities with the ranks', while both should hold weights `version`."""
        orchestrator = self._context.orchestrator
        learner = self.models.learner
        rank_batch = orchestrator.probe(version, learner.packer, self._inference.driver.serve)
        if not rank_batch.total_samples:
            return Stats()
        ours = learner.passes.evaluate(learner.network, rank_batch)
        gaps = [np.abs(own - sample.sampler_logprobs[sample.loss_mask]).tolist() for sample, own in ours.items()]
        return probe_stats([gap for of_rank in learner.gather_by_batch(gaps) for own in of_rank for gap in own])


def with_fixed_logprobs(
    learner: Learner, reference: Network | None, updates: Iterable[RankBatch], loss: Loss
) -> Collective[list[RankBatch]]:
    """Adds the old and the reference log-probabilities to a step's batches, before any update changes the weights.

    Without a `reference`, the KL term uses the learner's network with its adapter switched off.
    """

    def with_old_logprobs(rank_batch: RankBatch) -> Collective[RankBatch]:
        logprobs = _logprobs(learner, learner.network, rank_batch, replay=True)
        return rank_batch.map_samples(lambda sample: replace(sample, old_logprobs=logprobs[sample]))

    def with_reference_logprobs(rank_batch: RankBatch) -> Collective[RankBatch]:
        with nullcontext() if reference else lora.switched_off(learner.network.model):
            logprobs = _logprobs(learner, reference or learner.network, rank_batch, replay=False)
        return rank_batch.map_samples(lambda sample: replace(sample, reference_logprobs=logprobs[sample]))

    prepared: list[RankBatch] = []
    for rank_batch in updates:
        # The first update uses its current log-probabilities as the old log-probabilities, and needs no extra pass.
        if prepared:
            rank_batch = with_old_logprobs(rank_batch)
        if loss.kl_coefficient:
            rank_batch = with_reference_logprobs(rank_batch)
        prepared.append(rank_batch)
    return prepared


def _logprobs(
    learner: Learner, network: Network, rank_batch: RankBatch, *, replay: bool
) -> Collective[dict[TrainingSample, NDArray[np.float32]]]:
    values = learner.passes.evaluate(network, rank_batch, replay=replay)
    return {sample: spread(sample.loss_mask, own) for sample, own in values.items()}


def accumulate(learner: Learner, rank_batch: RankBatch, loss: Loss) -> Collective[Stats]:
    """Accumulates the gradient of one update."""
    tensor = learner.network.tensor

    def loss_of(batch: MicroBatch, prediction: Prediction) -> tuple[Tensor, Stats]:
        logprobs = prediction.values
        old_logprobs = logprobs.detach()
        reference_logprobs = None
        if any(sample.old_logprobs is not None for sample in batch.samples):
            old_logprobs = tensor(batch.trained(lambda sample: sample.old_logprobs))
        if loss.kl_coefficient:
            reference_logprobs = tensor(batch.trained(lambda sample: sample.reference_logprobs))
        value, stats = policy_loss(
            logprobs,
            old_logprobs=old_logprobs,
            generation_logprobs=tensor(batch.trained(lambda sample: sample.sampler_logprobs)),
            reference_logprobs=reference_logprobs,
            entropies=prediction.entropies,
            lengths=tensor(batch.lengths),
            advantages=tensor(batch.trained(lambda sample: sample.advantages)),
            total_tokens=rank_batch.total_tokens,
            total_sequences=rank_batch.total_samples,
            config=loss,
        )
        return value, stats | {"entropy": Mean(prediction.entropies.detach().double().sum(), len(logprobs))}

    stats = learner.accumulate(rank_batch, loss_of)
    kl_penalty = stats.entries["kl_penalty"]
    assert isinstance(kl_penalty, Total)
    return stats | {
        "kl_penalty": Mean(kl_penalty.value, 1),  # A step reports the mean over its updates, as it does for the loss.
        "tokens": Total(rank_batch.total_tokens),
        "sequences": Total(rank_batch.total_samples),
        "scored_tokens": stats.entries["tokens"],
    }

"""From a step's samples to the policy's updates."""

from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rljob_api import Loss
from rljob_trainer.metrics.stats import Mean, Stats, Total
from rljob_trainer.model import lora
from rljob_trainer.model.learner import Learner
from rljob_trainer.model.network import Network, Prediction
from rljob_trainer.objectives import policy_loss
from rljob_trainer.types import MicroBatch, TrainingSample, spread


def worth_computing(samples: list[TrainingSample], config: Loss) -> list[TrainingSample]:
    """Without a KL term, an advantage of 0 has a gradient of 0. A few samples always stay, for the metrics."""
    if config.kl_coefficient:
        return samples
    return [sample for sample in samples if sample.advantages.any()] or samples[:8]


def split(samples: list[TrainingSample], parts: int) -> list[list[TrainingSample]]:
    cuts = [len(samples) * part // parts for part in range(parts + 1)]
    return [samples[start:end] for start, end in pairwise(cuts) if start < end]


class PolicyUpdate:
    """One optimizer update. Make all of a step's before running any, while the weights are still the old ones."""

    def __init__(
        self, learner: Learner, reference: Network | None, samples: list[TrainingSample], config: Loss, *, first: bool
    ) -> None:
        """Without a `reference`, a KL term is against the learner's network with its adapter switched off."""
        self._learner = learner
        self._config = config
        self._tokens = sum(sample.trained_tokens for sample in samples)
        self._sequences = len(samples)
        samples = worth_computing(samples, config)
        if not first:  # the first update's old log-probabilities are its current ones, and need no pass of their own
            old = self._logprobs(learner.network, samples)
            samples = [replace(each, old_logprobs=values) for each, values in zip(samples, old, strict=True)]
        if config.kl_coefficient:
            with nullcontext() if reference else lora.switched_off(learner.network.model):
                start = self._logprobs(reference or learner.network, samples)
            samples = [replace(each, reference_logprobs=values) for each, values in zip(samples, start, strict=True)]
        self._samples = samples

    def accumulate(self) -> Stats:
        stats = self._learner.accumulate([[sample] for sample in self._samples], self._loss)
        return stats | {
            "tokens": Total(self._tokens),
            "sequences": Total(self._sequences),
            "scored_tokens": stats.entries["tokens"],
        }

    def _logprobs(self, network: Network, samples: list[TrainingSample]) -> list[NDArray[np.float32]]:
        values = self._learner.passes.evaluate(network, [[sample] for sample in samples])
        return [spread(sample.loss_mask, own) for sample, own in zip(samples, values, strict=True)]

    def _loss(self, batch: MicroBatch, prediction: Prediction) -> tuple[Tensor, Stats]:
        tensor = self._learner.network.tensor
        logprobs = prediction.values
        loss, stats = policy_loss(
            logprobs,
            old_logprobs=logprobs.detach() if batch.old_logprobs is None else tensor(batch.old_logprobs),
            generation_logprobs=tensor(batch.sampler_logprobs),
            reference_logprobs=None if batch.reference_logprobs is None else tensor(batch.reference_logprobs),
            lengths=tensor(batch.lengths),
            advantages=tensor(batch.advantages),
            total_tokens=self._tokens,
            total_sequences=self._sequences,
            config=self._config,
        )
        return loss, stats | {"entropy": Mean(prediction.entropies.detach().double().sum(), len(logprobs))}

"""From a step's samples to the policy's updates."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

from torch import Tensor, float32

from rljob_api import Loss
from rljob_trainer.model import lora
from rljob_trainer.model.learner import Learner
from rljob_trainer.model.network import Network
from rljob_trainer.objectives import policy_loss
from rljob_trainer.stats import Stats, Total
from rljob_trainer.types import Sample


def worth_computing(samples: list[Sample], config: Loss) -> list[Sample]:
    """Without a KL term, an advantage of 0 has a gradient of 0. A few samples always stay, for the metrics."""
    return samples if config.kl_coefficient else [sample for sample in samples if sample.advantage] or samples[:8]


def split(samples: list[Sample], parts: int) -> list[list[Sample]]:
    cuts = [len(samples) * part // parts for part in range(parts + 1)]
    return [samples[start:end] for start, end in zip(cuts, cuts[1:], strict=False) if start < end]


class PolicyUpdate:
    """One optimizer update. Make all of a step's before running any, while the weights are still the old ones."""

    def __init__(
        self, learner: Learner, reference: Network | None, samples: list[Sample], config: Loss, *, first: bool
    ) -> None:
        self._learner, self._config = learner, config
        self._tokens, self._sequences = sum(len(sample.completion.ids) for sample in samples), len(samples)
        self._batches = learner.share(worth_computing(samples, config))
        # For the first update the old log-probabilities are the current ones, and need no pass of their own.
        self._old = None if first else learner.measure(self._batches)
        self._reference = None
        if config.kl_coefficient:
            with nullcontext() if reference else lora.switched_off(learner.network.model):
                self._reference = learner.measure(self._batches, reference)

    def accumulate(self) -> Stats:
        stats = self._learner.accumulate(self._batches, self._loss)
        return stats | {
            "tokens": Total(self._tokens),
            "sequences": Total(self._sequences),
            "scored_tokens": stats.entries["tokens"],
        }

    def _loss(self, at: int, logprobs: Tensor) -> tuple[Tensor, Stats]:
        batch: Sequence[Sample] = self._batches[at]
        tensor: Callable[..., Tensor] = self._learner.network.tensor
        return policy_loss(
            logprobs,
            old_logprobs=self._old[at] if self._old else logprobs.detach(),
            generation_logprobs=tensor([value for sample in batch for value in sample.completion.logprobs], float32),
            reference_logprobs=self._reference[at] if self._reference else None,
            lengths=tensor([len(sample.completion.ids) for sample in batch]),
            advantages=tensor([sample.advantage for sample in batch], float32),
            total_tokens=self._tokens,
            total_sequences=self._sequences,
            config=self._config,
        )

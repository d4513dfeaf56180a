"""Detects an engine that does not sample from the weights being trained.

A synchronous job compares the engine's and the trainer's log-probabilities of each step's own samples. In an
asynchronous job these differ anyway, because older weights sampled the tokens. If they differ by much, a probe decides:
the engine samples a few tokens from its newest weights, and the trainer checks those tokens.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rljob_api import Grpo
from rljob_api.errors import EngineMismatch
from rljob_trainer.base.stats import Histogram, Mean, Stats
from rljob_trainer.base.types import Group
from rljob_trainer.inference.engine import Request

WARN_AFTER = 3
FAIL_AFTER = 10
PROBE_PROMPTS = 8
PROBE_COMPLETIONS = 4  # A probe samples this many completions of each prompt.
PROBE_TOKENS = 16  # Each completion of a probe has at most this many tokens.
STEPS_BETWEEN_PROBES = 5  # Probes are this many steps apart while they find nothing wrong.
CAUSES = (
    "The likely causes: vLLM has kept old weights, or found no module for the adapter's; generation.args"
    " quantizes the model or changes its sampling; or vLLM and transformers compute this model differently."
)


def error_limit(value_bytes: int, temperature: float = 1) -> float:
    """Returns the highest token_mult_prob_error that rounding explains. A low temperature magnifies rounding errors."""
    return float((1.02 if value_bytes == 4 else 1.1) ** max(1, 1 / temperature))


def is_far_off(stats: Stats, limit: float) -> bool:
    """Returns whether the engine's log-probabilities are far from the trainer's.

    A single token, such as a token that a router sent to another expert, can lift the error above the limit. So the
    mean gap between the log-probabilities must be large too.
    """
    gaps = stats.histograms().get("token_logprob_error")
    return gaps is not None and _error(stats) > limit and gaps.total / sum(gaps.counts) > math.log(limit) / 2


def probe_requests(groups: Sequence[Group], config: Grpo) -> list[Request]:
    """Returns requests for short completions of trained prompts. No request is longer than its sample, so each fits."""
    requests = []
    for group in [group for group in groups if group.episodes][:PROBE_PROMPTS]:
        sample = group.samples[0]
        start = int(sample.loss_mask.argmax())
        tokens = min(PROBE_TOKENS, len(sample.token_ids) - start)
        prompt = sample.token_ids[:start].tolist()
        requests.append(
            Request(
                prompt,
                PROBE_COMPLETIONS,
                tokens,
                config.temperature,
                config.top_p,
                group.prompt_index,
                images=sample.images,
            )
        )
    return requests


def probe_stats(gaps: Sequence[float]) -> Stats:
    """Returns a probe's statistics, from each token's gap between the engine's and the trainer's log-probability."""
    if not gaps:
        return Stats()
    errors = Mean(float(np.exp(gaps).sum()), len(gaps))
    return Stats({"token_mult_prob_error": errors, "token_logprob_error": Histogram.of(gaps, [])})


@dataclass(frozen=True)
class AgreementMonitor:
    """Counts the steps on which the engine's log-probabilities are far from the trainer's.

    Checkpoints store the count.
    """

    high_steps: int = 0  # The log-probability error has been high for this many steps in a row.

    def after(self, train: Stats, limit: float) -> "AgreementMonitor":
        if "token_logprob_error" not in train.entries:  # The step had no token to measure.
            return self
        return AgreementMonitor(self.high_steps + 1 if is_far_off(train, limit) else 0)

    def check(self, train: Stats, limit: float) -> str | None:
        """Returns a warning if the engine keeps disagreeing with the trainer, and raises after FAIL_AFTER such steps.

        The warning's text is constant, so the job's status changes only once.
        """
        if self.high_steps >= FAIL_AFTER:
            raise EngineMismatch(
                f"The engine does not sample from the model being trained: token_mult_prob_error has been above"
                f" {limit:.3g} for {self.high_steps} steps, and is {_error(train):.4g}. {CAUSES}"
            )
        if self.high_steps < WARN_AFTER:
            return None
        return (
            f"The engine may not sample from the model being trained: token_mult_prob_error stays above {limit:.3g}."
            f" The job fails after {FAIL_AFTER} such steps in a row. {CAUSES}"
        )


def _error(stats: Stats) -> float:
    return stats.summary().get("token_mult_prob_error", math.nan)

"""Noticing that the engine of a synchronous job does not sample from the weights that are being trained."""

import math
from dataclasses import dataclass

from rljob_api.errors import EngineMismatch
from rljob_trainer.metrics.stats import Stats

WARN_AFTER = 3
FAIL_AFTER = 10
CAUSES = (
    "The likely causes: vLLM has kept old weights, or found no module for the adapter's; generation.args"
    " quantizes the model or changes its sampling; or vLLM and transformers compute this model differently."
)


def error_limit(value_bytes: int, temperature: float = 1) -> float:
    """The most token_mult_prob_error that rounding explains. A low temperature magnifies that of the logits."""
    return float((1.02 if value_bytes == 4 else 1.1) ** max(1, 1 / temperature))


@dataclass(frozen=True)
class AgreementMonitor:
    """Counts steps on which the engine's log-probabilities are far from the trainer's. A checkpoint keeps it."""

    high_steps: int = 0  # in a row

    def after(self, train: Stats, limit: float) -> "AgreementMonitor":
        """One wild token, such as one that a router sent another way, can lift the error. So most must be off too."""
        gaps = train.histograms().get("token_logprob_error")
        if not gaps:  # the step had no token to measure
            return self
        high = _error(train) > limit and gaps.total / sum(gaps.counts) > math.log(limit) / 2
        return AgreementMonitor(self.high_steps + 1 if high else 0)

    def check(self, train: Stats, limit: float) -> str | None:
        """A warning, while one is due. It has the same words at every step, so that the status changes once."""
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


def _error(train: Stats) -> float:
    return train.summary()["token_mult_prob_error"]

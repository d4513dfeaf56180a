"""Noticing that the engine of a synchronous job does not sample from the weights that are being trained."""

from dataclasses import dataclass

from rljob_api.errors import EngineMismatch

WARN_AFTER = 3
FAIL_AFTER = 10
# The most token_mult_prob_error that rounding explains, by the bytes in a value of the arithmetic.
LIMITS = {4: 1.02, 2: 1.1}


@dataclass(frozen=True)
class Agreement:
    high_steps: int = 0  # in a row

    def after(self, error: float, limit: float) -> "Agreement":
        """A step that measured nothing gives NaN, and changes nothing."""
        if error > limit:
            return Agreement(self.high_steps + 1)
        return Agreement() if error <= limit else self

    def check(self, error: float, limit: float) -> str | None:
        """A warning, while one is due."""
        if self.high_steps < WARN_AFTER:
            return None
        causes = (
            "The likely causes: vLLM has kept old weights, or found no module for the adapter's; generation.args"
            " quantizes the model or changes its sampling; or vLLM and transformers compute this model differently."
        )
        if self.high_steps >= FAIL_AFTER:
            raise EngineMismatch(
                f"The engine does not sample from the model being trained: token_mult_prob_error has been above"
                f" {limit:g} for {self.high_steps} steps, and is {error:.4g}. {causes}"
            )
        # The same words at every step, so that the status changes once.
        return (
            f"The engine may not sample from the model being trained: token_mult_prob_error stays above {limit:g}."
            f" The job fails after {FAIL_AFTER} such steps in a row. {causes}"
        )

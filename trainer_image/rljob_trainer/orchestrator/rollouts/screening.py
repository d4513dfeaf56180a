"""Decides whether it pays to try a new prompt with a few rollouts before its whole group is sampled.

A prompt whose few rewards are equal gets no group. The few rollouts of any other prompt are thrown away, and its group
is sampled afresh. If they were kept, the group would have been chosen by its own rewards, which biases its baseline.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from rljob_trainer.orchestrator.rollouts.history import KEPT, disagreement

FEWEST_PROMPTS = 32  # Screening begins only after this many new prompts have shown what it would gain.
# Screening must promise this many times the signal for each rollout, since it also makes a step sample twice in a row.
LEAST_GAIN = 1.2


def screen_size(group_size: int) -> int:
    return max(3, group_size // 4)


@dataclass(frozen=True)
class ScreeningGain:
    """Holds running sums over the new prompts of one training set, whether they were screened or not.

    The first rollouts of an unscreened group show what a screen would have seen, and the others what it would have won.
    """

    prompts: float = 0
    signal: float = 0  # This sums the disagreement of every prompt.
    passed: float = 0  # This counts the prompts that passed the screen.
    passed_signal: float = 0  # This sums the disagreement of the later rollouts of the prompts that passed.

    def after(self, screen: Sequence[float], later: Sequence[float]) -> "ScreeningGain":
        """Adds the rewards of one prompt. `later` needs two rewards, unless those of the `screen` are equal."""
        has_passed = disagreement(screen) > 0
        return ScreeningGain(
            KEPT * self.prompts + 1,
            KEPT * self.signal + disagreement(screen),
            KEPT * self.passed + has_passed,
            KEPT * self.passed_signal + (disagreement(later) if has_passed else 0),
        )

    def pays(self, group_size: int) -> bool:
        """Returns whether screening gives more signal for each rollout. It does not where all prompts are alike."""
        if self.prompts < FEWEST_PROMPTS or not self.signal:
            return False
        screened = self.passed_signal / (screen_size(group_size) * self.prompts + group_size * self.passed)
        return screened > LEAST_GAIN * self.signal / (group_size * self.prompts)

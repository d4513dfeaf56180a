"""Detects a job that has nothing to learn from."""

from collections.abc import Mapping
from dataclasses import dataclass

from rljob_api import Grpo
from rljob_api.errors import NoLearningSignal
from rljob_trainer.run.diagnosis import why_rewards_are_equal

WARN_AFTER = 3
FAIL_AFTER = 50
# A job that once had a signal ends only after this many groups too, since small steps can lack a signal by chance.
LOST_AFTER_GROUPS = 400


@dataclass(frozen=True)
class ZeroAdvantageMonitor:
    """Counts the steps on which every advantage is 0. Checkpoints store the fields under their present names."""

    flat_steps: int = 0  # Every advantage has been 0 for this many steps in a row.
    ever: bool = False  # `ever` becomes true once any step has had something to learn from.

    def after(self, learnable: bool) -> "ZeroAdvantageMonitor":
        return ZeroAdvantageMonitor(0, True) if learnable else ZeroAdvantageMonitor(self.flat_steps + 1, self.ever)

    def check(self, config: Grpo, rollout: Mapping[str, float]) -> str | None:
        """Returns a warning, or raises NoLearningSignal, if a job has never had a signal in too many steps."""
        if self.ever or self.flat_steps < WARN_AFTER:
            return None
        cause = "every completion in a group earned the same reward"
        if config.overlong.filter:
            cause += ", or was cut off and filtered"
        if "reward_mean" in rollout:
            cause = f"{cause} (mean {rollout['reward_mean']:g})"
            advice = why_rewards_are_equal(rollout, config)
        else:
            cause = "no completion got a score"
            advice = "Set logging.samples to read the completions, then check the reward."
        sentence = (
            f"No learning signal: for {self.flat_steps} steps {cause}, so there is nothing to learn from. {advice}"
        )
        if self.flat_steps >= (WARN_AFTER if config.dynamic_sampling else FAIL_AFTER):
            raise NoLearningSignal(sentence)
        return sentence if self.flat_steps == WARN_AFTER else None

    def is_lost(self, config: Grpo, ordered_rows: int) -> bool:
        """Returns whether a job that once had a signal has lost it for good.

        Data that is not shuffled may have harder rows further on, so all of its `ordered_rows` must have been tried.
        """
        rounds = self.flat_steps * (config.dynamic_sampling.max_rounds if config.dynamic_sampling else 1)
        has_tried_enough = rounds * config.prompts_per_step >= max(LOST_AFTER_GROUPS, ordered_rows)
        return self.ever and rounds >= FAIL_AFTER and has_tried_enough

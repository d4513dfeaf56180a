"""Computes how much better each rollout is than the rest of its group. docs/concepts.md has the formulas."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rljob_api import Advantage

Rewards = NDArray[np.float64]  # Rewards have the shape [..., generations].
EPSILON = 1e-6  # This is added to a standard deviation before dividing by it.


def baselines(rewards: Rewards, config: Advantage) -> Rewards:
    """Returns the reward that each rollout is compared with. The only rollout of a group is its own baseline."""
    size = rewards.shape[-1]
    total = rewards.sum(-1, keepdims=True)
    if config.leave_one_out and size > 1:
        return np.asarray((total - rewards) / (size - 1))
    return np.broadcast_to(total / max(size, 1), rewards.shape).copy()


def advantages(rewards: Rewards, config: Advantage) -> Rewards:
    # Subtracting the first reward makes equal rewards give exactly 0, however large they are.
    shifted = rewards - rewards[..., :1]
    if rewards.shape[-1] < 2:
        return shifted
    centred = shifted - baselines(shifted, config)
    return centred / (shifted.std(-1, ddof=1, keepdims=True) + EPSILON) if config.normalize else centred


def per_reward_advantages(scores: Rewards, weights: Sequence[float], config: Advantage) -> Rewards:
    """Returns the weighted sum of each reward term's own advantages in one group, as GDPO does.

    `scores` has the shape [terms, generations]. Where a term gave no score, it holds NaN, and the term adds nothing.
    """
    total = np.zeros(scores.shape[-1])
    for term, weight in zip(scores, weights, strict=True):
        is_scored = ~np.isnan(term)
        total[is_scored] += weight * advantages(term[is_scored], config)
    # Terms that cancel each other leave a remainder of the size of EPSILON, which `step_scale` would blow up.
    total[np.abs(total) < 100 * EPSILON * np.abs(weights).min(initial=1, where=np.not_equal(weights, 0))] = 0
    return total


def step_scale(of_step: Rewards) -> float:
    """Returns the factor that gives a step's advantages a standard deviation of 1. Their mean is already 0."""
    return 1 / (float(of_step.std(ddof=1)) + EPSILON) if of_step.size > 1 else 1

"""From scored answers to a group with its statistics, and from groups to a batch."""

from dataclasses import dataclass

import torch

from rljob_api import Grpo
from rljob_trainer.generation.engine import Response
from rljob_trainer.metrics.stats import Histogram, Max, Mean, Min, Stats, Total
from rljob_trainer.objectives import group_advantages, group_baselines
from rljob_trainer.rewards.scorer import Scores
from rljob_trainer.types import Group, TrainingSample

REWARD_BOUNDS = [-10, -5, -2, -1, -0.5, -0.1, 0, 0.1, 0.25, 0.5, 0.75, 0.9, 1, 2, 5, 10]
ADVANTAGE_BOUNDS = [-3, -2, -1, -0.5, -0.1, 0, 0.1, 0.5, 1, 2, 3]
LENGTH_BOUNDS = [float(2**power) for power in range(17)]
STALENESS_BOUNDS = [0.0, 1, 2, 3, 4, 8, 16, 32]


@dataclass(frozen=True)
class Batch:
    samples: list[TrainingSample]
    stats: Stats


def length_penalty(tokens: int, config: Grpo) -> float:
    buffer = config.overlong.buffer_tokens
    return config.overlong.penalty * max(0, tokens - (config.max_new_tokens - buffer)) / buffer if buffer else 0.0


def make_group(prompt_index: int, prompt: list[int], response: Response, scores: Scores, config: Grpo) -> Group:
    completions = response.completions
    lengths = [len(completion.ids) for completion in completions]
    rewards = [reward - length_penalty(length, config) for reward, length in zip(scores.rewards, lengths, strict=True)]
    tensor = torch.tensor(rewards, dtype=torch.float64)
    advantages = group_advantages(tensor, config=config.advantage).tolist()
    stats = scores.stats | {
        "reward_mean": Mean.of(rewards),
        "reward_min": Min(min(rewards)),
        "reward_max": Max(max(rewards)),
        "gen_tokens_mean": Mean.of(lengths),
        "gen_tokens_max": Max(max(lengths)),
        "truncation_rate": Mean.of(completion.truncated for completion in completions),
        "zero_advantage_rate": Mean.of(advantage == 0 for advantage in advantages),
        f"tokens_by_worker/{response.worker}": Total(sum(lengths)),
        "reward": Histogram.of(rewards, REWARD_BOUNDS),
        "baseline": Histogram.of(group_baselines(tensor, config=config.advantage).tolist(), REWARD_BOUNDS),
        "advantage": Histogram.of(advantages, ADVANTAGE_BOUNDS),
        "completion_tokens": Histogram.of(lengths, LENGTH_BOUNDS),
    }
    samples = [
        TrainingSample.of_completion(prompt, completion.ids, completion.logprobs, advantage)
        for completion, advantage in zip(completions, advantages, strict=True)
    ]
    return Group(prompt_index, response.version, samples, rewards, [each.truncated for each in completions], stats)


def make_batch(groups: list[Group], version: int, config: Grpo, *, dropped: int, waiting: int) -> Batch:
    samples = [
        sample
        for group in groups
        for sample, truncated in zip(group.samples, group.truncated, strict=True)
        if not (config.overlong.filter and truncated)
    ]
    ages = [version - group.version for group in groups for _ in group.samples]
    return Batch(
        samples,
        sum((group.stats for group in groups), Stats())
        | {
            "staleness_mean": Mean.of(ages),
            "staleness_max": Max(max(ages)),
            "sample_staleness": Histogram.of(ages, STALENESS_BOUNDS),
            "groups": Total(len(groups)),
            "groups_dropped": Total(dropped),
            "groups_waiting": Total(waiting),
        },
    )

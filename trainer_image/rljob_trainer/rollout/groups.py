"""From scored trajectories to a group with its statistics, and from groups to a step's updates."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise

import numpy as np

from rljob_api import Grpo, Loss
from rljob_api.errors import JobError
from rljob_trainer.metrics.stats import Histogram, Max, Mean, Min, Statistic, Stats, Total
from rljob_trainer.rewards.errors import Unscored
from rljob_trainer.rollout.advantages import advantages, baselines
from rljob_trainer.rollout.packing import Packer
from rljob_trainer.types import Group, Shard, TrainingSample, Trajectory

REWARD_BOUNDS = [-10, -5, -2, -1, -0.5, -0.1, 0, 0.1, 0.25, 0.5, 0.75, 0.9, 1, 2, 5, 10]
ADVANTAGE_BOUNDS = [-3, -2, -1, -0.5, -0.1, 0, 0.1, 0.5, 1, 2, 3]
LENGTH_BOUNDS = [float(2**power) for power in range(17)]
STALENESS_BOUNDS = [0.0, 1, 2, 3, 4, 8, 16, 32]
SAMPLES_FOR_METRICS = 8


def length_penalty(trajectory: Trajectory, config: Grpo) -> float:
    """By its longest turn, since maxNewTokens is for one."""
    buffer = config.overlong.buffer_tokens
    tokens = max(len(turn.completion.ids) for turn in trajectory.turns)
    return config.overlong.penalty * max(0, tokens - (config.max_new_tokens - buffer)) / buffer if buffer else 0.0


def make_group(prompt_index: int, trajectories: list[Trajectory], config: Grpo, started_on: int = 0) -> Group:
    """A trajectory whose score failed is no sample, and no part of the baseline.

    `started_on` is the version that the group counts as if nothing at all was sampled.
    """
    scored = [trajectory for trajectory in trajectories if not trajectory.score.error]
    rewards = [(episode.score.reward or 0) - length_penalty(episode, config) for episode in scored]
    advantage_of = advantages(np.array(rewards, np.float64), config.advantage).tolist()
    stats = _generation_stats(trajectories) + _reward_stats(scored, rewards, advantage_of, config)
    return Group(
        prompt_index=prompt_index,
        version=min((turn.version for trajectory in trajectories for turn in trajectory.turns), default=started_on),
        episodes=list(map(Trajectory.to_samples, scored, advantage_of)),
        rewards=rewards,
        truncated=[trajectory.truncated for trajectory in scored],
        stats=stats + _episode_stats(scored),
        error=next(filter(None, map(failure_of, trajectories)), None),
        transcripts=[episode.transcript.to_line() for episode in scored if episode.transcript],
    )


def failure_of(trajectory: Trajectory) -> JobError | None:
    """One that every term declines to score is left out too, but nothing has failed."""
    error = trajectory.score.error
    return None if isinstance(error, Unscored) else error


def dataset_stats(groups: list[Group], datasets: list[str], names: Iterable[str]) -> Stats:
    """`datasets` has the name of each group's set, and `names` those of all training sets."""
    entries: dict[str, Statistic] = {}
    for name in names:
        own = [group for group, dataset in zip(groups, datasets, strict=True) if dataset == name]
        entries[f"groups_by_dataset/{name}"] = Total(len(own))
        if rewards := [reward for group in own for reward in group.rewards]:
            entries[f"reward_by_dataset/{name}"] = Mean.of(rewards)
    return Stats(entries)


def error_rate(groups: list[Group], config: Grpo) -> Mean:
    sampled = len(groups) * config.generations_per_prompt
    return Mean(sampled - sum(len(group.episodes) for group in groups), sampled)


def batch_stats(groups: list[Group], version: int, config: Grpo) -> Stats:
    """Of the groups that weights `version` are trained on."""
    ages = [version - group.version for group in groups for _ in range(config.generations_per_prompt)]
    stats = sum((group.stats for group in groups), Stats())
    if stats.entries.get("tool_error_rate") == Mean(0, 0):  # no tool was called
        stats |= {"tool_error_rate": Mean(0, 1)}
    return stats | {
        "staleness_mean": Mean.of(ages),
        "staleness_max": Max(max(ages)),
        "sample_staleness": Histogram.of(ages, STALENESS_BOUNDS),
        "groups": Total(len(groups)),
        "error_rate": error_rate(groups, config),
    }


def trained_samples(groups: list[Group], config: Grpo) -> list[TrainingSample]:
    return [
        sample
        for group in groups
        for episode, truncated in zip(group.episodes, group.truncated, strict=True)
        if not (config.overlong.filter and truncated)
        for sample in episode
    ]


def pack_updates(samples: list[TrainingSample], config: Grpo, packer: Packer) -> list[list[Shard]]:
    """For each rank, its shard of each of a step's optimizer updates."""
    parts = config.updates_per_step
    cuts = [len(samples) * part // parts for part in range(parts + 1)]
    updates = [pack_update(samples[start:end], config.loss, packer) for start, end in pairwise(cuts) if start < end]
    return [[shards[rank] for shards in updates] for rank in range(packer.ranks)]


def pack_update(samples: list[TrainingSample], config: Loss, packer: Packer) -> list[Shard]:
    """Without a KL term an advantage of 0 has a gradient of 0, so such samples only count in the totals."""
    computed = samples
    if not config.kl_coefficient:
        computed = [sample for sample in samples if sample.advantages.any()] or samples[:SAMPLES_FOR_METRICS]
    tokens = sum(sample.trained_tokens for sample in samples)
    shards = packer.pack([[sample] for sample in computed])
    return [replace(shard, total_samples=len(samples), total_tokens=tokens) for shard in shards]


def _generation_stats(trajectories: list[Trajectory]) -> Stats:
    lengths = [trajectory.sampled_tokens for trajectory in trajectories]
    by_worker = (
        Stats({f"tokens_by_worker/{turn.worker}": Total(len(turn.completion.ids))})
        for trajectory in trajectories
        for turn in trajectory.turns
    )
    return sum(by_worker, Stats()) | {
        "gen_tokens_mean": Mean.of(lengths),
        "gen_tokens_max": Max(max(lengths)),
        "truncation_rate": Mean.of(trajectory.truncated for trajectory in trajectories),
        "completion_tokens": Histogram.of(lengths, LENGTH_BOUNDS),
    }


def _episode_stats(scored: list[Trajectory]) -> Stats:
    transcripts = [trajectory.transcript for trajectory in scored if trajectory.transcript]
    calls = sum(transcript.tool_calls for transcript in transcripts)
    entries = {
        "turns_mean": Mean.of(len(trajectory.turns) for trajectory in scored),
        "tool_calls_mean": Mean(calls, len(scored)),
        "tool_error_rate": Mean(sum(transcript.tool_errors for transcript in transcripts), calls),
        "fork_rate": Mean.of(len(trajectory.ends) > 1 for trajectory in scored),
    }
    return Stats(entries)


def _reward_stats(scored: list[Trajectory], rewards: list[float], advantage_of: list[float], config: Grpo) -> Stats:
    if not scored:
        return Stats()
    entries: dict[str, Statistic] = {
        "reward_mean": Mean.of(rewards),
        "reward_min": Min(min(rewards)),
        "reward_max": Max(max(rewards)),
        "reward_timeouts": Total(sum(trajectory.score.timeouts for trajectory in scored)),
        "zero_advantage_rate": Mean.of(advantage == 0 for advantage in advantage_of),
        "reward": Histogram.of(rewards, REWARD_BOUNDS),
        "baseline": Histogram.of(baselines(np.array(rewards, np.float64), config.advantage).tolist(), REWARD_BOUNDS),
        "advantage": Histogram.of(advantage_of, ADVANTAGE_BOUNDS),
    }
    for name in scored[0].score.terms:
        values = (trajectory.score.terms[name] for trajectory in scored)
        entries[f"reward_by_name/{name}"] = Mean.of(value for value in values if value is not None)
    return Stats(entries)

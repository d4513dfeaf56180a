"""Turns scored trajectories into a group with statistics, and groups into a step's updates."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise

import numpy as np

from rljob_api import Grpo, Loss
from rljob_trainer.base.advantages import advantages, baselines, per_reward_advantages, step_scale
from rljob_trainer.base.stats import Histogram, Max, Mean, Min, Statistic, Stats, Total
from rljob_trainer.base.types import Group, RankBatch, TrainingSample, Trajectory
from rljob_trainer.batching.packing import Packer
from rljob_trainer.orchestrator.blame import failure_of, is_replys_own, working_terms

REWARD_BOUNDS = [-10, -5, -2, -1, -0.5, -0.1, 0, 0.1, 0.25, 0.5, 0.75, 0.9, 1, 2, 5, 10]
ADVANTAGE_BOUNDS = [-3, -2, -1, -0.5, -0.1, 0, 0.1, 0.5, 1, 2, 3]
LENGTH_BOUNDS = [float(2**power) for power in range(17)]
SAMPLES_FOR_METRICS = 8


def length_penalty(trajectory: Trajectory, config: Grpo) -> float:
    """Returns the overlong penalty for a trajectory's longest turn, since maxNewTokens limits each turn."""
    buffer = config.overlong.buffer_tokens
    tokens = max(len(turn.completion.ids) for turn in trajectory.turns)
    return config.overlong.penalty * max(0, tokens - (config.max_new_tokens - buffer)) / buffer if buffer else 0.0


def make_group(
    prompt_index: int,
    trajectories: list[Trajectory],
    config: Grpo,
    started_on: int = 0,
    failure_reward: float = 0,
    weights: Mapping[str, float] | None = None,
) -> Group:
    """Builds a group from the trajectories of one prompt.

    A trajectory that an outage left without a score is not trained on, and is no part of the baseline. A trajectory
    whose own reply caused the failure gets `failure_reward`, or the group's lowest reward if that is lower. If no token
    was sampled at all, the group's version is `started_on`. Only advantage.perReward needs the terms' `weights`.
    """
    scores = [trajectory.score for trajectory in trajectories]
    worked = working_terms(scores)
    version = min((turn.version for trajectory in trajectories for turn in trajectory.turns), default=started_on)

    def given(elsewhere: frozenset[str]) -> Group:
        blamed = [is_replys_own(each.score, bool(each.turns), worked, elsewhere) for each in trajectories]
        built = _group(prompt_index, version, trajectories, blamed, config, failure_reward, weights or {})
        return replace(built, worked=worked)

    group = given(frozenset())
    if doubted := frozenset(name for score in scores for name in score.failed) - worked:
        return replace(group, in_doubt=(doubted, given(doubted)))
    return group


def _group(
    prompt_index: int,
    version: int,
    trajectories: list[Trajectory],
    blamed: list[bool],
    config: Grpo,
    failure_reward: float,
    weights: Mapping[str, float],
) -> Group:
    """Builds a group. `blamed` says for each trajectory whether its own reply caused a failure."""
    kept = [each for each, is_blamed in zip(trajectories, blamed, strict=True) if is_blamed or not each.score.error]
    lost = [each.score for each, is_blamed in zip(trajectories, blamed, strict=True) if not is_blamed]
    earned = [_earned(trajectory, config) for trajectory in kept]
    lowest = min([failure_reward, *(reward for reward in earned if reward is not None)])
    rewards = [lowest if reward is None else reward for reward in earned]
    if config.advantage.per_reward:
        advantage_of = _advantages_by_term(kept, config, failure_reward, weights)
    else:
        advantage_of = advantages(np.array(rewards, np.float64), config.advantage).tolist()
    error_texts = {
        "reply_error_rate": [str(each.score.error) for each in kept if each.score.error],
        "retry_rate": [str(each.score.first_error) for each in trajectories if each.score.first_error],
    }
    rates = {name: Mean(len(texts), len(trajectories)) for name, texts in error_texts.items()}
    error_texts["tool_error_rate"] = [
        text for each in kept if each.transcript for text in each.transcript.tool_error_texts
    ]
    stats = _generation_stats(trajectories) + _reward_stats(kept, rewards, advantage_of, config)
    return Group(
        prompt_index=prompt_index,
        version=version,
        episodes=list(map(Trajectory.to_samples, kept, advantage_of)),
        rewards=rewards,
        truncated=[trajectory.truncated for trajectory in kept],
        stats=stats + _episode_stats(kept) | rates,
        error=next(filter(None, map(failure_of, lost)), None),
        transcripts=[episode.transcript.to_line() for episode in kept if episode.transcript],
        error_texts={name: texts for name, texts in error_texts.items() if texts},
    )


def _earned(trajectory: Trajectory, config: Grpo) -> float | None:
    """Returns the reward minus the length penalty, or None if the trajectory must get the reward of a failure."""
    score = trajectory.score
    return None if score.reward is None or score.gave_up else score.reward - length_penalty(trajectory, config)


def _advantages_by_term(
    kept: list[Trajectory], config: Grpo, failure_reward: float, weights: Mapping[str, float]
) -> list[float]:
    """Returns GDPO's advantages. The overlong penalty is one more term, and a failed reply is last in each term."""
    has_failed = np.array([_earned(trajectory, config) is None for trajectory in kept], np.bool_)
    by_term = [[trajectory.score.terms.get(name) for trajectory in kept] for name in weights]
    scores = np.array([*by_term, [length_penalty(trajectory, config) for trajectory in kept]], np.float64)
    all_weights = [*weights.values(), -config.overlong.penalty]
    for term, weight in zip(scores, all_weights, strict=True):
        known = term[~has_failed & ~np.isnan(term)]
        worst = known.min(initial=failure_reward) if weight > 0 else known.max(initial=0)
        term[has_failed] = worst if len(known) else np.nan
    return list(map(float, per_reward_advantages(scores, all_weights, config.advantage)))


def advantage_scale(groups: list[Group], config: Grpo) -> float:
    """Returns the factor by which a step multiplies the advantages of all its groups."""
    if not config.advantage.per_reward:
        return 1
    return step_scale(np.array([episode[0].first_advantage for group in groups for episode in group.episodes]))


def trained_samples(groups: list[Group], config: Grpo) -> list[TrainingSample]:
    scale = advantage_scale(groups, config)
    return [
        sample if scale == 1 else replace(sample, advantages=sample.advantages * scale)
        for group in groups
        for episode, truncated in zip(group.episodes, group.truncated, strict=True)
        if not (config.overlong.filter and truncated)
        for sample in episode
    ]


def pack_updates(samples: list[TrainingSample], config: Grpo, packer: Packer) -> list[list[RankBatch]]:
    """Returns, for each rank, the rank's batch for each of a step's optimizer updates."""
    parts = config.updates_per_step
    cuts = [len(samples) * part // parts for part in range(parts + 1)]
    updates = [pack_update(samples[start:end], config.loss, packer) for start, end in pairwise(cuts) if start < end]
    return [[rank_batches[rank] for rank_batches in updates] for rank in range(packer.ranks)]


def pack_update(samples: list[TrainingSample], config: Loss, packer: Packer) -> list[RankBatch]:
    """Packs one update. A sample that has no gradient is only counted."""
    computed = samples
    if not config.needs_every_sample:
        computed = [sample for sample in samples if sample.advantages.any()] or samples[:SAMPLES_FOR_METRICS]
    tokens = sum(sample.trained_tokens for sample in samples)
    rank_batches = packer.pack([[sample] for sample in computed])
    return [replace(rank_batch, total_samples=len(samples), total_tokens=tokens) for rank_batch in rank_batches]


def _generation_stats(trajectories: list[Trajectory]) -> Stats:
    lengths = [trajectory.sampled_tokens for trajectory in trajectories]
    by_worker = (
        Stats({f"tokens_by_worker/{turn.worker}": Total(len(turn.completion.ids))})
        for trajectory in trajectories
        for turn in trajectory.turns
    )
    return sum(by_worker, Stats()) | {
        "generated_tokens": Total(sum(lengths)),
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
    if any(trajectory.score.correct is not None for trajectory in scored):
        entries["accuracy_all"] = Mean.of(bool(each.score.correct and not each.score.error) for each in scored)
    if of_truncated := [reward for reward, each in zip(rewards, scored, strict=True) if each.truncated]:
        entries["reward_mean_truncated"] = Mean.of(of_truncated)
    for name in dict.fromkeys(name for trajectory in scored for name in trajectory.score.terms):
        values = (trajectory.score.terms.get(name) for trajectory in scored)
        entries[f"reward_by_name/{name}"] = Mean.of(value for value in values if value is not None)
    return Stats(entries)

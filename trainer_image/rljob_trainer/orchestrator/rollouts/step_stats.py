"""Merges the statistics of groups into those of a step."""

from collections.abc import Iterable
from statistics import fmean

from rljob_api import Grpo
from rljob_trainer.base.stats import Histogram, Max, Mean, Statistic, Stats, Total
from rljob_trainer.base.types import Group
from rljob_trainer.orchestrator.rollouts.dispatcher import Selection

STALENESS_BOUNDS = [0.0, 1, 2, 3, 4, 8, 16, 32]


def dataset_stats(groups: list[Group], datasets: list[str], names: Iterable[str]) -> Stats:
    """Returns statistics by training set. `datasets` names each group's set, and `names` lists all training sets."""
    entries: dict[str, Statistic] = {}
    for name in names:
        own = [group for group, dataset in zip(groups, datasets, strict=True) if dataset == name]
        entries[f"groups_by_dataset/{name}"] = Total(len(own))
        if rewards := [reward for group in own for reward in group.rewards]:
            entries[f"reward_by_dataset/{name}"] = Mean.of(rewards)
    return Stats(entries)


def error_rate(groups: list[Group], config: Grpo) -> Mean:
    sampled = sum(_size_of(group, config) for group in groups)
    return Mean(sampled - sum(len(group.episodes) for group in groups), sampled)


def _size_of(group: Group, config: Grpo) -> int:
    """Returns how many rollouts were sampled for a group, including those that an outage has cost it."""
    return len(group.rewards) if group.is_screened_out else config.generations_per_prompt


def token_counts(stats: Stats) -> Stats:
    """Returns those of a group's statistics that count its sampled tokens."""
    is_count = ("generated_tokens", "tokens_by_worker/")
    return Stats({name: entry for name, entry in stats.entries.items() if name.startswith(is_count)})


def sampled_stats(selection: Selection) -> Stats:
    """Returns the statistics of everything that was sampled for a step, whether or not the step trains on it."""
    sampled = [*selection.groups, *selection.dropped]
    stats = sum((token_counts(group.stats) for group in (*sampled, *selection.given_up)), Stats())
    stats |= {
        "groups_dropped": Total(len(selection.dropped)),
        "groups_with_equal_rewards": Total(sum(group.zero_variance and bool(group.rewards) for group in sampled)),
        "groups_screened_out": Total(sum(group.is_screened_out for group in sampled)),
        "groups_waiting": Total(selection.waiting),
        "reward_mean_all": Mean.of(fmean(group.rewards) for group in sampled if group.rewards),
    }
    verdicts = [mean for group in sampled if isinstance(mean := group.stats.entries.get("accuracy_all"), Mean)]
    return stats | ({"accuracy_all": Mean.of(mean.value for mean in verdicts)} if verdicts else {})


def batch_stats(groups: list[Group], version: int, config: Grpo) -> Stats:
    """Returns the statistics of the groups that weights `version` are trained on."""
    ages = [version - group.version for group in groups for _ in range(_size_of(group, config))]
    stats = sum((group.stats for group in groups), Stats())
    if stats.entries.get("tool_error_rate") == Mean(0, 0):  # No tool was called.
        stats |= {"tool_error_rate": Mean(0, 1)}
    return stats | {
        "staleness_mean": Mean.of(ages),
        "staleness_max": Max(max(ages)),
        "sample_staleness": Histogram.of(ages, STALENESS_BOUNDS),
        "groups": Total(len(groups)),
        "error_rate": error_rate(groups, config),
    }

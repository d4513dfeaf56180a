"""Decides which steps are saved as checkpoints, and which checkpoints are kept."""

from collections.abc import Collection, Mapping

from rljob_api import Spec
from rljob_api.status import Metrics
from rljob_api.stop_rule import Goal, goal_of
from rljob_api.training import Checkpoint


def saves(spec: Spec, step: int, validations: Mapping[int, Metrics]) -> bool:
    """Returns whether a step is saved. Step 0 can be a best step too, as the result of a run that never beats it."""
    among_best = step in goal_of(spec).ranking(validations)[: spec.checkpoint.keep_best]
    return (among_best and spec.max_steps > 0) or is_scheduled(spec, step)


def is_scheduled(spec: Spec, step: int) -> bool:
    """Returns whether a step is saved whatever its score."""
    return step > 0 and step % spec.checkpoint.every_steps == 0


def best_first(goal: Goal, saved: Collection[int], validations: Mapping[int, Metrics]) -> list[int]:
    return goal.ranking({step: validations[step] for step in saved if step in validations})


def kept(settings: Checkpoint, goal: Goal, saved: Collection[int], validations: Mapping[int, Metrics]) -> set[int]:
    best = best_first(goal, saved, validations)[: settings.keep_best]
    return {*sorted(saved)[-settings.keep_last :], *best}

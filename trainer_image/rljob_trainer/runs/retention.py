"""Which steps are saved, and which are kept."""

from collections.abc import Collection, Mapping

from rljob_api import Spec
from rljob_api.status import Metrics
from rljob_api.stop_rule import goal_of


def saves(spec: Spec, step: int, validations: Mapping[int, Metrics]) -> bool:
    trained = {at: metrics for at, metrics in validations.items() if at > 0}
    among_best = step in goal_of(spec).ranking(trained)[: spec.checkpoint.keep_best]
    return step > 0 and (step % spec.checkpoint.every_steps == 0 or among_best)


def best_first(spec: Spec, saved: Collection[int], validations: Mapping[int, Metrics]) -> list[int]:
    return goal_of(spec).ranking({step: validations[step] for step in saved if step in validations})


def kept(spec: Spec, saved: Collection[int], validations: Mapping[int, Metrics]) -> set[int]:
    best = best_first(spec, saved, validations)[: spec.checkpoint.keep_best]
    return {*sorted(saved)[-spec.checkpoint.keep_last :], *best}

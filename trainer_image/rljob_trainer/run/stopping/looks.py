"""Shares one risk among all validations of a run. Each validation is a look at the model, and could pass by luck."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rljob_api import Spec
from rljob_api.confidence import BOUND, OWN_ROWS, SKEW, STDERR
from rljob_api.rewards import TERM_METRIC
from rljob_api.status import Metrics
from rljob_api.stop_rule import goal_of, is_whole, validates
from rljob_api.training import SHARES
from rljob_trainer.run.stopping.bounds import bound_of, rows_to_prove

USUAL_CONFIDENCE = 0.95  # Validations are counted even without stop.confidence, since an edit may add that field later.


class Look(NamedTuple):
    """A look is one validation. A step that is validated again after a restart has a second look."""

    step: int
    share: float  # `share` is the part of the run's risk that the look spends. The risk is 1 - stop.confidence.


def next_look(spec: Spec, step: int, earlier: Sequence[Look]) -> Look:
    """Returns the look, or validation, at `step`. The risk is split evenly over the earlier and the planned looks.

    The chances of not passing each look multiply, so an even split leaves a little risk unspent. A run that is given
    more steps than it had planned uses that remainder, and keeps one share of it back for the next such edit.
    """
    if not spec.max_steps:  # A run without steps saves nothing that a later run could resume from.
        return Look(step, 1.0)
    risk = _risk_of(spec)
    planned = 1 + _validations_after(spec, step)
    even = 1 / (len(earlier) + planned)
    left = sum(math.log1p(-risk * look.share) for look in earlier) - math.log1p(-risk)
    if -planned * math.log1p(-risk * even) < left:
        return Look(step, even)
    return Look(step, max(-math.expm1(-left / (planned + 1)) / risk, 0.0))


def with_bound(spec: Spec, metrics: Metrics, look: Look) -> Metrics:
    """Returns a validation's metrics with the bound that the stop rule judges by, if the rule has a confidence."""
    goal = goal_of(spec)
    if not goal.confidence or goal.dataset not in metrics or not is_whole(metrics) or _taken_name(spec):
        return metrics
    own = {name: value for name, value in metrics[goal.dataset].items() if name != goal.metric + BOUND}
    if (bound := bound_of(goal, own, _risk_of(spec) * look.share)) is not None:
        own[goal.metric + BOUND] = bound
    return metrics | {goal.dataset: own}


def without_unused_skews(spec: Spec, metrics: Metrics) -> Metrics:
    """Returns the metrics without the skewness of each mean, except that of a stop metric with a confidence."""
    goal = goal_of(spec)
    needed = (goal.dataset, goal.metric + SKEW) if goal.confidence else None

    def is_unused(dataset: str, name: str) -> bool:
        term_metrics = (TERM_METRIC + term for term in spec.term_names(dataset))
        return name.endswith(SKEW) and (dataset, name) != needed and name not in term_metrics

    return {
        dataset: {name: value for name, value in own.items() if not is_unused(dataset, name)}
        for dataset, own in metrics.items()
    }


def with_bounds(spec: Spec, validations: Mapping[int, Metrics], looks: Sequence[Look]) -> dict[int, Metrics]:
    """Recomputes the bounds of the validations that the stop rule still uses, as the rule may have been edited."""
    newest = {look.step: look for look in looks}
    recent = sorted(validations)[-spec.stop.consecutive :] if spec.stop else []
    return {**validations, **{step: with_bound(spec, validations[step], newest[step]) for step in recent}}


def why_unprovable(spec: Spec, rows: int, look: Look | None = None) -> str | None:
    """Returns a reason if no score could pass the stop rule, given the number of distinct `rows` that it watches.

    Without `look`, the first look of a new run is assumed.
    """
    stop = spec.stop
    goal = goal_of(spec)
    if not stop or not stop.confidence or stop.threshold is None or not spec.max_steps:
        return None
    if taken := _taken_name(spec):
        return f"stop.confidence needs {taken}, which is the metric of a reward. Rename that reward."
    look = look or next_look(spec, 0 if validates(spec, 0) else min(spec.validation.every_steps, spec.max_steps), ())
    if not look.share:
        return f"The run's earlier validations have used up stop.confidence {stop.confidence:g}. Lower the confidence."
    needed = 2
    if goal.metric in SHARES:
        share = stop.threshold if goal.sign > 0 else 1 - stop.threshold
        needed = max(needed, rows_to_prove(share, _risk_of(spec) * look.share))
    if rows >= needed:
        return None
    return (
        f"validation set {goal.dataset} has {rows} distinct rows, too few to prove {goal.metric} {stop.threshold:g} at"
        f" stop.confidence {stop.confidence:g} over all validations. Even a perfect score would need {needed} rows. Add"
        " rows, validate less often, or ease the threshold or the confidence."
    )


def _risk_of(spec: Spec) -> float:
    return 1 - ((spec.stop and spec.stop.confidence) or USUAL_CONFIDENCE)


def _validations_after(spec: Spec, step: int) -> int:
    every = spec.validation.every_steps
    others = {spec.max_steps, min(spec.suspend_at_step or 0, spec.max_steps)}
    return max(spec.max_steps // every - step // every, 0) + sum(at > step and at % every > 0 for at in others)


def _taken_name(spec: Spec) -> str | None:
    """Returns the name of a reward's metric that clashes with a statistic of the stop metric, if there is such a name.

    For example, a reward named stderr has the metric reward_stderr, which is also the total reward's standard error.
    """
    goal = goal_of(spec)
    term_metrics = {TERM_METRIC + name for name in spec.term_names(goal.dataset)}
    return min(term_metrics & {goal.metric + ending for ending in (STDERR, OWN_ROWS, SKEW, BOUND)}, default=None)

"""Decides when a validation may end before it has measured all rows.

A validation ends early only if it would fall short even with a perfect score on every remaining row. So, given the
same answers, the job stops at the same step as it would with whole validations, and ships the same model.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from rljob_api import Spec
from rljob_api.confidence import ROWS
from rljob_api.status import Metrics
from rljob_api.stop_rule import Goal, goal_of, is_last, is_whole
from rljob_api.training import SHARES
from rljob_trainer.run.retention import is_scheduled

# Each batch of rows waits for its slowest answer. So a batch has at least this share of the rows, and it takes all the
# remaining rows if fewer than this share would be saved.
LEAST_SHARE = 0.1


@dataclass(frozen=True)
class Bar:
    """Holds the score that a validation must be able to reach, to be worth finishing. Higher scores are better here."""

    needed: float
    perfect: float  # No row can score more than this.
    rows: int  # A whole validation has this many distinct rows.

    def rows_wanted(self, measured: int, score: float) -> int:
        """Returns how many rows to measure in all, before asking again. `score` is the mean of the `measured` rows.

        The answer is `measured` itself once the validation can end.
        """
        may_lose = (self.perfect - self.needed + 1e-9) * self.rows
        lost = (self.perfect - score) * measured if measured else 0
        if measured and lost > may_lose:
            return measured
        if not measured:
            wanted = may_lose
        elif lost > 0:
            wanted = 1.05 * measured * may_lose / lost  # At this rate of losses, so many rows end the validation.
        else:
            return self.rows
        wanted = max(wanted, measured + LEAST_SHARE * self.rows)
        return math.floor(wanted) + 1 if wanted < (1 - LEAST_SHARE) * self.rows else self.rows


def bar_for(spec: Spec, step: int, validations: Mapping[int, Metrics]) -> Bar | None:
    """Returns the bar for the validation of a step, or None if it must measure every row."""
    if not spec.validation.end_early or is_last(spec, step):
        return None
    if not spec.checkpoint.keep_best and is_scheduled(spec, step):
        return None  # The best steps may all be unsaved, so even a poor score may be the best of the saved steps.
    earlier = {at: metrics for at, metrics in validations.items() if at < step}
    goal = goal_of(spec)
    stop = spec.stop
    ranked = goal.ranking(earlier)
    perfect = _perfect_score(spec, goal)
    patience = stop.patience if stop else None
    rivals = max(spec.checkpoint.keep_best, bool(patience))
    if perfect is None or len(ranked) < max(rivals, 1):
        return None
    if stop and patience and goal.since_best(earlier, stop.min_delta) + 1 >= patience:
        return None  # This validation may be the job's last.
    scores = [goal.value(earlier[ranked[rivals - 1]]) if rivals else None, stop.threshold if stop else None]
    needed = min((goal.sign * score for score in scores if score is not None), default=None)
    whole = earlier[max(ranked)][goal.dataset]
    return None if needed is None else Bar(needed, perfect, int(whole[ROWS]))


def is_settled(spec: Spec, bar: Bar | None, metrics: Metrics) -> bool:
    """Returns whether a step needs no new validation. An early end counts only if it also falls short of `bar`."""
    goal = goal_of(spec)
    if not metrics or is_whole(metrics):
        return bool(metrics)
    rows = int(metrics.get(goal.dataset, {}).get(ROWS, 0))
    value = goal.value(metrics)
    return bar is not None and value is not None and bar.rows_wanted(rows, goal.sign * value) == rows


def why_never_early(spec: Spec) -> str | None:
    """Returns a warning if validation.endEarly is set, but cannot work with the metric that the job watches."""
    goal = goal_of(spec)
    if not spec.validation.end_early or _perfect_score(spec, goal) is not None:
        return None
    return (
        f"validation.endEarly has no effect, because nothing limits how good a row's {goal.metric} can be. Stop on"
        " accuracy, or on a reward of the kinds math, exactMatch, regex or code."
    )


def _perfect_score(spec: Spec, goal: Goal) -> float | None:
    """Returns the best value of the goal's metric times the goal's sign, or None if the metric has no known limit."""
    if goal.metric in SHARES:
        return max(goal.sign, 0)
    # A failed answer may score below a reward's lower limit, but never where the job wants that reward low.
    limits = spec.reward_range(goal.dataset, goal.metric)
    return max(goal.sign * limit for limit in limits) if limits else None

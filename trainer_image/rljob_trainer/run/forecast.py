"""Forecasts the step at which a job's validation reaches its threshold.

Many curves are drawn that rise and level off, as the scores of reinforcement learning do (ScaleRL, arXiv 2510.13786).
The score also wanders around its curve, and each validation adds noise. Every curve is weighted by how well it explains
the validations so far, and is then played on into the future.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rljob_api import Spec
from rljob_api.confidence import STDERR
from rljob_api.status import Metrics
from rljob_api.stop_rule import goal_of
from rljob_api.training import SHARES

FEWEST_VALIDATIONS = 4
MOST_VALIDATIONS = 48  # A longer curve is thinned out to this many validations.
CURVES = 4000
FUTURE_VALIDATIONS = 96  # Only this many future validations are played, at growing distances.
HORIZON = 10  # A range reaches at most this many times as far ahead as the job has come.
RANGE = (0.05, 0.9)  # The range lies between these quantiles.
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Outlook:
    """Holds, for some future validations, the probability that the job has passed its threshold by then."""

    steps: NDArray[np.int64]
    chances: Floats
    horizon: int  # No range goes beyond this step.

    def chance_by(self, step: float) -> float:
        return float(self.chances[self.steps <= step].max(initial=0))

    def step_range(self) -> tuple[int, int] | None:
        """Returns the first and the last step at which the job is likely to pass, or None if it may never pass."""
        if self.chance_by(self.horizon) < RANGE[1]:
            return None
        low, high = self.steps[np.searchsorted(self.chances, RANGE)]
        return int(low), int(high)


def outlook_of(spec: Spec, validations: Mapping[int, Metrics]) -> Outlook | None:
    """Returns the job's outlook, or None if it has no threshold, or too few validations."""
    goal = goal_of(spec)
    scored = {step: value for step in sorted(validations) if (value := goal.value(validations[step])) is not None}
    if not spec.stop or spec.stop.threshold is None or len(scored) < FEWEST_VALIDATIONS:
        return None
    steps = np.array(list(scored))[np.unique(np.linspace(0, len(scored) - 1, MOST_VALIDATIONS).round().astype(int))]
    values = np.array([scored[step] for step in steps])
    errors = np.array([validations[step][goal.dataset].get(goal.metric + STDERR, 0) for step in steps])
    # With stop.confidence, the score must pass the threshold by as much as it is now ahead of its bound.
    bounds = ((scored[step], goal.bound(validations[step])) for step in reversed(scored))
    target = spec.stop.threshold + next((value - bound for value, bound in bounds if bound is not None), 0)
    gap = target - values[0]
    if goal.sign * gap <= 0:
        return None
    ceiling = (max(goal.sign, 0) - values[0]) / gap if goal.metric in SHARES else np.inf
    if ceiling <= 0:
        return None

    every = spec.validation.every_steps
    last = int(steps[-1])
    horizon = last + HORIZON * (last - int(steps[0]))
    furthest = (max(horizon, spec.max_steps) - last) // every + 1
    ahead = np.unique(np.geomspace(1, furthest, FUTURE_VALIDATIONS).round().astype(np.int64))
    future = np.union1d((last // every + ahead) * every, [spec.max_steps] if spec.max_steps > last else ahead[:0])
    past, later = ((each - steps[0]) / (last - steps[0]) for each in (steps, future))
    scores = (values - values[0]) / gap
    chances = _chances(past, later, scores, np.nan_to_num(errors / abs(gap)), ceiling, spec.stop.consecutive)
    return Outlook(future, chances, horizon)


def _chances(past: Floats, future: Floats, scores: Floats, errors: Floats, ceiling: float, in_a_row: int) -> Floats:
    """Returns the probability of having passed by each of the `future` times.

    Time runs from 0 at the first validation to 1 at the latest. A score is 0 at the start, and 1 at the threshold.
    """
    draw = np.random.default_rng(0)

    def between(low: float, high: float) -> Floats:
        return np.exp(draw.uniform(np.log(low), np.log(high), CURVES))

    top = draw.lognormal(np.log(1.8), 0.5, CURVES)
    midpoint = between(0.1, 30)
    steepness = between(0.9, 3)
    wander = between(0.04, 0.3) ** 2  # The score's distance from its curve gains this variance from time 0 to time 1.
    noise = between(0.3, 1.2)
    errors = np.maximum(errors, 0.03)

    def curve(time: float) -> Floats:
        """Returns each curve's score. A share bends toward its ceiling, and may come as close to it as it likes."""
        unlimited = top * time**steepness / (time**steepness + midpoint**steepness)
        return np.asarray(unlimited / (1 + (unlimited / ceiling) ** 4) ** (1 / 4))

    # A Kalman filter follows each curve's distance from the true score, and gives the likelihood of the validations.
    distance = np.zeros(CURVES)
    variance = (noise * errors[0]) ** 2
    log_likelihood = np.zeros(CURVES)
    for time, elapsed, score, error in zip(past[1:], np.diff(past), scores[1:], errors[1:], strict=True):
        variance = variance + wander * elapsed
        spread = variance + (noise * error) ** 2
        surprise = score - curve(time) - distance
        log_likelihood -= (surprise**2 / spread + np.log(spread)) / 2
        distance = distance + variance / spread * surprise
        variance = variance * (1 - variance / spread)
    weights = np.exp(log_likelihood - log_likelihood.max())
    weights /= weights.sum()

    distance = distance + np.sqrt(variance) * draw.standard_normal(CURVES)
    passes = np.full(CURVES, np.argmin(np.append(scores[::-1] >= 1, False)))
    has_passed = np.zeros(CURVES, np.bool_)
    chances = []
    # The wandering slows down with the logarithm of time, so that it alone does not carry a stalled job anywhere.
    for time, elapsed in zip(future, np.diff(np.log(future), prepend=0), strict=True):
        distance = distance + np.sqrt(wander * elapsed) * draw.standard_normal(CURVES)
        measured = curve(time) + distance + noise * errors[-1] * draw.standard_normal(CURVES)
        passes = np.where(np.minimum(measured, ceiling) >= 1, passes + 1, 0)
        has_passed |= passes >= in_a_row
        chances.append(weights @ has_passed)
    return np.array(chances)

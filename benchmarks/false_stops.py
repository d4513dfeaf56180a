"""How often the stop rule ends a job whose model is truly below the threshold, in simulation.

Each validation is a new draw of its rows. That is the worst case: on the same rows, a model's scores go together.
"""

import json
from collections.abc import Callable
from functools import cache

import numpy as np

from rljob_api.manifest import parse_job
from rljob_api.stop_rule import THRESHOLD_REACHED, judge
from rljob_trainer.metrics.row_means import RowMeans
from rljob_trainer.metrics.stats import Mean, Stats
from tools.tiny import policy_job

ROWS = 128
VALIDATIONS = 20


@cache
def _metrics(right: int) -> dict[str, dict[str, float]]:
    means = RowMeans()
    for row in range(ROWS):
        means.add(Stats({"accuracy": Mean(row < right, 1)}))
    return {"held-out": means.summary()}


def _stops(stop: dict[str, object]) -> Callable[[list[int]], bool]:
    spec = parse_job(policy_job("a/b", stop={"metric": "accuracy"} | stop, maxSteps=1000)).spec

    def stops(scores: list[int]) -> bool:
        history = {}
        for step, right in enumerate(scores):
            history[step] = _metrics(right)
            if judge(spec, step, history) == THRESHOLD_REACHED:
                return True
        return False

    return stops


def share_that_stop(truth: float, runs: int, **stop: object) -> float:
    scores = np.random.default_rng(0).binomial(ROWS, truth, (runs, VALIDATIONS)).tolist()
    return sum(map(_stops(stop), scores)) / runs


def main() -> None:
    for threshold in (0.3, 0.4, 0.5, 0.6, 0.75, 0.9):
        rules: dict[str, tuple[float, dict[str, object]]] = {
            "0.05 below, no confidence": (-0.05, {}),
            "0.05 below": (-0.05, {"confidence": 0.95}),
            "just below": (-0.001, {"confidence": 0.95}),
            "just below, at 0.9975": (-0.001, {"confidence": 0.9975}),
            "0.05 above": (0.05, {"confidence": 0.95}),
        }
        shares = {
            name: share_that_stop(threshold + gap, 20_000, threshold=threshold, **rule)
            for name, (gap, rule) in rules.items()
        }
        print(json.dumps({"threshold": threshold} | shares), flush=True)


if __name__ == "__main__":
    main()

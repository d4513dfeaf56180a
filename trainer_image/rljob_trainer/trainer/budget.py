"""Decides whether a job can pay for one more step, and still validate, save and test after that step."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from rljob_api.confidence import ROWS, UNMEASURED
from rljob_api.spending import BudgetDeadline
from rljob_api.status import Metrics
from rljob_api.stop_rule import is_whole
from rljob_trainer.data.datasets import DataSummary

Work = Literal["step", "validation"]
CAUTION = 1.25  # Every estimate of time is multiplied by this safety factor.
# Only this many durations of each kind of work are kept, so the first step, which compiles, is soon forgotten.
REMEMBERED = 3


class BudgetTimer:
    """Times steps and validations, to predict when the budget ends. Only the leader's prediction is used."""

    def __init__(
        self,
        budget_deadline: Callable[[], BudgetDeadline | None],
        started: float,
        save_seconds: Callable[[], float],
        data: DataSummary,
    ) -> None:
        self._budget_deadline = budget_deadline
        self._started = started
        self._save_seconds = save_seconds
        self._validation_rows = sum(data.rows("validation").values())
        self._test_rows = sum(data.rows("test").values())
        self._seconds: dict[Work, deque[float]] = defaultdict(lambda: deque(maxlen=REMEMBERED))

    @contextmanager
    def timing(self, work: Work) -> Iterator[None]:
        start = time.time()
        yield
        self._seconds[work].append(time.time() - start)

    def note_validation(self, metrics: Metrics) -> None:
        """Scales the time of a validation that has just ended early up to that of a whole one, as the last will be."""
        if not is_whole(metrics):
            rows = sum(own[ROWS] for own in metrics.values())
            self._seconds["validation"][-1] *= 1 + sum(own.get(UNMEASURED, 0) for own in metrics.values()) / rows

    def seconds_left(self) -> float:
        return self._ends_at() - time.time()

    def step_seconds(self) -> float:
        """Returns a cautious estimate of the time that the next step takes, with a validation."""
        return CAUTION * sum(max(seconds, default=0) for seconds in self._seconds.values())

    def is_spent(self, *, validates_first: bool) -> bool:
        """Returns whether the job must stop now to keep to its budget.

        Until a validation has been timed, it is assumed to take as long as a step.
        """
        step = max(self._seconds["step"], default=0)
        validation = max(self._seconds["validation"], default=step if self._validation_rows else 0)
        test = validation * self._test_rows / self._validation_rows if self._validation_rows else 0
        needed = validates_first * validation + step + validation + self._save_seconds() + test
        return time.time() + CAUTION * needed >= self._ends_at()

    def _ends_at(self) -> float:
        budget_deadline = self._budget_deadline()
        if not budget_deadline:
            return math.inf
        return budget_deadline.until or self._started + (budget_deadline.seconds or 0)

"""Means over the rows of a held-out set, each with its standard error."""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from rljob_api.confidence import ROWS, STDERR
from rljob_api.training import SHARES
from rljob_trainer.metrics.stats import Mean, Stats


class RowMeans:
    """Rows are the units: a row's samples or tokens go together, and many of them do not make it count for more."""

    def __init__(self) -> None:
        self._rows = 0
        self._parts: dict[str, list[float]] = defaultdict(list)  # each row's total, and then its count

    def add(self, row: Stats) -> None:
        """Only its means are kept."""
        self._rows += 1
        for name, entry in row.entries.items():
            if isinstance(entry, Mean):
                self._parts[name].extend([float(entry.total), entry.count] if entry.count else [])

    @classmethod
    def joined(cls, parts: Iterable["RowMeans"]) -> "RowMeans":
        whole = cls()
        for part in parts:
            whole._rows += part._rows
            for name, values in part._parts.items():
                whole._parts[name] += values
        return whole

    def summary(self) -> dict[str, float]:
        """`rows` leaves out those that a share has no value for. One row has no standard error."""
        means = {}
        errors = {}
        for name, values in self._parts.items():
            totals, counts = np.array(values).reshape(-1, 2).T
            rows = len(counts)
            means[name] = _sum(totals) / _sum(counts) if rows else math.nan
            if rows > 1 and math.isfinite(means[name]):
                squares = _sum((totals - means[name] * counts) ** 2)
                errors[name + STDERR] = math.sqrt(squares * rows / (rows - 1)) / _sum(counts)
        counted = (len(values) // 2 for name, values in self._parts.items() if name in SHARES)
        # A reward may be named stderr, and its own metric then keeps the name.
        return means | errors | {ROWS: min(counted, default=self._rows)} | means


def _sum(values: np.ndarray) -> float:
    """The same in any order, and so for any number of ranks."""
    return math.fsum(values) if np.isfinite(values).all() else sum(values.tolist())

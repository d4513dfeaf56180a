"""Estimates for each training row how likely its next group is to have unequal rewards, and so to teach something."""

import base64
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from rljob_api.base import Json
from rljob_trainer.base.stats import Mean

# A row's record has 8 bytes: its mean disagreement, how many groups that mean is worth, and the step of the last group.
_RECORD = np.dtype([("disagreement", "<f2"), ("evidence", "<f2"), ("step", "<i4")])
# A row's evidence halves in one of these numbers of steps. A fast learner outdates its evidence sooner, so the history
# goes by the half-life that has lately predicted best. Until one has, it goes by the first.
HALF_LIVES = np.array([64, 4, 16, 256, 1024, 4096])
PRIOR_GROUPS = 0.25  # The mean of all rows counts as this many groups of each row's own.
# Even a row that has never taught anything is taken at this share of its turns. With a much smaller share, the few rows
# that were lucky early fill the steps, and the model learns the task more slowly.
LEAST_CHANCE = 1 / 4
KEPT = 1 - 1 / 256  # A running mean keeps this share of its past at each new group.


def disagreement(rewards: Sequence[float]) -> float:
    """Returns the share of the pairs of rollouts whose rewards differ.

    Its expectation depends neither on the rewards' scale nor on their number, which must be at least two.
    """
    equal = sum(count * (count - 1) for count in Counter(rewards).values())
    return 1 - equal / (len(rewards) * (len(rewards) - 1))


@dataclass
class RowHistory:
    """Holds what the past groups of one training set say about its rows."""

    records: NDArray[np.void]
    seen: Mean = Mean(0, 0)  # This is the mean disagreement of the rows that have had a group.
    useful: Mean = Mean(0, 0)  # This is the mean disagreement of the groups with unequal rewards.
    errors: list[float] = field(default_factory=lambda: [0.0] * len(HALF_LIVES))  # Each half-life has a squared error.

    @classmethod
    def of_new_rows(cls, rows: int) -> "RowHistory":
        return cls(np.zeros(rows, _RECORD))

    def is_new(self, row: int) -> bool:
        return not self.records[row]["evidence"]

    def chance(self, row: int, step: int) -> float:
        """Returns the probability with which a row should be taken when its turn comes. A new row is always taken."""
        if self.is_new(row) or not self.useful.count:
            return 1
        expected = self._predictions(row, step)[np.argmin(self.errors)]
        return float(min(max(expected / self.useful.value, LEAST_CHANCE), 1))

    def add(self, row: int, step: int, rewards: Sequence[float]) -> None:
        """Records the rewards of one group."""
        found = disagreement(rewards)
        is_new = self.is_new(row)
        before = float(self.records[row]["disagreement"])
        if not is_new:
            self.errors = (KEPT * np.array(self.errors) + (self._predictions(row, step) - found) ** 2).tolist()
        evidence = self._evidence(row, step)[np.argmin(self.errors)]
        self.records[row] = ((evidence * before + found) / (evidence + 1), evidence + 1, step)
        self.seen = self.seen.merge(Mean(float(self.records[row]["disagreement"]) - before, int(is_new)))
        self.useful = self.useful.merge(Mean(found, int(found > 0)))

    def to_json(self) -> Json:
        return {
            "records": base64.b64encode(zlib.compress(self.records.tobytes(), 1)).decode(),
            "seen": [self.seen.total, self.seen.count],
            "useful": [self.useful.total, self.useful.count],
            "errors": self.errors,
        }

    @classmethod
    def from_json(cls, data: Json) -> "RowHistory":
        records = np.frombuffer(zlib.decompress(base64.b64decode(data["records"])), _RECORD).copy()
        return cls(records, Mean(*data["seen"]), Mean(*data["useful"]), data["errors"])

    def _evidence(self, row: int, step: int) -> NDArray[np.float64]:
        """Returns how many groups the row's record is still worth, under each of the half-lives."""
        record = self.records[row]
        return np.asarray(float(record["evidence"]) * 0.5 ** ((step - int(record["step"])) / HALF_LIVES))

    def _predictions(self, row: int, step: int) -> NDArray[np.float64]:
        """Returns the disagreement to expect of the row's next group, under each of the half-lives."""
        evidence = self._evidence(row, step)
        own = float(self.records[row]["disagreement"])
        return (evidence * own + PRIOR_GROUPS * self.seen.value) / (evidence + PRIOR_GROUPS)

"""Rows kept on disk, and the order in which they are trained on."""

import os
import pickle
import random
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, TypeVar

T = TypeVar("T")


class Store(Sequence[T]):
    """A list that takes 8 bytes of memory an item. Its file has no name, and goes with the process."""

    def __init__(self, items: Iterable[T]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array("q", [0])
        for item in items:
            self._offsets.append(self._offsets[-1] + self._file.write(pickle.dumps(item)))
        self._file.flush()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        start = self._offsets[index]
        end = self._offsets[index + 1]
        return pickle.loads(os.pread(self._file.fileno(), end - start, start))


def row_for(prompt_index: int, rows: int, seed: int, shuffle: bool) -> int:
    """The row at a place in the endless stream of epochs. So the place is all that a checkpoint keeps."""
    epoch, place = divmod(prompt_index, rows)
    return _order(rows, seed, epoch)[place] if shuffle else place


@lru_cache(maxsize=2)
def _order(rows: int, seed: int, epoch: int) -> Sequence[int]:
    order = array("q", range(rows))
    random.Random(f"{seed}/{epoch}").shuffle(order)
    return order

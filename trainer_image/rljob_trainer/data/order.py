"""The order in which rows are trained on."""

import random
from array import array
from collections.abc import Sequence
from functools import lru_cache


def row_for(prompt_index: int, rows: int, seed: int, shuffle: bool) -> int:
    """The row at a place in the endless stream of epochs. So the place is all that a checkpoint keeps."""
    epoch, place = divmod(prompt_index, rows)
    return _order(rows, seed, epoch)[place] if shuffle else place


@lru_cache(maxsize=2)
def _order(rows: int, seed: int, epoch: int) -> Sequence[int]:
    order = array("q", range(rows))
    random.Random(f"{seed}/{epoch}").shuffle(order)
    return order

"""Lays token sequences out as a prefix tree, so that a shared prefix goes through the model only once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rljob_trainer.base.images import NAME_TOKENS, is_first_token

Ids = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class Tree:
    """Holds a prefix tree with its nodes in depth-first order. Node i attends to node j if j <= i < subtree_ends[j]."""

    token_ids: NDArray[np.int64]
    positions: NDArray[np.int64]
    subtree_ends: NDArray[np.int32]
    paths: list[NDArray[np.int64]]  # Each path holds the node of every token of one sequence.

    def __len__(self) -> int:
        return len(self.token_ids)

    def padded(self, size: int) -> "Tree":
        """Returns the tree padded to `size` nodes. Each padding node attends only to itself."""
        extra = (0, size - len(self))
        ends = np.concatenate([self.subtree_ends, np.arange(len(self) + 1, size + 1, dtype=np.int32)])
        return Tree(np.pad(self.token_ids, extra), np.pad(self.positions, extra), ends, self.paths)


def prefix_order(sequences: Sequence[Ids]) -> list[int]:
    """Returns the sequences' indices in an order in which all sequences with a common prefix are neighbours."""
    return sorted(range(len(sequences)), key=lambda at: sequences[at].tobytes())


def common_prefix(a: Ids, b: Ids) -> int:
    """Returns how many tokens two sequences share. Two images share none, even if their names begin alike."""
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    if not len(differences):
        return length
    shared = int(differences[0])
    within_name = range(max(shared - NAME_TOKENS + 1, 0), shared) if a[shared] < 0 else ()
    return next((at for at in within_name if is_first_token(a[at])), shared)


def build_tree(sequences: Sequence[Ids]) -> Tree:
    """Builds the prefix tree of one or more sequences."""
    paths: dict[int, NDArray[np.int64]] = {}
    previous = np.empty(0, np.int32)
    path = np.empty(0, np.int64)
    size = 0
    for at in prefix_order(sequences):
        shared = common_prefix(previous, sequences[at])
        added = len(sequences[at]) - shared
        path = np.concatenate([path[:shared], np.arange(size, size + added)])
        paths[at] = path
        previous = sequences[at]
        size += added

    token_ids = np.empty(size, np.int64)
    positions = np.empty(size, np.int64)
    subtree_ends = np.empty(size, np.int32)
    # The paths are in depth-first order, so the last path through a node ends its subtree.
    for at, path in paths.items():
        token_ids[path] = sequences[at]
        positions[path] = np.arange(len(path))
        subtree_ends[path] = path[-1] + 1
    return Tree(token_ids, positions, subtree_ends, [paths[at] for at in range(len(sequences))])


def positions_in(subtree_ends: NDArray[np.int32]) -> NDArray[np.int32]:
    """Returns each node's position in its sequence, which is the number of its ancestors."""
    size = len(subtree_ends)
    ended = np.bincount(subtree_ends, minlength=size + 1)[:size].cumsum()
    return np.array(np.arange(size) - ended, np.int32)

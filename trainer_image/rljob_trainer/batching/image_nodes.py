"""Computes what the images in a prefix tree change for attention and for rotary positions."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Nodes = NDArray[np.intp]


def reach_in(width: int, images: Iterable[Nodes]) -> NDArray[np.int32]:
    """Returns the last node that each node attends to, if the tokens of an image all attend to each other."""
    reach = np.arange(width, dtype=np.int32)
    for nodes in images:
        reach[nodes] = nodes[-1]
    return reach


def grid_positions(
    positions: NDArray[np.int64], subtree_ends: NDArray[np.int32], images: Iterable[tuple[Nodes, tuple[int, int]]]
) -> NDArray[np.int64]:
    """Returns Qwen's rotary positions in time, height and width, as [3, nodes]. The images must come in order.

    Each image comes with its rows and columns. It takes only as many positions as its longer side has tokens, so all
    nodes below it in the tree move up.
    """
    axes = np.tile(positions, (3, 1))
    for nodes, (rows, columns) in images:
        first = nodes[0]
        axes[:, nodes] = axes[0, first] + np.indices((1, rows, columns)).reshape(3, -1)
        axes[:, nodes[-1] + 1 : subtree_ends[first]] += max(rows, columns) - len(nodes)
    return axes

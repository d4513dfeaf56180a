"""Laying routes out as a prefix tree, and dealing them into micro-batches. No tensors here."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from rljob_api.placement import Trainer
from rljob_trainer.types import Route


@dataclass(frozen=True)
class Tree:
    """Nodes in depth-first order. Node i sees node j exactly when j <= i < ends[j]."""

    tokens: list[int]
    positions: list[int]
    ends: list[int]
    nodes: list[list[int]]  # for each sequence, the node of each of its tokens


def build_tree(sequences: Sequence[list[int]]) -> Tree:
    tree = Tree([], [], [], [[] for _ in sequences])
    previous: list[int] = []
    branch: list[int] = []
    for at in sorted(range(len(sequences)), key=sequences.__getitem__):
        ids, start = sequences[at], len(tree.tokens)
        shared = _shared(previous, ids)
        for node in branch[shared:]:
            tree.ends[node] = start
        tree.tokens.extend(ids[shared:])
        tree.positions.extend(range(shared, len(ids)))
        tree.ends.extend([0] * (len(ids) - shared))
        previous = ids
        tree.nodes[at] = branch = [*branch[:shared], *range(start, len(tree.tokens))]
    for node in branch:
        tree.ends[node] = len(tree.tokens)
    return tree


def inputs_of(route: Route) -> list[int]:
    """The last token of an answer is predicted, and never needs to go in."""
    return route.ids[:-1] if route.scored else route.ids


def token_budget(trainer: Trainer) -> int:
    return trainer.micro_batch_tokens or (8192 if trainer.gpus else 512)


def deal(units: Sequence[Sequence[Route]], budget: int, ranks: int, *, shared: bool) -> list[list[list[int]]]:
    """For each rank, its micro-batches, as indices of units. A unit's routes stay together.

    Every rank gets as many micro-batches, some empty if need be, and they are as even as the order allows.
    One holds at most `budget` tokens, unless a single unit is larger. `shared` counts the tokens of a
    tree; otherwise those of padded rows.
    """
    inputs = [sorted(map(inputs_of, unit)) for unit in units]
    widths = [max(map(len, unit)) for unit in inputs]
    order = sorted(range(len(units)), key=inputs.__getitem__ if shared else widths.__getitem__)
    alone = [sum(map(len, unit)) - sum(map(_shared, unit, unit[1:])) for unit in inputs]
    saved = {at: _shared(inputs[before][-1], inputs[at][0]) for before, at in zip(order, order[1:], strict=False)}

    def cut(limit: int) -> list[list[int]]:
        batches: list[list[int]] = []
        tokens = rows = 0
        for at in order:
            rows += len(inputs[at])
            tokens = tokens + alone[at] - saved.get(at, 0) if shared else rows * widths[at]
            if not batches or tokens > limit:
                batches.append([])
                tokens, rows = alone[at], len(inputs[at])
            batches[-1].append(at)
        return batches

    count = -(-len(cut(budget)) // ranks) * ranks
    batches = cut(bisect_left(range(budget), True, key=lambda limit: len(cut(limit)) <= count))
    batches += [[] for _ in range(count - len(batches))]
    return [batches[rank::ranks] for rank in range(ranks)]


def _shared(a: list[int], b: list[int]) -> int:
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))

"""Plugs attention over a prefix tree into transformers, without ever building a mask of [tokens, tokens].

A GPU and a CPU run different attention kernels, because FlexAttention has no backward pass on a CPU.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from transformers import AttentionInterface

from rljob_api.errors import JobError
from rljob_trainer.batching.tree import positions_in
from rljob_trainer.learner.hardware import upload
from rljob_trainer.learner.model.blockwise import blockwise_attention
from rljob_trainer.learner.model.compilation import compiled, mark_dynamic
from rljob_trainer.learner.model.tiles import DEFAULT_TILES, Tiles

IMPLEMENTATION = "rljob"
FLEX_BLOCK = 128
FLEX_ENDS = 2**18
CPU_BLOCK = 16


class Scoring(NamedTuple):
    """Says how one layer turns the products of its queries and keys into attention weights."""

    scale: float
    window: int | None = None  # A query sees only this many positions, its own included.
    cap: float | None = None  # Each score passes through tanh, scaled so that it stays within plus or minus the cap.
    # A sink is a learned score for each query head. It takes part in the softmax, and has no value to attend to.
    sinks: Tensor | None = None


# An Attend function takes the attention module, the query, the key, the value and the Scoring, and returns the output.
# All four tensors are [batch, heads, tokens, width].
Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, Scoring], Tensor]


def _forward(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, *, attend: Attend, **options: Any
) -> tuple[Tensor, None]:
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    scoring = Scoring(scale, options.get("sliding_window"), options.get("softcap"), options.get("s_aux"))
    # The query and the key are cast back, because norms with float32 weights and rotary embeddings undo autocast.
    output = attend(module, query.to(value.dtype), key.to(value.dtype), value, scoring)
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _forward)


def block_size(device: torch.device) -> int:
    """Returns the attention's block size. A tree's width must be a multiple of it, and at least two blocks."""
    return FLEX_BLOCK if device.type == "cuda" else CPU_BLOCK


def tree_attention(
    subtree_ends: NDArray[np.int32],
    device: torch.device,
    tiles: Tiles = DEFAULT_TILES,
    windows: Collection[int | None] = (None,),
    reach: NDArray[np.int32] | None = None,
) -> Attend:
    """Returns the attention over one tree. `windows` lists the sliding windows that the model's layers have.

    With `reach`, each node also attends to the later nodes up to its reach, which are those of its own image.
    """
    if device.type == "cuda":
        return FlexTreeAttention.of(subtree_ends, device, tiles, windows, reach)
    return BlockwiseTreeAttention.of(subtree_ends, device, reach)


@dataclass(frozen=True)
class BlockwiseTreeAttention:
    """Computes tree attention from plain matrix products. It needs no compiler, and it reads the tree on the host."""

    tree: Tensor

    @classmethod
    def of(
        cls, subtree_ends: NDArray[np.int32], device: torch.device, reach: NDArray[np.int32] | None = None
    ) -> "BlockwiseTreeAttention":
        reach = np.arange(len(subtree_ends), dtype=np.int32) if reach is None else reach
        return cls(mark_dynamic(upload(np.stack([subtree_ends, positions_in(subtree_ends), reach]), device), [1]))

    def __call__(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        scale, window, cap, sinks = scoring
        output: Tensor = blockwise_attention(query, key, value, sinks, self.tree, scale, window, cap)
        return output


@dataclass(frozen=True)
class FlexTreeAttention:
    """Computes tree attention through FlexAttention, with block masks that were computed on the host."""

    subtree_ends: Tensor
    positions: Tensor
    # For each sliding window, `tables` holds the eight tensors of a BlockMask, in the order of its constructor.
    tables: dict[int | None, tuple[Tensor, ...]]
    tiles: Tiles
    reach: Tensor | None = None

    @classmethod
    def of(
        cls,
        subtree_ends: NDArray[np.int32],
        device: torch.device,
        tiles: Tiles = DEFAULT_TILES,
        windows: Collection[int | None] = (None,),
        reach: NDArray[np.int32] | None = None,
    ) -> "FlexTreeAttention":
        # A tensor that the mask function reads must keep its size, or inductor's templates may not compile.
        padding = (0, -len(subtree_ends) % FLEX_ENDS)
        ends, positions = (upload(np.pad(each, padding), device) for each in (subtree_ends, positions_in(subtree_ends)))
        tables = {window: _tables(subtree_ends, window, reach, device) for window in windows}
        return cls(ends, positions, tables, tiles, None if reach is None else upload(np.pad(reach, padding), device))

    def __call__(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        # torch.compiler.is_compiling is not used, because it is also true while another thread compiles.
        if not torch.compiler.is_dynamo_compiling():  # The layer is not compiled, so attention is compiled alone.
            for tensor in (query, key, value):
                mark_dynamic(tensor, [2])
            return _flex_alone(self, query, key, value, scoring)
        return _flex(self, query, key, value, scoring)


def visible_blocks(
    subtree_ends: NDArray[np.int32], window: int | None = None, reach: NDArray[np.int32] | None = None
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Returns two masks of [query block, key block]: the partly visible blocks, and the fully visible blocks.

    With a window, a block in which branches meet may count as partly visible although none of it is.
    """
    ends = subtree_ends.reshape(-1, FLEX_BLOCK)
    blocks = np.arange(len(ends))
    first_query = blocks[:, None] * FLEX_BLOCK
    last_seen = blocks if reach is None else reach.reshape(-1, FLEX_BLOCK).max(1) // FLEX_BLOCK
    some = (blocks <= last_seen[:, None]) & (first_query < ends.max(1))
    every = (blocks < blocks[:, None]) & (first_query + FLEX_BLOCK <= ends.min(1))
    if window:
        positions = positions_in(subtree_ends).reshape(-1, FLEX_BLOCK)
        some &= positions.min(1)[:, None] - positions.max(1) < window
        every &= positions.max(1)[:, None] - positions.min(1) < window
    return some & ~every, every


def _tables(
    subtree_ends: NDArray[np.int32], window: int | None, reach: NDArray[np.int32] | None, device: torch.device
) -> tuple[Tensor, ...]:
    partial, full = visible_blocks(subtree_ends, window, reach)
    tables = []
    for blocks in (partial, full, partial.T, full.T):
        counts = blocks.sum(1, dtype=np.int32)
        indices = np.ascontiguousarray(np.argsort(~blocks, axis=1, stable=True), np.int32)
        tables.append(mark_dynamic(upload(counts[None, None], device), [2]))
        tables.append(mark_dynamic(upload(indices[None, None], device), [2, 3]))
    return tuple(tables)


def _flex(tree: FlexTreeAttention, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    if not torch.compiler.is_dynamo_compiling():
        raise JobError(
            "Attention needs torch.compile, which is turned off here. Uncompiled, it would hold a score for every pair"
            " of tokens. Unset TORCH_COMPILE_DISABLE and TORCHDYNAMO_DISABLE."
        )
    ends = tree.subtree_ends
    positions = tree.positions
    reach = tree.reach
    scale, window, cap, sinks = scoring

    def sees(batch: Tensor, head: Tensor, node: Tensor, other: Tensor) -> Tensor:
        is_ancestor = (other <= (node if reach is None else reach[node])) & (node < ends[other])
        return is_ancestor & (positions[node] - positions[other] < window) if window else is_ancestor

    def capped(score: Tensor, *_: Tensor) -> Tensor:
        assert cap
        return (score / cap).tanh() * cap

    lengths = (query.shape[2], key.shape[2])
    mask = BlockMask(lengths, *tree.tables[window], BLOCK_SIZE=(FLEX_BLOCK, FLEX_BLOCK), mask_mod=sees)  # type: ignore[misc,arg-type]
    # The compiler cannot know that a dynamic length is a multiple of the block size, so IS_DIVISIBLE tells it.
    kernel = {"IS_DIVISIBLE": True, **dict(tree.tiles)}
    options: Any = {"block_mask": mask, "scale": scale, "enable_gqa": True, "kernel_options": kernel}
    options["score_mod"] = capped if cap else None
    if sinks is None:
        return flex_attention(query, key, value, **options)  # type: ignore[no-any-return]
    # A sink adds one term to the softmax's denominator, so it scales the output that the softmax gives without it.
    output, totals = flex_attention(query, key, value, **options, return_aux=AuxRequest(lse=True))
    assert totals.lse is not None
    return (output * (totals.lse - sinks[:, None]).sigmoid()[..., None]).to(value.dtype)


_flex_alone = compiled(_flex, fullgraph=True)

"""Attention over a prefix tree, plugged into transformers. No mask of [tokens, tokens] is ever made."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from rljob_trainer.model.packing import Tree

IMPLEMENTATION = "rljob"
BLOCK = 128

# (layer, query, key, value, scale) -> output, all [batch, heads, tokens, width]
Attend = Callable[[int, Tensor, Tensor, Tensor, float | None], Tensor]


def _forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, *, attend: Attend, **options: Any
) -> tuple[Tensor, None]:
    query, key = query.to(value.dtype), key.to(value.dtype)  # rotary embeddings undo autocast
    return attend(module.layer_idx, query, key, value, options.get("scaling")).transpose(1, 2).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _forward)


def tree_attention(tree: Tree, device: torch.device) -> Attend:
    return flex_tree_attention(tree, device) if device.type == "cuda" else blockwise_attention(tree)


def blockwise_attention(tree: Tree) -> Attend:
    """In depth-first order a block of nodes sees only itself and the ancestors of its first node."""
    ends, nodes = torch.tensor(tree.ends), torch.arange(len(tree.ends))
    keys, masks = [], []
    for block in nodes.split(BLOCK):
        start = int(block[0])
        seen = torch.cat([nodes[:start][ends[:start] > start], block])
        keys.append(seen)
        masks.append(torch.where((seen <= block[:, None]) & (block[:, None] < ends[seen]), 0.0, -torch.inf))
    index, sizes = torch.cat(keys), [len(seen) for seen in keys]

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        # In float32 whatever the precision: a CPU's backward pass of this takes four times as long in bfloat16.
        parts = (each.float().index_select(2, index).split(sizes, 2) for each in (key, value))
        with torch.autocast("cpu", enabled=False):
            blocks = [
                scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
                for q, k, v, mask in zip(query.float().split(BLOCK, 2), *parts, masks, strict=True)
            ]
        return torch.cat(blocks, 2).to(query.dtype)

    return attend


def flex_tree_attention(tree: Tree, device: torch.device) -> Attend:
    size = len(tree.ends)
    padded = -(-size // BLOCK) * BLOCK
    ends = torch.tensor([*tree.ends, *range(size + 1, padded + 1)], dtype=torch.int32)  # padding sees itself
    # A block of keys matters to a later block of queries when one of its subtrees reaches that far.
    blocks = torch.arange(padded // BLOCK)
    needed = (blocks <= blocks[:, None]) & (blocks[:, None] * BLOCK < ends.view(-1, BLOCK).amax(1))
    counts, indices = needed.sum(1), needed.int().argsort(dim=1, descending=True, stable=True)
    ends = ends.to(device, non_blocking=True)
    mask = BlockMask.from_kv_blocks(
        counts[None, None].int().to(device, non_blocking=True),
        indices[None, None].int().to(device, non_blocking=True),
        BLOCK_SIZE=BLOCK,
        mask_mod=lambda batch, head, query, key: (key <= query) & (query < ends[key]),
    )

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        q, k, v = (pad(each, (0, 0, 0, padded - size)) for each in (query, key, value))
        output: Tensor = _compiled_flex()(q, k, v, block_mask=mask, scale=scale, enable_gqa=True)
        return output[:, :, :size]

    return attend


@cache
def _compiled_flex() -> Any:
    return torch.compile(flex_attention)

"""Computes attention over a prefix tree from plain matrix products, as an operator opaque to torch.compile."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

QUERIES_AT_ONCE = 128


@torch.library.custom_op("rljob::blockwise_attention", mutates_args=())
def blockwise_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    tree: Tensor,
    scale: float,
    window: int | None,
    cap: float | None,
) -> Tensor:
    """Computes tree attention in float32. `attention.Scoring` explains the sinks, the window and the cap.

    The query, key and value are [1, heads, nodes, width]. The key and value may have fewer heads than the query. `tree`
    has three rows: the end of each node's subtree, each node's position, and the last node that each node attends to.
    """
    output = query.new_empty(*query.shape[:-1], value.shape[-1])
    with torch.autocast(query.device.type, enabled=False):
        for block, seen, weights, _ in _blocks(query, key, sinks, tree, scale, window, cap):
            output[0, :, block] = _by_query_head(weights @ value[0, :, seen].float(), query)
    return output


@torch.library.custom_op("rljob::blockwise_attention_backward", mutates_args=())
def _gradients(
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    tree: Tensor,
    scale: float,
    window: int | None,
    cap: float | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    grad_query = query.new_empty(query.shape)
    grad_key = key.new_zeros(key.shape, dtype=torch.float32)
    grad_value = value.new_zeros(value.shape, dtype=torch.float32)
    grad_sinks = query.new_zeros(query.shape[1], dtype=torch.float32)
    with torch.autocast(query.device.type, enabled=False):
        for block, seen, weights, slope in _blocks(query, key, sinks, tree, scale, window, cap):
            grad_block = _by_key_head(grad_output, block, key)
            grad_weights = grad_block @ value[0, :, seen].float().mT
            expected = (weights * grad_weights).sum(-1, keepdim=True)
            grad_scores = (grad_weights - expected).mul_(weights).mul_(slope)
            grad_query[0, :, block] = _by_query_head(grad_scores @ key[0, :, seen].float(), query)
            grad_key[0].index_add_(1, seen, grad_scores.mT @ _by_key_head(query, block, key))
            grad_value[0].index_add_(1, seen, weights.mT @ grad_block)
            if sinks is not None:  # A sink takes the weight that the nodes leave, and its value is 0.
                grad_sinks -= _by_query_head((1 - weights.sum(-1, keepdim=True)) * expected, query).sum((1, 2))
    return grad_query, grad_key.to(key.dtype), grad_value.to(value.dtype), grad_sinks


class _Block(NamedTuple):
    queries: slice
    seen: Tensor  # `seen` lists the nodes that any of the block's queries may see.
    weights: Tensor  # The attention weights are [key heads, queries of the heads that share a key head, seen nodes].
    slope: Tensor | float  # The slope is each score's derivative by the product of its query and its key.


def _blocks(
    query: Tensor, key: Tensor, sinks: Tensor | None, tree: Tensor, scale: float, window: int | None, cap: float | None
) -> Iterator[_Block]:
    """Yields each block of queries.

    The nodes are in depth-first order, so a block sees only the ancestors of its first node, itself, and the rest of an
    image that it ends in.
    """
    ends, positions, reach = tree
    nodes = torch.arange(len(ends), device=ends.device)
    for start in range(0, len(ends), QUERIES_AT_ONCE):
        block = slice(start, start + QUERIES_AT_ONCE)
        is_seen = ends[:start] > start
        if window:
            is_seen &= positions[block].min() - positions[:start] < window
        seen = torch.cat([nodes[:start][is_seen], nodes[start : max(block.stop, int(reach[block][-1]) + 1)]])
        hidden = (seen > reach[block, None]) | (nodes[block, None] >= ends[seen])
        if window:
            hidden |= positions[block, None] - positions[seen] >= window
        scores = _by_key_head(query, block, key) * scale @ key[0, :, seen].float().mT
        slope: Tensor | float = scale
        if cap:
            squashed = scores.div_(cap).tanh_()
            slope = (1 - squashed**2).mul_(scale)
            scores = squashed.mul_(cap)
        scores.view(-1, *hidden.shape).add_(torch.where(hidden, -torch.inf, 0.0))
        if sinks is not None:
            column = sinks.float().repeat_interleave(len(hidden)).view(len(scores), -1, 1)
            scores = torch.cat([scores, column], -1)
        yield _Block(block, seen, scores.softmax(-1)[..., : len(seen)], slope)


def _by_key_head(tensor: Tensor, block: slice, key: Tensor) -> Tensor:
    """Reshapes a block to [key heads, queries of all the query heads that share a key head, width]."""
    return tensor[0, :, block].float().reshape(key.shape[1], -1, tensor.shape[-1])


def _by_query_head(grouped: Tensor, query: Tensor) -> Tensor:
    return grouped.view(query.shape[1], -1, grouped.shape[-1])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.settings = inputs[5:]


def _backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    *grad_heads, grad_sinks = _gradients(grad_output, *ctx.saved_tensors, *ctx.settings)
    return *grad_heads, grad_sinks if ctx.needs_input_grad[3] else None, None, None, None, None


def _empty_gradients(grad_output: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    grad_sinks = query.new_empty(query.shape[1], dtype=torch.float32)
    return *(tensor.new_empty(tensor.shape) for tensor in (query, key, value)), grad_sinks


blockwise_attention.register_autograd(_backward, setup_context=_remember)
blockwise_attention.register_fake(lambda query, key, value, *_: query.new_empty(*query.shape[:-1], value.shape[-1]))
_gradients.register_fake(_empty_gradients)

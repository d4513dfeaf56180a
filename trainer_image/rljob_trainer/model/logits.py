"""From hidden states to log-probabilities, under the distribution that answers are sampled from."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

CHUNK_VALUES = {"cpu": 2**25, "cuda": 2**28}  # logits held at once


def sampling_logits(
    logits: Tensor, temperature: float, top_p: float, keep: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    """[rows, vocabulary]. `keep` names entries that stay inside the nucleus: tokens that were in fact drawn."""
    logits = logits.float() if temperature == 1 else logits.float() / temperature
    if top_p < 1:
        with torch.no_grad():
            rising, order = logits.sort(-1)
            outside = rising.softmax(-1).cumsum(-1) <= 1 - top_p
            outside[:, -1] = False
            outside = outside.scatter(1, order, outside)
            if keep:
                outside[keep] = False
        logits = logits.masked_fill(outside, -torch.inf)
    return logits


class PickedLogprobs(torch.autograd.Function):
    """`logits.log_softmax(-1)[rows, tokens]`, whose backward pass makes no further tensor of the logits' size."""

    @staticmethod
    def forward(context: Any, logits: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
        logprobs = logits.log_softmax(-1)
        context.save_for_backward(logprobs, rows, tokens)
        return logprobs[rows, tokens]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        logprobs, rows, tokens = context.saved_tensors
        of_row = gradient.new_zeros(len(logprobs)).index_add_(0, rows, gradient)
        return logprobs.exp_().mul_(-of_row[:, None]).index_put_((rows, tokens), gradient, accumulate=True), None, None


def token_logprobs(
    head: Callable[[Tensor], Tensor],
    states: Tensor,
    nodes: list[int],
    targets: list[int],
    vocabulary: int,
    temperature: float,
    top_p: float,
) -> Tensor:
    """The log-probability of each target after its node. Logits are made once a node, a chunk at a time."""
    distinct, row = torch.tensor(nodes).unique(return_inverse=True)
    order, size = row.argsort(stable=True), max(1, CHUNK_VALUES[states.device.type] // vocabulary)
    counts = (row // size).bincount().tolist()
    distinct, row, target, restore = (
        each.to(states.device, non_blocking=True)
        for each in (distinct, row[order] % size, torch.tensor(targets)[order], order.argsort())
    )

    def pick(chunk: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
        logits = sampling_logits(head(chunk), temperature, top_p, (rows, tokens))
        return PickedLogprobs.apply(logits, rows, tokens)  # type: ignore[no-any-return,no-untyped-call]

    *early, last = zip(
        states.index_select(0, distinct).split(size), row.split(counts), target.split(counts), strict=True
    )
    # The backward pass starts with the last chunk, so only the earlier ones are worth forgetting.
    parts = [checkpoint(pick, *chunk, use_reentrant=False) for chunk in early]
    return torch.cat([*parts, pick(*last)])[restore]

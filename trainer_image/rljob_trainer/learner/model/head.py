"""Computes log-probabilities and entropies from hidden states, one chunk of logits at a time."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from rljob_trainer.learner.model.compilation import compiled, mark_dynamic

# CHUNK_VALUES gives the approximate number of logits in a chunk, for each type of device.
CHUNK_VALUES = {"cpu": 2**23, "cuda": 2**28}
_LOWEST_LOGPROB = -1e30


@dataclass(frozen=True)
class Distribution:
    """Turns the output layer's raw logits into the distribution that completions are sampled from."""

    temperature: float = 1.0
    top_p: float = 1.0
    banned: tuple[int, ...] = ()  # The tokens in `banned` are never sampled.
    scale: float = 1.0  # `scale` is the factor by which the model's own configuration multiplies the logits.
    cap: float | None = None  # `cap` is the soft cap that the model's own configuration puts on the logits.
    trains_entropy: bool = False  # If true, the entropies carry a gradient, for an entropy bonus.

    def logprobs(self, raw: Tensor, drawn: Tensor | None = None) -> Tensor:
        """Returns float32 log-probabilities with the shape [rows, vocabulary].

        A row's `drawn` token is always kept inside the top-p nucleus, since that token has in fact been sampled.
        """
        logits = raw.float()
        if self.cap:
            logits = (logits * (self.scale / self.cap)).tanh() * (self.cap / self.temperature)
        elif self.scale != self.temperature:
            logits = logits * (self.scale / self.temperature)
        if self.banned:
            vocabulary = torch.arange(logits.shape[1], device=logits.device)
            is_banned = torch.stack([vocabulary == token for token in self.banned]).any(0)
            logits = logits.masked_fill(is_banned, -torch.inf)
        if self.top_p < 1:
            logits = logits.masked_fill(self._outside_nucleus(logits.detach(), drawn), -torch.inf)
        return logits.log_softmax(-1)

    def pick(self, raw: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns, for each row, the target's log-probability, the entropy, and whether no other token is likelier."""
        logprobs = self.logprobs(raw, targets)
        # The log-probabilities are clamped, since the entropy's terms outside the top-p nucleus would be 0 times
        # infinity.
        finite = (logprobs if self.trains_entropy else logprobs.detach()).clamp(min=_LOWEST_LOGPROB)
        picked = logprobs.gather(1, targets[:, None])[:, 0]
        terms = finite.exp() * finite if finite.requires_grad else finite.exp().mul_(finite)
        return picked, -terms.sum(-1), picked >= finite.amax(-1)

    def gradient(self, raw: Tensor, targets: Tensor, grad_picked: Tensor, grad_entropies: Tensor) -> Tensor:
        """Returns the gradient with respect to `raw`, given those of the log-probabilities and entropies of `pick`."""
        is_target = torch.arange(raw.shape[1], device=raw.device) == targets[:, None]
        logprobs = self.logprobs(raw, targets)
        factor = self.scale / self.temperature
        of_entropy = _entropy_slope(logprobs).mul_(grad_entropies[:, None] * factor) if self.trains_entropy else None
        slope = logprobs.exp_().neg_().add_(is_target).mul_(grad_picked[:, None] * factor)
        if of_entropy is not None:
            slope += of_entropy
        if self.cap:
            slope *= 1 - (raw.float() * (self.scale / self.cap)).tanh() ** 2
        return slope.to(raw.dtype)

    def _outside_nucleus(self, logits: Tensor, drawn: Tensor | None) -> Tensor:
        rising, order = logits.sort(-1)
        outside = rising.softmax(-1).cumsum(-1) <= 1 - self.top_p
        outside[:, -1] = False
        outside = outside.scatter(1, order, outside)
        return outside if drawn is None else outside.scatter(1, drawn[:, None], False)


def _entropy_slope(logprobs: Tensor) -> Tensor:
    """Returns the derivative of each row's entropy H by its logits, which is -p (log p + H)."""
    finite = logprobs.clamp(min=_LOWEST_LOGPROB)
    entropies = -finite.exp().mul_(finite).sum(-1, keepdim=True)
    return finite.exp().mul_(finite.add_(entropies)).neg_()


_compiled_pick = compiled(Distribution.pick, fullgraph=True)
_compiled_gradient = compiled(Distribution.gradient, fullgraph=True)


def chunk_rows(vocabulary: int, top_p: float, device_type: str) -> int:
    """Returns how many rows of logits a chunk has. The number is even, like a micro-batch's number of outputs.

    A top-p below 1 needs a sort, which takes more memory for each row, so the chunks are then smaller.
    """
    values = CHUNK_VALUES[device_type] // (1 if top_p == 1 else 4)
    return max(2, values // vocabulary // 2 * 2)


def keeps_logits(device_type: str, *, recompute: bool) -> bool:
    """Returns whether the raw logits are kept for the backward pass, which saves one of the head's four products.

    The logits are activations like those of the layers, so activation checkpointing drops them too. A CPU never keeps
    the logits, because its chunks are sized for its cache.
    """
    return device_type == "cuda" and not recompute


def token_logprobs(
    states: Tensor,  # The hidden states have the shape [outputs, width].
    weight: Tensor,  # The weight has the shape [vocabulary, width].
    bias: Tensor | None,  # The bias has the shape [vocabulary].
    targets: Tensor,  # The targets have the shape [outputs].
    distribution: Distribution,
    *,
    compile: bool,
    keep_logits: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the results of `Distribution.pick` for all outputs.

    `states` must already be in the precision to compute in.
    """
    keep = keep_logits and torch.is_grad_enabled()
    return _ChunkedHead.apply(states, weight, bias, targets, distribution, compile, keep)  # type: ignore[no-any-return,no-untyped-call]


class _ChunkedHead(torch.autograd.Function):
    """Runs the output head in chunks. The backward pass recomputes each chunk's logits, unless they were kept."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        distribution: Distribution,
        compile: bool,
        keep_logits: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(states, weight, bias, targets)
        ctx.distribution = distribution
        ctx.compile = compile
        ctx.rows = chunk_rows(len(weight), distribution.top_p, states.device.type)
        pick = _compiled_pick if compile else Distribution.pick
        ctx.kept = deque()
        picked = []
        for chunk, own_targets in zip(states.split(ctx.rows), targets.split(ctx.rows), strict=True):
            raw = linear(chunk, weight, bias)
            picked.append(pick(distribution, _dynamic_rows(raw), _dynamic_rows(own_targets)))
            if keep_logits:
                ctx.kept.append(raw)
            del raw  # The chunk's logits are freed before the next chunk is computed.
        logprobs, entropies, are_likeliest = map(torch.cat, zip(*picked, strict=True))
        ctx.mark_non_differentiable(are_likeliest, *([] if distribution.trains_entropy else [entropies]))
        return logprobs, entropies, are_likeliest

    @staticmethod
    def backward(ctx: Any, grad_logprobs: Tensor, grad_entropies: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, bias, targets = ctx.saved_tensors
        gradient = _compiled_gradient if ctx.compile else Distribution.gradient
        # The gradients are summed in float32, since there may be a hundred chunks.
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        grad_states = []
        chunks = (tensor.split(ctx.rows) for tensor in (states, targets, grad_logprobs, grad_entropies))
        for chunk, *by_row in zip(*chunks, strict=True):
            raw = ctx.kept.popleft() if ctx.kept else linear(chunk, weight, bias)
            grad_raw = gradient(ctx.distribution, _dynamic_rows(raw), *map(_dynamic_rows, by_row))
            del raw
            grad_states.append(grad_raw @ weight)
            if grad_weight is not None:
                _add_product(grad_weight, grad_raw.T, chunk)
            if grad_bias is not None:
                grad_bias += grad_raw.sum(0)
        return torch.cat(grad_states), grad_weight, grad_bias, None, None, None, None


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds `left @ right` to `total`, without a temporary tensor of the head's size.

    Only bfloat16 on a CPU needs the temporary tensor, because the CPU has no kernel for mixed precisions.
    """
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right


def _dynamic_rows(rows: Tensor) -> Tensor:
    """Marks the number of rows as dynamic, and detaches a slice so that torch.compile treats it like any tensor."""
    return mark_dynamic(rows.detach(), [0])

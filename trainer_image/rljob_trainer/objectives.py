"""Computes the losses and the advantages. docs/concepts.md and docs/recipes.md have the formulas.

The functions take only trained tokens, in flat tensors that join all sequences. Each loss is divided by totals over the
whole optimizer step. The losses of the micro-batches therefore add up to the step's loss, however the step is split.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rljob_api import Advantage, Loss
from rljob_api.training import Dpo
from rljob_trainer.base import advantages as formulas
from rljob_trainer.base.stats import Histogram, Max, Mean, Min, Statistic, Stats, Total

LOGPROB_ERROR_BOUNDS = [1e-5, 1e-4, 1e-3, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0]
# SAPO's gate closes a little faster for a negative advantage, whose update lifts many tokens that were not sampled.
SAPO_TEMPERATURE_POSITIVE = 1.0
SAPO_TEMPERATURE_NEGATIVE = 1.05


def policy_loss(
    logprobs: Tensor,
    *,
    old_logprobs: Tensor,
    generation_logprobs: Tensor,
    reference_logprobs: Tensor | None = None,
    entropies: Tensor | None = None,
    lengths: Tensor | Sequence[int],
    advantages: Tensor | Sequence[float],
    total_tokens: int,
    total_sequences: int,
    config: Loss,
) -> tuple[Tensor, Stats]:
    """Returns the surrogate loss of `config.objective`, with any KL term and entropy bonus, and its metrics.

    `entropies` and each tensor of log-probabilities have one value for each trained token, and `lengths` has one value
    for each sequence. `advantages` has one value for each sequence, or one value for each token.
    """
    current = logprobs
    old = old_logprobs.detach()
    sampler = generation_logprobs.detach()
    lengths = torch.as_tensor(lengths, device=current.device, dtype=torch.long)
    # `owner` holds the index of each token's sequence.
    owner = torch.repeat_interleave(lengths, output_size=len(current))
    length = lengths[owner].to(current.dtype)
    advantage = torch.as_tensor(advantages, device=current.device, dtype=current.dtype)
    if len(advantage) == len(lengths):
        advantage = advantage[owner]
    share = 1 / (length * total_sequences) if config.normalize == "sequence" else 1 / max(total_tokens, 1)

    log_ratio = current - old
    log_weight = old - sampler
    if config.ratio_level == "sequence":
        zeros = current.new_zeros(len(lengths))
        # As in GSPO-token, the ratio has the sequence's value and the token's own gradient. With one advantage for each
        # sequence, the loss equals GSPO's. A teacher's advantages differ by token, and are not averaged away.
        log_ratio = zeros.index_add(0, owner, log_ratio.detach())[owner] / length + (current - current.detach())
        log_weight = zeros.index_add(0, owner, log_weight)[owner]
    ratio = log_ratio.exp()
    weight = _importance(log_weight.exp(), config)

    term, clipped, is_limited = _OBJECTIVES[config.objective](_Tokens(current, sampler, ratio, advantage), config)
    if config.correction != "none":
        term = term * weight
    loss = (term * share).sum()

    if config.entropy_coefficient:
        if entropies is None:
            raise ValueError("entropyCoefficient is above 0, so policy_loss needs entropies")
        loss = loss - config.entropy_coefficient * (entropies * share).sum()

    penalty = current.new_zeros(())
    if config.kl_coefficient:
        if reference_logprobs is None:
            raise ValueError("klCoefficient is above 0, so policy_loss needs reference_logprobs")
        divergence = _kl((reference_logprobs.detach() - current).clamp(-20, 20), config.kl_estimator)
        # The exponential equals 1, but carries the gradient of the distribution that the tokens were drawn from.
        penalty = (((current - current.detach()).exp() * divergence).clamp(-10, 10) * share).sum()
        loss = loss + config.kl_coefficient * penalty

    totals = {
        "loss": Total(loss.detach().double()),
        "kl_penalty": Total(penalty.detach().double()),
        "tokens": Total(len(current)),
        "sequences": Total(len(lengths)),
    }
    tokens = (values.detach().double() for values in (current, old, sampler, ratio, clipped, is_limited, weight))
    return loss, _token_stats(config.kl_estimator, *tokens) | totals


class _Tokens(NamedTuple):
    """Holds what an objective knows of each trained token."""

    logprobs: Tensor
    sampler_logprobs: Tensor
    ratio: Tensor  # The ratio compares the present weights with those at the start of the step.
    advantage: Tensor


class _Surrogate(NamedTuple):
    """Holds what an objective makes of each trained token."""

    loss: Tensor
    clipped_ratio: Tensor
    is_limited: Tensor  # A token is limited if it lies outside the objective's trust region.


def _ppo(tokens: _Tokens, config: Loss) -> _Surrogate:
    advantage = tokens.advantage
    clipped = tokens.ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    loss = torch.maximum(-advantage * tokens.ratio, -advantage * clipped)
    if config.dual_clip is not None:
        loss = torch.where(advantage < 0, torch.minimum(loss, -advantage * config.dual_clip), loss)
    return _Surrogate(loss, clipped, clipped != tokens.ratio)


def _cispo(tokens: _Tokens, config: Loss) -> _Surrogate:
    clipped = tokens.ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    return _Surrogate(-tokens.advantage * clipped.detach() * tokens.logprobs, clipped, clipped != tokens.ratio)


def _dppo(tokens: _Tokens, config: Loss) -> _Surrogate:
    advantage = tokens.advantage
    rise = tokens.logprobs.detach().exp() - tokens.sampler_logprobs.exp()
    is_left_out = ((advantage > 0) & (rise > config.clip_high)) | ((advantage < 0) & (-rise > config.clip_low))
    return _Surrogate(torch.where(is_left_out, 0, -advantage * tokens.ratio), tokens.ratio, is_left_out)


def _sapo(tokens: _Tokens, config: Loss) -> _Surrogate:
    ratio = tokens.ratio
    temperature = torch.full_like(ratio, SAPO_TEMPERATURE_NEGATIVE)
    temperature = temperature.masked_fill(tokens.advantage > 0, SAPO_TEMPERATURE_POSITIVE)
    gate = 4 / temperature * (temperature * (ratio - 1)).sigmoid()
    return _Surrogate(-tokens.advantage * gate, ratio, torch.zeros_like(ratio, dtype=torch.bool))


_OBJECTIVES = {"ppo": _ppo, "cispo": _cispo, "dppo": _dppo, "sapo": _sapo}


def preference_loss(chosen: Tensor, rejected: Tensor, *, total_pairs: int) -> tuple[Tensor, Stats]:
    """Returns the Bradley-Terry loss and its metrics. `chosen` and `rejected` each hold one score for each pair."""
    loss = -torch.nn.functional.logsigmoid(chosen - rejected).sum() / total_pairs
    return loss, Stats(
        {
            "loss": Total(loss.detach().double()),
            "accuracy": _mean(chosen > rejected),
            "rewards_chosen_mean": _mean(chosen),
            "rewards_rejected_mean": _mean(rejected),
            "pairs": Total(len(chosen)),
        }
    )


def sft_loss(logprobs: Tensor, *, total_tokens: float) -> tuple[Tensor, Stats]:
    """Returns the mean negative log-likelihood and its metrics. `logprobs` has one value for each trained token."""
    loss = -logprobs.sum() / max(total_tokens, 1)
    return loss, Stats({"loss": Total(loss.detach().double())})


def dpo_loss(
    logprobs: Tensor,
    *,
    reference_logprobs: Tensor,
    lengths: Tensor,
    total_pairs: int,
    total_chosen_tokens: float,
    config: Dpo,
) -> tuple[Tensor, Stats]:
    """Returns DPO's sigmoid loss or the IPO loss, with any SFT term, and its metrics.

    Each tensor has the shape [pairs, 2]. Each row holds a pair's chosen reply and then its rejected reply. The
    log-probabilities are summed over a reply's tokens. IPO compares their means over the tokens instead, as TRL does.
    """
    log_ratios = logprobs - reference_logprobs.detach()
    chosen, rejected = (config.beta * log_ratios).unbind(-1)
    loss, stats = preference_loss(chosen, rejected, total_pairs=total_pairs)
    if config.loss == "ipo":
        chosen_mean, rejected_mean = (log_ratios / lengths).unbind(-1)
        loss = ((chosen_mean - rejected_mean - 1 / (2 * config.beta)) ** 2).sum() / total_pairs
    if config.sft_weight:
        loss = loss + config.sft_weight * sft_loss(logprobs[:, 0], total_tokens=total_chosen_tokens)[0]
    return loss, stats | {"loss": Total(loss.detach().double()), "margin": _mean(chosen - rejected)}


def group_baselines(rewards: Tensor, *, config: Advantage) -> Tensor:
    """Returns the baseline of each rollout. The rewards and the result are both [groups, generations]."""
    return _by_group(formulas.baselines, rewards, config)


def group_advantages(rewards: Tensor, *, config: Advantage) -> Tensor:
    """Returns the advantage of each rollout. The rewards and the result are both [groups, generations]."""
    return _by_group(formulas.advantages, rewards, config)


def per_reward_advantages(scores: Tensor, *, weights: Sequence[float], config: Advantage) -> Tensor:
    """Returns GDPO's advantages for one step, as [groups, generations].

    `scores` has the shape [groups, terms, generations], with NaN where a term gave no score.
    """

    def of_step(groups: formulas.Rewards, config: Advantage) -> formulas.Rewards:
        summed = np.stack([formulas.per_reward_advantages(group, weights, config) for group in groups])
        return summed * formulas.step_scale(summed)

    return _by_group(of_step, scores, config)


def _by_group(
    function: Callable[[formulas.Rewards, Advantage], formulas.Rewards], rewards: Tensor, config: Advantage
) -> Tensor:
    """Applies a numpy formula to a tensor. The formulas are in numpy, because the orchestrator has no torch."""
    result = torch.from_numpy(function(rewards.double().numpy(force=True), config))
    return result.to(rewards.device, rewards.dtype if rewards.is_floating_point() else torch.float32)


def _importance(weight: Tensor, config: Loss) -> Tensor:
    low, high = config.importance_bounds
    if config.importance_sampling == "truncate":
        return weight.clamp(max=high)
    if config.importance_sampling == "mask":
        return torch.where((weight >= low) & (weight <= high), weight, 0)
    return weight


def _kl(x: Tensor, estimator: str) -> Tensor:
    if estimator == "k1":
        return -x
    return x * x / 2 if estimator == "k2" else x.expm1() - x


def _mean(values: Tensor) -> Mean:
    return Mean(values.detach().double().sum(), len(values))


@cache
def _error_bounds(device: torch.device) -> Tensor:
    return torch.tensor([*LOGPROB_ERROR_BOUNDS, math.inf], dtype=torch.float64, device=device)


def _token_stats(
    estimator: str,
    current: Tensor,
    old: Tensor,
    sampler: Tensor,
    ratio: Tensor,
    clipped: Tensor,
    is_limited: Tensor,
    weight: Tensor,
) -> Stats:
    if not len(current):
        return Stats()
    error = (sampler - old).abs()
    middle = torch.logaddexp(old, sampler) - math.log(2)
    below = (error[:, None] <= _error_bounds(error.device)).sum(0)
    entries: dict[str, Statistic] = {
        "clip_fraction": _mean(is_limited),
        "token_mult_prob_error": _mean(error.exp()),
        "gen_kl_error": _mean(_kl(old - sampler, estimator)),
        "policy_kl_error": _mean(_kl(sampler - old, estimator)),
        "js_divergence_error": _mean((_kl(old - middle, "k3") + _kl(sampler - middle, "k3")) / 2),
        "sampling_importance_ratio": _mean(weight),
        "approx_entropy": _mean(-(current - sampler).exp() * current),
        "token_logprob_error": Histogram(LOGPROB_ERROR_BOUNDS, below.diff(prepend=below.new_zeros(1)), error.sum()),
    }
    for name, values in (("probs_ratio", ratio), ("probs_ratio_clamped", clipped)):
        entries |= {name: _mean(values), f"{name}_min": Min(values.min()), f"{name}_max": Max(values.max())}
    return Stats(entries)

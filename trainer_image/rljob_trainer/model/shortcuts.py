"""Which of our shortcuts a model can take. Its configuration rules some out, and a trial checks the rest."""

import logging
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from rljob_trainer.model import attention
from rljob_trainer.model.head import Distribution
from rljob_trainer.model.network import Network, uncompiled
from rljob_trainer.runtime.world import World
from rljob_trainer.types import TrainingSample

log = logging.getLogger(__name__)
_TRIAL = ([5, 6, 7, 8, 9, 10], [5, 6, 11, 12, 13], [9] * 7)


def distribution_of(model: Any, sampling: Distribution) -> Distribution:
    """With the factor and the cap that the model's configuration puts on its logits."""
    config = model.config.get_text_config()
    scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
    return replace(sampling, scale=scale, cap=getattr(config, "final_logit_softcapping", None))


@torch.no_grad()
def choose_shortcuts(network: Network, world: World, longest: int) -> None:
    """Turns on the chunked head and prefix trees, each if it gives what the model's own forward pass does."""
    world.barrier()  # loading may take longer than a collective on GPUs will wait
    network.makes_own_logits = network.distribution is not None
    expected = _trial(network)
    if network.makes_own_logits:
        network.makes_own_logits = False
        if obstacle := _disagreement(network, world, expected):
            network.makes_own_logits = True
            log.info("This model makes all the logits of a micro-batch at once, and gets plain rows: %s.", obstacle)
            return
    if not (obstacle := _obstacle_to_trees(network, longest)):
        original = network.model.config._attn_implementation
        network.model.set_attn_implementation(attention.IMPLEMENTATION)
        network.takes_trees = True
        if not (obstacle := _disagreement(network, world, expected)):
            return
        network.model.set_attn_implementation(original)
        network.takes_trees = False
    log.info("This model gets plain rows instead of prefix trees: %s.", obstacle)


def _obstacle_to_trees(network: Network, longest: int) -> str | None:
    config = network.config
    kinds = set(getattr(config, "layer_types", None) or ())
    window = getattr(config, "sliding_window", None) if not kinds or "sliding_attention" in kinds else None
    if kinds - {"full_attention", "sliding_attention"} or not network.model._supports_attention_backend:
        return "not all of its layers are plain attention"
    if window and window < longest:
        return f"its window of {window} tokens is shorter than a sequence may be"
    if getattr(config, "attn_logit_softcapping", None):
        return "it caps its attention scores"
    return None


def _disagreement(network: Network, world: World, expected: Tensor) -> str | None:
    """Why a trial on some rank did not give `expected`."""
    tolerance = 1e-3 if network.dtype == torch.float32 else 0.25
    try:
        agrees = torch.allclose(_trial(network), expected, rtol=tolerance / 10, atol=tolerance)
        obstacle = None if agrees else "a trial gave other results"
    except Exception as error:
        obstacle = f"a trial failed with {error!r:.200}"
        if isinstance(network, FSDPModule):
            network.reset_iter_state()
    return next(filter(None, world.gather(obstacle)), None)


def _trial(network: Network) -> Tensor:
    """It asks how the model is put together, and not about kernels. So it compiles nothing, and has no nucleus."""
    sampling = network.distribution
    if sampling:
        samples = [TrainingSample.of_completion(ids[:-4], ids[-4:], [0.0] * 4, 0.0) for ids in _TRIAL]
    else:
        samples = [TrainingSample.to_score(ids) for ids in _TRIAL]
    batch = network.packer(budget=32).lay_out([samples])
    ends = batch.subtree_ends
    attend = None if ends is None else attention.BlockwiseTreeAttention.of(ends, network.device)
    network.distribution = sampling and replace(sampling, temperature=1.0, top_p=1.0)
    try:
        with uncompiled():
            values: Tensor = network(batch, attend).values
    finally:
        network.distribution = sampling
    if isinstance(network, FSDPModule):
        network.reshard()
    return values

"""Decides whether a model can use the chunked head and prefix trees.

The model's configuration rules some of these shortcuts out, and a probe checks the rest.
"""

import logging
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from rljob_api import InputError
from rljob_trainer.base.types import TrainingSample
from rljob_trainer.learner.model import attention, recurrence
from rljob_trainer.learner.model.architecture import (
    FULL_ATTENTION,
    SLIDING_ATTENTION,
    decoder_layers,
    decoder_of,
    layer_kinds,
    window_of,
)
from rljob_trainer.learner.model.head import Distribution
from rljob_trainer.learner.model.kernel_probe import Heads, NoKernel, working_tiles
from rljob_trainer.learner.model.network import Network, uncompiled
from rljob_trainer.learner.world import Collective, World
from rljob_trainer.model_files.pretrained import has_experts

log = logging.getLogger(__name__)
_PROBE_SEQUENCES = ([5, 6, 7, 8, 9, 10], [5, 6, 11, 12, 13], [9] * 7)


def distribution_of(model: Any, sampling: Distribution) -> Distribution:
    """Returns `sampling` with the factor and the cap that the model's configuration puts on its logits."""
    config = model.config.get_text_config()
    scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
    return replace(sampling, scale=scale, cap=getattr(config, "final_logit_softcapping", None))


def obstacle_to_trees(model: Any) -> str | None:
    """Returns why a model's layers cannot take prefix trees, as far as the model's outline shows."""
    layers = decoder_layers(model)
    kinds = set(layer_kinds(model.config.get_text_config(), len(layers))) - {FULL_ATTENTION, SLIDING_ATTENTION}
    if not decoder_of(model)._can_set_attn_implementation():
        return "its attention cannot be replaced"
    if kinds - recurrence.CALLS_OF_LAYER.keys() or (kinds and not recurrence.install(layers[0], kinds)):
        return f"it has layers of the kind {' and '.join(sorted(kinds))}"
    return None


@torch.no_grad()
def choose_shortcuts(network: Network, world: World, longest: int) -> Collective[None]:
    """Turns on the chunked head and prefix trees, each only if it matches the model's own forward pass."""
    # Loading may take longer than a collective on GPUs will wait, so the ranks first meet at a barrier.
    world.barrier()
    if obstacle := _turn_on_shortcuts(network, world, longest):
        if network.context:
            raise InputError(
                f"Context parallelism needs prefix trees, and this model cannot take them: {obstacle}. Set"
                " trainer.contextParallel to 1."
            )
        log.info("This model gets plain rows instead of prefix trees: %s.", obstacle)


def _turn_on_shortcuts(network: Network, world: World, longest: int) -> Collective[str | None]:
    """Turns on the shortcuts that work, and returns the reason if prefix trees are not among them."""
    obstacle = obstacle_to_trees(network.model)
    network.makes_own_logits = network.distribution is not None
    expected = _probe(network, longest)
    network.routers.keep_only_if_seen()
    if world.is_leader and has_experts(network.model.config) and not network.routers.layers:
        log.info("rljob cannot watch this model's routers, so it has no router replay and no router metrics.")
    if network.makes_own_logits:
        network.makes_own_logits = False
        if disagreement := _disagreement(network, world, expected, longest):
            network.makes_own_logits = True
            return f"it makes all the logits of a micro-batch at once, because {disagreement}"
    if obstacle:
        return obstacle
    decoder = decoder_of(network.model)
    original = decoder.config._attn_implementation
    decoder.set_attn_implementation(attention.IMPLEMENTATION)
    network.takes_trees = True
    layers: list[Heads] = []
    if obstacle := _disagreement(network, world, expected, longest, layers) or _choose_tiles(
        network, world, set(layers)
    ):
        decoder.set_attn_implementation(original)
        network.takes_trees = False
    return obstacle


def _choose_tiles(network: Network, world: World, layers: set[Heads]) -> Collective[str | None]:
    """Chooses the attention kernel's tile sizes. If some rank's GPU cannot run the kernel, returns the reason."""
    obstacle = None
    if network.device.type == "cuda" and layers:
        try:
            network.tiles = working_tiles(layers, network.dtype, network.device, backward=bool(network.masters))
        except NoKernel as error:
            obstacle = str(error)
    return next(filter(None, world.gather(obstacle)), None)


def _disagreement(
    network: Network, world: World, expected: Tensor, longest: int, layers: list[Heads] | None = None
) -> Collective[str | None]:
    """Runs a small fixed batch, and returns a reason if its values are not close to `expected` on every rank."""
    tolerance = 1e-3 if network.dtype == torch.float32 else 0.25
    try:
        agrees = torch.allclose(_probe(network, longest, layers), expected, rtol=tolerance / 10, atol=tolerance)
        obstacle = None if agrees else "a probe gave other results"
    except _Unseen as error:
        obstacle = str(error)
    except Exception as error:
        obstacle = f"a probe failed with {error!r:.200}"
        if isinstance(network, FSDPModule):
            network.reset_iter_state()
    return next(filter(None, world.gather(obstacle)), None)


def _probe(network: Network, longest: int, layers: list[Heads] | None = None) -> Collective[Tensor]:
    """Returns the network's values for a small fixed batch, and adds its attention shapes to `layers`.

    The probe tests how the model is put together, and not the kernels. It therefore compiles nothing, and applies
    neither temperature nor top-p.
    """
    sampling = network.distribution
    if sampling:
        samples = [TrainingSample.of_completion(ids[:-4], ids[-4:], [0.0] * 4, 0.0) for ids in _PROBE_SEQUENCES]
    else:
        samples = [TrainingSample.to_score(ids) for ids in _PROBE_SEQUENCES]
    batch = network.packer(budget=32).lay_out([samples])

    def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: attention.Scoring) -> Tensor:
        assert batch.subtree_ends is not None and layers is not None
        layers.append(Heads.of(query, key, value, scoring))
        kernel = attention.BlockwiseTreeAttention.of(batch.subtree_ends, network.device)
        return kernel(module, query, key, value, scoring)

    mixing = network.tree_mixing(batch, attend) if network.takes_trees else None
    network.distribution = sampling and replace(sampling, temperature=1.0, top_p=1.0, banned=())
    try:
        with uncompiled():
            values: Tensor = network(batch, mixing).values
    finally:
        network.distribution = sampling
    if isinstance(network, FSDPModule):
        network.reshard()
    if mixing and layers is not None:
        _check_calls(network, layers, mixing.recurrence, longest)
    return values


class _Unseen(Exception):
    """A layer did not tell rljob all that decides which tokens it sees."""


def _check_calls(network: Network, layers: list[Heads], recurrent: Any, longest: int) -> None:
    """Checks what the probe's values cannot show: its sequences are shorter than a window, and states may fade."""
    kinds = Counter(network.kinds)
    if len(layers) < kinds[FULL_ATTENTION] + kinds[SLIDING_ATTENTION]:
        raise _Unseen("not all of its layers use an attention that can be replaced")
    window = window_of(network.config, SLIDING_ATTENTION)
    windows = Counter(heads.window for heads in layers if heads.window)
    expected = Counter({window: kinds[SLIDING_ATTENTION]} if window else {})
    if windows != expected and (windows or (window or longest) < longest):
        raise _Unseen("its layers do not pass on the sliding windows that its configuration has")
    calls = [name for kind in network.kinds for name in recurrence.CALLS_OF_LAYER.get(kind, ())]
    if recurrent and recurrent.calls != calls:
        raise _Unseen("its recurrent layers are computed in a way that rljob cannot take over")

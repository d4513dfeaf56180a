"""Wraps a pretrained model as a function from a micro-batch to log-probabilities or scores."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rljob_api import InputError
from rljob_trainer.base.images import Image
from rljob_trainer.base.types import MicroBatch
from rljob_trainer.batching.branches import parents_in
from rljob_trainer.batching.packing import Packer, padded_outputs
from rljob_trainer.batching.tree import Tree
from rljob_trainer.learner.hardware import upload
from rljob_trainer.learner.model import attention
from rljob_trainer.learner.model.architecture import decoder_layers, decoder_of, layer_kinds, window_of
from rljob_trainer.learner.model.collectives import Collectives
from rljob_trainer.learner.model.context_parallel import Stretches
from rljob_trainer.learner.model.head import Distribution, keeps_logits, token_logprobs
from rljob_trainer.learner.model.master_weight import MasterWeight
from rljob_trainer.learner.model.peers import Peers
from rljob_trainer.learner.model.recurrence import CALLS_OF_LAYER, Recurrence, TreeRecurrence
from rljob_trainer.learner.model.routers import Routers, Routing
from rljob_trainer.learner.model.tiles import DEFAULT_TILES
from rljob_trainer.learner.model.tower import Tower, TreeImages
from rljob_trainer.learner.world import Collective

NEEDS_TREES = "Images need prefix trees, and this model cannot take them here. The log says why."
_UNCOMPILED = ContextVar("uncompiled", default=False)


class Prediction(NamedTuple):
    """Holds what a network computes for a micro-batch. Each tensor has one entry for each trained token."""

    values: Tensor  # The values are a policy's log-probabilities, or a reward model's scores.
    entropies: Tensor  # The entropies are those of a policy's distribution. A reward model gives 0.
    are_likeliest: Tensor  # A token is the likeliest if the policy gives no other token a higher probability.


class Mixing(NamedTuple):
    """Says which other tokens each token of a pass sees, in attention and in recurrent layers."""

    attend: attention.Attend
    recurrence: Recurrence | None = None  # Only a model with recurrent layers has a recurrence.


@dataclass
class Execution:
    """Says how the layers run. The settings may change between passes, and affect results only by rounding."""

    compile: bool = False
    recompute: bool = False

    @property
    def compiles_now(self) -> bool:
        return self.compile and not _UNCOMPILED.get()


@contextmanager
def uncompiled() -> Iterator[None]:
    """Runs this thread's passes without compilation. Use it for passes whose shapes differ from those of training."""
    token = _UNCOMPILED.set(True)
    try:
        yield
    finally:
        _UNCOMPILED.reset(token)


class Network(nn.Module):
    """Wraps a transformers model with rljob's own output head, which never holds all logits at once in float32.

    `load_network` makes a Network.
    """

    def __init__(self, model: Any, dtype: torch.dtype, device: torch.device, distribution: Distribution | None) -> None:
        """A policy's tokens are scored under `distribution`. For a reward model, `distribution` is None."""
        super().__init__()
        self.model = model
        self.dtype = dtype
        self.device = device
        self.distribution = distribution
        self.config = model.config.get_text_config()
        self.layers = decoder_layers(model)
        self.kinds = layer_kinds(self.config, len(self.layers))
        self.routers = Routers(self.layers, device)
        # `masters` maps each trained parameter's name in `model` to its master weight.
        self.masters: dict[str, MasterWeight] = {}
        # `unused_weights` are in the model's files but not in the model. They are saved with it again.
        self.unused_weights: dict[str, Tensor] = {}
        # `original_weights` are a frozen tower's weights as they were loaded. They are saved in their own precision.
        self.original_weights: dict[str, Tensor] = {}
        self.tower: Tower | None = None  # `tower` is set only if rljob can give images to this model.
        self.execution = Execution()
        self.collectives = Collectives()
        self.context: Peers | None = None  # Under context parallelism, these ranks share each micro-batch.
        self.takes_trees = False
        self.tiles = DEFAULT_TILES  # On a GPU, `tiles` gives the attention kernel's tile sizes.
        # `makes_own_logits` is true if the model changes its logits in a way that a Distribution cannot describe.
        self.makes_own_logits = False
        model.get_input_embeddings().register_forward_hook(self._enter_layers)

    @property
    def is_recurrent(self) -> bool:
        return any(kind in CALLS_OF_LAYER for kind in self.kinds)

    def packer(self, budget: int, data_ranks: int = 1) -> Packer:
        block = math.lcm(attention.block_size(self.device), self.context.size if self.context else 1)
        return Packer(budget, self.takes_trees, block, data_ranks)

    def tree_attention(self, subtree_ends: NDArray[np.int32], images: TreeImages | None = None) -> attention.Attend:
        windows = dict.fromkeys([None, *(window_of(self.config, kind) for kind in self.kinds)])
        reach = images.reach if images else None
        return attention.tree_attention(subtree_ends, self.device, self.tiles, windows, reach)

    def images_of(self, tree: Tree | MicroBatch, images: Sequence[Image]) -> TreeImages | None:
        """Lays out the images that a tree's token ids name, or returns None if there are no images."""
        if not images:
            return None
        if not self.tower or tree.subtree_ends is None:
            raise InputError(NEEDS_TREES)
        return self.tower.lay_out(tree.token_ids.ravel(), tree.positions.ravel(), tree.subtree_ends, images)

    def tree_mixing(
        self, batch: MicroBatch, attend: attention.Attend | None = None, images: TreeImages | None = None
    ) -> Mixing:
        """Returns the mixing for this rank's nodes of a prefix tree. `attend` replaces the attention's kernel."""
        assert batch.subtree_ends is not None
        stretches = self._stretches(batch)
        attend = stretches.attention(attend or self.tree_attention(batch.subtree_ends, images))
        if not self.is_recurrent:
            return Mixing(attend)
        return Mixing(attend, TreeRecurrence(parents_in(batch.subtree_ends, batch.used_nodes), stretches, self.device))

    def precision(self) -> torch.autocast:
        """Returns the autocast context for the model.

        The weights are already in the right precision, so autocast serves only the float32 tensors that a model makes
        itself.
        """
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def tensor(self, array: NDArray[Any]) -> Tensor:
        return upload(array, self.device)

    def forward(
        self, batch: MicroBatch, mixing: Mixing | None = None, *, replay: bool = False
    ) -> Collective[Prediction]:
        """Returns the prediction for the whole micro-batch, also if this rank computes only a stretch of its nodes.

        With `replay`, tokens go through the experts that sampled them, where their samples say which those were.
        """
        stretches = self._stretches(batch)
        self._begin_routing(batch, stretches.own, replay)
        images = self.images_of(batch, [image for sample in batch.samples for image in sample.images])
        is_own = stretches.is_own(batch.output_nodes)
        nodes = self.tensor(padded_outputs(batch.output_nodes[is_own] - stretches.own.start))
        targets = self.tensor(padded_outputs(batch.output_targets[is_own]))
        if self.distribution is None:
            values = self._scores(self._states_of(batch, mixing, images).index_select(0, nodes))
            predicted = values, torch.zeros_like(values), torch.zeros_like(values, dtype=torch.bool)
        elif self.makes_own_logits:
            plain = replace(self.distribution, scale=1.0, cap=None)
            predicted = plain.pick(self._own_logits(batch, nodes), targets)
        else:
            states = self._states_of(batch, mixing, images).index_select(0, nodes).to(self.dtype)
            head = self.model.get_output_embeddings()
            predicted = token_logprobs(
                states,
                head.weight,
                head.bias,
                targets,
                self.distribution,
                compile=self.execution.compiles_now,
                keep_logits=keeps_logits(self.device.type, recompute=self.execution.recompute),
            )
        if stretches.peers:
            columns = stretches.gather(torch.stack(predicted, 1)[: is_own.sum()], batch.output_nodes)
            predicted = columns[:, 0], columns[:, 1], columns[:, 2].bool()
        outputs = self.tensor(batch.token_outputs)
        return Prediction(*(each.index_select(0, outputs) for each in predicted))

    def states(
        self,
        token_ids: NDArray[np.int64],
        positions: NDArray[np.int64],
        mixing: Mixing,
        images: TreeImages | None = None,
        own: range | None = None,
    ) -> Collective[Tensor]:
        """Returns hidden states of shape [rows, tokens, width], using rljob's attention. Call it inside `precision`.

        With `own`, only that stretch of the tokens is computed.
        """
        own = own or range(token_ids.shape[1])
        ids, places = (
            self.tensor(each[..., own.start : own.stop])
            for each in (token_ids, images.positions if images else positions)
        )
        options: dict[str, Any] = {"attend": mixing.attend} | (
            {"seq_idx": mixing.recurrence} if mixing.recurrence else {}
        )
        if self.tower and (images or self.tower.is_trained):
            options["inputs_embeds"] = self.tower.embed(
                self.model.get_input_embeddings()(ids.clamp(min=0)), images, own
            )
        else:
            options["input_ids"] = ids
        output = decoder_of(self.model)(position_ids=places, use_cache=False, **options)
        return output.last_hidden_state  # type: ignore[no-any-return]

    def _stretches(self, batch: MicroBatch) -> Stretches:
        """Divides a micro-batch's nodes among the ranks. Plain rows are never divided."""
        return Stretches(batch.token_ids.size, None if batch.subtree_ends is None else self.context)

    def _begin_routing(self, batch: MicroBatch, own: range, replay: bool) -> None:
        if self.routers.layers:
            routes = batch.routes(own) if replay else None
            counted = self.tensor(batch.samples_by_node()[own.start : own.stop])
            self.routers.routing = Routing(counted, None if routes is None else self.tensor(routes))

    def _states_of(self, batch: MicroBatch, mixing: Mixing | None, images: TreeImages | None) -> Collective[Tensor]:
        """Returns the hidden states of this rank's nodes, as [nodes, width]."""
        with self.precision():
            if batch.subtree_ends is None:
                output = decoder_of(self.model)(input_ids=self.tensor(batch.token_ids), use_cache=False)
                states: Tensor = output.last_hidden_state
            else:
                mixing = mixing or self.tree_mixing(batch, images=images)
                states = self.states(batch.token_ids, batch.positions, mixing, images, self._stretches(batch).own)
        return states.flatten(0, 1)

    def _scores(self, states: Tensor) -> Tensor:
        """Returns a reward model's scores in float32, because bfloat16 would round close scores to a tie."""
        head = self.model.score
        bias = None if head.bias is None else head.bias.float()
        return nn.functional.linear(states.float(), head.weight.float(), bias)[:, 0]

    def _own_logits(self, batch: MicroBatch, nodes: Tensor) -> Collective[Tensor]:
        """Returns the logits from the model's own forward pass, computed only at `nodes`."""
        head = self.model.get_output_embeddings()
        with self.precision(), head.register_forward_pre_hook(lambda _, inputs: inputs[0].flatten(0, 1)[None, nodes]):
            return self.model(input_ids=self.tensor(batch.token_ids), use_cache=False).logits[0]  # type: ignore[no-any-return]

    def _enter_layers(self, module: nn.Module, inputs: Any, embeddings: Tensor) -> Tensor:
        """Makes the first layer's input like that of the other layers, so that one compiled graph serves all layers."""
        states = embeddings.to(self.dtype)
        return states.requires_grad_() if self.execution.compiles_now and torch.is_grad_enabled() else states

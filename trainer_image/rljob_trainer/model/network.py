"""A pretrained model as a function from routes to log-probabilities or scores."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from rljob_api import InputError
from rljob_trainer.chat import Chat, loading
from rljob_trainer.model import attention, lora
from rljob_trainer.model.hardware import compute_dtype, use_fastest_linear
from rljob_trainer.model.logits import token_logprobs
from rljob_trainer.model.packing import Tree, build_tree, inputs_of
from rljob_trainer.types import Route
from rljob_trainer.world import World

log = logging.getLogger(__name__)


class Network(nn.Module):
    def __init__(self, model: Any, dtype: torch.dtype, device: torch.device, *, scorer: bool) -> None:
        super().__init__()
        self.model, self.dtype, self.device, self.scorer = model, dtype, device, scorer
        self.config = model.config.get_text_config()
        self.takes_trees = False
        self.last_work = 0, 0  # how many tokens went through the layers, and how many through the output head

    def precision(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def forward(self, routes: Sequence[Route], temperature: float = 1, top_p: float = 1) -> Tensor:
        """A scorer gives one score a route; a policy the log-probabilities of all scored tokens, flat."""
        inputs = [inputs_of(route) for route in routes]
        if self.takes_trees:
            tree = build_tree(inputs)
            nodes = tree.nodes
        else:  # padded on the right, where a causal model never looks
            width = max(map(len, inputs))
            rows = self.tensor([ids + [0] * (width - len(ids)) for ids in inputs])
            nodes = [list(range(at * width, at * width + len(ids))) for at, ids in enumerate(inputs)]
        read = [node for route, own in zip(routes, nodes, strict=True) for node in own[-(route.scored or 1) :]]
        self.last_work = len(tree.tokens) if self.takes_trees else rows.numel(), 0 if self.scorer else len(set(read))
        with self.precision():
            if self.takes_trees:
                states, head = self.tree_states(tree), self.model.get_output_embeddings()
            elif self.scorer:
                states = self.model.base_model(input_ids=rows, use_cache=False).last_hidden_state.flatten(0, 1)
            else:
                states, head, read = self._own_logits(rows, read), nn.Identity(), list(range(len(read)))
            if not self.scorer:
                targets = [token for route in routes for token in route.ids[-route.scored :]]
                return token_logprobs(head, states, read, targets, self.config.vocab_size, temperature, top_p)
        # In float32: bfloat16 would round near scores to a tie.
        score = self.model.score
        bias = None if score.bias is None else score.bias.float()
        return nn.functional.linear(states[self.tensor(read)].float(), score.weight.float(), bias)[:, 0]

    def tree_states(self, tree: Tree, attend: attention.Attend | None = None) -> Tensor:
        return self.states([tree.tokens], [tree.positions], attend or attention.tree_attention(tree, self.device))[0]

    def states(self, tokens: list[list[int]], positions: list[list[int]], attend: attention.Attend) -> Tensor:
        output = self.model.base_model(
            input_ids=self.tensor(tokens), position_ids=self.tensor(positions), use_cache=False, attend=attend
        )
        return output.last_hidden_state  # type: ignore[no-any-return]

    def tensor(self, values: Any, dtype: torch.dtype = torch.long) -> Tensor:
        return torch.tensor(values, dtype=dtype).to(self.device, non_blocking=True)

    def _own_logits(self, rows: Tensor, read: list[int]) -> Tensor:
        """Through the model's own forward, which may scale or cap logits, but only for the places read."""
        head, index = self.model.get_output_embeddings(), self.tensor(read)
        with head.register_forward_pre_hook(lambda _, inputs: inputs[0].flatten(0, 1)[None, index]):
            return self.model(input_ids=rows, use_cache=False).logits[0]  # type: ignore[no-any-return]


def load_network(
    chat: Chat, world: World, *, scorer: bool, trained: bool, recompute: bool = False, longest: int | None = None
) -> Network:
    """`longest` bounds the length of a route, where that is known."""
    source = chat.model
    dtype = compute_dtype(source.dtype, world.device)
    with loading(source) as options:  # in the file's own precision, which needs no copy
        kind = AutoModelForSequenceClassification if scorer else AutoModelForCausalLM
        model = kind.from_pretrained(source.name, **options, **({"num_labels": 1} if scorer else {}))
    if scorer and not isinstance(getattr(model, "score", None), nn.Linear):
        raise InputError(f"{source.name} is not a decoder with a linear head named score, as a reward model must be.")
    model.requires_grad_(trained)
    if trained and source.lora:
        lora.attach(model, source.lora, scorer=scorer)
    model.eval()  # for good: under dropout the trainer would not score what the engine sampled
    network = Network(model, dtype, world.device, scorer=scorer)
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    layers = list(max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()), default=[]))
    for layer in layers if recompute else []:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    use_fastest_linear(model, dtype, world.device)
    _place(network, layers, world)
    _try_trees(network, world, longest or chat.max_length)
    return network


def _place(network: Network, layers: list[nn.Module], world: World) -> None:
    """Casts and shards a layer at a time, so that no rank ever holds the whole model in float32."""
    if world.size > 1:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = init_device_mesh(world.device.type, (world.size,))
        policy = MixedPrecisionPolicy(network.dtype, torch.float32, cast_forward_inputs=False)
    for module in [*layers, network]:
        for parameter in module.parameters():
            if type(parameter) is nn.Parameter:  # and so not sharded yet
                parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else network.dtype)
        if world.size > 1:
            fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
    if world.size == 1:
        network.to(world.device)


@torch.no_grad()
def _try_trees(network: Network, world: World, longest: int) -> None:
    """Turns prefix trees on if nothing in the configuration speaks against them, and a trial agrees."""
    config, model = network.config, network.model
    kinds = set(getattr(config, "layer_types", None) or ())
    window = getattr(config, "sliding_window", None) if not kinds or "sliding_attention" in kinds else None
    if kinds - {"full_attention", "sliding_attention"} or not model._supports_attention_backend:
        obstacle = "not all of its layers are plain attention"
    elif window and window < longest:
        obstacle = f"its window of {window} tokens is shorter than a sequence may be"
    elif getattr(config, "attn_logit_softcapping", None) or getattr(config, "final_logit_softcapping", None):
        obstacle = "it caps its logits"
    else:
        trial = [Route(ids, 0 if network.scorer else 4) for ids in ([5, 6, 7, 8, 9, 10], [5, 6, 11, 12, 13], [9] * 7)]
        expected, original = network(trial), model.config._attn_implementation
        model.set_attn_implementation(attention.IMPLEMENTATION)
        network.takes_trees, obstacle = True, "a trial gave other results"
        try:
            tolerance = 1e-3 if network.dtype == torch.float32 else 0.25
            fits = torch.allclose(network(trial), expected, rtol=tolerance / 10, atol=tolerance)
        except Exception as error:
            fits, obstacle = False, f"a trial failed with {error!r:.200}"
        if all(world.gather(fits)):
            return
        model.set_attn_implementation(original)
        network.takes_trees = False
    log.info("This model gets plain rows instead of prefix trees: %s.", obstacle)

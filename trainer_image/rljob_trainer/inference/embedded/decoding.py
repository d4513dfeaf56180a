"""Samples completions from a Network. Sequences that are equal so far share a row, and finished rows are dropped."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from rljob_api import InputError
from rljob_trainer.base.types import Completion, Routes
from rljob_trainer.batching.branches import parents_in
from rljob_trainer.batching.packing import round_up
from rljob_trainer.batching.tree import build_tree
from rljob_trainer.inference.embedded.cache import KvCache, PromptStates, StepStates
from rljob_trainer.inference.engine import Request, Stops
from rljob_trainer.learner.model.attention import block_size
from rljob_trainer.learner.model.context_parallel import Stretches
from rljob_trainer.learner.model.head import Distribution
from rljob_trainer.learner.model.network import NEEDS_TREES, Mixing, Network
from rljob_trainer.learner.model.recurrence import TreeRecurrence
from rljob_trainer.learner.model.routers import Routing
from rljob_trainer.learner.model.tower import TreeImages

# Each entry holds the index and the completions of a request that the latest token has finished.
Finished = list[tuple[int, list[Completion]]]


class DecodeState:
    """Holds the growing completions of a batch of requests, which may differ only in prompt and seed."""

    def __init__(self, requests: Sequence[Request], stops: Stops, of_model: Distribution) -> None:
        """Sets up decoding.

        `of_model` holds the model's logit scale and cap, which the logits given to `extend` still lack.
        """
        self._requests = requests
        self._settings = requests[0]
        self._stops = stops
        temperature = self._settings.temperature or 1
        self._distribution = replace(of_model, temperature=temperature, top_p=self._settings.top_p, banned=stops.banned)
        count = self._settings.count
        # Each sequence has its own random numbers, so its tokens do not depend on the rest of the batch.
        generators = (torch.Generator().manual_seed(request.seed) for request in requests)
        self._noise = torch.cat(
            [torch.rand(count, self._settings.max_tokens, generator=generator) for generator in generators]
        )
        self.ids: list[list[int]] = [[] for _ in self._noise]
        self._logprobs: list[list[float]] = [[] for _ in self._noise]
        self._routes: list[list[Routes]] = [[] for _ in self._noise]
        self._unfinished = [count] * len(requests)
        # Each unfinished sequence maps to its row of the batch.
        self.row_of = {sequence: sequence // count for sequence in range(len(self.ids))}

    def add_routes(self, by_row: Sequence[Routes] | Routes) -> None:
        """Notes the routes of the tokens that each row has just put through the model."""
        for sequence, row in self.row_of.items():
            self._routes[sequence].append(by_row[row])

    def extend(self, logits: Tensor) -> Finished:
        settings = self._settings
        active = list(self.row_of)
        rows = torch.tensor(list(self.row_of.values()), device=logits.device)
        logprobs = self._distribution.logprobs(logits)
        if settings.temperature:
            cumulative = logprobs.exp().nan_to_num_(1.0).cumsum_(-1)[rows]
            noise = 1 - self._noise[active, len(self.ids[active[0]])].to(logits.device)
            tokens = torch.searchsorted(cumulative, noise[:, None] * cumulative[:, -1:])[:, 0]
        else:
            tokens = logprobs.argmax(-1)[rows]
        finished = []
        for sequence, token, logprob in zip(active, tokens.tolist(), logprobs[rows, tokens].tolist(), strict=True):
            self.ids[sequence].append(token)
            self._logprobs[sequence].append(logprob)
            if self._stops.end(self.ids[sequence]) or len(self.ids[sequence]) == settings.max_tokens:
                del self.row_of[sequence]
                request = sequence // settings.count
                self._unfinished[request] -= 1
                if not self._unfinished[request]:
                    own = range(request * settings.count, (request + 1) * settings.count)
                    finished.append((request, [self._completion(index) for index in own]))
        return finished

    def _completion(self, sequence: int) -> Completion:
        start = self._requests[sequence // self._settings.count].routes_from
        routes = (
            np.concatenate(self._routes[sequence])[start:] if self._routes[sequence] and start is not None else None
        )
        return Completion(self.ids[sequence], self._logprobs[sequence], not self._stops.end(self.ids[sequence]), routes)


def assign_slots(parents: list[int]) -> list[int]:
    """Assigns the slots 0 to n - 1 to n rows. A row keeps its parent's slot where it can, which saves a copy."""
    heirs = {parent: at for at, parent in enumerate(parents) if parent < len(parents)}
    free = (slot for slot in range(len(parents)) if slot not in heirs)
    return [parent if heirs.get(parent) == at else next(free) for at, parent in enumerate(parents)]


def decode(network: Network, requests: Sequence[Request], stops: Stops) -> Iterator[Finished]:
    """Yields the finished requests after every token. The caller must enter no_grad and the network's precision."""
    assert network.distribution

    def tensor(values: Sequence[Any]) -> Tensor:
        return network.tensor(np.array(values))

    def run(
        token_ids: Sequence[Any], positions: Sequence[Any], mixing: Mixing, images: TreeImages | None = None
    ) -> tuple[Tensor, Routes | None]:
        routers = network.routers
        routers.routing = Routing()
        states = network.states(np.array(token_ids), np.array(positions), mixing, images)
        keeps_routes = routers.layers and any(request.routes_from is not None for request in requests)
        return states, routers.routes().cpu().numpy() if keeps_routes else None

    state = DecodeState(requests, stops, network.distribution)
    head = network.model.get_output_embeddings()
    tree = build_tree([np.array(request.prompt, np.int32) for request in requests])
    used = len(tree)
    block = block_size(network.device)
    tree = tree.padded(max(round_up(len(tree), block), 2 * block))
    lengths = [len(path) for path in tree.paths]
    width = max(lengths)
    cache = KvCache(len(state.ids), width + requests[0].max_tokens)
    nodes = tensor([np.pad(path, (width - len(path), 0)) for path in tree.paths])
    images = network.images_of(tree, [image for request in requests for image in request.images])
    # A completion's positions go on from its prompt's last, which an image may have put before the prompt's length.
    starts = [(images.positions if images else tree.positions)[..., path[-1]].max() + 1 for path in tree.paths]
    filling = cache.filling(network.tree_attention(tree.subtree_ends, images), nodes)
    recurrent: PromptStates | StepStates | None = None
    if network.is_recurrent:
        last = np.array([path[-1] for path in tree.paths])
        whole = TreeRecurrence(parents_in(tree.subtree_ends, used), Stretches(len(tree)), network.device, last)
        recurrent = PromptStates(whole, last)
    states, routes = run([tree.token_ids], [tree.positions], Mixing(filling, recurrent), images)
    states = states[0, nodes[:, -1]]
    if routes is not None:
        state.add_routes([routes[path] for path in tree.paths])
    for written in range(requests[0].max_tokens):
        yield state.extend(head(states))
        branch_of = {sequence: (row, state.ids[sequence][-1]) for sequence, row in state.row_of.items()}
        branches = list(dict.fromkeys(branch_of.values()))
        if not branches:
            return
        slot_of = dict(zip(branches, assign_slots([parent for parent, _ in branches]), strict=True))
        state.row_of = {sequence: slot_of[branch] for sequence, branch in branch_of.items()}
        branches.sort(key=slot_of.__getitem__)
        if moves := [(parent, slot) for slot, (parent, _) in enumerate(branches) if parent != slot]:
            sources, targets = tensor(moves).T
            cache.copy(sources, targets, width + written)
        lengths = [lengths[parent] for parent, _ in branches]
        starts = [starts[parent] for parent, _ in branches]
        mask = torch.arange(width + written + 1, device=network.device) >= width - tensor(lengths)[:, None]
        tokens = [[token] for _, token in branches]
        positions = [[start + written] for start in starts]
        recurrent = recurrent and StepStates(recurrent.states, tensor([parent for parent, _ in branches]))
        states, routes = run(tokens, positions, Mixing(cache.stepping(mask), recurrent))
        states = states[:, 0]
        if routes is not None:
            state.add_routes(routes[:, None])


def decode_plainly(network: Network, requests: Sequence[Request], stops: Stops) -> Iterator[Finished]:
    """Decodes with transformers, one prompt at a time, for a model that cannot take prefix trees.

    rljob still draws the tokens.
    """
    if any(request.images for request in requests):
        raise InputError(NEEDS_TREES)
    # Without a blank generation config, the model's own top_k and penalties would apply.
    network.model.generation_config = GenerationConfig()
    network.routers.routing = None
    for at, request in enumerate(requests):
        state = DecodeState([request], stops, Distribution())
        finished = Finished()

        def draw(_: Tensor, logits: Tensor, state: DecodeState = state, finished: Any = finished) -> Tensor:
            if state.row_of:
                state.row_of = {sequence: sequence for sequence in state.row_of}
                finished += state.extend(logits)
            drawn = network.tensor(np.array([ids[-1:] for ids in state.ids]))
            return torch.full_like(logits, -torch.inf).scatter(1, drawn, 0)

        prompts = network.tensor(np.array([request.prompt] * request.count))
        config = GenerationConfig(
            max_new_tokens=request.max_tokens, eos_token_id=list(stops.ids) or None, pad_token_id=0
        )
        network.model.generate(prompts, config, [draw], attention_mask=torch.ones_like(prompts))
        yield [(at, finished[0][1])]

"""Reads a network's weights as those of the plain model, a bucket at a time, so that no rank holds them all."""

import re
from collections.abc import Iterable
from itertools import groupby, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import WeightRenaming, revert_weight_conversion

from rljob_trainer.learner.model import lora
from rljob_trainer.learner.model.experts import experts_in, projections_of
from rljob_trainer.learner.model.network import Network
from rljob_trainer.learner.model.rounding import in_precision
from rljob_trainer.learner.model.shards import rows_of, whole
from rljob_trainer.learner.world import Collective

BUCKET_BYTES = 2**30
_EXPERT_NUMBER = re.compile(r"(?<=experts\.)\d+(?=\.)")


class Weights:
    """Gives a live view of a network's weights. Each read returns the weights as they are at that moment.

    A tensor that is read is whole, on the device and in the precision of the arithmetic, and has any adapter added in.
    The tensor may share memory with the network. A tied weight appears only once.

    A stack of experts may be read in parts, which are named NAME@START:STOP/EXPERTS.
    """

    def __init__(self, network: Network) -> None:
        self.model = network.model
        self.dtype = network.dtype
        self.unused = network.unused_weights
        self._originals = network.original_weights
        self._adapted = {f"{name}.weight": layer for name, layer in lora.adapted_layers(self.model).items()}
        self._adapted_stacks = {
            f"{name}.{projection}": (experts, projection)
            for name, experts in lora.adapted_experts(self.model).items()
            for projection in projections_of(experts)
        }
        self._state = _plain_state(self.model)
        experts = experts_in(self.model)
        self._stacks = {name for name in self._state if name.rpartition(".")[0] in experts}
        self._renamings = [
            conversion.reverse_transform()
            for conversion in reversed(getattr(self.model, "_weight_conversions", None) or [])
            if isinstance(conversion, WeightRenaming)
        ]
        first_names: dict[int, str] = {}
        # `tied` maps a weight's stored name to the stored name of the output head that shares the weight.
        self.tied: dict[str, str] = {}
        for name, tensor in self._state.items():
            if (first := first_names.setdefault(id(tensor), name)) != name:
                self.tied[self._stored_name(first)] = self._stored_name(name)
        self._names = list(first_names.values())
        modules = {module: name for name, module in self.model.named_modules()}
        self._layer_prefixes = [f"{modules[layer]}." for layer in network.layers]

    @property
    def adapter_config(self) -> Any:
        return getattr(self.model, "peft_config", {}).get(lora.ADAPTER)

    @property
    def model_bytes(self) -> int:
        return sum(self._state[name].numel() * self._state[name].itemsize for name in self._names)

    @property
    def adapter_bytes(self) -> int:
        return sum(each.numel() * each.itemsize for each in self.model.parameters() if each.requires_grad)

    def buckets(self, at_least: int = 1) -> list[list[str]]:
        """Returns the names of the weights and of the stacks' parts, in buckets to read one at a time."""
        return [bucket for names in self.groups(at_least) for bucket in self.buckets_of(names)]

    def buckets_of(self, group: list[str]) -> list[list[str]]:
        """Splits a group by expert, if it is larger than a bucket or if its stacks are sharded over several ranks."""
        stacks = {name: self._state[name] for name in group if name in self._stacks}
        least = 2 if any(isinstance(stack, DTensor) for stack in stacks.values()) else 1
        size = sum(stack.numel() * stack.itemsize for stack in stacks.values())
        count = min([max(least, -(-size // BUCKET_BYTES)), *map(len, stacks.values())])
        if count == 1:
            return [group]
        buckets = [[name for name in group if name not in stacks], *([] for _ in range(count - 1))]
        for name, stack in stacks.items():
            cuts = pairwise(len(stack) * at // count for at in range(count + 1))
            for bucket, (start, stop) in zip(buckets, cuts, strict=True):
                bucket.append(f"{name}@{start}:{stop}/{len(stack)}")
        return buckets

    def groups(self, at_least: int = 1) -> list[list[str]]:
        """Splits the weights' names into groups of about BUCKET_BYTES, without splitting a layer.

        The groups are smaller if that is needed to make `at_least` of them.
        """
        parts = [list(names) for _, names in groupby(self._names, self._part_of)]
        sizes = [sum(self._state[name].numel() for name in part) * self.dtype.itemsize for part in parts]
        limit = min(BUCKET_BYTES, sum(sizes) // at_least)
        groups: list[list[str]] = []
        room = 0
        for part, size in zip(parts, sizes, strict=True):
            if size > room:
                groups.append([])
                room = limit
            groups[-1] += part
            room -= size
        return groups

    @torch.no_grad()
    def read(self, names: list[str]) -> Collective[dict[str, Tensor]]:
        """Returns the named weights. The names are those in transformers' plain model."""
        return {name: self._merged(name) for name in names}

    def read_to_save(self, names: list[str]) -> Collective[dict[str, Tensor]]:
        """Returns the named weights as `read` does, except that a frozen tower keeps the bits it was loaded with."""
        computed = self.read([name for name in names if name not in self._originals])
        return {name: computed[name] if name in computed else self._originals[name] for name in names}

    def as_stored(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Converts tensors from `read` to the names and shapes of the model's own files, which vLLM knows."""
        by_part: dict[str, dict[str, Tensor]] = {}
        for label, tensor in tensors.items():
            name, _, part = label.partition("@")
            by_part.setdefault(part, {})[name] = tensor
        return {
            _name_of_part(name, part): tensor.contiguous()
            for part, own in by_part.items()
            for name, tensor in revert_weight_conversion(self.model, own).items()
        }

    @torch.no_grad()
    def read_adapter(self) -> Collective[dict[str, Tensor]]:
        """Returns the adapter's tensors as peft stores them, with the module names of the model's own files.

        The names matter, because vLLM silently skips a tensor for which it finds no module.
        """
        tensors = lora.read_adapter(self.model)
        return {f"base_model.model.{self._stored_name(name)}": tensor for name, tensor in tensors.items()}

    def _merged(self, label: str) -> Collective[Tensor]:
        name, _, part = label.partition("@")
        stored = self._state[name]
        weight = rows_of(stored, _rows_in(part)) if part else whole(stored)
        if name in self._adapted:
            return in_precision(name, lora.delta_of(self._adapted[name]).add_(weight), self.dtype)
        if name in self._adapted_stacks:
            rows = _rows_in(part) if part else range(len(stored))
            delta = lora.delta_of_experts(*self._adapted_stacks[name], rows)
            return in_precision(name, delta.add_(weight), self.dtype, [rows.start])
        return weight

    def _part_of(self, name: str) -> str:
        """Returns the layer or module that a weight belongs to.

        A layer must stay in one group, because a stored tensor may be made from several weights of that layer.
        """
        return next((prefix for prefix in self._layer_prefixes if name.startswith(prefix)), name.rpartition(".")[0])

    def _stored_name(self, name: str) -> str:
        for renaming in self._renamings:
            name, _ = renaming.rename_source_key(name)
        return name


def joined(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """Returns the tensors by name, with the parts of each stack put together. The parts must come in order."""
    parts: dict[str, list[Tensor]] = {}
    for label, tensor in tensors:
        parts.setdefault(label.partition("@")[0], []).append(tensor)
    return {name: torch.cat(parts.pop(name)) if parts[name][1:] else parts[name][0] for name in list(parts)}


def _rows_in(part: str) -> range:
    start, stop, _ = map(int, re.split("[:/]", part))
    return range(start, stop)


def _name_of_part(stored_name: str, part: str) -> str:
    """Names a tensor that was converted from a part of a stack. Some models store a tensor for each expert."""
    if not part:
        return stored_name
    name, is_one_expert = _EXPERT_NUMBER.subn(lambda number: str(_rows_in(part)[int(number[0])]), stored_name)
    return name if is_one_expert else f"{name}@{part}"


def _plain_state(model: nn.Module) -> dict[str, Tensor]:
    """Returns the state dict that the model would have without adapters, in the model's own order."""
    adapted = lora.adapted_layers(model)
    owners = {f"{name}.{key}": name for name, layer in adapted.items() for key in layer.state_dict()}
    state: dict[str, Tensor] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if owner := owners.get(name):
            state |= adapted[owner].get_base_layer().state_dict(prefix=f"{owner}.", keep_vars=True)
        elif not name.rpartition(".")[2].startswith("lora_"):
            state[name] = tensor
    return state

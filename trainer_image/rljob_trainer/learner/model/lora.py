"""Attaches low-rank adapters (LoRA) to a model, and reads them back. peft adapts the linear layers."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from rljob_api import InputError
from rljob_api.inputs import ALL_LINEAR, EXPERTS, Lora, Pretrained
from rljob_trainer.learner.model.architecture import decoder_of
from rljob_trainer.learner.model.experts import adapter_of, add_adapters, experts_in, is_adapted, projections_of
from rljob_trainer.learner.model.shards import rows_of, whole
from rljob_trainer.learner.world import Collective
from rljob_trainer.model_files.pretrained import has_towers

if TYPE_CHECKING:
    from peft.tuners.lora import LoraLayer

ADAPTER = "default"


def attach(model: Any, config: Lora, base: Pretrained, *, reward_model: bool) -> None:
    """Adds adapters to `model`. The saved adapter names `base`, so that its folder is enough to load it."""
    from peft import LoraConfig, inject_adapter_in_model
    from transformers.pytorch_utils import Conv1D

    inside = set(decoder_of(model).modules())
    modules = {name: module for name, module in model.named_modules() if module in inside}
    linear = {name: layer for name, layer in modules.items() if isinstance(layer, nn.Linear | Conv1D)}
    for name in [name for name in linear if _is_named(name, ["router"]) and type(linear[name]) is not nn.Linear]:
        # Llama 4's router is a linear layer that returns a tuple, and an adapter can only add to a tensor.
        del linear[name]
    stacks = {name: experts for name, experts in experts_in(model).items() if name in modules}
    targets, adapts_experts = _targets(config, list(linear), bool(stacks))
    if stacks or has_towers(model.config):
        # peft takes a bare up_proj to mean the stacks of experts and a vision tower's layers as well. With full names,
        # peft also refuses to load the adapter onto the language model alone, where it would find none of its weights.
        targets = [name for name in linear if _is_named(name, targets)]
    transposed = any(isinstance(layer, Conv1D) for layer in linear.values())
    adapter = LoraConfig(r=config.rank, lora_alpha=config.alpha, target_modules=targets, fan_in_fan_out=transposed)
    adapter.base_model_name_or_path = base.name
    adapter.revision = base.revision
    if not reward_model:  # A reward model's adapter lacks the head, so it must not load as if it were whole.
        adapter.auto_mapping = {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}
    if targets:
        inject_adapter_in_model(adapter, model)
        adapter.target_modules = set(targets)  # peft has shortened the names.
        if others := adapted_layers(model).keys() - linear.keys():
            raise InputError(f"model.lora.targets: peft has also adapted {min(others)}, which is no linear layer.")
    else:
        model.requires_grad_(False)
        model.peft_config = {ADAPTER: adapter}
    if adapts_experts:
        for experts in stacks.values():
            add_adapters(experts, config.rank, config.alpha / config.rank)
        adapter.target_parameters = [f"{name}.{each}" for name in stacks for each in projections_of(stacks[name])]
    # peft gave the adapters the precision of the model's file, but their initial values are meant for float32.
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    for module in adapted_layers(model).values():
        module.cast_input_dtype_enabled = False  # Autocast already casts the input, and makes no float32 copy of it.
        # Only plain linear layers qualify, since a subclass may do more than a matrix product.
        if type(module.get_base_layer()) in (nn.Linear, Conv1D):
            module.forward = MethodType(_adapted_product, module)
    if reward_model:
        model.score.requires_grad_(True)


def _targets(config: Lora, linear: list[str], has_experts: bool) -> tuple[list[str], bool]:
    """Returns the names of the linear layers to adapt, and whether to adapt the stacks of experts."""
    known = sorted({name.rpartition(".")[2] for name in linear})
    groups = [ALL_LINEAR, EXPERTS] if has_experts else [ALL_LINEAR]
    targets = config.targets or groups
    named = [target for target in targets if target not in groups]
    if "lm_head" in named:
        raise InputError("model.lora.targets: the output head, lm_head, cannot have an adapter.")
    if unknown := [target for target in named if not any(_is_named(name, [target]) for name in linear)]:
        choices = ", ".join([*known, *groups])
        raise InputError(f"model.lora.targets: no linear layer is named {unknown[0]}. There are {choices}.")
    return known if ALL_LINEAR in targets else named, EXPERTS in targets and has_experts


def _is_named(module: str, targets: list[str]) -> bool:
    return any(f".{module}".endswith(f".{target}") for target in targets)


def _adapted_product(layer: "LoraLayer", inputs: Tensor) -> Tensor:
    """Runs an adapted layer, adding the adapter's output inside the base layer's product, before any rounding.

    peft adds the adapter's output afterwards. In bfloat16 a small change is then rounded away, and no pass sees what
    was learned.
    """
    base = layer.get_base_layer()
    rows = inputs.reshape(-1, inputs.shape[-1])
    change = layer.lora_B[ADAPTER](layer.lora_A[ADAPTER](rows) * layer.scaling[ADAPTER])
    outputs = torch.addmm(change, rows, base.weight if layer.fan_in_fan_out else base.weight.T)
    outputs = outputs.view(*inputs.shape[:-1], outputs.shape[-1])
    return outputs if base.bias is None else outputs + base.bias


@contextmanager
def switched_off(model: nn.Module) -> Iterator[None]:
    """Switches the adapters off, so that the starting model can be the KL reference without a second copy of it."""
    layers = adapted_layers(model).values()
    scales = {experts: experts.lora_scale for experts in adapted_experts(model).values()}
    for experts in scales:
        experts.lora_scale = 0.0
    for layer in layers:
        layer.set_scale(ADAPTER, 0)  # disable_adapters would also freeze the weights, which forces another compilation.
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale(ADAPTER, 1)
        for experts, scale in scales.items():
            experts.lora_scale = scale


def adapted_layers(model: nn.Module) -> dict[str, "LoraLayer"]:
    """Returns the layers that have an adapter, by name. peft is slow to import, so a plain model skips it."""
    if not hasattr(model, "peft_config"):
        return {}
    from peft.tuners.lora import LoraLayer

    return {name: module for name, module in model.named_modules() if isinstance(module, LoraLayer)}


def adapted_experts(model: nn.Module) -> dict[str, Any]:
    """Returns the modules of experts that have adapters, by name."""
    return {name: experts for name, experts in experts_in(model).items() if is_adapted(experts)}


def delta_of_experts(experts: Any, projection: str, rows: range) -> Collective[Tensor]:
    """Returns what the adapters add to some experts of a stack, in float32."""
    down, up = (rows_of(matrices, rows).float() for matrices in adapter_of(experts, projection))
    delta: Tensor = (up * experts.lora_scale) @ down
    return delta.mT.contiguous() if experts.is_transposed else delta


def delta_of(layer: "LoraLayer") -> Collective[Tensor]:
    """Returns what the adapter adds to the layer's weight, whole and in float32."""
    down, up = (whole(matrices[ADAPTER].weight).float() for matrices in (layer.lora_A, layer.lora_B))
    delta: Tensor = (up * layer.scaling[ADAPTER]) @ down
    return delta.T.contiguous() if layer.fan_in_fan_out else delta


def read_adapter(model: nn.Module) -> Collective[dict[str, Tensor]]:
    """Returns the adapters' whole tensors, with the names and the shapes that peft stores them in."""
    matrices = (entry for entry in model.named_parameters() if f".{ADAPTER}." in entry[0] and ".lora_" in entry[0])
    tensors = {name.replace(f".{ADAPTER}.", "."): whole(matrix) for name, matrix in matrices}
    for name, experts in adapted_experts(model).items():
        # peft wraps the module once for each stack, so the first stack's adapter is one level further in.
        for prefix, projection in zip((f"{name}.base_layer", name), projections_of(experts), strict=True):
            down, up = map(whole, adapter_of(experts, projection))
            tensors[f"{prefix}.lora_A.weight"] = down.flatten(0, 1)
            tensors[f"{prefix}.lora_B.weight"] = up.permute(1, 2, 0).flatten(1).contiguous()
    return tensors

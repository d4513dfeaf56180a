"""Low-rank adapters, through peft."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rljob_api import InputError
from rljob_api.inputs import Lora


def attach(model: Any, config: Lora, *, reward_model: bool) -> None:
    from peft import LoraConfig, inject_adapter_in_model
    from torch.nn import Linear
    from transformers.pytorch_utils import Conv1D

    linear = {name: layer for name, layer in model.base_model.named_modules() if isinstance(layer, Linear | Conv1D)}
    known = sorted({name.rpartition(".")[2] for name in linear})
    if unknown := [
        target for target in config.targets or [] if not any(f".{n}".endswith(f".{target}") for n in linear)
    ]:
        raise InputError(f"model.lora.targets: no linear layer is named {unknown[0]}. There are {', '.join(known)}.")
    transposed = any(isinstance(layer, Conv1D) for layer in linear.values())
    adapter = LoraConfig(
        r=config.rank, lora_alpha=config.alpha, target_modules=config.targets or known, fan_in_fan_out=transposed
    )
    inject_adapter_in_model(adapter, model)
    # peft gave them the precision of the model's file, and its first values are meant for float32.
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    for module in _adapted(model):
        module.cast_input_dtype_enabled = False  # autocast sees to that, without a copy of the input in float32
    if reward_model:
        model.score.requires_grad_(True)


@contextmanager
def switched_off(model: Any) -> Iterator[None]:
    """The model as it was at the start, which saves loading a second one as the KL reference."""
    scales = [module.scaling for module in _adapted(model)]
    saved = [dict(scale) for scale in scales]
    for scale in scales:
        scale.update(dict.fromkeys(scale, 0.0))
    try:
        yield
    finally:
        for scale, before in zip(scales, saved, strict=True):
            scale.update(before)


def _adapted(model: Any) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "lora_A")]

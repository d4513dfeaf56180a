"""What this machine is fast at."""

import ctypes
import platform
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

ALLOCATOR_OPTIONS = [(-4, 0), (-1, 2**31 - 1), (-8, 1)]  # glibc's M_MMAP_MAX, M_TRIM_THRESHOLD and M_ARENA_MAX


def compute_dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        if device.type == "cuda":
            fast = torch.cuda.is_bf16_supported(including_emulation=False)
        else:  # without instructions for it, bfloat16 is several times slower than float32
            fast = any(torch.cpu.get_capabilities().get(flag) for flag in ("avx512_bf16", "amx_bf16"))
        name = "bfloat16" if fast else "float32"
    return torch.bfloat16 if name == "bfloat16" else torch.float32


def reuse_freed_memory() -> None:
    """By default glibc hands each large tensor back to the kernel, and the next one faults in every page again."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in ALLOCATOR_OPTIONS:
            ctypes.CDLL(None).mallopt(option, value)


def use_fastest_linear(model: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """torch sends float32 products to MKL, which is slower than oneDNN on AMD processors with AVX-512."""
    cpu = torch.cpu.get_capabilities()
    if device.type == "cpu" and dtype == torch.float32 and cpu.get("avx512_f") and "AMD" in cpu.get("cpu_name", ""):
        for module in model.modules():
            if type(module) is nn.Linear:
                module.forward = partial(_linear, module)  # type: ignore[method-assign]


def onednn_product(inputs: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")  # type: ignore[no-any-return]


class OneDnnProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(inputs if weight.requires_grad else None, weight)
        return onednn_product(inputs, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        inputs, weight = context.saved_tensors
        # oneDNN would first copy the transposed gradient, which costs more than it then saves.
        of_weight = None if inputs is None else gradient.flatten(0, -2).T @ inputs.flatten(0, -2)
        return onednn_product(gradient, weight.T), of_weight


def _linear(module: nn.Linear, inputs: Tensor) -> Tensor:
    output: Tensor = (OneDnnProduct.apply if torch.is_grad_enabled() else onednn_product)(inputs, module.weight)
    return output if module.bias is None else output + module.bias

"""What this machine is fast at."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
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
                module.forward = OneDnnLinear(module)  # type: ignore[method-assign,assignment]


@contextmanager
def packed_weights(model: nn.Module, rows: int) -> Iterator[None]:
    """oneDNN lays a weight out anew for every product. While none changes, a copy in its layout spares that."""
    linears = [each.forward for each in model.modules() if isinstance(each.forward, OneDnnLinear)]
    try:
        for linear in linears:
            linear.packed = torch.ops.mkldnn._reorder_linear_weight(linear.module.weight, rows)
        yield
    finally:
        for linear in linears:
            linear.packed = None


def onednn_product(inputs: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, None, "none", [], "")  # type: ignore[no-any-return]


class OneDnnProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(inputs if weight.requires_grad else None, weight)
        return onednn_product(inputs, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        inputs, weight = context.saved_tensors
        of_inputs = onednn_product(gradient, weight.T)
        if inputs is None:
            return of_inputs, None
        # Not by oneDNN: it would first copy the transposed gradient, which costs more than it then saves.
        factors = gradient.flatten(0, -2).T, inputs.flatten(0, -2)
        if weight.grad is None:
            return of_inputs, torch.mm(*factors)
        weight.grad.addmm_(*factors)  # spares a tensor of the weight's size, and a pass to add it
        return of_inputs, None


@dataclass
class OneDnnLinear:
    module: nn.Linear
    packed: Tensor | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        weight, bias = self.module.weight, self.module.bias
        if torch.is_grad_enabled():
            output: Tensor = OneDnnProduct.apply(inputs, weight)  # type: ignore[no-untyped-call]
        else:
            output = onednn_product(inputs, weight if self.packed is None else self.packed)
        return output if bias is None else output + bias

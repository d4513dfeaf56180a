"""The plan's peak memory against a count of every tensor, for real shapes. It needs no GPU, and next to no memory.

The tensors are fake: they have sizes and no values. Layers are not compiled, and the allocator's slack is left out.
"""

import argparse
import json
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.tensor import DTensor
from torch.nn.functional import scaled_dot_product_attention
from torch.testing._internal.distributed.fake_pg import FakeStore

from rljob_api.inputs import Lora, Pretrained
from rljob_trainer.model import attention, head
from rljob_trainer.model.loading import empty_parameters, model_outline, replace_parameters
from rljob_trainer.model.memory import Footprint
from rljob_trainer.model.network import Network
from rljob_trainer.model.parallelize import Layout, parallelize
from rljob_trainer.model.plan import GIB
from rljob_trainer.model.size import ModelSize
from rljob_trainer.runtime.world import World
from rljob_trainer.selftest.synthetic import config_of
from rljob_trainer.types import TrainingSample
from tools.sizing import CONFIGS


@dataclass(frozen=True)
class Case:
    model: str
    tokens: int
    lora: bool = False
    recompute: bool = False
    shards: int = 1
    top_p: float = 1.0


CASES = [
    Case("0.5b", 16384),
    Case("1.5b", 2048),
    Case("1.5b", 8192),
    Case("1.5b", 8192, top_p=0.9),
    Case("1.5b", 8192, recompute=True),
    Case("1.5b", 32768, recompute=True),
    Case("1.5b", 4096, lora=True),
    Case("7b", 8192, lora=True),
    Case("7b", 65536, lora=True, recompute=True),
    Case("Qwen3-8B", 4096, shards=8),
    Case("Qwen3-8B", 65536, recompute=True, shards=8),
    Case("Llama-3.1-70B", 16384, lora=True, recompute=True, shards=8),
]


class Tracker(MemTracker):
    """Without its figures for each module, whose cost grows with the square of the layers."""

    def _ignore(self, *_: Any, **__: Any) -> None:
        pass

    _pre_fw_hook = _post_fw_hook = _pre_bw_hook = _post_bw_hook = _ignore


def fused_attention(module: Any, query: Any, key: Any, value: Any, scale: float | None) -> Any:
    """It keeps what FlexAttention keeps, and has a backward pass on a CPU."""
    return scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)


def planned_and_counted(config: Any, case: Case) -> tuple[int, int]:
    """Bytes, in the second micro-batch of a step that is not the first."""
    with ExitStack() as exits:
        folder = exits.enter_context(tempfile.TemporaryDirectory())
        config.save_pretrained(folder)
        model = model_outline(
            Pretrained(name=folder, lora=Lora() if case.lora else None), reward_model=False, trained=True
        )
        size = ModelSize.of(model)
        if case.shards > 1:
            dist.init_process_group("fake", rank=0, world_size=case.shards, store=FakeStore())
            exits.callback(dist.destroy_process_group)
        layout = Layout.of(World(size=case.shards), case.shards)
        exits.enter_context(patch.dict(head.CHUNK_VALUES, cpu=head.CHUNK_VALUES["cuda"]))
        exits.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        counted = _count(_fake_network(model, layout, case), case.tokens)
    planned = Footprint(size, 2, case.shards, top_p=case.top_p).peak_bytes(case.tokens, recompute=case.recompute)
    return planned, counted + 8 * size.trained // case.shards  # and AdamW's two moments


def _fake_network(model: Any, layout: Layout, case: Case) -> Network:
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))
    model.set_attn_implementation(attention.IMPLEMENTATION)
    network = Network(model, torch.bfloat16, torch.device("cpu"), head.Distribution(top_p=case.top_p))
    network.takes_trees = True
    empty_parameters(network)
    replace_parameters(network, {name: torch.empty(p.shape, dtype=p.dtype) for name, p in network.named_parameters()})
    parallelize(network, layout, compile=False, recompute=case.recompute)
    return network


def _count(network: Network, tokens: int) -> int:
    examples = [[TrainingSample.of_completion([at], [5] * 512, [0.0] * 512, 1.0)] for at in range(tokens // 512)]
    batch = network.packer(tokens).lay_out(examples)
    network(batch, fused_attention).values.sum().backward()
    tracker = Tracker()
    held = [tensor for p in network.parameters() for tensor in (p, p.grad) if tensor is not None]
    tracker.track_external(*(tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in held))
    with tracker:
        network(batch, fused_attention).values.sum().backward()
    return int(tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"])


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for case in CASES:
        planned, counted = planned_and_counted(CONFIGS.get(case.model) or config_of(case.model), case)
        figures = {"planned_gib": planned / GIB, "counted_gib": counted / GIB, "ratio": planned / counted}
        print(json.dumps(vars(case) | {name: round(value, 2) for name, value in figures.items()}), flush=True)


if __name__ == "__main__":
    main()

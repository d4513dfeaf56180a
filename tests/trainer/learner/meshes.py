"""Runs updates of tiny models on each of several meshes. As a program, this module is one of four ranks."""

import json
import os
import sys
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import count, product
from pathlib import Path

import torch

from rljob_api import Loss
from rljob_api.inputs import Lora
from rljob_trainer.learner.mesh import Mesh, ParallelDims
from rljob_trainer.learner.model.shard_writer import ShardWriter
from rljob_trainer.learner.model.shards import local, shard_of
from rljob_trainer.learner.model.weights import Weights
from rljob_trainer.learner.world import join
from rljob_trainer.selftest.train_step import accumulate
from tests.trainer.learner.gradients import gradient_of, learner_for, samples, save
from tools.architectures import ARCHITECTURES

RANKS = 4
MESHES = {
    "all four axes": ParallelDims(RANKS, shards=2, context=2, experts=2),
    "sharded experts": ParallelDims(RANKS, shards=4, context=4, experts=2),
    "shards": ParallelDims(RANKS, shards=4),
    "one expert a rank": ParallelDims(RANKS, shards=4, experts=4),
    "replicas": ParallelDims(RANKS),
}
# Every model runs on these meshes, which between them use every axis. The other meshes get only the richest model.
MAIN_MESHES = ("all four axes", "sharded experts")
RICHEST = "qwen3_5_moe"
SHAPES = [each.shape for each in ARCHITECTURES if each.meshes]
SYNCED_MESHES = (*MAIN_MESHES, "shards")
SYNCED_SHAPES = ("qwen3_moe", "gpt_oss")  # Qwen3's files have a tensor for each expert, and gpt-oss's have stacks.
# Four query heads can be split over four ranks, which then each need a copy of the one key head.
FOUR_HEADS = {"num_attention_heads": 4}
FOUR_RECURRENT_HEADS = FOUR_HEADS | {"linear_num_value_heads": 4}
BUDGET = 48  # An update has three micro-batches, and one sample is larger than the budget.
LONGEST = 70
# In each variant, a mixture of experts trains with other settings.
VARIANTS = {
    "balanced": {"balance": 0.5},
    "lora": {"source": {"lora": Lora(rank=2)}, "recompute": True},
    "bfloat16": {"source": {"dtype": "bfloat16"}},
    "entropy": {"bonus": 0.5},
}
# Each failure names the rank that runs out of memory, the place in its last layer, and which call there fails.
FAILURES = [(1, "forward", 1), (2, "backward", 1), (3, "forward", 2), (0, "backward", 2)]


@contextmanager
def out_of_memory(network, where, nth):
    """Raises an out-of-memory error in the last layer's nth pass, between the exchanges of heads and of experts."""
    calls = count(1)

    def fail(*_):
        if next(calls) == nth:
            raise torch.OutOfMemoryError("CUDA out of memory")

    def watch(module, inputs, output):
        fail() if where == "forward" else output.register_hook(fail)

    with network.layers[-1].post_attention_layernorm.register_forward_hook(watch):
        yield


def update(folder, world=None, mesh=None, budget=4096, failure=None, bonus=0, **options):
    """Returns the gradient and the metrics of one update, and the learner after that update."""
    learner = learner_for(folder, world, budget, mesh=mesh, **options)
    learner.network.distribution = replace(learner.network.distribution, trains_entropy=bonus > 0)
    for name, master in learner.network.masters.items():
        if "lora_B" in name:  # While these matrices are 0, the other half of each adapter has no gradient.
            values = torch.randn(master.parameter.shape, generator=torch.Generator().manual_seed(0)) / 20
            master.write(shard_of(values, master.parameter))
    with out_of_memory(learner.network, *failure) if failure else nullcontext():
        stats = accumulate(learner, samples(LONGEST), Loss(entropy_coefficient=bonus))
    gradient, metrics = gradient_of(learner), learner.apply(stats, 1, 1).summary()
    return gradient, {name: value for name, value in metrics.items() if not name.startswith("computed_")}, learner


def cases():
    """Yields the mesh, the shape, the variant and the failure of each update that the ranks run."""
    for mesh in MESHES:
        yield mesh, RICHEST, None, FAILURES[0]
    yield from ((MAIN_MESHES[0], RICHEST, None, failure) for failure in FAILURES[1:])
    for mesh in MAIN_MESHES:
        yield from ((mesh, shape, None, None) for shape in SHAPES)
        yield from ((mesh, RICHEST, variant, None) for variant in VARIANTS)


def updates_of_a_rank(folders, output, world):
    meshes = {name: Mesh.of(world, dims) for name, dims in MESHES.items()}
    results = {}
    for name, shape, variant, failure in cases():
        own = failure[1:] if failure and failure[0] == world.rank else None
        *result, learner = update(folders[shape], world, meshes[name], BUDGET, own, **VARIANTS.get(variant, {}))
        results[name, shape, variant, failure] = result
        assert learner.network.takes_trees
        assert not failure or learner.network.execution.recompute, "no rank may miss that one ran out of memory"
        if variant:
            save(learner, folders[shape], output / name / variant)
    for name, shape in product(SYNCED_MESHES, SYNCED_SHAPES):
        network = learner_for(folders[shape], world, mesh=meshes[name]).network
        stack = network.layers[0].mlp.experts.down_proj
        assert local(stack).numel() * MESHES[name].shards == stack.numel()
        writer = ShardWriter(world, world.publish_group, backlog=1)
        writer.write_buckets(Weights(network), output / name / shape)
        writer.finish(output).result()
    return results


if __name__ == "__main__":
    folders, output, leader, rank = sys.argv[1:]
    world = join(int(rank), RANKS, RANKS, 0, leader, "127.0.0.1")
    results = updates_of_a_rank(json.loads(folders), Path(output), world)
    if world.is_leader:
        torch.save(results, Path(output, "results"))
    world.barrier()
    os._exit(0)

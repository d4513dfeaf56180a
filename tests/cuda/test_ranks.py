"""Tests two ranks over ProcessGroupNCCL. No call blocks on the null GPU, so the ranks' call logs are compared."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rljob_trainer.base.processes import LOOPBACK_ONLY, free_port
from rljob_trainer.learner.memory_plan.plan import NCCL_BYTES
from rljob_trainer.learner.mesh import Mesh, ParallelDims
from rljob_trainer.learner.world import join
from tests.cuda.steps import GIB, h100_with, readme_workload, train
from tools.null_gpu.counters import Counts
from tools.programs import ROOT


def run_rank(model, leader, rank):
    """Runs two train steps as one rank. In the second step, rank 1 has too little memory for its micro-batches."""
    world = join(rank, 2, 2, 2, leader, "127.0.0.1")
    Mesh.of(world, ParallelDims(2, shards=2))
    facts = {"calls_before_any_pass": Counts.now().collectives}
    workload = readme_workload(model)
    spec = workload.spec(world, compile="never")
    models = workload.load(spec, world)
    samples = workload.samples(spec, 1)[:160]
    facts["first"] = train(models.learner, samples)["micro_batch_tokens"]
    torch.cuda.empty_cache()
    hog = torch.empty((torch.cuda.mem_get_info()[0] - 9 * GIB) * rank, dtype=torch.uint8, device=world.device)
    torch.cuda.reset_peak_memory_stats()
    outside_torch = torch.cuda.mem_get_info()[1] - torch.cuda.mem_get_info()[0] - torch.cuda.memory_reserved()
    facts["second"] = train(models.learner, samples)["micro_batch_tokens"]
    facts["least_free"] = torch.cuda.mem_get_info()[1] - outside_torch - torch.cuda.max_memory_reserved()
    facts["failed_allocations"] = torch.cuda.memory_stats()["num_ooms"]
    del hog
    world.barrier()
    return facts | {"shards": models.plan.dims.shards}


@pytest.mark.long
@pytest.mark.null_gpu(h100_with(gib=40), 2)
def test_two_ranks_issue_the_same_collectives_also_when_one_runs_out_of_memory(hollow, tmp_path):
    command = [sys.executable, "-m", "tests.cuda.test_ranks", hollow("1.5b"), f"127.0.0.1:{free_port()}"]
    logs = [tmp_path / f"nccl-{rank}" for rank in (0, 1)]
    ranks = [
        subprocess.Popen(
            [*command, str(rank)],
            cwd=ROOT,
            env=os.environ | LOOPBACK_ONLY | {"NULL_NCCL_LOG": str(log)},
            stdout=subprocess.PIPE,
        )
        for rank, log in enumerate(logs)
    ]
    try:
        roomy, squeezed = (json.loads(rank.communicate(timeout=600)[0]) for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    calls = logs[0].read_text().splitlines()
    assert calls == logs[1].read_text().splitlines()
    assert roomy["shards"] == 2
    assert sum(call.startswith("reduce_scatter") for call in calls) > 100
    assert roomy["failed_allocations"] == 0 < squeezed["failed_allocations"]
    assert roomy["second"] == squeezed["second"] < squeezed["first"]

    # NCCL allocates outside torch's cache. It must do so at the start, and later find memory that the cache has left
    # free.
    assert [call.split()[0] for call in calls[: roomy["calls_before_any_pass"]]] == ["init", "all_reduce"]
    assert squeezed["least_free"] >= NCCL_BYTES


if __name__ == "__main__":
    print(json.dumps(run_rank(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))), flush=True)
    os._exit(0)  # Tearing down a process group can hang forever.

import copy

import pytest
import torch

from benchmarks.memory import Case, planned_and_counted
from rljob_trainer.learner.gpu import release_cached_memory
from rljob_trainer.learner.model import compilation
from rljob_trainer.learner.model.head import Distribution
from rljob_trainer.learner.model.shard_writer import ShardWriter
from rljob_trainer.learner.model.weights import Weights
from rljob_trainer.learner.setup import load_models
from tests.cuda.steps import GIB, ONE_GPU, h100_with, readme_workload, train
from tools.null_gpu.counters import Counts
from tools.sizing import CONFIGS

MOST_WAITS = 25  # A step may wait for the device this often, however many micro-batches it has.


@pytest.mark.null_gpu("h100")
def test_the_readmes_step_compiles_once_seldom_waits_and_stays_within_its_plan(hollow):
    workload = readme_workload(hollow("1.5b"))
    spec = workload.spec(ONE_GPU)
    models = workload.load(spec, ONE_GPU)
    learner = models.learner
    assert learner.network.takes_trees
    assert not models.plan.activation_checkpointing
    assert train(learner, workload.samples(spec, 1))["compilations"] == 3

    waits = set()
    for count in (512, 48, 8, 1):  # The steps range from many full micro-batches down to one with a few hundred tokens.
        before = Counts.now()
        figures = train(learner, workload.samples(spec, 2)[:count])
        waits.add((Counts.now() - before).waits)
        assert (figures["compilations"], figures["micro_batch_tokens"]) == (3, models.plan.micro_batch_tokens)
        assert torch.cuda.max_memory_reserved() <= models.plan.peak_bytes
    assert torch.cuda.max_memory_reserved() > 0.7 * models.plan.peak_bytes
    assert len(waits) == 1 and waits.pop() <= MOST_WAITS
    assert compilation.graph_breaks() == 0

    # The step computes only the matrix products that the mathematics needs, so the head's logits are not computed
    # twice.
    (rank_batch,) = learner.packer.pack([[sample] for sample in workload.samples(spec, 2)[:24]])
    (batch,) = rank_batch.micro_batches
    before = Counts.now()
    train(learner, batch.samples)
    needed = learner.meter._size.flops(batch.token_ids.size, len(batch.output_nodes), 0, backward=True)
    assert (Counts.now() - before).flops == pytest.approx(needed, rel=0.005)


@pytest.mark.long
@pytest.mark.null_gpu("h100")
def test_an_entropy_bonus_compiles_and_stays_within_the_plan(hollow):
    workload = readme_workload(hollow("1.5b"))
    spec = workload.spec(ONE_GPU)
    models = load_models(spec, ONE_GPU, workload.longest, Distribution(trains_entropy=True))
    for step in (1, 2):
        figures = train(models.learner, workload.samples(spec, step)[:128], entropy_coefficient=0.01)
    assert (figures["compilations"], compilation.graph_breaks()) == (3, 0)
    assert torch.cuda.max_memory_reserved() <= models.plan.peak_bytes


@pytest.mark.null_gpu("h100")
def test_the_plan_is_near_the_allocators_count_for_uncompiled_layers():
    """The models have four layers, so the memory outside the layers weighs more than it does in a whole model."""
    for case in (
        Case("Qwen2.5-1.5B", 8192),
        Case("Qwen2.5-1.5B", 8192, lora=True),
        Case("Qwen3-8B", 16384, recompute=True, shards=8),
    ):
        config = copy.deepcopy(CONFIGS[case.model])
        config.num_hidden_layers, config.layer_types = 4, config.layer_types[:4]
        planned, counted = planned_and_counted(config, case)
        assert 0.98 * counted < planned < 1.15 * counted, case


@pytest.mark.null_gpu(h100_with(gib=40))
def test_the_resting_trainer_holds_no_more_than_the_plan_says(hollow):
    """The plan promises a colocated vLLM all the memory that the resting trainer does not hold."""
    workload = readme_workload(hollow("1.5b"))
    spec = workload.spec(ONE_GPU, compile="never")
    spec = spec.replace(generation=spec.generation.replace(colocate=True))
    models = workload.load(spec, ONE_GPU)
    for step in (1, 2):
        train(models.learner, workload.samples(spec, step)[:128])
        assert not torch.cuda.memory_stats()["num_ooms"]
        release_cached_memory()
        assert torch.cuda.memory_reserved() < torch.cuda.memory_allocated() + 0.6 * GIB
        assert torch.cuda.mem_get_info()[0] > models.plan.engine_bytes + 3 * GIB


@pytest.mark.null_gpu("h100")
def test_the_trainer_does_not_wait_for_the_copies_that_send_its_weights_to_files(hollow, tmp_path):
    workload = readme_workload(hollow("tiny"))
    network = workload.load(workload.spec(ONE_GPU), ONE_GPU).learner.network
    writer = ShardWriter(ONE_GPU, None, backlog=2)
    before = Counts.now()
    writer.write_buckets(Weights(network), tmp_path / "weights")
    writer.finish(tmp_path).result()
    assert (tmp_path / "weights/model-00001.safetensors").exists()
    assert (Counts.now() - before).waits == 1  # The only wait is for the one file, on the writer's thread.

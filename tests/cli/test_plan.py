import copy
import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.memory import Case, planned_and_counted
from rljob_api import InputError
from rljob_api.manifest import parse_job, read_documents
from rljob_cli.machine import on_gpus
from rljob_operator.decide.merge import merge
from rljob_trainer.model.plan import GIB, Hardware
from rljob_trainer.model.planning import planner_for
from rljob_trainer.model.size import ModelSize
from tools.sizing import CONFIGS

README = {
    "data": {"train": {"uri": "s3://my-bucket/train.jsonl"}},
    "grpo": {},
    "rewards": [{"math": {}}],
}


@pytest.fixture
def job_for(tmp_path):
    """The README's job. Its model's folder holds a configuration and nothing else."""

    def make(name="Qwen2.5-1.5B", **changes):
        CONFIGS[name].save_pretrained(tmp_path / name)
        spec = merge(README | {"model": {"name": str(tmp_path / name)}}, changes)
        spec = {key: value for key, value in spec.items() if value is not None}
        return {"apiVersion": "rljob.dev/v1alpha1", "kind": "RLJob", "metadata": {"name": "gsm8k"}, "spec": spec}

    return make


@pytest.fixture
def plan(runner):
    def run(job, gib):
        done = runner.command("plan", runner.write(job), "--gpu-memory", gib, "--json")
        report = json.loads(done.out)
        assert done.status == (0 if report["fits"] else 2)
        return report

    return run


def test_the_readmes_job_fits_40_gib_as_it_is_and_24_gib_with_lora(plan, job_for):
    full, adapted = plan(job_for(), 40), plan(job_for(model={"lora": {}}), 24)
    assert full["fits"] and adapted["fits"]
    assert (full["activationCheckpointing"], adapted["activationCheckpointing"]) == (True, False)
    assert 30 < full["peakGiB"] < 40
    assert full["checkpointGiB"] == pytest.approx(14 * 1.5437e9 / GIB, rel=1e-3)


def test_an_unset_micro_batch_is_the_most_that_fits_and_recomputation_is_only_for_need(plan, job_for):
    chosen = plan(job_for(), 80)
    more = plan(job_for(trainer={"microBatchTokens": chosen["microBatchTokens"] + 1024}), 80)
    assert (chosen["activationCheckpointing"], more["activationCheckpointing"]) == (False, True)
    assert plan(job_for(trainer={"activationCheckpointing": True}), 80)["activationCheckpointing"]


def test_a_job_that_cannot_fit_is_told_of_changes_that_do(plan, job_for):
    refused = plan(job_for(), 24)
    assert not refused["fits"]
    assert refused["advice"][0].startswith("Set model.lora")
    assert refused["advice"][1] == "Train on 2 such GPUs: trainer.replicas 1 and trainer.gpus 2."
    assert plan(job_for(trainer={"gpus": 2}), 24)["fits"]


def test_a_server_or_a_volume_that_is_too_small_is_named(plan, job_for):
    report = plan(job_for("Llama-3.1-70B", trainer={"replicas": 8, "gpus": 8}), 80)
    assert not report["fits"]
    assert "Set generation.gpus to 2." in report["advice"][0]
    assert "Raise storage.size from 200Gi" in report["advice"][-1]


@pytest.mark.parametrize(
    ("model", "gpus", "shards"), [("Qwen3-8B", 8, 8), ("Llama-3.1-70B", 8, 64), ("Qwen2.5-1.5B", 1, 1)]
)
def test_a_model_is_sharded_within_a_pod_where_that_fits(plan, job_for, model, gpus, shards):
    assert plan(job_for(model, trainer={"replicas": 8, "gpus": gpus}), 80)["shards"] == shards


@pytest.mark.parametrize(
    "changes",
    [
        {"grpo": {"loss": {"klCoefficient": 0.1}}},
        {"generation": {"engine": "transformers"}, "grpo": {"maxStaleness": 1}},
        {"rewards": [{"model": {"fromJob": "other"}}]},
    ],
    ids=["a reference", "the engine's copy", "a reward model"],
)
def test_a_second_model_on_the_gpu_counts(plan, job_for, changes):
    fixed = {"trainer": {"microBatchTokens": 2048}}
    assert plan(job_for(**fixed, **changes), 80)["peakGiB"] > plan(job_for(**fixed), 80)["peakGiB"] + 2.8


def test_a_reward_model_is_planned_too(plan, job_for):
    report = plan(job_for(grpo=None, rewards=None, rewardModel={}), 80)
    assert report["fits"]
    assert report["microBatchTokens"] >= 2 * 2048


@pytest.mark.parametrize("kind", ["gemma4_text", "gemma3n_text", "qwen3_moe", "mamba", "gpt2"])
def test_a_model_whose_layers_differ_or_lack_attention_is_planned(plan, job_for, tmp_path, kind):
    AutoConfig.for_model(kind).save_pretrained(tmp_path / kind)
    report = plan(job_for(model={"name": str(tmp_path / kind)}, trainer={"gpus": 8}), 80)
    assert report["fits"]
    assert report["peakGiB"] > report["checkpointGiB"] / 8


def test_a_colocated_vllm_gets_what_the_resting_trainer_leaves(job_for):
    spec = parse_job(job_for(generation={"colocate": True})).spec
    chosen = planner_for(spec, 1536, Hardware(80 * GIB, "cuda", 2, 1, 1)).plan()
    parameters = 1.5437e9
    assert 70 * GIB < chosen.engine_bytes + 12 * parameters < 76 * GIB
    assert chosen.cache_bytes + 2 * parameters < chosen.engine_bytes
    assert chosen.host_bytes > 10 * GIB + 2 * parameters - 1e6


def test_a_trainer_pod_requests_what_the_plan_says(runner, plan, job_for):
    job = job_for(trainer={"gpus": 4})
    report = plan(job, 80)
    (runner.folder / "objects").write_text(runner.command("render", runner.write(job)).out)
    trainer = next(each for each in read_documents(runner.folder / "objects") if each["kind"] == "Job")
    requests = trainer["spec"]["template"]["spec"]["containers"][0]["resources"]["requests"]
    assert requests == {"cpu": str(report["cpus"]), "memory": f"{report['hostMemoryGiB']}Gi"}


@pytest.mark.parametrize(
    ("flags", "words"), [(["--gpu-memory", "0"], "--gpu-memory"), (["--gpu-memory", "nan"], "GiB")]
)
def test_a_bad_size_of_gpu_is_refused(runner, job_for, flags, words):
    done = runner.command("plan", runner.write(job_for()), *flags)
    assert (done.status, words in done.err) == (2, True)


def test_the_plan_reads_as_text(runner, job_for):
    assert runner.command("plan", runner.write(job_for()), "--gpu-memory", 40).out.startswith(
        "gsm8k fits GPUs of 40 GiB."
    )


@pytest.mark.parametrize(
    "case",
    [
        Case("Qwen2.5-1.5B", 8192),
        Case("Qwen2.5-1.5B", 8192, lora=True),
        Case("Qwen3-8B", 16384, recompute=True, shards=8),
    ],
    ids=["full", "lora", "sharded and recomputed"],
)
def test_the_plan_is_near_a_count_of_every_tensor(case):
    """On four layers, where what is outside them weighs more than in the whole model."""
    config = copy.deepcopy(CONFIGS[case.model])
    config.num_hidden_layers, config.layer_types = 4, config.layer_types[:4]
    planned, counted = planned_and_counted(config, case)
    assert 0.98 * counted < planned < 1.15 * counted


def test_the_arithmetic_of_a_step_is_what_torch_counts(model_of):
    from torch.utils.flop_counter import FlopCounterMode

    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model_of("qwen3")), attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 50, dtype=torch.long)).logits.sum().backward()
    ours = ModelSize.of(model).flops(tokens=50, outputs=50, attended_pairs=50 * 50, backward=True)
    assert ours == pytest.approx(counter.get_total_flops(), rel=0.01)


@pytest.mark.parametrize(("available", "colocated"), [(0, False), (1, True), (2, False)])
def test_rljob_run_colocates_vllm_when_it_has_no_gpu_of_its_own(job_for, available, colocated):
    assert on_gpus(parse_job(job_for()).spec, available).colocated == colocated


def test_rljob_run_says_when_a_server_cannot_share_the_trainers_gpus(job_for):
    with pytest.raises(InputError, match="need 3 GPUs, and 1 are here"):
        on_gpus(parse_job(job_for(generation={"gpus": 2})).spec, 1)

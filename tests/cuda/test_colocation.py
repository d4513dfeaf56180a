import json
import os
from concurrent.futures import Future

import pytest
import torch

from rljob_trainer.learner.model.weights import Weights
from rljob_trainer.weight_sync.ipc.sender import IpcSender
from rljob_trainer.weight_sync.rounds.receiver import Round
from tests.cuda.steps import GIB, ONE_GPU, allocated_without_garbage, h100_with, readme_workload
from tools.null_gpu import server
from tools.tiny import policy_job

MIB = 2**20


def events_of(run, rank):
    lines = (run.folder / f"logs/generation-{rank}.log").read_text().splitlines()
    return [json.loads(line) for line in lines if line.startswith("{")]


@pytest.mark.long
@pytest.mark.null_gpu(h100_with(gib=12), 2)
def test_two_colocated_servers_take_turns_with_a_trainer_that_does_not_grow_and_that_resumes(
    runner, hollow, tmp_path, monkeypatch
):
    monkeypatch.setenv("PATH", str(server.install(tmp_path / "bin")), prepend=os.pathsep)
    monkeypatch.setenv("NULL_GPU_LEDGER", str(tmp_path / "ledger"))
    settings = {
        "model": {"dtype": "auto"},
        "grpo": {"promptsPerStep": 4, "generationsPerPrompt": 8, "maxNewTokens": 200},
        "rewards": [{"exactMatch": {}}, {"regex": {"pattern": "a"}}],
        "trainer": {"gpus": 2, "compile": "never"},
        "generation": {"engine": "vllm", "gpus": 1, "colocate": True},
        "checkpoint": {"keepBest": 0},
    }
    model = hollow("1.5b", num_hidden_layers=2, vocab_size=8192)

    def train_to(step):
        run = runner(policy_job(model, maxSteps=step, **settings))
        assert run.result["step"] == step
        assert all(line["train"]["tokens"] for line in run.lines[1:])
        return [events_of(run, rank) for rank in (0, 1)]

    for first, resumed in zip(train_to(4), train_to(5), strict=True):
        turn = ["sleep 2", "wake weights", "load", "wake kv_cache"]
        assert [each["event"] for each in first] == ["start", *turn * 5]
        resting = [each["others_bytes"] for each in first if each["event"] == "wake kv_cache"]
        # The first step allocates the optimizer's moments.
        assert resting[0] < resting[1] == resting[2] == resting[3] == resting[4]
        assert resumed[0]["event"] == "start"
        assert resumed[0]["others_bytes"] == pytest.approx(resting[-1], abs=100 * MIB)


class Receiver:
    """A fake receiver whose every round has one server.

    That server never opens this rank's handles, as if it had failed or were on another GPU.
    """

    def call(self, *_):
        done = Future()
        done.set_result(Round(replicas=1, same_replicas=False))
        return done


@pytest.mark.null_gpu("h100")
def test_a_round_that_this_gpus_server_misses_takes_one_bucket_and_leaves_nothing(hollow):
    workload = readme_workload(hollow("1.5b"))
    network = workload.load(workload.spec(ONE_GPU), ONE_GPU).learner.network
    sender = IpcSender(Weights(network), ONE_GPU, Receiver())
    before = allocated_without_garbage()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(3):
        sender.serve()
        assert torch.cuda.memory_allocated() == before
    assert 0.5 * GIB < torch.cuda.max_memory_allocated() - before <= GIB

    # The null GPU, like a container without capabilities, cannot share an expandable segment.
    settings = "max_split_size_mb:512,expandable_segments:True"
    torch.cuda.empty_cache()
    torch._C._accelerator_setAllocatorSettings(settings)
    sender.serve()
    assert not any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
    assert torch._C._accelerator_getAllocatorSettings() == settings

"""Trains each architecture against a real vLLM of its own, and checks against vLLM's source what only a GPU can run."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from rljob_api.inputs import Lora
from rljob_api.manifest import parse_job
from rljob_trainer.inference import main
from rljob_trainer.inference.engine import Request, Stops
from rljob_trainer.inference.vllm_engine import VllmEngine, _completion
from rljob_trainer.learner.model import weights
from rljob_trainer.weight_sync.files.receiver import FileReceiver
from tests.helpers import OFTEN_EARNED, engine_errors
from tests.trainer.learner.gradients import learner_for, write
from tools.architectures import ARCHITECTURES
from tools.programs import program
from tools.tiny import make_model, patched, policy_job, quantize

# test_vllm.py trains the other two.
SERVED = [each.shape for each in ARCHITECTURES if each.vllm and each.shape not in ("llama", "gemma2")]
# Each start of vLLM takes most of a minute, so other features are tried in the same jobs. vLLM's CPU build computes the
# gated delta rule only in bfloat16, and only for wide heads.
WIDE_STATES = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
FEATURES = {
    "qwen3_5": {"model": {"dtype": "bfloat16"}},
    "qwen3_5_moe": {"model": {"dtype": "bfloat16"}, "generation": {"weightTransfer": "delta"}},
    "gpt_oss": {"generation": {"weightTransfer": "delta"}},
    "granitemoe": {"model": {"lora": {"rank": 4}}, "optimizer": {"learningRate": 0.02}},
}
SAMPLING = {"maxNewTokens": 8, "promptsPerStep": 4}


def job(model, /, **changes):
    settings = {"rewards": OFTEN_EARNED, "optimizer": {"learningRate": 0.002}, "grpo": SAMPLING, "maxSteps": 3}
    return policy_job(model, **settings | {"generation": {"engine": "vllm"}} | changes)


@pytest.mark.long
@pytest.mark.parametrize("shape", SERVED)
def test_vllm_follows_the_trainer(runner, tmp_path, shape, monkeypatch):
    monkeypatch.setattr(weights, "BUCKET_BYTES", 60_000)  # Stacks of experts travel in parts.
    folder = make_model(tmp_path / shape, shape, **WIDE_STATES if shape.startswith("qwen3_5") else {})
    document = patched(
        job(quantize(folder, "mxfp4") if shape == "gpt_oss" else folder), {"spec": FEATURES.get(shape, {})}
    )
    run = runner(document)
    assert run.status == 0, run.err
    is_rounded = document["spec"]["model"]["dtype"] == "bfloat16"
    assert max(engine_errors(run.lines).values()) < (1.01 if is_rounded else 1.001)


def flags_for(folder, gpus=1, args=(), **changes):
    document = job(folder, generation={"engine": "vllm", "gpus": gpus, "args": list(args)}, **changes)
    return main.arguments(parse_job(document).spec, "bfloat16", "127.0.0.1", 8000)


@pytest.mark.parametrize(
    ("shape", "changes", "is_asked"),
    [
        ("qwen3_5_moe", {}, True),
        ("granitemoe", {"args": ["--max-num-seqs=8"]}, True),
        ("qwen3_5", {}, False),
        ("qwen3_moe", {"gpus": 0}, False),
        ("qwen3_moe", {"grpo": {"routerReplay": False}}, False),
        ("qwen3_moe", {"args": ["--no-enable-prefix-caching"]}, False),
        ("qwen3_moe", {"args": ["--pipeline_parallel_size", "2"]}, False),
    ],
)
def test_vllm_is_asked_for_routes_only_where_it_can_report_them(model_of, shape, changes, is_asked):
    assert ("--enable-return-routed-experts" in flags_for(model_of(shape), **changes)) == is_asked


@pytest.fixture(scope="module")
def vllms_view(model_of, tmp_path_factory):
    """Has vLLM's own code read our flags, a request and two adapters, and write a reply. Returns all that."""
    folder = tmp_path_factory.mktemp("formats")
    for shape in ("qwen3_moe", "gpt_oss"):
        learner = learner_for(model_of(shape), source={"lora": Lora(rank=3, alpha=6)})
        for parameter in learner.trained.values():
            torch.nn.init.normal_(parameter, std=0.05)
        write(learner, model_of(shape), folder / shape)
    request = Request([1, 6, 7], 1, 2, 1.0, 1.0, 0, routes_from=1)
    body = VllmEngine([], "", FileReceiver("a", folder, {}), Stops([2]))._sampling(request)
    given = {
        "flags": flags_for(model_of("qwen3_5_moe"), model={"lora": {}}),
        "request": body | {"prompt": request.prompt},
    }
    (folder / "given.json").write_text(json.dumps(given))
    python = Path(program("vllm")).resolve().with_name("python")
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([python, "-P", Path(__file__).with_name("vllm_formats.py"), folder], env=variables, check=True)
    return folder, request, json.loads((folder / "read.json").read_text())


@pytest.mark.slow
def test_vllm_knows_the_flags_and_the_request_and_its_routes_are_read(vllms_view):
    _, request, read = vllms_view
    assert read["flags"] == [True, True, True]
    assert read["prompt_start"] == 1
    assert _completion(read["choice"], request).routes.tolist() == np.arange(12).reshape(3, 2, 2).tolist()
    assert [_completion(read[name], request).routes for name in ("zeros", "too few", "none")] == [None] * 3


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["qwen3_moe", "gpt_oss"])
def test_vllm_unpacks_the_experts_adapters_to_the_change_that_the_trainer_merges(vllms_view, model_of, shape):
    folder = vllms_view[0] / shape
    before, after = (load_file(each / "model.safetensors") for each in (model_of(shape), folder / "model"))
    change = {name.partition("layers.1.mlp.experts.")[2]: after[name] - before[name] for name in before}
    if shape == "gpt_oss":
        stacked = change["gate_up_proj"].mT
        expected = [stacked[:, ::2], change["down_proj"].mT, stacked[:, 1::2]]
    else:
        kinds = ("gate", "down", "up")
        expected = [torch.stack([change[f"{at}.{kind}_proj.weight"] for at in range(4)]) for kind in kinds]
    torch.testing.assert_close(torch.load(folder / "changes"), expected)

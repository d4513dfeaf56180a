"""Against a real vLLM server, which `rljob run` starts."""

import asyncio

import pytest

from rljob_api import InputError
from rljob_trainer.generation import fleet, transfer
from rljob_trainer.generation.engine import Request
from rljob_trainer.generation.plugin.rljob_guard import Guard
from tests.helpers import OFTEN_EARNED, assert_engine_agrees, engine_errors
from tools.tiny import policy_job

SAMPLING = {"maxNewTokens": 6, "temperature": 0.7, "topP": 0.9}
VLLM = {"engine": "vllm"}


@pytest.mark.slow
def test_the_engine_agrees_only_with_new_weights_and_a_new_cache(runner, model, monkeypatch):
    """The model has tied embeddings, its own top_k, and prompts that fill vLLM's prefix cache."""
    real, salt = transfer.VolumeTransfer.load, transfer.VolumeTransfer.cache_salt

    async def until_step_4(self, replica, version):
        if version < 4:
            await real(self, replica, version)

    monkeypatch.setattr(transfer.VolumeTransfer, "load", until_step_4)
    monkeypatch.setattr(
        transfer.VolumeTransfer, "cache_salt", lambda self, version: salt(self, 2 if version == 3 else version)
    )
    data, grpo = {"systemPrompt": "please " * 300}, SAMPLING | {"topP": 1}
    still_learning = {"rewards": OFTEN_EARNED, "optimizer": {"learningRate": 0.0005}, "maxSteps": 5}
    run = runner(policy_job(model, generation=VLLM, grpo=grpo, data=data, **still_learning))
    assert run.status == 0, run.err
    assert run.lines[1]["train"]["grad_norm"]
    errors = engine_errors(run.lines)
    up_to_date, old_cache, old_weights = max(errors[1], errors[2], errors[3]), errors[4], errors[5]
    assert up_to_date < 1.001 < min(old_cache, old_weights)
    assert run.lines[1]["rollout"]["gen_tokens_mean"] < 6
    assert not (run.folder / "weights").exists()


@pytest.mark.slow
def test_a_lora_job_sends_only_its_adapter(runner, model, monkeypatch):
    real, sent = transfer.AdapterTransfer.load, set()

    async def load(self, replica, version):
        sent.update(path.name for path in self.path(version).iterdir())
        await real(self, replica, version)

    monkeypatch.setattr(transfer.AdapterTransfer, "load", load)
    lora = {"lora": {"rank": 4}}
    run = runner(policy_job(model, generation=VLLM, grpo=SAMPLING, model=lora, rewards=OFTEN_EARNED, maxSteps=5))
    assert run.status == 0, run.err
    assert sent == {"adapter_config.json", "adapter_model.safetensors"}
    assert_engine_agrees(run.lines)


@pytest.mark.slow
@pytest.mark.gpu(count=2)
@pytest.mark.parametrize("way", ["volume", "nccl"])
def test_weights_reach_vllm_on_a_gpu(runner, model, way):
    generation = VLLM | {"gpus": 1, "weightTransfer": way, "args": ["--gpu-memory-utilization=0.3"]}
    run = runner(
        policy_job(model, generation=generation, trainer={"gpus": 1}, model={"dtype": "bfloat16"}, maxSteps=20)
    )
    assert run.status == 0, run.err
    assert max(engine_errors(run.lines).values()) < 1.05


def test_an_answer_that_vllm_shortened_is_an_error():
    with pytest.raises(InputError, match="max-model-len is too small"):
        fleet._completion({"token_ids": [5, 6], "finish_reason": "length"}, Request([1], 2, 8, 1, 1, 0))


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/health", {}, 200),
        ("/collective_rpc", {}, 401),
        ("/health/../pause", {b"authorization": b"Bearer other"}, 401),
        ("/pause", {b"authorization": b"Bearer right"}, 200),
        ("/v1/completions", {b"authorization": b"Bearer right", b"x-rljob-boot": b"earlier"}, 409),
    ],
)
def test_the_guard_wants_the_token_and_refuses_requests_for_an_earlier_process(monkeypatch, path, headers, status):
    for name, value in {"TOKEN": "right", "BOOT": "now", "WORKER": "w"}.items():
        monkeypatch.setenv(f"RLJOB_{name}", value)
    sent = []

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})

    async def send(message):
        sent.append(message)

    asyncio.run(Guard(app)({"type": "http", "path": path, "headers": list(headers.items())}, None, send))
    assert sent[0]["status"] == status

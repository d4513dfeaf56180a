import os
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, TopPLogitsWarper

from rljob_api import Loss
from rljob_api.inputs import Lora, Pretrained
from rljob_trainer.chat import Chat
from rljob_trainer.generation.decoding import decode, decode_plainly
from rljob_trainer.generation.engine import Request
from rljob_trainer.model import logits, lora
from rljob_trainer.model.weights import Weights
from rljob_trainer.objectives import policy_loss
from rljob_trainer.processes import free_port
from rljob_trainer.tasks import preference
from rljob_trainer.tasks.policy_update import PolicyUpdate
from rljob_trainer.types import Route
from rljob_trainer.world import World
from tests.trainer.gradients import (
    CASES,
    assert_same_gradient,
    gradient_of,
    learner_for,
    one_update,
    pairs,
    plain_logprobs,
    samples,
)
from tools.programs import ROOT
from tools.tiny import SHAPES

TREES = {"llama", "qwen2", "qwen3", "gemma", "gpt2"}
CPU_AND_GPU = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def flat_gradient(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@pytest.mark.parametrize("device", CPU_AND_GPU)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_shortcut_together_gives_the_gradient_of_plain_rows(model_of, shape, device, monkeypatch):
    """Trees, chunked logits, skipped samples, recomputed layers and reused old log-probabilities."""
    monkeypatch.setitem(logits.CHUNK_VALUES, device, 24 * 50)
    batch, plain = samples(200), AutoModelForCausalLM.from_pretrained(model_of(shape))
    learner = learner_for(model_of(shape), World(device=torch.device(device)), recompute=True, sampling=(0.7, 1))
    stats = PolicyUpdate(learner, None, batch, Loss(), first=True).accumulate().summary()

    logprobs = torch.cat([plain_logprobs(plain, each.prompt, each.completion.ids, 0.7) for each in batch])
    loss, _ = policy_loss(
        logprobs,
        old_logprobs=logprobs,
        generation_logprobs=logprobs,
        lengths=[len(each.completion.ids) for each in batch],
        advantages=[each.advantage for each in batch],
        total_tokens=len(logprobs),
        total_sequences=len(batch),
        config=Loss(),
    )
    loss.backward()
    assert learner.network.takes_trees == (shape in TREES)
    assert (stats["loss"], stats["tokens"]) == (pytest.approx(loss.item(), rel=1e-5), len(logprobs))
    assert (stats["scored_tokens"], stats["probs_ratio_max"]) == (len(logprobs) - 14, 1)
    assert_same_gradient(gradient_of(learner), flat_gradient(plain), 1e-5 if device == "cpu" else 1e-3)


@pytest.mark.parametrize("chunk", [2, 100])
@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.7, 0.6)])
def test_chunks_of_logits_have_the_gradient_of_one_log_softmax(monkeypatch, chunk, temperature, top_p):
    """Some nodes are read twice, for the same token or another, and one never."""
    monkeypatch.setitem(logits.CHUNK_VALUES, "cpu", 24 * chunk)
    torch.manual_seed(0)
    states, weights = torch.randn(6, 24, requires_grad=True), torch.randn(7)
    nodes, ranks = [4, 0, 4, 1, 0, 5, 3], [0, 0, 0, 0, 1, 0, 0]
    targets = states.argsort(descending=True)[nodes, ranks].tolist()
    ours = logits.token_logprobs(torch.nn.Identity(), states, nodes, targets, 24, temperature, top_p)
    plain = TopPLogitsWarper(top_p)(None, states / temperature).log_softmax(-1)[nodes, targets]
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(each @ weights, states) for each in (ours, plain)))


@pytest.mark.parametrize("shape", ["llama", "gpt2", "mistral"])
def test_pairs_get_the_gradient_of_plain_rows(model_of, shape):
    learner = learner_for(model_of(shape), scorer=True)
    plain = AutoModelForSequenceClassification.from_pretrained(model_of(shape), num_labels=1)
    plain.load_state_dict(learner.network.model.state_dict())
    preference.accumulate(learner, pairs())
    margins = [plain(torch.tensor([p.chosen])).logits - plain(torch.tensor([p.rejected])).logits for p in pairs()]
    (-torch.nn.functional.logsigmoid(torch.cat(margins)).mean()).backward()
    assert_same_gradient(gradient_of(learner), flat_gradient(plain))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("budget", [1, 16, 64, 520])
def test_the_size_of_micro_batches_changes_nothing(model, case, budget):
    (gradient, metrics), (whole, expected) = (one_update(model, World(), each, case) for each in (budget, 4096))
    assert_same_gradient(gradient, whole)
    assert metrics == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("gpus", [0, pytest.param(2, marks=pytest.mark.gpu(count=2))])
def test_two_ranks_equal_one(model, tmp_path, gpus):
    command = [sys.executable, "-m", "tests.trainer.gradients", model, tmp_path / "out", f"127.0.0.1:{free_port()}"]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([*command, rank, str(gpus)], cwd=ROOT, env=variables) for rank in "01"]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    results = torch.load(tmp_path / "out")
    assert len(results) == 2 * len(CASES)
    for (case, _), (gradient, metrics) in results.items():
        whole, expected = one_update(model, World(), 4096, case)
        assert_same_gradient(gradient, whole, 1e-3 if gpus else 1e-5)
        assert metrics == pytest.approx(expected, rel=1e-3 if gpus else 1e-5)


@torch.no_grad()
def generate(network, requests):
    steps = (decode if network.takes_trees else decode_plainly)(network, requests, {2, 3})
    return dict(entry for finished in steps for entry in finished)


@pytest.mark.parametrize("device", CPU_AND_GPU)
@pytest.mark.parametrize("shape", SHAPES)
def test_sampled_log_probabilities_are_the_plain_models(model_of, shape, device):
    network = learner_for(model_of(shape), World(device=torch.device(device))).network
    plain, prompts = AutoModelForCausalLM.from_pretrained(model_of(shape)), [[1, 5, 8, 9, 6], [1, 6], [1, 5, 8, 9, 6]]
    answers = generate(network, [Request(prompt, 8, 12, 0.7, 1.0, seed) for seed, prompt in enumerate(prompts)])
    for at, prompt in enumerate(prompts):
        for each in answers[at]:
            assert each.logprobs == pytest.approx(plain_logprobs(plain, prompt, each.ids, 0.7).tolist(), abs=1e-3)
            assert not {2, 3} & set(each.ids[:-1])
            assert each.truncated == (each.ids[-1] not in (2, 3))
    assert len({tuple(each.ids) for each in answers[0]}) > 1
    assert [each.ids for each in answers[0]] != [each.ids for each in answers[2]]


def test_tokens_are_drawn_in_proportion_within_the_nucleus(model):
    scores = AutoModelForCausalLM.from_pretrained(model)(torch.tensor([[1, 6]])).logits[:, -1].detach()
    expected = TopPLogitsWarper(0.6)(None, scores / 0.5).softmax(-1)[0]
    (answers,) = generate(learner_for(model).network, [Request([1, 6], 20000, 1, 0.5, 0.6, 0)]).values()
    drawn = torch.tensor([each.ids[0] for each in answers]).bincount(minlength=24) / 20000
    assert torch.equal(drawn > 0, expected > 0)
    torch.testing.assert_close(drawn, expected, atol=0.015, rtol=0)


def test_a_drawn_token_that_has_left_the_nucleus_still_has_a_probability(model):
    routes = [Route([1, 6, token], 1) for token in range(24)]
    assert learner_for(model).network(routes, 1, 0.1).isfinite().all()


@pytest.mark.parametrize("shape", ["llama", "gpt2"])
def test_an_adapter_merges_into_a_plain_model_and_switches_off(model_of, shape, tmp_path):
    from peft import PeftModel

    learner, route = learner_for(model_of(shape), lora=Lora(rank=4)), Route([1, 6, 12, 13], 2)
    network, before = learner.network, learner.network([route])
    assert all("lora_" in name for name in learner.trained)
    for parameter in learner.trained.values():
        torch.nn.init.normal_(parameter, std=0.05)
    weights = Weights.of(network, World())
    weights.save_model(tmp_path / "model", Chat(Pretrained(name=str(model_of(shape)))))
    weights.save_adapter(tmp_path / "adapter")
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model_of(shape)), tmp_path / "adapter")
    for loaded in (AutoModelForCausalLM.from_pretrained(tmp_path / "model"), adapted):
        torch.testing.assert_close(plain_logprobs(loaded, [1, 6], [12, 13]), network([route]))
    with lora.switched_off(network.model):
        torch.testing.assert_close(network([route]), before)
    assert not torch.allclose(network([route]), before)


def test_a_small_learning_rate_moves_weights_under_bfloat16(model):
    learner = learner_for(model, dtype="bfloat16")
    weight = learner.trained["model.layers.0.mlp.up_proj.weight"]
    before = weight.detach().clone()
    learner.apply(PolicyUpdate(learner, None, samples(20), Loss(), first=True).accumulate(), 1, 1)
    assert learner.network.takes_trees
    assert (weight != before).float().mean() > 0.99


def test_a_prompt_has_one_bos_and_every_end_of_turn_stops(model):
    chat = Chat(Pretrained(name=str(model)))
    assert chat.encode([chat.render([{"role": "user", "content": "red"}], "", for_reply=True)]) == [[1, 5, 8, 3, 6]]
    assert chat.stop_ids == [2, 3]

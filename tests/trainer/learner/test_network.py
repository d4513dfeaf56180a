import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, TopPLogitsWarper

from rljob_api import Loss
from rljob_api.errors import OutOfMemory
from rljob_api.inputs import Pretrained
from rljob_trainer.base.processes import free_port
from rljob_trainer.base.types import TrainingSample, spread
from rljob_trainer.inference.embedded.decoding import decode, decode_plainly
from rljob_trainer.inference.engine import Request, Stops
from rljob_trainer.learner.model import head, loading
from rljob_trainer.learner.world import World
from rljob_trainer.run.checkpoints import Checkpoints
from rljob_trainer.selftest.train_step import accumulate
from rljob_trainer.storage.store import Store
from rljob_trainer.text.renderer import Renderer
from rljob_trainer.trainer.algorithms import reward_model
from tests.trainer.learner.gradients import (
    BFLOAT16,
    CASES,
    FAILURES,
    answer,
    assert_same_gradient,
    flat_gradient,
    gradient_of,
    learner_for,
    logprobs_of,
    one_update,
    pair_rank_batch,
    pairs,
    plain_logprobs,
    plain_model,
    plain_update,
    samples,
    state_of,
)
from tools.architectures import ARCHITECTURES
from tools.programs import ROOT

SHAPES = [each.shape for each in ARCHITECTURES]
TREES = {each.shape for each in ARCHITECTURES if each.trees}
CPU_AND_GPU = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", CPU_AND_GPU)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_shortcut_together_gives_the_gradient_of_plain_rows(model_of, shape, device, monkeypatch):
    """The shortcuts are trees, chunked logits, skipped samples, recomputed layers and reused old log-probabilities."""
    monkeypatch.setitem(head.CHUNK_VALUES, device, 24 * 50)
    learner = learner_for(model_of(shape), World(device=torch.device(device)), recompute=True, sampling=(0.7, 1))
    stats = accumulate(learner, samples(200), Loss()).summary()
    loss, entropies, gradient = plain_update(model_of(shape), samples(200), 0.7)
    assert learner.network.takes_trees == (shape in TREES)
    assert not learner.network.makes_own_logits
    assert (stats["loss"], stats["tokens"]) == (pytest.approx(loss, rel=1e-5), len(entropies))
    assert (stats["scored_tokens"], stats["probs_ratio_max"]) == (len(entropies) - 14, 1)
    assert stats["entropy"] == pytest.approx(entropies[:-14].mean().item(), rel=1e-5)
    assert_same_gradient(gradient_of(learner), gradient, 1e-5 if device == "cpu" else 1e-3)


def test_a_model_that_does_something_unknown_to_its_logits_makes_them_itself(model_of, monkeypatch):
    monkeypatch.setattr(loading, "distribution_of", lambda model, sampling: sampling)
    learner = learner_for(model_of("granite"), sampling=(0.7, 1))
    accumulate(learner, samples(20), Loss())
    assert learner.network.makes_own_logits
    assert_same_gradient(gradient_of(learner), plain_update(model_of("granite"), samples(20), 0.7)[2])


def test_any_mask_and_an_advantage_for_each_token_give_the_plain_gradient(model):
    """The batch has two episodes that fork.

    Untrained tokens lie between their turns, and after the first's last turn.
    """
    draw, batch = np.random.default_rng(0), []
    for ids, mask in (("15689abc96de3", "0001100011100"), ("15689abd6e", "0001100001")):
        loss_mask = np.array([digit == "1" for digit in mask])
        advantages = spread(loss_mask, draw.normal(size=loss_mask.sum()))
        token_ids = np.array([int(digit, 16) for digit in ids], np.int32)
        batch.append(TrainingSample(token_ids, loss_mask, spread(loss_mask, -3.0), advantages))
    learner = learner_for(model)
    stats = accumulate(learner, batch, Loss()).summary()
    assert (stats["computed_tokens"], stats["computed_logits"], stats["tokens"]) == (12, 6, 8)
    assert_same_gradient(gradient_of(learner), plain_update(model, batch, 1)[2])


@pytest.mark.parametrize(("rows", "keep_logits"), [(2, False), (2, True), (100, False)])
@pytest.mark.parametrize(("temperature", "top_p", "scale", "cap"), [(1, 1, 1, None), (0.7, 0.6, 0.5, 3.0)])
@pytest.mark.parametrize("bonus", [0, 0.3])
def test_chunks_of_logits_give_what_one_softmax_does(
    monkeypatch, rows, keep_logits, temperature, top_p, scale, cap, bonus
):
    monkeypatch.setattr(head, "chunk_rows", lambda *_: rows)
    torch.manual_seed(0)
    inputs = [torch.randn(size, requires_grad=True) for size in ((6, 5), (24, 5), (24,))]
    logits = torch.nn.functional.linear(*inputs) * scale
    logits = TopPLogitsWarper(top_p)(None, ((logits / cap).tanh() * cap if cap else logits) / temperature)
    plain = torch.distributions.Categorical(logits=logits)
    targets, weights = plain.sample(), torch.randn(6)
    distribution = head.Distribution(temperature, top_p, scale=scale, cap=cap, trains_entropy=bonus > 0)
    logprobs, entropies, _ = head.token_logprobs(*inputs, targets, distribution, compile=False, keep_logits=keep_logits)
    torch.testing.assert_close(logprobs, plain.log_prob(targets))
    torch.testing.assert_close(entropies, plain.entropy())
    ours, theirs = logprobs + bonus * entropies, plain.log_prob(targets) + bonus * plain.entropy()
    torch.testing.assert_close(*(torch.autograd.grad(each @ weights, inputs) for each in (ours, theirs)))


def test_a_token_outside_the_nucleus_has_a_probability_and_changes_no_siblings(model):
    learner, siblings = learner_for(model, sampling=(1, 0.1)), [answer([1, 6], [token]) for token in range(24)]
    together = logprobs_of(learner, *siblings)
    assert together.isfinite().all()
    torch.testing.assert_close(together, torch.cat([logprobs_of(learner, each) for each in siblings]))


@pytest.mark.parametrize("shape", ["llama", "gpt2", "mistral"])
def test_pairs_get_the_gradient_of_plain_rows(model_of, shape):
    learner = learner_for(model_of(shape), reward_model=True)
    plain = AutoModelForSequenceClassification.from_pretrained(model_of(shape), num_labels=1)
    plain.load_state_dict(learner.network.model.state_dict())
    reward_model.accumulate(learner, pair_rank_batch(learner))
    margins = [plain(torch.tensor([chosen])).logits - plain(torch.tensor([other])).logits for chosen, other in pairs()]
    (-torch.nn.functional.logsigmoid(torch.cat(margins)).mean()).backward()
    assert_same_gradient(gradient_of(learner), flat_gradient(plain))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("budget", [1, 16, 64, 520])
def test_the_size_of_micro_batches_changes_nothing(model, case, budget):
    gradient, metrics, _ = one_update(model, World(), budget, case)
    whole, expected, _ = one_update(model, World(), 4096, case)
    assert_same_gradient(gradient, whole)
    assert metrics == pytest.approx(expected, rel=1e-5, abs=1e-9)


@pytest.mark.parametrize(("where", "nth", "budget", "case"), FAILURES)
def test_a_step_that_ran_out_of_memory_is_repeated_with_the_same_result(model, where, nth, budget, case):
    gradient, metrics, _ = one_update(model, World(), budget, case, failure=(where, nth))
    whole, expected, _ = one_update(model, World(), 4096, case)
    assert_same_gradient(gradient, whole)
    assert metrics == pytest.approx(expected, rel=1e-5, abs=1e-9)


def test_micro_batches_are_halved_down_to_one_sample_and_then_recomputed_before_a_step_fails(model):
    learner, tried = learner_for(model), []
    batch = [answer([1, token], [12] * 31) for token in range(8, 16)]

    def never_fits(network, inputs):
        tried.append((inputs[0].used_nodes, network.execution.recompute))
        raise torch.OutOfMemoryError

    learner.network.register_forward_pre_hook(never_fits)
    with pytest.raises(OutOfMemory, match="single sequence or pair, of up to 32 tokens"):
        accumulate(learner, batch, Loss())
    assert tried == [(249, False), (94, False), (32, False), (32, True)]


@pytest.mark.long
@pytest.mark.parametrize(
    ("size", "shards", "gpus"),
    [(4, 2, 0), pytest.param(2, 2, 2, marks=pytest.mark.gpu(count=2))],
    ids=["sharded within pods", "on GPUs"],
)
def test_several_ranks_equal_one_even_if_one_runs_out_of_memory(model, model_of, tmp_path, size, shards, gpus):
    mixture = model_of("qwen3_moe")
    command = [
        sys.executable,
        "-m",
        "tests.trainer.learner.gradients",
        model,
        mixture,
        tmp_path,
        f"127.0.0.1:{free_port()}",
    ]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen([*command, *map(str, (rank, size, shards, gpus))], cwd=ROOT, env=variables)
        for rank in range(size)
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()
    results = torch.load(tmp_path / "results")
    assert len(results) == 2 * len(CASES) + len(FAILURES) + 1
    for folder, case, gradient, metrics in results.values():
        whole, expected, _ = one_update(folder, World(), 4096, case)
        assert_same_gradient(gradient, whole, 1e-3 if gpus else 1e-5)
        assert metrics == pytest.approx(expected, rel=1e-3 if gpus else 1e-5, abs=1e-9)

    resumed, alone = learner_for(mixture), one_update(mixture, World(), 4096, "token")[2]
    Checkpoints(Store(tmp_path), World(), None).load(1, resumed)
    torch.testing.assert_close(state_of(resumed), state_of(alone), rtol=1e-3, atol=1e-4 if gpus else 1e-6)

    # A single rank that loads the float32 weights rounds them to the same bits that the several ranks trained with.
    in_bfloat16 = learner_for(model, source=BFLOAT16)
    Checkpoints(Store(tmp_path / "bfloat16"), World(), None).load(1, in_bfloat16)
    saved = load_file(tmp_path / "bfloat16/checkpoints/step-1/model/model.safetensors")
    torch.testing.assert_close(saved, in_bfloat16.trained, rtol=0, atol=0)
    one_rank = learner_for(model, budget=64, source=BFLOAT16)
    accumulate(one_rank, samples(60), Loss())
    assert_same_gradient(torch.load(tmp_path / "bfloat16/gradient"), gradient_of(one_rank), 0.02)

    # The weights that the ranks loaded and wrote in shards equal those in the model's own file.
    files = list(tmp_path.glob("*.safetensors"))
    written = {name: tensor for file in files for name, tensor in load_file(file).items()}
    assert len(files) >= size
    torch.testing.assert_close(written, load_file(mixture / "model.safetensors"), rtol=0, atol=0)


@torch.no_grad()
def generate(network, requests):
    steps = (decode if network.takes_trees else decode_plainly)(network, requests, Stops([2, 3]))
    return dict(entry for finished in steps for entry in finished)


@pytest.mark.parametrize("device", CPU_AND_GPU)
@pytest.mark.parametrize("shape", SHAPES)
def test_sampled_log_probabilities_are_the_plain_models(model_of, shape, device):
    network = learner_for(model_of(shape), World(device=torch.device(device))).network
    plain, prompts = plain_model(model_of(shape)), [[1, 5, 8, 9, 6], [1, 6], [1, 5, 8, 9, 6], [1, 5, 8], [7]]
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


def test_a_prompt_has_one_bos_and_every_end_of_turn_stops(model):
    renderer = Renderer(Pretrained(name=str(model)))
    assert renderer.encode([renderer.render([{"role": "user", "content": "red"}], "", for_reply=True)]) == [
        [1, 5, 8, 3, 6]
    ]
    assert renderer.stop_ids == [2, 3]

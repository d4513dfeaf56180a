import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from transformers import AutoModelForCausalLM

from rljob_api import Loss
from rljob_trainer.generation.embedded import TOKENS_BEFORE_PACKING, EmbeddedEngine
from rljob_trainer.generation.engine import Request
from rljob_trainer.model import attention, hardware, logits
from rljob_trainer.tasks import preference
from rljob_trainer.tasks.policy_update import PolicyUpdate
from rljob_trainer.world import World
from tests.trainer.gradients import (
    assert_same_gradient,
    gradient_of,
    learner_for,
    one_update,
    pairs,
    plain_logprobs,
    samples,
)


def pretend(monkeypatch, **capabilities):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)


@pytest.fixture
def products(monkeypatch):
    """For each product that oneDNN is asked for, whether its weight was packed."""
    packed, real = [], hardware.onednn_product
    monkeypatch.setattr(hardware, "onednn_product", lambda x, w: packed.append(w.is_mkldnn) or real(x, w))
    pretend(monkeypatch, avx512_f=True, cpu_name="AMD EPYC")
    return packed


@pytest.mark.parametrize(
    ("flags", "dtype"), [({"avx512_f": True}, torch.float32), ({"amx_bf16": True}, torch.bfloat16)]
)
def test_auto_precision_looks_at_the_hardware(monkeypatch, flags, dtype):
    pretend(monkeypatch, **flags)
    assert hardware.compute_dtype("auto", torch.device("cpu")) == dtype


@pytest.mark.parametrize("budget", [16, 4096], ids=["added in place", "one micro-batch"])
@pytest.mark.parametrize("shape", ["llama", "qwen2"])
def test_both_matrix_kernels_give_one_gradient(model_of, shape, budget, products, monkeypatch):
    gradient, _ = one_update(model_of(shape), World(), budget, "token")
    count = len(products)
    pretend(monkeypatch, avx512_f=True, cpu_name="Intel Xeon")
    assert_same_gradient(gradient, one_update(model_of(shape), World(), 4096, "token")[0])
    assert len(products) == count > 0


def test_packed_weights_score_as_the_plain_ones_and_do_not_outlive_an_update(model, products):
    learner, plain = learner_for(model), AutoModelForCausalLM.from_pretrained(model)
    engine = EmbeddedEngine(learner.network, [], ThreadPoolExecutor(1), threading.Event())
    for _ in range(2):
        products.clear()
        response = asyncio.run(engine.generate(Request([1, 6], 4, TOKENS_BEFORE_PACKING + 4, 1, 1, 0)))
        for each in response.completions:
            assert each.logprobs == pytest.approx(plain_logprobs(plain, [1, 6], each.ids).tolist(), abs=1e-4)
        assert (products[0], products[-1]) == (False, True)
        with torch.no_grad():
            for parameter in [*plain.parameters(), *learner.network.parameters()]:
                parameter.mul_(1.5)
    asyncio.run(engine.close())


def test_bfloat16_has_nearly_the_gradient_of_float32(model):
    learners = [learner_for(model, dtype=dtype) for dtype in ("bfloat16", "float32")]
    for learner in learners:
        PolicyUpdate(learner, None, samples(200), Loss(), first=True).accumulate()
    assert learners[0].network.takes_trees
    assert_same_gradient(*map(gradient_of, learners), tolerance=0.05)


@pytest.mark.parametrize("case", ["ppo", "gspo with a KL term", "pairs"])
def test_no_micro_batch_waits_for_the_device(model, monkeypatch, case):
    """Tensors on the meta device have no values, so whatever would wait for a GPU's raises here."""
    pretend(monkeypatch)
    learner = learner_for(model, budget=16, scorer=case == "pairs")
    network = learner.network.to("meta")
    network.device, network.precision = torch.device("meta"), nullcontext
    monkeypatch.setitem(logits.CHUNK_VALUES, "meta", 24 * 5)
    monkeypatch.setattr(attention, "tree_attention", lambda *_: lambda layer, query, *_: query)
    monkeypatch.setattr(World, "merge", lambda _, stats: stats)  # the one wait of an update
    if case == "pairs":
        stats = preference.accumulate(learner, pairs())
    else:
        options = {"ratio_level": "sequence", "normalize": "sequence", "kl_coefficient": 0.1} if case != "ppo" else {}
        stats = PolicyUpdate(learner, network, samples(20), Loss(**options), first=False).accumulate()
    assert stats.entries["computed_tokens"].value > 3 * 16
    with pytest.raises(RuntimeError, match="meta"):
        stats.summary()

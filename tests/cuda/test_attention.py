import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend
from torch.nn.functional import scaled_dot_product_attention

from rljob_api import pod
from rljob_trainer.batching.tree import build_tree
from rljob_trainer.learner.hardware import compute_dtype
from rljob_trainer.learner.model.attention import FlexTreeAttention, Scoring, visible_blocks
from rljob_trainer.learner.model.kernel_probe import Heads, working_tiles
from rljob_trainer.learner.model.tiles import tiles_to_try
from rljob_trainer.selftest.train_step import Workload
from tests.cuda.steps import ONE_GPU, train
from tests.trainer.learner.test_attention import visible
from tools.null_gpu import interpreter
from tools.null_gpu.cards import CARDS

CUDA = ONE_GPU.device
MOST_SPILLED_BYTES = 3000  # This limit is for one thread. With torch's own tiles, some cards spill over 10,000 bytes.
WIDTHS = dict.fromkeys(("a10", "l4", "a100", "h100", "b200"), (64, 128, 256)) | {"t4": (64, 128)}


def resources_of(cubin):
    """Returns the bytes of shared memory that a kernel needs, and the bytes that each of its threads spills."""
    import triton

    cuobjdump = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    usage = subprocess.check_output([cuobjdump, "-res-usage", cubin], text=True)
    return json.loads(cubin.with_suffix(".json").read_text())["shared"], int(re.search(r"STACK:(\d+)", usage)[1])


@pytest.mark.parametrize(
    "card",
    [pytest.param(card, marks=[pytest.mark.null_gpu(card), *[pytest.mark.long] * (card != "h100")]) for card in WIDTHS],
)
def test_both_kernels_fit_the_card_at_the_first_try(card, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    for width in WIDTHS[card]:
        heads = Heads((12, width), (2, width), (2, width), width**-0.5)
        working_tiles([heads], compute_dtype("auto", CUDA), CUDA, backward=True)
    shared, spilled = zip(*map(resources_of, tmp_path.glob("triton/*/triton_tem*.cubin")), strict=True)
    assert len(shared) == 2 * len(WIDTHS[card])
    assert max(shared) <= CARDS[card].shared_bytes
    assert max(spilled) < MOST_SPILLED_BYTES
    assert "smaller tiles" not in caplog.text


ONE_POD = """
import os
from rljob_api.inputs import Pretrained
from rljob_trainer.storage.compile_cache import CompileCache
cache = CompileCache.open(os.environ, "trainer", Pretrained(name="a/model"))
import torch
from rljob_trainer.learner.model.kernel_probe import Heads, working_tiles
working_tiles([Heads((2, 32), (1, 32), (1, 32), 1.0)], torch.bfloat16, torch.device("cuda", 0), backward=False)
cache.save()
print(torch._dynamo.utils.counters["inductor"]["fxgraph_cache_miss"], flush=True)
os._exit(0)
"""


@pytest.mark.null_gpu("h100")
def test_a_second_pod_compiles_nothing_that_the_first_has_left_on_the_volume(tmp_path):
    variables = os.environ | {"HOME": str(tmp_path / "home"), pod.COMPILE_CACHE: str(tmp_path / "volume")}
    del variables["TORCHINDUCTOR_CACHE_DIR"]
    misses = []
    for _ in range(2):
        misses.append(int(subprocess.check_output([sys.executable, "-c", ONE_POD], env=variables)))
        shutil.rmtree(tmp_path / "home")
    assert misses == [1, 0]


def small_learner(folder):
    workload = Workload(folder, groups=2, prompt=100, completion=60)
    spec = workload.spec(ONE_GPU, compile="never")
    return workload.load(spec, ONE_GPU).learner, workload.samples(spec, 0)


@pytest.mark.null_gpu(replace(CARDS["a100"], shared_bytes=40_000))
def test_a_card_that_the_first_tiles_do_not_fit_trains_in_smaller_ones_and_says_so(hollow, caplog):
    learner, samples = small_learner(hollow("tiny", hidden_size=256))
    assert train(learner, samples)["tokens_per_second"] > 0
    assert learner.network.takes_trees
    assert re.search("Attention runs in smaller tiles.*out of resource", caplog.text)


@pytest.mark.null_gpu("t4")
def test_a_card_that_no_tiles_fit_trains_on_plain_rows_and_says_so(hollow, caplog):
    """In float32 and at a width of 256, the smallest tiles that Triton allows need 1 KiB more than a T4 has."""
    caplog.set_level("INFO")
    learner, samples = small_learner(hollow("tiny", hidden_size=512))
    assert train(learner, samples)["tokens_per_second"] > 0
    assert not learner.network.takes_trees
    assert re.search("plain rows .* the fused attention kernel cannot run on this GPU.*out of resource", caplog.text)


@pytest.mark.null_gpu("h100", TORCH_COMPILE_DISABLE="1")
def test_plain_rows_and_decoding_do_not_get_cudnn_which_plans_for_every_shape(hollow):
    def choice(query, keys, mask=None):
        query, keys = (torch.empty(shape, dtype=torch.bfloat16, device=CUDA) for shape in (query, keys))
        mask = mask and torch.empty(mask, dtype=torch.bool, device=CUDA)
        return SDPBackend(torch._fused_sdp_choice(query, keys, keys, mask, is_causal=mask is None))

    def choices():
        return {choice((8, 4, 777, 128), (8, 4, 777, 128)), choice((64, 2, 6, 128), (64, 2, 333, 128), (64, 1, 1, 333))}

    assert choices() == {SDPBackend.CUDNN_ATTENTION}
    learner, samples = small_learner(hollow("tiny"))
    assert not learner.network.takes_trees, "without torch.compile there is no fused kernel"
    assert train(learner, samples)["tokens_per_second"] > 0
    assert choices() == {SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION}


@pytest.mark.null_gpu("h100", **interpreter.VARIABLES)
def test_the_generated_kernels_give_the_output_and_the_gradients_of_a_dense_mask(tmp_path, monkeypatch):
    """The test runs in float16, which has the tiles of bfloat16. It tries the H100's tiles and a small card's."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    branches = [[0] * 270 + [branch] * length for branch, length in ((1, 40), (2, 3), (3, 50))]
    ends = build_tree([np.array(ids, np.int32) for ids in [*branches, [4] * 15]]).padded(384).subtree_ends
    assert all(blocks.any() for blocks in visible_blocks(ends)), "blocks seen in part and in full take different code"
    torch.manual_seed(0)
    *inputs, weights = (torch.randn(1, 384, count, 128).half().transpose(1, 2) for count in (2, 1, 1, 2))
    plain = [each.double().requires_grad_() for each in inputs]
    dense = scaled_dot_product_attention(*plain, visible(ends), enable_gqa=True)
    expected = [dense, *torch.autograd.grad(dense, plain, weights.double())]
    for tiles in tiles_to_try(CARDS["h100"].shared_bytes, 9, 128, 2)[:2]:
        with interpreter.Computing():
            ours = [each.to(CUDA).requires_grad_() for each in inputs]
            output = FlexTreeAttention.of(ends, CUDA, tiles)(None, *ours, Scoring(128**-0.5))
            found = [output, *torch.autograd.grad(output, ours, weights.to(CUDA))]
        for own, wanted in zip(found, expected, strict=True):
            assert (interpreter.on_host(own.detach()) - wanted).norm() < 1e-3 * wanted.norm()

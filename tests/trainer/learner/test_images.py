"""Compares prefix trees that hold images with plain transformers, and with the embedded engine."""

import numpy as np
import pytest
import torch

from rljob_api import InputError, Loss
from rljob_api.inputs import Pretrained
from rljob_trainer.base.images import images_in, marked, tokens_of
from rljob_trainer.base.types import TrainingSample
from rljob_trainer.batching.image_nodes import reach_in
from rljob_trainer.batching.tree import build_tree
from rljob_trainer.inference.embedded.decoding import decode
from rljob_trainer.inference.engine import Request, Stops
from rljob_trainer.inference.image_requests import ImageRequests
from rljob_trainer.learner.model import attention
from rljob_trainer.learner.model.architecture import tower_weights
from rljob_trainer.selftest.train_step import accumulate
from rljob_trainer.text.renderer import Renderer
from tests.trainer.learner.gradients import assert_same_gradient, gradient_of, learner_for, logprobs_of, plain_model
from tests.trainer.vision import FAMILIES, image, picture, plain_inputs

# A tuple describes a picture. The first two prompts differ only in their pixels, and the last has no image.
PROMPTS = [
    [(1,), "What is it?"],
    [(2,), "What is it?"],
    [(1,), "Is it like", (3, 24, 70), (2,)],
    ["Look:", (4, 90, 90), "and say."],
    ["What is it?"],
]
REPLIES = ([10, 11, 12], [10, 13])


def prompt_of(renderer, parts):
    content = "".join(part if isinstance(part, str) else marked(image(*part).name) for part in parts)
    (ids,) = renderer.encode([renderer.render([{"role": "user", "content": content}], "a row", for_reply=True)])
    return ids, [image(*part) for part in parts if not isinstance(part, str)]


def plain_logprobs(model, folder, parts, reply):
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": picture(*part)}
        for part in parts
    ]
    inputs = plain_inputs(folder, [{"role": "user", "content": content}])
    inputs.pop("attention_mask", None)
    for name in inputs.keys() & {"input_ids", "token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.cat([inputs[name], torch.tensor([reply]) * (name == "input_ids")], 1)
    return model(**inputs).logits[0, -len(reply) - 1 : -1].log_softmax(-1)[range(len(reply)), reply]


def samples_for(folder):
    renderer = Renderer(Pretrained(name=str(folder)))
    cases = [
        (parts, reply, (-1) ** at * (1 + row)) for row, parts in enumerate(PROMPTS) for at, reply in enumerate(REPLIES)
    ]
    made = []
    for parts, reply, advantage in cases:
        ids, images = prompt_of(renderer, parts)
        made.append(TrainingSample.of_completion(ids, reply, [-4.0] * len(reply), advantage).with_images(images))
    return cases, made


@pytest.mark.parametrize("trains_vision", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_gradient_of_a_tree_with_images_is_that_of_plain_transformers(vision_model_of, family, trains_vision):
    folder = vision_model_of(family)
    cases, samples = samples_for(folder)
    plain = plain_model(folder).eval()
    for weight in tower_weights(plain).values():
        weight.requires_grad_(trains_vision)
    expected = [plain_logprobs(plain, folder, parts, reply) for parts, reply, _ in cases]
    assert (expected[0] - expected[2]).abs().max() > 1e-3, "the pixels must matter"
    tokens = sum(map(len, expected))
    (-sum(own.sum() * case[2] for own, case in zip(expected, cases, strict=True)) / tokens).backward()

    learner = learner_for(folder, source={"train_vision": trains_vision})
    torch.testing.assert_close(logprobs_of(learner, *samples), torch.cat(expected).detach(), atol=2e-5, rtol=0)
    accumulate(learner, samples, Loss())
    theirs = [each.grad if each.grad is not None else 0 * each for each in plain.parameters() if each.requires_grad]
    assert_same_gradient(gradient_of(learner), torch.cat([each.flatten() for each in theirs]), 1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_embedded_engine_agrees_with_the_trainer_and_encodes_each_image_once(vision_model_of, family, monkeypatch):
    folder = vision_model_of(family)
    renderer = Renderer(Pretrained(name=str(folder)))
    learner = learner_for(folder, sampling=(50, 1, renderer.banned_ids))
    tower, encoded = learner.network.tower, []
    encode = tower._encode
    monkeypatch.setattr(tower, "_encode", lambda inputs: encoded.append(torch.is_grad_enabled()) or encode(inputs))
    prompts = [prompt_of(renderer, parts) for parts in PROMPTS]

    def sampled(count, temperature):
        requests = [Request(ids, count, 12, temperature, 1, at, images=own) for at, (ids, own) in enumerate(prompts)]
        with torch.no_grad():
            done = [
                each
                for step in decode(learner.network, requests, Stops([], banned=renderer.banned_ids))
                for each in step
            ]
        return [
            TrainingSample.of_completion(prompts[at][0], each.ids, each.logprobs, 1).with_images(prompts[at][1])
            for at, completions in done
            for each in completions
        ]

    hot = sampled(16, 50)
    drawn = {token for sample in hot for token in sample.token_ids[sample.loss_mask].tolist()}
    assert (len(drawn) > 95, drawn & set(renderer.banned_ids)) == (True, set())
    accumulate(learner, hot[::8], Loss())
    assert encoded == [False] * 4

    samples = sampled(2, 1)
    ours = logprobs_of(learner_for(folder, sampling=(1, 1, renderer.banned_ids)), *samples)
    theirs = np.concatenate([each.sampler_logprobs[each.loss_mask] for each in samples])
    np.testing.assert_allclose(ours, theirs, atol=2e-5)


def test_images_whose_names_begin_alike_share_no_node():
    names = ["0" * 21, "0" * 13 + "1" + "0" * 7, "0" * 20 + "1"]
    tree = build_tree([np.array([7, *tokens_of(name, 4), 8], np.int32) for name in [*names, names[0]]])
    assert (len(tree), sorted(name for name, _ in images_in(tree.token_ids))) == (16, sorted(names))


def test_the_gpus_block_mask_covers_an_image_that_spans_blocks():
    tree = build_tree([np.array([7] * 100 + tokens_of(name * 21, 200) + [8], np.int32) for name in "01"]).padded(512)
    reach = reach_in(512, (nodes for _, nodes in images_in(tree.token_ids)))
    nodes = np.arange(512)
    sees = ((nodes <= reach[:, None]) & (nodes[:, None] < tree.subtree_ends)).reshape(4, 128, 4, 128)
    partly, fully = attention.visible_blocks(tree.subtree_ends, None, reach)
    assert ((partly | fully) == sees.any((1, 3))).all()
    assert sees.all((1, 3))[fully].all()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prompt_is_spelled_as_it_was_written(vision_model_of, family):
    renderer = Renderer(Pretrained(name=str(vision_model_of(family))))
    typed = "".join(renderer.images.reserved)  # A message that spells an image's token has no image there.
    for parts in [*PROMPTS, ["a\n", (1,), f"\nb{typed}"]]:
        ids, images = prompt_of(renderer, parts)
        assert renderer.encode([renderer.literals.marked(typed).join(renderer.spell(ids).split(typed))]) == [ids]
        short = renderer.images.with_placeholders(ids)
        assert (min(short) >= 0, short.count(renderer.vision.placeholder_id)) == (True, len(images))


def test_gemmas_images_go_to_vllm_only_on_a_gpu(vision_model_of):
    renderer = Renderer(Pretrained(name=str(vision_model_of("gemma3"))))
    prompt = prompt_of(renderer, PROMPTS[0])
    assert len(ImageRequests(renderer.images, is_on_gpu=True).prompt(*prompt)["content_parts"]) == 1
    with pytest.raises(InputError, match="vLLM's CPU build cannot"):
        ImageRequests(renderer.images, is_on_gpu=False).prompt(*prompt)

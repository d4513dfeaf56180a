"""One update on fixed rollouts. Run as a program, it is one of two ranks."""

import os
import random
import sys

import torch

from rljob_api import Loss
from rljob_api.inputs import Pretrained
from rljob_api.training import Optimizer
from rljob_trainer.chat import Chat
from rljob_trainer.model.learner import Learner
from rljob_trainer.model.network import load_network
from rljob_trainer.tasks import preference
from rljob_trainer.tasks.policy_update import PolicyUpdate
from rljob_trainer.types import Completion, Pair, Sample
from rljob_trainer.world import World, join

CASES = {
    "token": ("token", slice(None)),
    "sequence": ("sequence", slice(None)),
    "a rank without tokens": ("token", slice(1)),
    "pairs": None,
}


def samples(longest=500):
    draw = random.Random(0)
    made = []
    for prompt, lengths in (
        ([1, 5, 8, 9, 6], (longest, 1, 1, 7)),
        ([1, 5, 8, 10, 11, 6], (3, 3, 40, 2)),
        ([1, 6], (5, 9)),
    ):
        for length in lengths:
            completion = Completion(
                draw.choices(range(12, 15), k=length), [-3 - draw.random() for _ in range(length)], False
            )
            made.append(Sample(prompt, completion, draw.uniform(-1, 1) if len(prompt) > 2 else 0.0))
    return made


def pairs():
    return [Pair(sample.prompt + sample.completion.ids, [*sample.prompt, 20, 3]) for sample in samples(60)[:7]]


def learner_for(folder, world=World(), budget=4096, scorer=False, recompute=False, sampling=(1, 1), **model):  # noqa: B008
    torch.manual_seed(0)
    chat = Chat(Pretrained(name=str(folder), **{"dtype": "float32"} | model))
    network = load_network(chat, world, scorer=scorer, trained=True, recompute=recompute)
    return Learner(network, world, Optimizer(), budget, *sampling)


def plain_logprobs(model, prompt, ids, temperature=1.0):
    output = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
    return (output / temperature).log_softmax(-1)[range(len(ids)), ids]


def gradient_of(learner):
    whole = (p.grad.full_tensor() if learner.world.size > 1 else p.grad for p in learner.trained.values())
    return torch.cat([each.flatten() for each in whole]).cpu()


def assert_same_gradient(ours, theirs, tolerance=1e-5):
    assert (ours - theirs).norm() <= tolerance * theirs.norm()
    assert theirs.norm() > 0


def one_update(folder, world, budget, case):
    learner = learner_for(folder, world, budget, scorer=case == "pairs")
    if case == "pairs":
        stats = preference.accumulate(learner, pairs())
    else:
        normalize, part = CASES[case]
        stats = PolicyUpdate(learner, None, samples()[part], Loss(normalize=normalize), first=True).accumulate()
    gradient, metrics = gradient_of(learner), learner.apply(stats, 1, 1).summary()
    # These two count work done, which does depend on what a micro-batch can share.
    return gradient, {name: value for name, value in metrics.items() if not name.startswith("computed_")}


if __name__ == "__main__":
    folder, output, leader, rank, gpus = sys.argv[1:]
    world = join(int(rank), 2, int(rank), int(gpus), leader, "127.0.0.1")
    results = {(case, budget): one_update(folder, world, budget, case) for case in CASES for budget in (16, 4096)}
    if world.leads:
        torch.save(results, output)
    world.gather(None)
    os._exit(0)

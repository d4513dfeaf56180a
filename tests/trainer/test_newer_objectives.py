"""Checks DPPO, SAPO, the entropy bonus and GDPO against their papers' formulas, one token at a time in float64."""

import math
import random
from statistics import fmean, stdev

import pytest
import torch

from rljob_api import Advantage, Grpo, Loss
from rljob_trainer.base.types import Completion, Score, Trajectory, Turn
from rljob_trainer.objectives import per_reward_advantages, policy_loss
from rljob_trainer.orchestrator.rollouts.groups import make_group, trained_samples
from rljob_trainer.workers.errors import UserCodeBug
from tools.tiny import policy_job

DRAW = random.Random(0)
# Each token has its probabilities under the present weights, the old weights and the engine, and then its advantage.
TOKENS = [(*(DRAW.uniform(0.01, 0.99) for _ in range(3)), DRAW.choice([-1.3, 0, 0.7])) for _ in range(200)]
PER_REWARD = Grpo(advantage=Advantage(perReward=True))


def loss_and_gradient(config):
    *probabilities, advantages = torch.tensor(TOKENS, dtype=torch.float64).T
    current, old, engine = (each.log() for each in probabilities)
    sizes = {"lengths": [len(TOKENS)], "total_tokens": len(TOKENS), "total_sequences": 1}
    loss, stats = policy_loss(
        current.requires_grad_(),
        old_logprobs=old,
        generation_logprobs=engine,
        advantages=advantages,
        config=config,
        **sizes,
    )
    loss.backward()
    return loss.item(), (current.grad * len(TOKENS)).tolist(), stats.summary()


@pytest.mark.parametrize("staleness", [0, 2])
def test_dppo_masks_by_the_change_in_probability_and_takes_its_ratio_against_the_engine(staleness):
    config = Grpo(maxStaleness=staleness, loss=Loss(objective="dppo", clipHigh=0.3)).effective_loss
    masked = [(a > 0 and p - q > 0.3) or (a < 0 and q - p > 0.2) for p, _, q, a in TOKENS]
    terms = [0 if is_masked else -a * p / q for (p, _, q, a), is_masked in zip(TOKENS, masked, strict=True)]
    loss, gradient, metrics = loss_and_gradient(config)
    assert loss == pytest.approx(fmean(terms), rel=1e-12)
    assert gradient == pytest.approx(terms, rel=1e-12)
    assert 0 < metrics["clip_fraction"] == fmean(masked)


def test_sapo_gates_each_token_with_a_sigmoid():
    terms, slopes = [], []
    for p, old, _, a in TOKENS:
        ratio, temperature = p / old, 1 if a > 0 else 1.05
        gate = 1 / (1 + math.exp(-temperature * (ratio - 1)))
        terms.append(-a * 4 / temperature * gate)
        slopes.append(-a * 4 * gate * (1 - gate) * ratio)
    loss, gradient, _ = loss_and_gradient(Loss(objective="sapo"))
    assert loss == pytest.approx(fmean(terms), rel=1e-12)
    assert gradient == pytest.approx(slopes, rel=1e-9, abs=1e-12)


@pytest.mark.parametrize(("normalize", "mean"), [("token", 3), ("sequence", 2.5)])
def test_the_entropy_bonus_is_averaged_as_the_loss_is(normalize, mean):
    zeros = torch.zeros(3, dtype=torch.float64)
    step = {"lengths": [1, 2], "advantages": [0, 0], "total_tokens": 3, "total_sequences": 2}
    step |= {"old_logprobs": zeros, "generation_logprobs": zeros}
    config = Loss(entropyCoefficient=0.1, normalize=normalize)
    loss, _ = policy_loss(zeros, entropies=zeros.new_tensor([1, 3, 5]), config=config, **step)
    assert loss.item() == pytest.approx(-0.1 * mean, rel=1e-12)
    with pytest.raises(ValueError, match="needs entropies"):
        policy_loss(zeros, config=config, **step)


def test_an_entropy_bonus_raises_the_entropy_even_where_no_sample_has_an_advantage(runner, model):
    job = policy_job(model, grpo={"temperature": 0.3, "loss": {"entropyCoefficient": 1}}, maxSteps=5)
    job["spec"]["rewards"] = [{"regex": {"pattern": "^"}}]
    first, *_, last = (line["train"] for line in runner(job).lines[1:])
    assert first["scored_tokens"] == first["tokens"]
    assert first["loss"] == pytest.approx(-first["entropy"])
    assert last["entropy"] > first["entropy"] + 0.1


def standardized(values):
    return [(value - fmean(values)) / (stdev(values) or 1) for value in values]


def answer(error=None, length=2, **terms):
    reward = None if error else sum(filter(None, terms.values()))
    score = Score(reward, terms=terms, error=error, failed={"a"} if error else set(), worked=set() if error else {"a"})
    return Trajectory([Turn([1], Completion([7] * length, [-0.1] * length, False), 0, "engine")], score)


def trained_advantages(groups, weights, config=PER_REWARD):
    made = [make_group(index, group, config, weights=weights) for index, group in enumerate(groups)]
    return [sample.first_advantage for sample in trained_samples(made, config)]


def test_gdpo_normalizes_each_term_in_its_group_and_the_sum_over_the_step():
    scores = [[[DRAW.choice([0, 1]) * scale for _ in range(4)] for scale in (1, 100)] for _ in range(6)]
    summed = [2 * a - 0.5 * b for terms in scores for a, b in zip(*map(standardized, terms), strict=True)]
    expected = pytest.approx(standardized(summed), abs=1e-5)
    as_tensor = torch.tensor(scores, dtype=torch.float64)
    assert per_reward_advantages(as_tensor, weights=[2, -0.5], config=Advantage()).flatten().tolist() == expected
    groups = [[answer(a=a, b=b) for a, b in zip(*terms, strict=True)] for terms in scores]
    assert trained_advantages(groups, {"a": 2, "b": -0.5}) == expected


def test_gdpo_gives_no_advantage_for_terms_that_cancel_or_that_gave_no_score():
    assert trained_advantages([[answer(a=1, b=0), answer(a=0, b=50)]], {"a": 1, "b": 1}) == [0, 0]
    group = [answer(a=1, b=None), answer(a=1, b=3), answer(a=1, b=5)]
    assert trained_advantages([group], {"a": 1, "b": 1}) == pytest.approx([0, -1, 1], abs=1e-5)


def test_under_gdpo_a_failed_reply_is_never_ahead_and_a_long_reply_is_behind():
    group = [answer(a=1, b=1), answer(a=0.5, b=0), answer(UserCodeBug("no"), a=None, b=0)]
    *others, failed = trained_advantages([group], {"a": 1, "b": -1})
    assert failed < min(others)
    config = Grpo(maxNewTokens=10, overlong={"bufferTokens": 5}, advantage={"perReward": True})
    short, long = trained_advantages([[answer(a=1), answer(length=9, a=1)]], {"a": 1}, config)
    assert long < 0 < short

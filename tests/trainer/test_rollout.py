import asyncio
import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rljob_trainer.rollout.zero_advantage import ZeroAdvantageMonitor

from rljob_api import Grpo, Loss
from rljob_api.errors import EngineMismatch, NoLearningSignal
from rljob_api.manifest import parse_job
from rljob_api.training import DynamicSampling, Overlong
from rljob_trainer.data.order import row_for
from rljob_trainer.generation.engine import Response
from rljob_trainer.metrics.stats import Stats
from rljob_trainer.objectives import policy_loss
from rljob_trainer.rewards.scorer import Scores
from rljob_trainer.rollout.agreement import AgreementMonitor
from rljob_trainer.rollout.buffer import group_from_json, group_to_json
from rljob_trainer.rollout.dispatcher import BufferState, Dispatcher
from rljob_trainer.rollout.groups import make_batch, make_group
from rljob_trainer.types import Completion, Prompt, Row
from tests.api.refusals import job


def group(prompt_index, rewards, lengths=(2, 2), version=0, config=Grpo(), worker="a"):  # noqa: B008
    completions = [Completion([7] * n, [-0.1] * n, n == config.max_new_tokens) for n in lengths]
    return make_group(
        prompt_index, [prompt_index], Response(completions, version, worker), Scores(rewards, [], Stats()), config
    )


class Scripted:
    """An engine and a scorer whose answers take as many turns of the event loop as they are told to."""

    def __init__(self, delay=lambda row: 0, flat=lambda row: False):
        self.version, self._delay, self._flat = 0, delay, flat

    async def generate(self, request):
        version = self.version
        for _ in range(self._delay(request.prompt[0])):
            await asyncio.sleep(0)
        return Response([Completion([7], [-0.1], False)] * 2, version, "a")

    async def score(self, replies):
        return Scores([0, 0 if self._flat(int(replies.row.where)) else 1], [], Stats())


def pipeline(engine, **grpo):
    spec = parse_job(job(grpo={"generationsPerPrompt": 2} | grpo, data={"shuffle": False})).spec
    data = SimpleNamespace(train=[Prompt(Row(str(at), [], "", False, {}), [at]) for at in range(500)])
    return Dispatcher(spec, SimpleNamespace(decode=str), data, engine, engine)


def rows_of(batch):
    return [sample.token_ids[0] for sample in batch.samples[::2]]


@given(st.integers(0, 3), st.integers(1, 4), st.integers(0, 999), st.integers(1, 11))
def test_no_group_is_stale_or_starves_or_is_lost_in_a_resume(staleness, size, seed, resume_at):
    async def run():
        draw = random.Random(seed)
        engine = Scripted(delay=lambda row: draw.choice([0, 1, 5, 300]))
        line, trained = pipeline(engine, promptsPerStep=size, maxStaleness=staleness), []
        for engine.version in range(12):
            if engine.version == resume_at:
                stored = json.loads(json.dumps((await line.place()).to_json()))
                line = pipeline(engine, promptsPerStep=size, maxStaleness=staleness)
                line.restore(BufferState.from_json(stored))
            batch = await line.next_batch(engine.version)
            assert batch.stats.summary()["staleness_max"] <= staleness
            trained += rows_of(batch)
        place = await line.place()
        assert sorted([*trained, *place.unfinished, *(each.prompt_index for each in place.ready)]) == list(
            range(place.next_ticket)
        )
        assert len(trained) == 12 * size

    asyncio.run(run())


def test_a_step_waits_for_a_slow_group_only_at_its_last_chance():
    async def run():
        engine = Scripted(delay=lambda row: 2000 if row == 0 else 0)
        line = pipeline(engine, promptsPerStep=2, maxStaleness=2)
        return [rows_of(await line.next_batch(engine.version)) for engine.version in range(3)]

    assert asyncio.run(run()) == [[1, 2], [3, 4], [0, 5]]


def test_groups_that_wait_move_no_metric_of_the_step():
    async def metrics(waiting):
        line = pipeline(Scripted(), promptsPerStep=2, maxStaleness=3)
        line.restore(BufferState(8, [], [group(0, [0, 1]), group(1, [1, 1], (3, 5)), *waiting]))
        return dict((await line.next_batch(1)).stats.entries)

    alone = asyncio.run(metrics([]))
    crowded = asyncio.run(metrics([group(at, [-50, 900], (400, 512), 1, worker="b") for at in range(2, 8)]))
    assert (alone.pop("groups_waiting").value, crowded.pop("groups_waiting").value) == (0, 6)
    assert alone == crowded
    expected = {
        "reward_mean": 0.75,
        "gen_tokens_max": 5,
        "zero_advantage_rate": 0.5,
        "tokens_by_worker/a": 12,
        "staleness_mean": 1,
    }
    assert expected.items() <= Stats(alone).summary().items()


def test_statistics_survive_a_checkpoint_and_may_be_missing_from_one():
    original = group(3, [0.1, 0.7], (1, 9))
    stored = json.loads(json.dumps(group_to_json(original)))
    restored = group_from_json(stored)
    assert vars(restored) | {"samples": None} == vars(original) | {"samples": None}
    np.testing.assert_equal(*([vars(sample) for sample in each.samples] for each in (restored, original)))
    del stored["stats"]
    assert len(make_batch([group_from_json(stored)], 0, Grpo(), dropped=0, waiting=0).samples) == 2


@pytest.mark.parametrize(
    ("flat", "rows", "dropped"), [(lambda row: row % 2 == 0, [1, 3], 2), (lambda row: True, [4, 5], 4)]
)
def test_dynamic_sampling_refills_up_to_its_bound(flat, rows, dropped):
    batch = asyncio.run(pipeline(Scripted(flat=flat), promptsPerStep=2, dynamicSampling={"maxRounds": 3}).next_batch(0))
    assert (rows_of(batch), batch.stats.summary()["groups_dropped"]) == (rows, dropped)


def test_overlong_answers_are_penalized_and_filtered():
    config = Grpo(maxNewTokens=10, overlong=Overlong(bufferTokens=4, filter=True))
    shaped = group(0, [1, 1, 1], (6, 8, 10), config=config)
    assert shaped.rewards == [1, 0.5, 0]
    assert [each.trained_tokens for each in make_batch([shaped], 0, config, dropped=0, waiting=0).samples] == [
        6,
        8,
    ]


def test_only_a_job_that_never_had_a_signal_is_failed():
    assert "No learning signal" in ZeroAdvantageMonitor(3).check(Grpo(), 0)
    assert ZeroAdvantageMonitor(500, ever=True).check(Grpo(), 1) is None
    for signal, config in (
        (ZeroAdvantageMonitor(50), Grpo()),
        (ZeroAdvantageMonitor(3), Grpo(dynamicSampling=DynamicSampling())),
    ):
        with pytest.raises(NoLearningSignal, match="same reward"):
            signal.check(config, 0)


def measured(gaps):
    """The statistics of a step whose tokens' log-probabilities differ from the engine's by this much."""
    ours = torch.zeros(len(gaps))
    step = {"lengths": [len(gaps)], "advantages": [1.0], "total_tokens": len(gaps), "total_sequences": 1}
    stats = policy_loss(ours, old_logprobs=ours, generation_logprobs=-torch.tensor(gaps), config=Loss(), **step)[1]
    return Stats.from_json(stats.to_json())


def test_only_an_error_that_stays_high_and_is_not_one_wild_tokens_counts():
    high, low, wild = [0.3] * 10, [0.02] * 10, [0.01] * 999 + [12.0]
    agreement, counts = AgreementMonitor(), []
    for gaps in (high, high, low, high, [], high, wild):
        agreement = agreement.after(measured(gaps), 1.1)
        counts.append(agreement.high_steps)
    assert counts == [1, 2, 0, 1, 1, 2, 0]
    assert AgreementMonitor(2).check(measured(high), 1.1) is None
    assert "fails after 10 such steps" in AgreementMonitor(9).check(measured(high), 1.1)
    with pytest.raises(EngineMismatch, match="for 10 steps, and is 1.35"):
        AgreementMonitor(10).check(measured(high), 1.1)


def test_each_epoch_has_every_row_once_in_a_new_order():
    epochs = [[row_for(prompt_index, 20, 0, True) for prompt_index in range(start, start + 20)] for start in (0, 20)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(20))
    assert epochs[0] != epochs[1]

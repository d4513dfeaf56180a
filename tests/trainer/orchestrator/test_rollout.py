import asyncio
import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rljob_api import Grpo, Loss
from rljob_api.errors import EngineMismatch, InputError, JobError, NoLearningSignal, TooManyErrors
from rljob_api.manifest import parse_job
from rljob_api.training import DynamicSampling, Overlong
from rljob_trainer.base.stats import Stats
from rljob_trainer.base.types import Completion, Prompt, Row, Score, Trajectory, Turn
from rljob_trainer.batching.packing import Packer
from rljob_trainer.data.order import row_for
from rljob_trainer.objectives import policy_loss
from rljob_trainer.orchestrator.monitors.agreement import AgreementMonitor
from rljob_trainer.orchestrator.monitors.error_policy import ErrorMonitor, Tally
from rljob_trainer.orchestrator.monitors.learning_signal import ZeroAdvantageMonitor
from rljob_trainer.orchestrator.rollouts.buffer import BufferState, group_from_json, group_to_json
from rljob_trainer.orchestrator.rollouts.dispatcher import Dispatcher
from rljob_trainer.orchestrator.rollouts.groups import make_group, trained_samples
from rljob_trainer.orchestrator.rollouts.source import RolloutSettings, RolloutSource, RolloutState
from rljob_trainer.orchestrator.rollouts.step_stats import batch_stats
from rljob_trainer.workers.errors import Outage, UserCodeBug
from tests.api.refusals import job

FAILED = Outage("the judge is away")


def trajectory(prompt_index, reward, length=2, version=0, truncated=False, worker="a"):
    """Returns a trajectory with one turn. A reward of None stands for an outage."""
    turn = Turn([prompt_index], Completion([7] * length, [-0.1] * length, truncated), version, worker)
    score = Score(None, error=FAILED, failed={"judge"}) if reward is None else Score(reward, worked={"judge"})
    return Trajectory([turn], score)


def group(prompt_index, rewards, lengths=None, version=0, config=None, worker="a"):
    config = config or Grpo()
    trajectories = [
        trajectory(prompt_index, reward, length, version, length == config.max_new_tokens, worker)
        for reward, length in zip(rewards, lengths or [2] * len(rewards), strict=True)
    ]
    return make_group(prompt_index, trajectories, config)


async def turns(count):
    """Waits for `count` turns of the event loop, so that no test depends on a clock."""
    for _ in range(count):
        await asyncio.sleep(0)


def dispatcher(state=None, delay=lambda row: 0, flat=lambda row: False, **settings):
    async def roll_out(prompt_index, version):
        await turns(delay(prompt_index))
        return group(prompt_index, [0, 0 if flat(prompt_index) else 1], version=version)

    return Dispatcher(Grpo(generationsPerPrompt=2, **settings), roll_out, state or BufferState())


def rows_of(selection):
    return [taken.prompt_index for taken in selection.groups]


@given(st.integers(0, 3), st.integers(1, 4), st.integers(0, 999), st.integers(1, 11), st.booleans())
def test_no_group_is_stale_or_starves_or_is_lost_in_a_resume(staleness, size, seed, resume_at, dynamic):
    draw = random.Random(seed)
    settings = {"promptsPerStep": size, "maxStaleness": staleness, "delay": lambda _: draw.choice([0, 1, 5, 300])}
    if dynamic:
        settings |= {"dynamicSampling": {"maxRounds": 50}, "flat": lambda row: row % 3 > 0}

    async def run():
        line = dispatcher(**settings)
        trained = []
        for version in range(12):
            if version == resume_at:
                stored = json.loads(json.dumps(line.state().to_json()))
                line.close()
                line = dispatcher(BufferState.from_json(stored), **settings)
            selection = await line.take(version)
            assert all(version - taken.version <= staleness for taken in selection.groups)
            trained += rows_of(selection)
            await turns(draw.choice([0, 10, 400]))
        return trained, line.state()

    trained, state = asyncio.run(run())
    accounted = [*trained, *state.unfinished, *(ready.prompt_index for ready in state.ready)]
    useful = range(0, state.next_index, 3 if dynamic else 1)
    assert len(trained) == 12 * size
    assert len(set(accounted)) == len(accounted)
    assert set(trained) <= set(useful) <= set(accounted)


def test_a_step_waits_for_a_slow_group_only_at_its_last_chance():
    async def run():
        line = dispatcher(delay=lambda row: 2000 if row == 0 else 0, promptsPerStep=2, maxStaleness=2)
        return [rows_of(await line.take(version)) for version in range(3)]

    assert asyncio.run(run()) == [[1, 2], [3, 4], [0, 5]]


def test_dropped_groups_are_replaced_while_the_trainer_trains():
    async def run():
        settings = {"promptsPerStep": 4, "maxStaleness": 1, "dynamicSampling": {"maxRounds": 10}}
        line = dispatcher(delay=lambda _: 10, flat=lambda row: row % 5 < 3, **settings)
        await line.take(0)
        await turns(200)
        taking = asyncio.create_task(line.take(1))
        await turns(1)
        return taking.result()

    assert [row % 5 >= 3 for row in rows_of(asyncio.run(run()))] == [True] * 4


@pytest.mark.parametrize(
    ("flat", "rows", "dropped"), [(lambda row: row % 2 == 0, [1, 3], 2), (lambda row: True, [4, 5], 4)]
)
def test_dynamic_sampling_refills_up_to_its_bound(flat, rows, dropped):
    selection = asyncio.run(dispatcher(flat=flat, promptsPerStep=2, dynamicSampling={"maxRounds": 3}).take(0))
    assert rows_of(selection) == rows
    assert len(selection.dropped) == dropped


class Scripted:
    """An episode runner whose rewards are a function of the row."""

    def __init__(self, rewards):
        self._rewards = rewards

    async def run_group(self, prompt, sampling, step):
        (row,) = prompt.ids
        return [trajectory(row, reward, version=step) for reward in self._rewards(row)]


class Rows:
    def training_row(self, prompt_index, skipped=0):
        return SimpleNamespace(name="train"), prompt_index

    def prompt(self, dataset, row):
        return Prompt(Row(str(row), [], "", False, {}), [row])


async def one_step(rewards, buffer=None, version=0, **settings):
    """Runs one step, and returns the batches of two ranks and the step's rollout statistics."""
    spec = parse_job(job(grpo=settings, data={"shuffle": False}, errorPolicy={"maxRate": 0.9})).spec
    state = RolloutState(buffer or BufferState())
    source = RolloutSource(RolloutSettings.of(spec), state, Rows(), None, None, Scripted(rewards), None)
    by_rank = await source.next_batch(version, Packer(4, trees=True, ranks=2))
    report = await source.finish_step(version, Stats(), 1.1)
    return [rank_batch for (rank_batch,) in by_rank], report.rollout


def test_each_rank_is_sent_its_own_samples_and_the_totals_of_all():
    rank_batches, _ = asyncio.run(one_step(lambda _: [0, 1], promptsPerStep=4, generationsPerPrompt=2))
    rows = [[int(sample.token_ids[0]) for (sample,) in rank_batch.examples] for rank_batch in rank_batches]
    assert sorted(rows[0] + rows[1]) == [0, 0, 1, 1, 2, 2, 3, 3]
    assert len(rows[0]) == len(rows[1])
    assert [rank_batch.total_samples for rank_batch in rank_batches] == [8, 8]


def test_a_sample_that_an_outage_cost_is_no_part_of_the_loss_or_of_its_groups_baseline():
    rewards = {0: [None, 1, 3], 1: [None] * 3}
    settings = {"promptsPerStep": 2, "generationsPerPrompt": 3, "advantage": {"normalize": False, "leaveOneOut": False}}
    rank_batches, stats = asyncio.run(one_step(rewards.get, **settings))
    assert sorted(sample.advantages[-1] for rank_batch in rank_batches for (sample,) in rank_batch.examples) == [-1, 1]
    assert [rank_batch.total_tokens for rank_batch in rank_batches] == [4, 4]
    assert stats.summary()["reward_mean"] == 2
    assert stats.summary()["error_rate"] == 4 / 6


def failing_step(rate, seed, groups=8, steps=300):
    """Returns the step at which a randomly failing reward ends an attempt under the default policy, or None."""
    draw = random.Random(seed)
    monitor = ErrorMonitor(0.1)
    for step in range(1, steps + 1):
        failed = sum(draw.random() < rate for _ in range(groups))
        try:
            monitor.check(Tally(groups, failed), FAILED if failed else None, trained=True)
        except TooManyErrors:
            return step
    return None


def test_a_low_rate_of_errors_is_borne_and_a_high_one_ends_the_attempt_soon():
    assert {failing_step(0.02, seed) for seed in range(20)} == {None}
    assert max(failing_step(0.3, seed) for seed in range(20)) <= 15
    assert failing_step(1, 0) == 1


def test_an_outage_after_a_long_clean_run_ends_the_attempt_at_once():
    monitor = ErrorMonitor(0.1)
    for _ in range(100):
        monitor.check(Tally(8, 0), None, trained=True)
    with pytest.raises(TooManyErrors, match="100% of the samples of the last 8 groups.*the judge is away"):
        monitor.check(Tally(8, 8), FAILED, trained=True)


@pytest.mark.parametrize(
    ("error", "trained", "raised"),
    [
        (UserCodeBug("a typo"), False, InputError),
        (UserCodeBug("a typo"), True, TooManyErrors),
        (FAILED, False, TooManyErrors),
    ],
)
def test_only_a_reward_that_has_never_worked_for_a_fault_of_its_own_is_final(error, trained, raised):
    with pytest.raises(JobError) as caught:
        ErrorMonitor(0.1).check(Tally(8, 8), error, trained=trained)
    assert caught.type is raised


def test_groups_that_wait_move_no_metric_of_the_step():
    def metrics(waiting):
        buffer = BufferState(8, [], [group(0, [0, 1]), group(1, [1, 1], (3, 5)), *waiting])
        settings = {"promptsPerStep": 2, "generationsPerPrompt": 2, "maxStaleness": 3}
        return dict(asyncio.run(one_step(lambda _: [0, 1], buffer, version=1, **settings))[1].entries)

    alone = metrics([])
    crowded = metrics([group(at, [-50, 900], (400, 512), 1, worker="b") for at in range(2, 8)])
    assert alone.pop("groups_waiting").value == 0
    assert crowded.pop("groups_waiting").value == 6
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
    # A checkpoint omits `worked`, because a term that worked before a restart may fail after the restart.
    apart = {"episodes": None, "worked": None}
    assert vars(restored) | apart == vars(original) | apart
    np.testing.assert_equal(*([vars(sample) for sample in each.samples] for each in (restored, original)))
    del stored["stats"]
    assert batch_stats([group_from_json(stored)], 0, Grpo()).summary()["groups"] == 1


def test_only_the_sampled_tokens_of_several_turns_are_trained_on():
    first = Turn([1, 2], Completion([3, 4], [-0.5, -1.0], False), 0, "a")
    second = Turn([9], Completion([5], [-2.0], False), 0, "a", after=0)
    (sample,) = Trajectory([first, second], Score(1)).to_samples(0.5)
    assert sample.token_ids.tolist() == [1, 2, 3, 4, 9, 5]
    assert sample.sampler_logprobs.tolist() == [0, 0, -0.5, -1, 0, -2]
    assert sample.advantages.tolist() == [0, 0, 0.5, 0.5, 0, 0.5]


def test_overlong_completions_are_penalized_and_filtered():
    config = Grpo(maxNewTokens=10, overlong=Overlong(bufferTokens=4, filter=True))
    shaped = group(0, [1, 1, 1], (6, 8, 10), config=config)
    assert shaped.rewards == [1, 0.5, 0]
    assert [sample.trained_tokens for sample in trained_samples([shaped], config)] == [6, 8]


def test_only_a_job_that_never_had_a_signal_is_failed():
    assert "No learning signal" in ZeroAdvantageMonitor(3).check(Grpo(), {"reward_mean": 0})
    assert ZeroAdvantageMonitor(500, ever=True).check(Grpo(), {"reward_mean": 1}) is None
    for signal, config in (
        (ZeroAdvantageMonitor(50), Grpo()),
        (ZeroAdvantageMonitor(3), Grpo(dynamicSampling=DynamicSampling())),
    ):
        with pytest.raises(NoLearningSignal, match="same reward"):
            signal.check(config, {"reward_mean": 0})


def measured(gaps):
    """Returns the statistics of a step whose log-probabilities differ from the engine's by `gaps`."""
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

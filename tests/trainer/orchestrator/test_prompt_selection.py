"""Tests adaptive prompt selection, mostly on a simulated model whose chance of success on each row is known."""

import asyncio
import json
import random
from collections import Counter
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import pytest

from rljob_api.manifest import parse_job
from rljob_trainer.base.stats import Stats
from rljob_trainer.base.types import Completion, Prompt, Row, Score, Trajectory, Turn
from rljob_trainer.batching.packing import Packer
from rljob_trainer.data.datasets import Datasets
from rljob_trainer.orchestrator.rollouts.history import HALF_LIVES, RowHistory, disagreement
from rljob_trainer.orchestrator.rollouts.source import RolloutSettings, RolloutSource, RolloutState
from tests.api.refusals import job
from tests.helpers import COLOURS, game_job
from tests.trainer.run.test_resume import assert_same_run
from tools.tiny import policy_job


@dataclass
class Sized:
    name: str
    rows: int

    def __len__(self):
        return self.rows


class Numbers(Datasets):
    """Has the real order of rows and sets, but each prompt is only its row's number."""

    def __init__(self, spec, rows):
        self._data, self._seed = spec.data, spec.seed
        self.training = [Sized(name, rows) for name in spec.data.training]

    def prompt(self, dataset, row):
        return Prompt(Row(str(row), [], "", False, {}), [row], dataset.name)


class Simulation:
    """Runs steps in which a rollout of `row` at `step` earns 1 with the probability `chance(row, step)`."""

    def __init__(self, chance, rows, data=None, **settings):
        grpo = {"promptsPerStep": 8, "generationsPerPrompt": 8, "promptSelection": "adaptive"} | settings
        self.spec = parse_job(job(grpo=grpo, data=data or {})).spec
        self.chance, self.rows = chance, rows
        self.rewards = {}  # Each row has the rewards that were last sampled for it.
        self.calls, self.reports, self.state = [], [], RolloutState().to_json()

    async def run_group(self, prompt, sampling, step):
        (row,) = prompt.ids
        self.calls.append((prompt.dataset, row, sampling.episodes))
        draw = random.Random(sampling.seed)
        turn = Turn([row], Completion([7], [-0.1], False), step, "engine")
        rewards = [float(draw.random() < self.chance(row, step)) for _ in range(sampling.episodes)]
        self.rewards[row] = rewards
        return [Trajectory([turn], Score(reward)) for reward in rewards]

    def run(self, steps):
        """Goes on from the stored state, as a resumed job does."""

        async def train():
            state = RolloutState.from_json(json.loads(json.dumps(self.state)))
            data = Numbers(self.spec, self.rows)
            source = RolloutSource(RolloutSettings.of(self.spec), state, data, None, None, self, None)
            for version in range(len(self.reports), len(self.reports) + steps):
                await source.next_batch(version, Packer(4096, trees=True, ranks=1))
                self.reports.append(await source.finish_step(version, Stats(), 1.1))
            self.state = await source.saved_state()
            await source.close()

        asyncio.run(train())
        return self

    def metric(self, name):
        return [report.rollout.summary()[name] for report in self.reports]

    def signal_per_token(self, since=0):
        useful = [
            (1 - flat) * report.rollout.entries["zero_advantage_rate"].count
            for flat, report in zip(self.metric("zero_advantage_rate"), self.reports, strict=True)
        ]
        return sum(useful[since:]) / sum(self.metric("generated_tokens")[since:])


def one_in_five_teaches(row, step):
    return [0.5, 0, 0, 1, 1][row % 5]


def test_disagreement_is_the_share_of_unequal_pairs():
    assert [disagreement(each) for each in ([5, 5, 5], [0, 1], [2, 2, 10, 10], [1, 2, 3])] == pytest.approx(
        [0, 1, 2 / 3, 1]
    )


def test_where_rows_repeat_more_tokens_teach_and_no_row_is_shut_out():
    uniform = Simulation(one_in_five_teaches, 20, promptSelection="uniform").run(40)
    adaptive = Simulation(one_in_five_teaches, 20).run(150)
    assert adaptive.signal_per_token() > 2 * uniform.signal_per_token()
    assert adaptive.calls[:20] == uniform.calls[:20], "the first epoch takes every row"
    assert {row for _, row, _ in adaptive.calls[200:]} == set(range(20))


def test_the_only_row_that_teaches_does_not_fill_the_steps():
    taken = Counter(row for _, row, _ in Simulation(lambda row, _: 0.5 * (row == 0), 32).run(60).calls)
    assert 2 < taken[0] / (taken.total() / 32) < 4


def test_the_selection_follows_a_model_that_learns():
    def moving_front(row, step):
        return 1 / (1 + np.exp(row - step / 3))

    uniform, adaptive = (
        Simulation(moving_front, 50, promptSelection=kind).run(120) for kind in ("uniform", "adaptive")
    )
    assert adaptive.signal_per_token(since=20) > 1.4 * uniform.signal_per_token(since=20)


@pytest.mark.parametrize(("steps_to_change", "is_short"), [(8, True), (10**6, False)])
def test_evidence_ages_as_fast_as_the_model_changes(steps_to_change, is_short):
    history = RowHistory.of_new_rows(40)
    for step in range(400):
        for row in range(step % 4, 40, 4):
            teaches = random.Random(f"{row}/{step // steps_to_change}").random() < 0.3
            history.add(row, step, [0, teaches])
    assert (HALF_LIVES[np.argmin(history.errors)] <= 16) == is_short


def test_new_rows_are_screened_and_the_group_is_then_sampled_afresh():
    settings = {"generationsPerPrompt": 16}
    uniform = Simulation(one_in_five_teaches, 10**4, promptSelection="uniform", **settings).run(60)
    adaptive = Simulation(one_in_five_teaches, 10**4, **settings).run(60)
    assert adaptive.signal_per_token(since=10) > 1.4 * uniform.signal_per_token(since=10)
    assert sum(adaptive.metric("generated_tokens")) == sum(size for *_, size in adaptive.calls)
    assert sum(adaptive.metric("groups_screened_out")) > 200
    assert set(adaptive.metric("error_rate")) == {0}
    screened = {row for _, row, size in adaptive.calls if size == 4}
    passed = {row: rewards for row, rewards in adaptive.rewards.items() if row in screened and len(rewards) == 16}
    assert all(rewards == uniform.rewards[row] for row, rewards in passed.items())
    assert any(len(set(rewards[:4])) == 1 for rewards in passed.values()), "a group does not begin with its screen"


@pytest.mark.parametrize("chance", [0.03, 0.5])
def test_rows_that_are_all_alike_are_not_screened(chance):
    sizes = Counter(size for *_, size in Simulation(lambda *_: chance, 10**4).run(100).calls)
    assert sizes[3] < 0.02 * sizes[8]


def test_a_mixture_keeps_its_weights_even_if_one_set_teaches_nothing():
    sets = [{"name": name, "uri": "/a.csv", "weight": weight} for name, weight in (("a", 3), ("b", 1))]
    simulation = Simulation(one_in_five_teaches, 10, data={"train": None, "mixture": sets}).run(20)
    assert set(simulation.metric("groups_by_dataset/a")) == {6}
    assert min(simulation.state["prompts"]["skipped"].values()) > 0


@pytest.mark.parametrize("rows", [20, 10**4])
@pytest.mark.parametrize("dynamic", [None, {"maxRounds": 2}])
def test_a_resumed_selection_makes_the_same_choices(rows, dynamic):
    whole, resumed = (Simulation(one_in_five_teaches, rows, dynamicSampling=dynamic) for _ in range(2))
    assert whole.run(30).calls == resumed.run(2).run(11).run(17).calls
    assert whole.state == resumed.state


def test_an_asynchronous_job_keeps_the_rows_of_its_unfinished_groups_and_no_others():
    simulation = Simulation(one_in_five_teaches, 20, maxStaleness=2, dynamicSampling={"maxRounds": 2}).run(12)
    buffer, rows = RolloutState.from_json(simulation.state).buffer, dict(simulation.state["prompts"]["rows"])
    assert buffer.ready
    assert all(group.samples[0].token_ids[0] == rows[group.prompt_index] for group in buffer.ready)
    assert len(simulation.run(30).state["prompts"]["rows"]) < 50
    assert fmean(simulation.metric("zero_advantage_rate")[10:]) < 0.2


def test_a_million_rows_take_eight_bytes_each():
    history = RowHistory.of_new_rows(10**6)
    history.add(999_999, 3, [0, 1])
    assert history.records.nbytes == 8 * 10**6
    assert RowHistory.from_json(history.to_json()).records[-1] == history.records[-1]


def test_dropped_groups_count_in_the_tokens_and_in_the_mean_of_all_rewards():
    settings = {"promptSelection": "uniform", "promptsPerStep": 2, "dynamicSampling": {"maxRounds": 8}}
    simulation = Simulation(lambda row, _: [0.5, 1, 1][row], 3, data={"shuffle": False}, **settings).run(1)
    metrics = simulation.reports[0].rollout.summary()
    assert (metrics["groups_dropped"], metrics["generated_tokens"], metrics["tokens_by_worker/engine"]) == (2, 32, 32)
    assert metrics["reward_mean_all"] == pytest.approx((metrics["reward_mean"] + 1) / 2)


def test_a_real_job_with_adaptive_selection_resumes_bit_for_bit(runner, model):
    def adaptive(steps):
        grpo = {"promptSelection": "adaptive", "generationsPerPrompt": 8}
        return policy_job(model, grpo=grpo, maxSteps=steps, model={"lora": {"rank": 4}}, logging={"samples": 2})

    runner(adaptive(4))
    resumed = runner(adaptive(8))
    assert_same_run(resumed, runner(adaptive(8), output="whole"))
    state = json.loads((resumed.folder / "checkpoints/step-8/state.json").read_text())
    assert state["task"]["prompts"]["skipped"]["train"] > 0


def test_an_asynchronous_game_may_turn_adaptive_selection_on_when_it_resumes(runner, model):
    def game(steps, selection):
        grpo = {"promptSelection": selection, "maxStaleness": 1}
        return game_job(model, grpo=grpo, maxSteps=steps, data={"train": {"seeds": {"count": 12}}})

    runner(COLOURS, game(2, "uniform"))
    resumed = runner(COLOURS, game(8, "adaptive"))
    assert (resumed.result["step"], "Resumed at step 2" in resumed.err) == (8, True)
    state = json.loads((resumed.folder / "checkpoints/step-8/state.json").read_text())
    assert state["task"]["prompts"]["skipped"]["train"] > 0

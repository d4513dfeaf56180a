"""The orchestrator's side of an algorithm that trains on its own rollouts."""

import asyncio
import logging
import math
import random
from dataclasses import asdict, dataclass

from rljob_api import Grpo, Spec
from rljob_api.base import Json
from rljob_api.errors import JobError
from rljob_trainer.data.datasets import Datasets
from rljob_trainer.data.order import row_for
from rljob_trainer.environments.base import Environment, Sampling
from rljob_trainer.metrics.stats import Stats, Total
from rljob_trainer.rendering.renderer import Renderer
from rljob_trainer.rollout.agreement import AgreementMonitor
from rljob_trainer.rollout.buffer import BufferState
from rljob_trainer.rollout.dispatcher import Dispatcher, Selection
from rljob_trainer.rollout.error_policy import ErrorMonitor, Tally
from rljob_trainer.rollout.groups import batch_stats, error_rate, make_group, pack_updates, trained_samples
from rljob_trainer.rollout.learning_signal import ZeroAdvantageMonitor
from rljob_trainer.rollout.packing import Packer
from rljob_trainer.rollout.validation import row_stats
from rljob_trainer.types import Group, Prompt, Shard

log = logging.getLogger(__name__)
VALIDATION_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class RolloutState:
    """What a checkpoint keeps of the rollouts."""

    buffer: BufferState = BufferState()
    signal: ZeroAdvantageMonitor = ZeroAdvantageMonitor()
    agreement: AgreementMonitor = AgreementMonitor()

    def to_json(self) -> Json:
        return {"buffer": self.buffer.to_json(), "signal": asdict(self.signal), "agreement": asdict(self.agreement)}

    @classmethod
    def from_json(cls, data: Json) -> "RolloutState":
        buffer = BufferState.from_json(data["buffer"])
        return cls(buffer, ZeroAdvantageMonitor(**data["signal"]), AgreementMonitor(**data["agreement"]))


@dataclass(frozen=True)
class StepReport:
    """What the orchestrator adds to a step's record."""

    rollout: Stats
    samples: list[Json]
    warnings: list[str]
    place: RolloutState  # without its groups: enough to resume from, should the orchestrator be lost


@dataclass(frozen=True)
class _Packing:
    """Groups that are being packed, on a thread."""

    groups: list[Group]
    packer: Packer
    shards: asyncio.Future[list[list[Shard]]]


class RolloutSource:
    """A step is `next_batch`, then the ranks' updates, then `finish_step`. Rollouts go on in between."""

    def __init__(
        self, spec: Spec, grpo: Grpo, data: Datasets, renderer: Renderer, environment: Environment, state: RolloutState
    ) -> None:
        self._spec = spec
        self._grpo = grpo
        self._data = data
        self._renderer = renderer
        self._environment = environment
        self._state = state  # as of the last finished step
        self._dispatcher = Dispatcher(grpo, self._roll_out, state.buffer)
        self._errors = ErrorMonitor(spec.error_policy.max_rate)
        self._selection = Selection([], 0, 0)
        self._packing: _Packing | None = None
        self._looking_ahead: asyncio.Task[None] | None = None
        self._signal_warning: str | None = None
        self._hopeless: JobError | None = None

    async def next_batch(self, version: int, packer: Packer) -> list[list[Shard]]:
        """For each rank, its shard of each update of the step that trains weights `version`."""
        if self._hopeless:
            raise self._hopeless
        if self._looking_ahead:
            self._looking_ahead.cancel()
        selection = self._selection = await self._dispatcher.take(version)
        groups = selection.groups
        failed = error_rate(groups, self._grpo).value * len(groups)
        error = next(filter(None, (group.error for group in groups)), None)
        self._check_errors(self._errors, Tally(len(groups) + selection.dropped, failed), error, version)
        shards = await self._pack(groups, packer)
        if self._grpo.max_staleness:
            self._looking_ahead = asyncio.create_task(self._pack_ahead(version + 1, packer))
        return shards

    async def finish_step(self, version: int, train: Stats, error_limit: float) -> StepReport:
        """`error_limit` is the most token_mult_prob_error that rounding explains."""
        selection = self._selection
        rollout = batch_stats(selection.groups, version, self._grpo) | {
            "groups_dropped": Total(selection.dropped),
            "groups_waiting": Total(selection.waiting),
        }
        learnable = any(sample.advantages.any() for sample in trained_samples(selection.groups, self._grpo))
        signal = self._state.signal.after(learnable)
        agreement = self._state.agreement
        if not self._grpo.max_staleness:
            agreement = agreement.after(train, error_limit)
        self._state = RolloutState(self._dispatcher.state(), signal, agreement)
        place = RolloutState(self._state.buffer.without_groups(), signal, agreement)
        return StepReport(rollout, self._samples(), self._warnings(train + rollout, error_limit), place)

    async def validate(self, name: str, version: int) -> dict[str, float]:
        """`error_rate` is among the metrics only if some sample was left out."""
        settings = self._spec.validation
        dataset = self._data.validation[name]
        temperature = settings.temperature
        if temperature is None:
            temperature = 0 if settings.samples_per_prompt == 1 else self._grpo.temperature
        stats = Stats()
        error = None
        for start in range(0, len(dataset), VALIDATION_ROWS_AT_ONCE):
            rows = range(start, min(start + VALIDATION_ROWS_AT_ONCE, len(dataset)))
            samplings = {row: self._sampling(settings.samples_per_prompt, temperature, f"{name}/{row}") for row in rows}
            groups = (self._environment.run_group(dataset.prompt(row), samplings[row], version) for row in rows)
            for trajectories in await asyncio.gather(*groups):
                versions = {turn.version for trajectory in trajectories for turn in trajectory.turns}
                assert versions == {version}, "validation must measure the weights that get saved"
                stats += row_stats(trajectories, verifiable=bool(self._spec.verifiable))
                error = next(filter(None, (trajectory.score.error for trajectory in trajectories)), error)
        metrics = stats.summary()
        tally = Tally(len(dataset), metrics["error_rate"] * len(dataset))
        self._check_errors(ErrorMonitor(self._spec.error_policy.max_rate), tally, error, version)
        return {metric: value for metric, value in metrics.items() if metric != "error_rate" or value}

    async def saved_state(self) -> Json:
        return self._state.to_json()

    async def close(self) -> None:
        self._dispatcher.close()

    async def _roll_out(self, prompt_index: int, version: int) -> Group:
        sampling = self._sampling(self._grpo.generations_per_prompt, self._grpo.temperature, str(prompt_index))
        trajectories = await self._environment.run_group(self._prompt(prompt_index), sampling, version)
        return make_group(prompt_index, trajectories, self._grpo)

    def _prompt(self, prompt_index: int) -> Prompt:
        train = self._data.train
        return train.prompt(row_for(prompt_index, len(train), self._spec.seed, self._spec.data.shuffle))

    def _sampling(self, episodes: int, temperature: float, key: str) -> Sampling:
        seed = random.Random(f"{self._spec.seed}/{key}").getrandbits(62)
        top_p = self._grpo.top_p if temperature else 1.0
        return Sampling(episodes, self._grpo.max_new_tokens, temperature, top_p, seed)

    def _check_errors(self, monitor: ErrorMonitor, tally: Tally, error: JobError | None, version: int) -> None:
        monitor.check(tally, error, trained=version > 0)
        if error:
            log.warning("%.1f%% of samples are left out. One of them: %s", 100 * tally.failed / tally.groups, error)

    def _pack(self, groups: list[Group], packer: Packer) -> asyncio.Future[list[list[Shard]]]:
        if not self._packing or (self._packing.groups, self._packing.packer) != (groups, packer):
            work = asyncio.to_thread(pack_updates, trained_samples(groups, self._grpo), self._grpo, packer)
            self._packing = _Packing(groups, packer, asyncio.ensure_future(work))
        return self._packing.shards

    async def _pack_ahead(self, version: int, packer: Packer) -> None:
        """Packs the groups that the next step is likely to take, while the ranks train."""
        try:
            self._pack(await self._dispatcher.preview(version), packer)
        except Exception:  # that step's own `take` raises it
            return

    def _warnings(self, stats: Stats, error_limit: float) -> list[str]:
        """Of a job that spends GPU time in vain. If that has gone on too long, the next step fails."""
        signal = self._state.signal
        try:
            warning = signal.check(self._grpo, stats.summary().get("reward_mean", math.nan))
            mismatch = self._state.agreement.check(stats, error_limit)
        except JobError as error:
            self._hopeless = error
            return []
        self._signal_warning = (warning or self._signal_warning) if signal.flat_steps else None
        return list(filter(None, [mismatch, self._signal_warning]))

    def _samples(self) -> list[Json]:
        """For samples.jsonl: the first rollout of each group, then the second, and so on."""
        groups = self._selection.groups
        places = range(self._grpo.generations_per_prompt)
        picks = [(group, place) for place in places for group in groups if place < len(group.samples)]
        return [self._describe(group, place) for group, place in picks[: self._spec.logging.samples]]

    def _describe(self, group: Group, place: int) -> Json:
        row = self._prompt(group.prompt_index).row
        sample = group.samples[place]
        return {
            "prompt": row.prompt[-1]["content"],
            "completion": self._renderer.decode(sample.token_ids[sample.loss_mask].tolist()),
            "reward": group.rewards[place],
            "advantage": float(sample.advantages[sample.loss_mask][0]),
            "answer": row.answer,
            "row": row.where,
            "version": group.version,
        }

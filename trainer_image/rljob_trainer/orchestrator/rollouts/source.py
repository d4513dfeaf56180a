"""Runs the orchestrator's side of an algorithm that trains on its own rollouts."""

import asyncio
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace

from rljob_api import Grpo, Spec
from rljob_api.base import Json
from rljob_api.errors import JobError
from rljob_api.inputs import Source
from rljob_api.training import ErrorPolicy
from rljob_trainer.base.images import readable
from rljob_trainer.base.stats import Stats
from rljob_trainer.base.types import Group, Prompt, RankBatch, TrainingSample
from rljob_trainer.batching.packing import Packer
from rljob_trainer.data.datasets import Datasets
from rljob_trainer.inference.engine import Engine
from rljob_trainer.inference.teacher import TeacherClient
from rljob_trainer.orchestrator.distillation import with_teacher_advantages
from rljob_trainer.orchestrator.episodes.base import EpisodeRunner, Sampling
from rljob_trainer.orchestrator.monitors.agreement import (
    STEPS_BETWEEN_PROBES,
    AgreementMonitor,
    is_far_off,
    probe_requests,
)
from rljob_trainer.orchestrator.monitors.episode_faults import EpisodeFaults
from rljob_trainer.orchestrator.monitors.error_policy import ErrorMonitor, Tally
from rljob_trainer.orchestrator.monitors.error_rates import RateMonitor
from rljob_trainer.orchestrator.monitors.learning_signal import ZeroAdvantageMonitor
from rljob_trainer.orchestrator.rollouts.buffer import BufferState
from rljob_trainer.orchestrator.rollouts.dispatcher import Dispatcher, Selection
from rljob_trainer.orchestrator.rollouts.groups import advantage_scale, make_group, pack_updates, trained_samples
from rljob_trainer.orchestrator.rollouts.prompts import PromptSelector, PromptState
from rljob_trainer.orchestrator.rollouts.step_stats import (
    batch_stats,
    dataset_stats,
    error_rate,
    sampled_stats,
    token_counts,
)
from rljob_trainer.text.renderer import Renderer


@dataclass(frozen=True)
class RolloutSettings:
    """Holds the parts of a job's spec that shape its rollouts."""

    grpo: Grpo
    sampling: Sampling
    error_policy: ErrorPolicy
    training_sets: Mapping[str, Source]
    logged_samples: int  # Each step writes this many rollouts to samples.jsonl.
    term_weights: Mapping[str, Mapping[str, float]]  # Each training set maps to the weights of its reward terms.

    @classmethod
    def of(cls, spec: Spec) -> "RolloutSettings":
        grpo = spec.grpo
        assert grpo
        sampling = Sampling.of(spec, grpo.generations_per_prompt, grpo.max_new_tokens, grpo.temperature)
        sampling = replace(sampling, keeps_routes=grpo.router_replay)
        weights = {name: spec.term_weights(name) for name in spec.data.training}
        return cls(grpo, sampling, spec.error_policy, spec.data.training, spec.logging.samples, weights)


@dataclass(frozen=True)
class RolloutState:
    """Holds the state of the rollouts that a checkpoint stores."""

    buffer: BufferState = BufferState()
    signal: ZeroAdvantageMonitor = ZeroAdvantageMonitor()
    agreement: AgreementMonitor = AgreementMonitor()
    prompts: PromptState = PromptState()

    def compact(self) -> "RolloutState":
        """Returns the state without its large parts, which are the finished groups and the rows' histories."""
        return replace(self, buffer=self.buffer.without_groups(), prompts=replace(self.prompts, histories={}))

    def to_json(self) -> Json:
        monitors = {"signal": asdict(self.signal), "agreement": asdict(self.agreement)}
        return {"buffer": self.buffer.to_json(), "prompts": self.prompts.to_json()} | monitors

    @classmethod
    def from_json(cls, data: Json) -> "RolloutState":
        buffer = BufferState.from_json(data["buffer"])
        prompts = PromptState.from_json(data["prompts"]) if "prompts" in data else PromptState()
        return cls(buffer, ZeroAdvantageMonitor(**data["signal"]), AgreementMonitor(**data["agreement"]), prompts)


@dataclass(frozen=True)
class StepReport:
    """Holds the orchestrator's part of a step's record."""

    rollout: Stats
    samples: list[Json]
    warnings: list[str]
    # The position is a compact state, but is enough to resume from if the orchestrator is lost.
    position: RolloutState
    generating_seconds: float  # Groups were under way for this long since the previous step.
    wants_probe: bool  # If true, the next step must check that the engine has the newest weights.


@dataclass(frozen=True)
class _Packing:
    """Tracks the groups that a thread is packing into batches."""

    groups: list[Group]
    packer: Packer
    rank_batches: asyncio.Future[list[list[RankBatch]]]


class RolloutSource:
    """Supplies GRPO's batches. The ranks call `next_batch`, update, and call `finish_step`, while rollouts go on."""

    def __init__(
        self,
        settings: RolloutSettings,
        state: RolloutState,
        data: Datasets,
        renderer: Renderer,
        engine: Engine,
        episodes: EpisodeRunner,
        teacher: TeacherClient | None,
    ) -> None:
        self._settings = settings
        self._grpo = settings.grpo
        self._data = data
        self._renderer = renderer
        self._engine = engine
        self._episodes = episodes
        self._teacher = teacher
        self._state = state  # The state is as of the last finished step.
        self._prompts = PromptSelector(settings.grpo, data, settings.sampling.seed, state.prompts)
        self._prompts.resume([*state.buffer.unfinished, *(group.prompt_index for group in state.buffer.ready)])
        self._dispatcher = Dispatcher(settings.grpo, self._roll_out, state.buffer)
        self._errors = ErrorMonitor(settings.error_policy.max_rate)
        self._rates = RateMonitor()
        self._faults = EpisodeFaults(self._grpo.prompts_per_step * self._grpo.generations_per_prompt)
        self._selection = Selection([])
        self._packing: _Packing | None = None
        self._looking_ahead: asyncio.Task[None] | None = None
        self._probed_at = -math.inf  # The last probe of the engine checked this version of the weights.
        self._signal_warning: str | None = None
        self._hopeless: JobError | None = None

    async def next_batch(self, version: int, packer: Packer) -> list[list[RankBatch]]:
        """Returns, for each rank, the rank's batch for each update of the step that trains weights `version`."""
        if self._hopeless:
            raise self._hopeless
        if self._looking_ahead:
            self._looking_ahead.cancel()
        selection = self._selection = await self._dispatcher.take(version)
        groups = selection.groups
        failed = (
            error_rate([group for group in groups if group.error], self._grpo).total / self._grpo.generations_per_prompt
        )
        error = next(filter(None, (group.error for group in groups)), None)
        self._errors.check_and_warn(Tally(len(groups) + len(selection.dropped), failed), error, trained=version > 0)
        rank_batches = await self._pack(groups, packer)
        if self._grpo.max_staleness:
            self._looking_ahead = asyncio.create_task(self._pack_ahead(version + 1, packer))
        return rank_batches

    async def probe(self, version: int, packer: Packer) -> list[RankBatch]:
        """Returns each rank's batch of a few fresh completions. The engine must have been given weights `version`."""
        self._probed_at = version
        requests = probe_requests(self._selection.groups, self._grpo)
        responses = await asyncio.gather(*map(self._engine.generate, requests))
        return packer.pack(
            [
                [
                    TrainingSample.of_completion(request.prompt, completion.ids, completion.logprobs, 0).with_images(
                        request.images
                    )
                ]
                for request, response in zip(requests, responses, strict=True)
                if response.version == version
                for completion in response.completions
            ]
        )

    async def finish_step(
        self, version: int, train: Stats, error_limit: float, probe: Stats | None = None
    ) -> StepReport:
        """Updates the monitors after a step, and returns the step's report.

        `error_limit` is the highest token_mult_prob_error that rounding explains. `probe` holds the statistics of the
        step's probe, if the step had a probe.
        """
        selection = self._selection
        rollout = batch_stats(selection.groups, version, self._grpo) | sampled_stats(selection).entries
        datasets = [self._data.training_row(group.prompt_index)[0].name for group in selection.groups]
        rollout += dataset_stats(selection.groups, datasets, self._settings.training_sets)
        learnable = any(sample.advantages.any() for sample in trained_samples(selection.groups, self._grpo))
        signal = self._state.signal.after(learnable)
        is_suspect = self._grpo.max_staleness > 0 and is_far_off(train, error_limit)
        on_equal_weights = (probe or Stats()) if is_suspect else train
        agreement = self._state.agreement.after(on_equal_weights, error_limit)
        is_probe_due = agreement.high_steps > 0 or version + 1 >= self._probed_at + STEPS_BETWEEN_PROBES
        samples = self._samples(version)
        self._prompts.learn([*selection.groups, *selection.dropped], version)
        self._state = RolloutState(self._dispatcher.state(), signal, agreement, self._prompts.state())
        warnings = self._warnings(on_equal_weights + rollout, error_limit)
        warnings += self._rates.after_step(rollout.summary(), selection.groups) + self._faults.warnings()
        seconds = self._dispatcher.generating_seconds()
        return StepReport(rollout, samples, warnings, self._state.compact(), seconds, is_suspect and is_probe_due)

    async def saved_state(self) -> Json:
        return self._state.to_json()

    async def close(self) -> None:
        self._dispatcher.close()

    async def _roll_out(self, prompt_index: int, version: int) -> Group:
        """Samples the group of a prompt index. A prompt that fails its screen gets only the screen's rollouts."""
        dataset, row = self._prompts.row_for(prompt_index, version)
        prompt = self._data.prompt(dataset, row)
        sampling = self._settings.sampling.for_prompt(str(prompt_index))
        if not (size := self._prompts.screen_size(dataset, row)):
            return await self._sample(prompt_index, prompt, sampling, version)
        screen = await self._sample(
            prompt_index, prompt, replace(sampling.for_prompt("screen"), episodes=size), version
        )
        if screen.zero_variance and not screen.error:
            return screen.changed(lambda group: replace(group, is_screened_out=True))
        group = await self._sample(prompt_index, prompt, sampling, version)
        spent = token_counts(screen.stats)
        rewards = () if screen.error else screen.rewards
        return group.changed(lambda group: replace(group, screen=rewards, stats=group.stats + spent))

    async def _sample(self, prompt_index: int, prompt: Prompt, sampling: Sampling, version: int) -> Group:
        trajectories = await self._episodes.run_group(prompt, sampling, version)
        self._faults.add(trajectories, version, prompt.row.where)
        scoring = self._settings.error_policy.reward, self._settings.term_weights[prompt.dataset]
        return await self._with_teacher(make_group(prompt_index, trajectories, self._grpo, version, *scoring))

    async def _with_teacher(self, group: Group) -> Group:
        """Adds the teacher's advantages, if the job has a teacher."""
        if not self._teacher or not self._grpo.teacher:
            return group
        if group.in_doubt:
            terms, if_they_work = group.in_doubt
            group = replace(group, in_doubt=(terms, await self._with_teacher(if_they_work)))
        return with_teacher_advantages(group, await self._teacher.logprobs(group.samples), self._grpo.teacher.weight)

    def _pack(self, groups: list[Group], packer: Packer) -> asyncio.Future[list[list[RankBatch]]]:
        if not self._packing or (self._packing.groups, self._packing.packer) != (groups, packer):
            work = asyncio.to_thread(pack_updates, trained_samples(groups, self._grpo), self._grpo, packer)
            self._packing = _Packing(groups, packer, asyncio.ensure_future(work))
        return self._packing.rank_batches

    async def _pack_ahead(self, version: int, packer: Packer) -> None:
        """Packs the groups that the next step is likely to take, while the ranks train."""
        try:
            self._pack(await self._dispatcher.preview(version), packer)
        except Exception:  # The next step's own `take` raises the same error.
            return

    def _warnings(self, stats: Stats, error_limit: float) -> list[str]:
        """Returns warnings about GPU time spent in vain. If the waste has lasted too long, the next step fails."""
        signal = self._state.signal
        try:
            warning = signal.check(self._grpo, stats.summary())
            mismatch = self._state.agreement.check(stats, error_limit)
        except JobError as error:
            self._hopeless = error
            return []
        self._signal_warning = (warning or self._signal_warning) if not signal.ever else None
        return list(filter(None, [mismatch, self._signal_warning]))

    def _samples(self, version: int) -> list[Json]:
        """Returns lines for samples.jsonl: the first rollout of each group, then the second, and so on."""
        groups = self._selection.groups
        indices = range(self._grpo.generations_per_prompt)
        picks = [(group, index) for index in indices for group in groups if index < len(group.episodes)]
        scale = advantage_scale(groups, self._grpo)
        return [self._describe(*pick, version, scale) for pick in picks[: self._settings.logged_samples]]

    def _describe(self, group: Group, index: int, version: int, scale: float) -> Json:
        prompt = self._data.prompt(*self._prompts.row_for(group.prompt_index, version))
        row = prompt.row
        sample = group.episodes[index][0]
        if group.transcripts:
            said = group.transcripts[index]
        else:
            completion = self._renderer.decode(sample.token_ids[sample.loss_mask].tolist())
            said = {"prompt": readable(row.prompt_text), "completion": completion}
        return {
            "dataset": prompt.dataset,
            **said,
            "reward": group.rewards[index],
            "advantage": scale * sample.first_advantage,
            "answer": row.answer or row.gold,
            "row": row.where,
            "version": group.version,
        }

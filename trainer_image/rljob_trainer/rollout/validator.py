"""Validations that generate answers, in the orchestrator."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rljob_api import Spec
from rljob_api.base import Json
from rljob_api.confidence import STDERR
from rljob_api.inputs import Split
from rljob_api.status import Metrics
from rljob_trainer.data.cache import Dataset
from rljob_trainer.data.datasets import Datasets
from rljob_trainer.environments.base import Environment, sampling_of
from rljob_trainer.generation.teacher import Teacher
from rljob_trainer.metrics.row_means import RowMeans
from rljob_trainer.metrics.stats import Stats
from rljob_trainer.rendering.renderer import Renderer
from rljob_trainer.rollout.distillation import divergence
from rljob_trainer.rollout.error_policy import ErrorMonitor, Tally
from rljob_trainer.rollout.groups import failure_of
from rljob_trainer.rollout.validation import answer_line, row_stats
from rljob_trainer.runs.answers import TEST_ANSWERS, answers_name, writing_answers
from rljob_trainer.types import Prompt, Trajectory

ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class Validator:
    """The engine must hold the weights that are measured, and keep them until the validation has ended."""

    spec: Spec
    data: Datasets
    renderer: Renderer
    environment: Environment
    teacher: Teacher | None

    async def measure(self, version: int, split: Split, run: Path) -> Metrics:
        """Each set of the split. The answers are kept in the folder `run`."""
        with writing_answers(run, TEST_ANSWERS if split == "test" else answers_name(version)) as keep:
            return {name: await self._measure(dataset, version, keep) for name, dataset in self.data.of(split).items()}

    @property
    def _training_temperature(self) -> float:
        return self.spec.grpo.temperature if self.spec.grpo else 1

    @property
    def _temperature(self) -> float:
        """A job with only a teacher has no use for a greedy answer."""
        settings = self.spec.validation
        if settings.temperature is not None:
            return settings.temperature
        is_greedy = settings.samples_per_prompt == 1 and (self.spec.rewards or self.spec.has_environment_term)
        return 0 if is_greedy else self._training_temperature

    async def _measure(self, dataset: Dataset, version: int, keep: Callable[[Json], object]) -> dict[str, float]:
        """`error_rate` is among the metrics only if some sample was left out."""
        means = RowMeans()
        failed = 0.0
        error = None
        for start in range(0, len(dataset), ROWS_AT_ONCE):
            rows = range(start, min(start + ROWS_AT_ONCE, len(dataset)))
            prompts = {row: self.data.prompt(dataset, row) for row in rows}
            answers = await asyncio.gather(*(self._answer(prompt, row, version) for row, prompt in prompts.items()))
            for row, (trajectories, own_stats) in zip(rows, answers, strict=True):
                means.add(own_stats)
                failures = list(filter(None, map(failure_of, trajectories)))
                failed += len(failures) / len(trajectories)
                error = next(iter(failures), error)
                for trajectory in trajectories:
                    keep(answer_line(prompts[row], row, trajectory, self.renderer))
        monitor = ErrorMonitor(self.spec.error_policy.max_rate)
        monitor.check_and_warn(Tally(len(dataset), failed), error, trained=version > 0)
        metrics = means.summary()
        left_out = () if metrics["error_rate"] else ("error_rate", "error_rate" + STDERR)
        return {metric: value for metric, value in metrics.items() if metric not in left_out}

    async def _answer(self, prompt: Prompt, row: int, version: int) -> tuple[list[Trajectory], Stats]:
        """A divergence is estimated from samples as they are drawn in training, so it may take one more."""
        count = self.spec.validation.samples_per_prompt
        trajectories = await self._sample(prompt, row, version, count, self._temperature)
        stats = row_stats(trajectories, verifiable=bool(self.spec.deciding(prompt.dataset)))
        if self.teacher:
            drawn = trajectories
            if self._temperature != self._training_temperature:
                drawn = await self._sample(prompt, row, version, 1, self._training_temperature)
            samples = [sample for trajectory in drawn for sample in trajectory.to_samples(0)]
            stats += divergence(samples, await self.teacher.logprobs(samples))
        return trajectories, stats

    async def _sample(self, prompt: Prompt, row: int, version: int, count: int, temperature: float) -> list[Trajectory]:
        sampling = sampling_of(
            self.spec, count, self.spec.validation_new_tokens, temperature, f"{prompt.dataset}/{row}"
        )
        trajectories = await self.environment.run_group(prompt, sampling, version)
        versions = {turn.version for trajectory in trajectories for turn in trajectory.turns}
        assert versions <= {version}, "validation must measure the weights that get saved"
        return trajectories

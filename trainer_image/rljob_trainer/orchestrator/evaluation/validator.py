"""Runs the validations and tests that sample answers, in the orchestrator."""

import asyncio
import json
import logging
import math
import random
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import IO

from rljob_api import Spec
from rljob_api.base import Json
from rljob_api.confidence import ROWS, STDERR, UNMEASURED
from rljob_api.environment import ENVIRONMENT
from rljob_api.errors import JobError
from rljob_api.inputs import Split
from rljob_api.status import Metrics
from rljob_api.stop_rule import Goal
from rljob_api.training import TEACHER_KL
from rljob_trainer.base.row_means import RowMeans
from rljob_trainer.base.stats import Mean
from rljob_trainer.base.types import Prompt, Trajectory
from rljob_trainer.data.cache import Dataset
from rljob_trainer.data.datasets import Datasets
from rljob_trainer.inference.teacher import TeacherClient
from rljob_trainer.orchestrator.blame import failure_of, is_replys_own, working_terms
from rljob_trainer.orchestrator.distillation import divergence
from rljob_trainer.orchestrator.episodes.base import EpisodeRunner, Sampling
from rljob_trainer.orchestrator.evaluation.grading import Answer, AnsweredRow, Grading, Rubric, answer_line
from rljob_trainer.orchestrator.monitors.error_policy import ErrorMonitor, Tally
from rljob_trainer.orchestrator.monitors.error_rates import commonest
from rljob_trainer.run.answers import TEST_ANSWERS, answers_name, keep_previews, writing_answers
from rljob_trainer.run.stopping.early_end import Bar
from rljob_trainer.text.renderer import Renderer
from rljob_trainer.workers.errors import Unscored

log = logging.getLogger(__name__)
ROWS_AT_ONCE = 2048
NEARLY_FULL_REWARD = 0.9  # An episode that earns this much has probably been solved, and then lost a little to costs.
Keep = Callable[[Json], object]  # A Keep function adds a line to the answers file.
# A Wanted function takes the number of measured units and their rows, and returns how many units to measure in all.
Wanted = Callable[[int, list[AnsweredRow]], int]


@dataclass(frozen=True)
class ValidationSettings:
    """Holds the parts of a job's spec that shape its validations and tests."""

    sampling: Sampling
    training_sampling: Sampling  # One answer is sampled as in training, to estimate the divergence from a teacher.
    rubrics: Mapping[str, Rubric]  # The name of each set maps to the rules for grading its answers.
    max_error_rate: float
    played_sets: frozenset[str]  # These sets are played in an environment.
    stops_on_bound: bool  # With stop.confidence, copies among a set's rows can prevent a stop.

    @classmethod
    def of(cls, spec: Spec) -> "ValidationSettings":
        count = spec.validation.samples_per_prompt
        training_temperature = spec.grpo.temperature if spec.grpo else 1
        temperature = spec.validation.temperature
        if temperature is None:  # A job with only a teacher has no use for a greedy answer.
            is_greedy = count == 1 and (
                spec.rewards or any(each.gives_reward for each in spec.named_environments.values())
            )
            temperature = 0 if is_greedy else training_temperature
        return cls(
            sampling=Sampling.of(spec, count, spec.validation_new_tokens, temperature),
            training_sampling=Sampling.of(spec, 1, spec.validation_new_tokens, training_temperature),
            rubrics={source.name: Rubric.of(spec, source.name) for source in spec.data.held_out},
            max_error_rate=spec.error_policy.max_rate,
            played_sets=frozenset(filter(spec.environment_name, spec.data.set_names)),
            stops_on_bound=bool(spec.stop and spec.stop.confidence),
        )


@dataclass(frozen=True)
class Evaluation:
    """Holds the outcome of one validation or test."""

    metrics: Metrics
    warnings: list[str]  # The warnings are meant for the job's status. They have already been logged.


@dataclass(frozen=True)
class Validator:
    """Measures held-out sets. The engine must hold the weights being measured until the measurement has ended."""

    settings: ValidationSettings
    run: Path  # The answers are kept in this run folder.
    data: Datasets
    renderer: Renderer
    episodes: EpisodeRunner
    teacher: TeacherClient | None
    # Each set's title maps to its warning about duplicate rows.
    _copies: dict[str, str] = field(default_factory=dict)
    # Each set maps to the warning about its latest failed answers.
    _failures: dict[str, str] = field(default_factory=dict)
    # A set maps to a warning if its environment never reports a success.
    _unreported: dict[str, str] = field(default_factory=dict)

    async def measure(self, version: int, split: Split, goal: Goal, bar: Bar | None = None) -> Evaluation:
        """Measures each validation set or each test set. `goal` comes from the current stop rule, after any edit.

        With a `bar`, the goal's set may end early. Every other set is then measured on the same share of its rows.
        """
        metrics = {}
        sets = self.data.of(split)
        # No bound holds for a set whose environment makes copies of rows, since they show only once they are played.
        bar = bar if bar and bar.rows == sets[goal.dataset].distinct_rows else None
        share = 1.0
        with writing_answers(self.run, TEST_ANSWERS if split == "test" else answers_name(version)) as keep:
            for name in sorted(sets, key=lambda name: bar is not None and name != goal.dataset):
                dataset = sets[name]
                units = _in_random_order(dataset, self.settings.sampling.seed) if bar else [list(range(len(dataset)))]
                wanted = partial(_fixed, math.ceil(share * len(units)))
                if bar and name == goal.dataset:
                    wanted = partial(_until_hopeless, bar, goal, self.settings.rubrics[name])
                rows, measured, grading = await self._answer_set(goal, dataset, units, wanted, version, keep)
                share = measured / len(units) if name == goal.dataset else share
                self._check_failures(f"{split} set {name}", rows, version)
                if self.settings.rubrics[name].environment_decides:
                    self._check_success(f"{split} set {name}", rows)
                metrics[name] = _metrics(rows, grading)
                if measured < len(units):
                    metrics[name][UNMEASURED] = len(units) - measured
                else:
                    self._note_copies(f"{split} set {name}", dataset.distinct_rows, int(metrics[name][ROWS]))
        copies = self._copies.values() if self.settings.stops_on_bound else ()
        warnings = [*self._failures.values(), *self._unreported.values(), *copies]
        return Evaluation({name: metrics[name] for name in sets}, warnings)

    async def _answer_set(
        self, goal: Goal, dataset: Dataset, units: list[list[int]], wanted: Wanted, version: int, keep: Keep
    ) -> tuple[list[AnsweredRow], int, Grading]:
        """Samples and grades the answers to the rows of the first few `units`, and passes their lines to `keep`.

        Returns the answered rows, the number of units that they make up, and their grading.

        The lines wait in a temporary file, because the reward of a failed answer depends on the whole set.
        """
        answered: list[AnsweredRow] = []
        measured = 0
        joined: dict[bytes, bytes] = {}
        with tempfile.TemporaryFile("w+") as lines:
            while measured < len(units) and (until := wanted(measured, answered)) > measured:
                rows = [row for unit in units[measured:until] for row in unit]
                measured = until
                for start in range(0, len(rows), ROWS_AT_ONCE):
                    answered += await self._answer_rows(
                        dataset, rows[start : start + ROWS_AT_ONCE], version, joined, lines
                    )
            grading = Grading(self.settings.rubrics[dataset.name], goal, answered)
            lines.seek(0)
            for line, answer in zip(lines, (answer for row in answered for answer in row.answers), strict=True):
                keep(json.loads(line) | {"reward": grading.reward(answer), "correct": grading.correct(answer)})
        return answered, measured, grading

    async def _answer_rows(
        self, dataset: Dataset, rows: list[int], version: int, joined: dict[bytes, bytes], lines: IO[str]
    ) -> list[AnsweredRow]:
        """Answers rows all at once, and writes their `lines`. `joined` maps a played unit to its first prompt."""
        prompts = {row: self.data.prompt(dataset, row) for row in rows}
        results = await asyncio.gather(*(self._answer(prompt, row, version) for row, prompt in prompts.items()))
        answered = []
        for row, (trajectories, teacher_kl, extra_tokens) in zip(rows, results, strict=True):
            unit = dataset.unit(row)
            if dataset.name in self.settings.played_sets:
                unit = joined.setdefault(unit, _first_prompt(trajectories) or unit)
            answered.append(AnsweredRow(unit, list(map(Answer.of, trajectories)), teacher_kl, extra_tokens))
            for trajectory in trajectories:
                print(json.dumps(answer_line(prompts[row], row, trajectory, self.renderer), default=str), file=lines)
        return answered

    def _check_failures(self, title: str, rows: list[AnsweredRow], version: int) -> None:
        """Warns of failed answers, and raises if outages exceed errorPolicy.maxRate.

        Other failures count as wrong answers.
        """
        in_set = working_terms(answer.score for row in rows for answer in row.answers)
        own: list[str] = []
        outages: list[JobError] = []
        for row in rows:
            in_group = working_terms(answer.score for answer in row.answers)
            for answer in row.answers:
                if is_replys_own(answer.score, answer.tokens > 0, in_group, in_set):
                    own.append(str(answer.score.error))
                elif error := failure_of(answer.score):
                    outages.append(error)
        causes = own + [str(a.score.error) for row in rows for a in row.answers if isinstance(a.score.error, Unscored)]
        self._failures.pop(title, None)
        if causes:
            self._failures[title] = (
                f"{title}: {len(causes)} answers count as wrong, since your code gives them no score. The commonest"
                f" error: {commonest(causes)}"
            )
            log.warning(self._failures[title])
        tally = Tally(len(rows), len(outages) / self.settings.sampling.episodes)
        monitor = ErrorMonitor(self.settings.max_error_rate)
        monitor.check_and_warn(tally, outages[-1] if outages else None, trained=version > 0)

    def _check_success(self, title: str, rows: list[AnsweredRow]) -> None:
        """Warns if episodes earn nearly full rewards although the environment never reports a success."""
        scores = [answer.score for row in rows for answer in row.answers if not answer.has_failed]
        rewarded = sum((score.terms.get(ENVIRONMENT) or 0) >= NEARLY_FULL_REWARD for score in scores)
        self._unreported.pop(title, None)
        if rewarded and not any(score.correct for score in scores):
            self._unreported[title] = (
                f"{title}: accuracy is 0, although {rewarded} episodes earned {NEARLY_FULL_REWARD:g} or more. If they"
                " were solved, end them with a reward of 1, or return success in Gymnasium's info."
            )
            log.warning(self._unreported[title])

    def _note_copies(self, title: str, distinct_rows: int, units: int) -> None:
        if units < distinct_rows and title not in self._copies:
            self._copies[title] = (
                f"{title}: its {distinct_rows} rows are copies in part, since the environment writes only {units}"
                f" different first prompts for them. Equal rows count once, so its metrics are over {units} rows."
            )
            log.warning(self._copies[title])

    async def _answer(self, prompt: Prompt, row: int, version: int) -> tuple[list[Trajectory], Mean | None, int]:
        """Returns a row's trajectories and, if the job has a teacher, the divergence from the teacher.

        The divergence is estimated at the training temperature, so it may need one more sample, whose number of tokens
        is returned too.
        """
        settings = self.settings
        trajectories = drawn = await self._sample(prompt, row, version, settings.sampling)
        if images := {image for trajectory in trajectories for image in trajectory.images}:
            await asyncio.to_thread(keep_previews, self.run, images)
        if not self.teacher:
            return trajectories, None, 0
        if settings.sampling.temperature != settings.training_sampling.temperature:
            drawn = await self._sample(prompt, row, version, settings.training_sampling)
        extra_tokens = 0 if drawn is trajectories else sum(trajectory.sampled_tokens for trajectory in drawn)
        if any(Answer.of(trajectory).is_cut_short for trajectory in drawn):
            return trajectories, Mean(0, 0), extra_tokens
        samples = [sample for trajectory in drawn for sample in trajectory.to_samples(0)]
        teacher_kl = divergence(samples, await self.teacher.logprobs(samples)).entries[TEACHER_KL]
        assert isinstance(teacher_kl, Mean)
        return trajectories, teacher_kl, extra_tokens

    async def _sample(self, prompt: Prompt, row: int, version: int, sampling: Sampling) -> list[Trajectory]:
        own = replace(sampling.for_prompt(f"{prompt.dataset}/{row}"), is_measured=True)
        trajectories = await self.episodes.run_group(prompt, own, version)
        versions = {turn.version for trajectory in trajectories for turn in trajectory.turns}
        assert versions <= {version}, "validation must measure the weights that get saved"
        return trajectories


def _in_random_order(dataset: Dataset, seed: int) -> list[list[int]]:
    """Returns a set's rows, grouped into units of copies. The order is the same at every step."""
    by_unit: dict[bytes, list[int]] = {}
    for row in range(len(dataset)):
        by_unit.setdefault(dataset.unit(row), []).append(row)
    return random.Random(f"{seed}/validation/{dataset.name}").sample(list(by_unit.values()), len(by_unit))


def _fixed(units: int, measured: int, answered: list[AnsweredRow]) -> int:
    return units


def _until_hopeless(bar: Bar, goal: Goal, rubric: Rubric, measured: int, answered: list[AnsweredRow]) -> int:
    if not measured:
        return bar.rows_wanted(0, 0)
    grading = Grading(rubric, goal, answered)
    # The bound takes every row to weigh the same, which fails if some answers have no value for the metric.
    counts = {getattr(grading.row_stats(row).entries.get(goal.metric), "count", 0) for row in answered}
    if counts != {1 if goal.metric == "pass_at_k" else len(answered[0].answers)}:
        return bar.rows
    return bar.rows_wanted(measured, goal.sign * _metrics(answered, grading)[goal.metric])


def _first_prompt(trajectories: list[Trajectory]) -> bytes | None:
    """Returns a digest of the first prompt of a row's episodes, or None if no episode reached its first turn."""
    ids = next((trajectory.turns[0].prompt_ids for trajectory in trajectories if trajectory.turns), None)
    return None if ids is None else blake2b(repr(ids).encode(), digest_size=16).digest()


def _metrics(rows: list[AnsweredRow], grading: Grading) -> dict[str, float]:
    """Returns a set's metrics, which include `error_rate` only if some answer has no score."""
    means = RowMeans()
    for index, row in enumerate(rows):
        means.add(grading.row_stats(row), row.unit, index)
    tokens = sum(row.extra_tokens + sum(answer.tokens for answer in row.answers) for row in rows)
    metrics = means.summary() | {"generated_tokens": tokens}
    left_out = () if metrics["error_rate"] else ("error_rate", "error_rate" + STDERR)
    return {metric: value for metric, value in metrics.items() if metric not in left_out}

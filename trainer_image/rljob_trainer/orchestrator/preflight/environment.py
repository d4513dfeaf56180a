"""Loads an environment before any model loads, and plays a few rows up to their first prompt."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from rljob_api import InputError, Spec
from rljob_api.errors import JobError
from rljob_trainer.base.images import images_in
from rljob_trainer.base.types import Prompt
from rljob_trainer.data.datasets import Datasets
from rljob_trainer.inference.engine import Request, Response
from rljob_trainer.orchestrator.episodes.base import Sampling
from rljob_trainer.orchestrator.episodes.episode import Episode, EpisodeRules
from rljob_trainer.orchestrator.episodes.multi_turn import failure_at
from rljob_trainer.orchestrator.preflight.rewards import Finding, dry_run_prompts
from rljob_trainer.workers.envs.local import Workers
from rljob_trainer.workers.envs.protocol import Describe, Description, Failure, WorkerEnded
from rljob_trainer.workers.errors import CompletionBug, ScoringError, UserCodeBug
from rljob_trainer.workers.sandboxes.pool import SandboxPool, lease_from


@dataclass(frozen=True)
class EnvironmentDryRun:
    """Holds the results of an environment's dry run. They are empty for a job without an environment."""

    # Each environment's name maps to a digest, which changes when the user's code changes.
    code: dict[str, str] = field(default_factory=dict)
    # The title of each data set maps to the token ids of one first prompt from that set.
    first_prompts: dict[str, list[int]] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    def __add__(self, other: "EnvironmentDryRun") -> "EnvironmentDryRun":
        return EnvironmentDryRun(
            self.code | other.code, self.first_prompts | other.first_prompts, self.findings + other.findings
        )


class _Asked(Exception):
    def __init__(self, ids: list[int]) -> None:
        self.ids = ids


class _NoEngine:
    """Stands in for the engine, and ends the episode at the first prompt that it is given."""

    async def generate(self, request: Request) -> Response:
        raise _Asked(request.prompt)

    async def close(self) -> None:
        """Does nothing, because this engine holds no resources."""


async def dry_run_environment(
    name: str,
    workers: Workers,
    rules: EpisodeRules,
    sandboxes: SandboxPool | None,
    spec: Spec,
    data: Datasets,
    plays: bool,
) -> EnvironmentDryRun:
    """Loads the environment and, if `plays` is true, tries a few rows.

    Raises InputError if the environment can never work.
    """
    renderer = rules.renderer
    called = "The environment" if spec.environment else f"The environment {name}"
    sets = [dataset for dataset in spec.data.set_names if spec.environment_name(dataset) == name]
    if (rules.settings.max_tokens or 0) > renderer.max_length:
        raise InputError(f"environment.maxTokens is above the {renderer.max_length} tokens of {spec.model.name}.")
    description = await _describe(workers, called)
    if not description.gives_reward and not spec.teacher and not all(map(spec.terms_for, sets)):
        raise InputError(f"{called} has no get_reward(), so each set needs a term in spec.rewards.")

    slots = asyncio.Semaphore(rules.settings.concurrency)
    prompts = [(title, prompt) for title, prompt in dry_run_prompts(data) if prompt.dataset in sets] if plays else []
    results = await asyncio.gather(*(_first_prompt(workers, rules, sandboxes, prompt, slots) for _, prompt in prompts))
    first_prompts: dict[str, list[int]] = {}
    errors = []
    for (title, _), result in zip(prompts, results, strict=True):
        if isinstance(result, ScoringError):
            errors.append(result)
        else:
            first_prompts.setdefault(title, result)
    is_certain = all(isinstance(error, UserCodeBug) and not isinstance(error, CompletionBug) for error in errors)
    is_final = is_certain and not first_prompts
    findings = [Finding(f"{str(error).rstrip('.')}. That was in a dry run.", True, is_final) for error in errors[:1]]
    asked = [(title, tuple(ids)) for (title, _), ids in zip(prompts, results, strict=True) if isinstance(ids, list)]
    findings += map(Finding, _copies(asked, data))
    unseen = (
        f"{prompt.row.where}: the row has an image, and the environment's first prompt shows none to the model. Only"
        " the parameters prompt and messages hold the row's images."
        for (_, prompt), ids in zip(prompts, results, strict=True)
        if prompt.images and isinstance(ids, list) and not images_in(ids)
    )
    findings += map(Finding, islice(unseen, 1))
    return EnvironmentDryRun({name: description.code} if description.code else {}, first_prompts, findings)


def _copies(asked: list[tuple[str, tuple[int, ...]]], data: Datasets) -> Iterator[str]:
    """Warns of each held-out set whose tried rows all got the same first prompt. `asked` has (title, prompt) pairs."""
    for title, dataset in data.by_title.items():
        prompts = [ids for own, ids in asked if own == title]
        if dataset not in data.training and len(prompts) > 1 and len(set(prompts)) == 1 and dataset.distinct_rows > 1:
            is_trained_on = any(ids == prompts[0] and data.by_title[own] in data.training for own, ids in asked)
            yield (
                f"{title}: the environment wrote the same first prompt for all {len(prompts)} rows that were tried"
                f"{', and for training rows too' if is_trained_on else ''}. Such rows are copies and count once,"
                " so stop.confidence can prove little. Check that the environment uses each row's columns."
            )


async def _describe(workers: Workers, called: str) -> Description:
    try:
        async with workers.connect() as channel:
            await channel.send(Describe())
            answer = await channel.receive()
        if isinstance(answer, Description):
            return answer
        raise answer.error() if isinstance(answer, Failure) else ScoringError("it does not describe itself")
    except JobError as error:
        kind = InputError if isinstance(error, InputError | WorkerEnded) else JobError
        raise kind(f"{called} cannot be loaded: {error}") from None


async def _first_prompt(
    workers: Workers, rules: EpisodeRules, sandboxes: SandboxPool | None, prompt: Prompt, slots: asyncio.Semaphore
) -> list[int] | ScoringError:
    try:
        async with slots, workers.connect() as channel:
            with lease_from(sandboxes) as lease:
                episode = Episode(rules, _NoEngine(), Sampling(1, 1, 0, 1, 0), "dry run", lease, prompt.images)
                await episode.play(channel, rules.start(prompt))
    except _Asked as asked:
        return asked.ids
    except ScoringError as error:
        return failure_at(prompt, error)
    raise AssertionError("an episode cannot end without a turn")

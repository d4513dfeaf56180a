"""Runs all the checks that need no model. `rljob check` prints the findings, and every job starts with the checks."""

import asyncio
from dataclasses import dataclass

from rljob_api import RLJob, Spec
from rljob_api.rewards import named
from rljob_trainer.data.datasets import Datasets, DataSummary, unused_columns
from rljob_trainer.export.destinations import obstacles
from rljob_trainer.inference.teacher import check_teacher
from rljob_trainer.orchestrator.episodes.episode import EpisodeRules
from rljob_trainer.orchestrator.preflight.environment import EnvironmentDryRun, dry_run_environment
from rljob_trainer.orchestrator.preflight.rewards import Finding, RewardDryRun, dry_run_rewards, findings
from rljob_trainer.orchestrator.preflight.sandboxes import check_room, check_sandboxes
from rljob_trainer.run.stopping.looks import why_unprovable
from rljob_trainer.text.renderer import Renderer
from rljob_trainer.workers.envs.local import Workers
from rljob_trainer.workers.rewards.scorer import RewardScorer
from rljob_trainer.workers.sandboxes.pool import SandboxPool


@dataclass(frozen=True)
class Preflight:
    """Holds the results of the checks that run before any model loads."""

    data: DataSummary
    code: dict[str, str]  # Each reward term that runs the user's code maps to a digest of that code.
    rewards: list[RewardDryRun]
    environment: EnvironmentDryRun
    findings: list[Finding]


@dataclass(frozen=True)
class Parts:
    """Holds the parts of the orchestrator that the checks try out."""

    scorer: RewardScorer
    sets: Datasets
    renderer: Renderer
    workers: dict[str, Workers]
    sandboxes: SandboxPool | None
    has_sandbox_pods: bool


async def preflight(job: RLJob, spec: Spec, parts: Parts, dry_run: bool) -> Preflight:
    """Starts the rewards and the environments and, in a `dry_run`, calls them. An InputError stops the checks."""
    scorer, sets, renderer = parts.scorer, parts.sets, parts.renderer
    data = sets.summary()
    if spec.teacher:
        check_teacher(spec.teacher.as_pretrained(spec.model), renderer, data.longest(spec, renderer.max_length))
    of_sandboxes = await check_sandboxes(spec, parts.sandboxes, parts.has_sandbox_pods)
    loaded = await scorer.start()
    check_room(spec, parts.sandboxes, loaded)
    dry_runs = await dry_run_rewards(scorer, spec, sets, renderer) if dry_run and loaded else []
    environment = EnvironmentDryRun()
    for name, workers in parts.workers.items():
        rules = EpisodeRules.of(spec, renderer, name)
        environment += await dry_run_environment(name, workers, rules, parts.sandboxes, spec, sets, dry_run)
    warnings = [*renderer.warnings(), *data.warnings, *_doubtful_deciders(spec), *of_sandboxes, *_unplayed_sets(spec)]
    if spec.export:
        warnings += await asyncio.to_thread(obstacles, job.replace(spec=spec))
    unused: dict[tuple[str, ...], list[str]] = {}
    # An environment is given every column, so no column is unused.
    for set_spec, summary in (each for each in data.sets if not spec.environment_name(each[0].name)):
        terms = (loaded[name] for name in spec.terms_for(set_spec.name) if name in loaded)
        if columns := unused_columns(summary, [column for term in terms for column in term.columns]):
            unused.setdefault(tuple(columns), []).append(set_spec.title)
    warnings += (_unused_warning(columns, titles, bool(renderer.vision)) for columns, titles in unused.items())
    code = {name: term.code for name, term in loaded.items() if term.code}
    found = [*findings(spec, dry_runs), *environment.findings, *map(Finding, warnings)]
    if dry_run and (unprovable := why_unprovable(spec, data.distinct_rows("validation").get(spec.watched_set, 0))):
        # A run that has already trained skips the check that stop.confidence can be met, and only warns after a
        # validation.
        found.insert(0, Finding(unprovable, is_fault=True, is_final=True))
    return Preflight(data, code, dry_runs, environment, found)


def describe_deciding(spec: Spec) -> list[str]:
    """Returns a sentence for each validation set with rewards, which says what decides the set's accuracy."""
    return [_deciding_on(name, spec) for name in spec.validation_names if spec.term_names(name)]


def _deciding_on(dataset: str, spec: Spec) -> str:
    if not (terms := spec.deciding(dataset)):
        return f"{dataset} has no accuracy, since no reward has correct: true."
    instead = ", ".join(spec.deciding_instead(dataset))
    otherwise = f" Where that gives no reward, by: {instead}." if instead else ""
    return f"accuracy on {dataset} is decided by: {', '.join(terms)}.{otherwise}"


def _doubtful_deciders(spec: Spec) -> list[str]:
    terms = named(spec.rewards)
    deciding = (
        spec.deciding(spec.watched_set) if spec.watched_set and not spec.has_environment_term(spec.watched_set) else []
    )
    graders = [
        name for name, term in spec.terms_for(spec.watched_set).items() if not term.regex and term.correct is None
    ]
    if not deciding or not graders or not all(terms[name].regex and not terms[name].correct for name in deciding):
        return []
    return [
        f"accuracy is decided by the regex {', '.join(deciding)} alone, and not by {', '.join(graders)}. Set"
        " correct: true on the reward that checks the answer."
    ]


def _unplayed_sets(spec: Spec) -> list[str]:
    """Warns of each held-out set that gets single replies, although the job trains only in environments."""
    if not spec.environments or not all(map(spec.environment_name, spec.data.training)):
        return []
    return [
        f"No environment lists the set {source.name} in its datasets, so its rows get a single reply and no tools."
        for source in spec.data.held_out
        if not spec.environment_name(source.name)
    ]


def _unused_warning(columns: tuple[str, ...], titles: list[str], takes_images: bool) -> str:
    of_pictures = " A column of pictures belongs in columns.images." if takes_images else ""
    return (
        f"Unused columns in {' and '.join(titles)}: {', '.join(columns):.300}. The model does not see them, and no"
        f" reward names them. To show one, put it in data.promptTemplate, as {{{columns[0]:.60}}}.{of_pictures}"
    )

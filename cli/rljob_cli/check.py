"""`rljob check` makes the checks that a job makes at its start, without a GPU and without loading weights."""

import asyncio
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path

import transformers

from rljob_api import InputError, RLJob, Spec, pod
from rljob_api.errors import JobError
from rljob_api.manifest import read_manifest
from rljob_api.redact import printable, redact
from rljob_api.rewards import named
from rljob_cli import plan
from rljob_cli.local import as_in_manifest, before_training, located, with_trials, write_config_maps
from rljob_trainer.base.images import readable
from rljob_trainer.base.pod_context import PodContext
from rljob_trainer.data.cache import Dataset
from rljob_trainer.data.datasets import Datasets
from rljob_trainer.orchestrator.main import Orchestrator
from rljob_trainer.orchestrator.preflight.checks import Preflight, describe_deciding
from rljob_trainer.orchestrator.preflight.rewards import NON_ANSWER, RewardDryRun
from rljob_trainer.text.renderer import Renderer

ROWS = 20_000  # Without --all, only this many rows of each data set are read.


def check(arguments: Namespace) -> None:
    transformers.logging.set_verbosity_error()
    manifest = with_trials(read_manifest(arguments.file, arguments.set), alike=False)
    faults = []
    with tempfile.TemporaryDirectory(prefix="rljob-") as scratch:
        config_maps = Path(scratch, "maps")
        write_config_maps(manifest, config_maps)

        def say(text: str) -> None:
            print(printable(as_in_manifest(readable(text), config_maps)), flush=True)

        try:
            for job in before_training(manifest):
                spec = located(job, arguments.file, config_maps)
                faults += _check_one(job, spec, arguments, Path(scratch), say)
            if faults:
                raise InputError("\n".join(faults))
        except JobError as error:
            raise type(error)(as_in_manifest(redact(str(error)), config_maps)) from None
    print("No fault was found.")


def _check_one(job: RLJob, spec: Spec, arguments: Namespace, scratch: Path, say: Callable[[str], None]) -> list[str]:
    """Checks one job, prints its findings, and returns its faults."""
    name = job.metadata.name
    if not arguments.all:
        spec = spec.replace(
            data=spec.data.map_sources(lambda source: source.replace(limit=min(source.limit or ROWS, ROWS)))
        )
    orchestrator = Orchestrator(job, spec, PodContext({pod.OUTPUT: str(scratch)}), scratch / "maps")
    renderer = orchestrator.renderer
    sets = orchestrator.datasets
    say("\n".join(_sizes(sets, whole=arguments.all)))
    unplayed = {title: each for title, each in sets.by_title.items() if not spec.environment_name(each.name)}
    _show_prompts({title: _first_row(each, renderer) for title, each in unplayed.items()}, sets, say)

    reward_models = [term for term, reward in named(spec.rewards).items() if reward.model]
    found = asyncio.run(_preflight(orchestrator, reward_models))
    _show_prompts({title: renderer.spell(ids) for title, ids in found.environment.first_prompts.items()}, sets, say)
    if any(dry_run.wrong.terms for dry_run in found.rewards):
        say(f"\nRewards, for a row's gold answer and for {NON_ANSWER!r}:")
        say("\n".join(map(_scores, found.rewards)))
    for term in reward_models:
        say(f'reward "{term}" is a model, and was not run.')
    for sentence in describe_deciding(spec):
        say(sentence)

    longest = found.data.longest(spec, renderer.max_length)
    memory = plan.describe(spec, arguments.gpu_memory, longest, arguments.gpus_per_node, found.data.image_patches)
    say(f"\n{plan.as_text(name, memory)}\n")
    for finding in found.findings:
        if not finding.is_fault:
            say(f"Warning: {finding.text}")
    faults = [finding.text for finding in found.findings if finding.is_fault]
    return faults if memory["fits"] else [*faults, f"{name} does not fit. {' '.join(memory['causes'])}"]


async def _preflight(orchestrator: Orchestrator, skipped_rewards: list[str]) -> Preflight:
    try:
        return await orchestrator.check(dry_run=True, skipped_rewards=skipped_rewards)
    finally:
        await orchestrator.close()


def _sizes(sets: Datasets, *, whole: bool) -> Iterator[str]:
    for title, dataset in sets.by_title.items():
        is_cut = not whole and len(dataset) + dataset.summary.skipped >= ROWS
        rest = f" Only the first {ROWS:,} were read: --all reads the rest." if is_cut else ""
        images = f", counting the tokens of {dataset.summary.images:,} images" if dataset.summary.images else ""
        yield f"{title}: {len(dataset):,} rows, of up to {dataset.summary.longest:,} tokens{images}.{rest}"


def _first_row(dataset: Dataset, renderer: Renderer) -> str:
    """Returns a data set's first sequence as text, followed by the spans that its loss mask selects, if any."""
    ids = dataset.sequences(0)[0]
    sequences = dataset.masked(0)
    spans = [span for masked in sequences[:1] for span in masked.spans]
    learned = "".join(f"\nLearned: {renderer.spell(ids[start:end])!r}" for start, end in spans)
    count = sum(bool(masked.spans) for masked in sequences)
    return renderer.spell(ids) + learned + (f"\nThis is the first of the row's {count} sequences." if count > 1 else "")


def _show_prompts(firsts: dict[str, str], sets: Datasets, say: Callable[[str], None]) -> None:
    """Prints the first row of each training set, or of every data set if the job has no training set.

    `firsts` maps the title of a set to the text of its first row.
    """
    for title, text in firsts.items():
        if sets.by_title[title] in sets.training or not sets.training:
            say(f"\nThe first row of {title}, as the model sees it:\n{text}")


def _scores(dry_run: RewardDryRun) -> str:
    def shown(term: str, value: float | None) -> str:
        if value is None:
            return f"{term} {'failed' if term in dry_run.errors else 'None'}"
        return f"{term} {value:g}"

    terms = dry_run.wrong.terms
    wrong = ", ".join(shown(term, value) for term, value in terms.items())
    right = ", ".join(shown(term, dry_run.best(term)) for term in terms)
    gold = f"{dry_run.answer!r:.40} gets {right}" if dry_run.right else "there is no gold answer"
    return f"  {dry_run.where.rpartition('/')[2]}: {gold}; the other gets {wrong}"

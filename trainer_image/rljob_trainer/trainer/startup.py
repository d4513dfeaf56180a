"""Runs the stages of a rank's start, up to the first iteration of the loop. The watchdog covers each stage."""

import logging
import math
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rljob_api import InputError, RLJob, pod
from rljob_trainer.base.disk import saved_steps
from rljob_trainer.base.pins import HAS_IMAGES
from rljob_trainer.base.types import StepRecord
from rljob_trainer.data.datasets import DataSummary
from rljob_trainer.learner.memory_plan.plan import TrainingPlan
from rljob_trainer.learner.world import Collective
from rljob_trainer.orchestrator.preflight.checks import describe_deciding
from rljob_trainer.run.checkpoints import Checkpoints
from rljob_trainer.run.disk_space import check_own_disk, check_room, has_room_for_any_saves
from rljob_trainer.run.fingerprints import Fingerprints, fingerprints_of, without_outdated_scores
from rljob_trainer.run.folder import Inherited
from rljob_trainer.run.look_log import read_looks
from rljob_trainer.run.resume_source import ResumeSource
from rljob_trainer.run.saved_state import SavedState
from rljob_trainer.run.sinks import trackers
from rljob_trainer.run.sinks.console import Console
from rljob_trainer.run.sinks.journal import Journal
from rljob_trainer.run.sinks.prometheus import MetricsServer
from rljob_trainer.run.sinks.sink import Sink
from rljob_trainer.run.state import RunState
from rljob_trainer.run.stopping.early_end import why_never_early
from rljob_trainer.trainer.advisor import Advisor
from rljob_trainer.trainer.algorithms.base import Algorithm, algorithm_of
from rljob_trainer.trainer.budget import BudgetTimer
from rljob_trainer.trainer.context import Context
from rljob_trainer.trainer.opening import OpenRun, pull_on_other_pods
from rljob_trainer.trainer.recorder import Recorder
from rljob_trainer.trainer.save_timer import SaveTimer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Started:
    """Holds the objects that the training loop starts with."""

    algorithm: Algorithm[Any]
    recorder: Recorder
    budget: BudgetTimer
    record: StepRecord  # The record belongs to the resumed step, or to step 0.


@dataclass(frozen=True)
class Checked:
    """Holds the results of the checks that run before the model loads."""

    data: DataSummary
    fingerprints: Fingerprints
    checksums: dict[str, int]  # The checksums are also stored in job.json.
    warnings: list[str]


def start(context: Context, job: RLJob, run_state: RunState, run: OpenRun | None) -> Collective[Started]:
    """Prepares a rank for the training loop.

    `run_state` is filled in along the way, so a failure reports all that was known. Only the leader has `run`.
    """
    spec = context.spec
    output = context.pod_context.output
    started = time.time()
    checked = _check_and_claim(context, job, run)
    checkpoints = _open_checkpoints(context)

    context.begin_stage("checking the newest checkpoint")
    resumption = checkpoints.newest_whole()
    state = SavedState(StepRecord(0), {}, None)
    if resumption.state:
        saved = context.world.on_leader(checkpoints.steps)
        state = without_outdated_scores(resumption.state, checked.fingerprints, spec, saved, checked.checksums)
    step = state.record.step
    run_state.events.add("resume" if resumption.state else "start", step)
    run_state.saved = checkpoints.steps
    run_state.looks = context.world.on_leader(lambda: read_looks(output, spec, state.validations))
    run_state.validations = state.validations
    run_state.fingerprints = {what: part.fingerprint for what, part in checked.fingerprints.items()}
    run_state.changes = state.changes
    changes = [change.describe() for change in state.changes[-1:]]
    run_state.warnings = changes + resumption.warnings + checked.warnings + list(filter(None, [why_never_early(spec)]))
    for warning in run_state.warnings:
        log.warning(warning)
        run_state.events.warn(step, warning)
    for sentence in describe_deciding(spec):
        log.info(sentence)

    algorithm = algorithm_of(spec)(context, spec.algorithm_settings, checked.data, state.algorithm)
    # The orchestrator must close before the engine that it talks to.
    context.exits.callback(context.orchestrator.close)
    learner = algorithm.models.learner
    plan = algorithm.models.plan
    run_state.plan = plan.summary()
    # The free space is checked only now, because the model's download may have gone to the same volume.
    shortage, save_seconds = context.world.on_leader(lambda: _check_room(context, plan))
    if shortage:
        log.warning(shortage)
        run_state.warnings.append(shortage)
        run_state.events.warn(step, shortage)
    if resumption.state:
        context.begin_stage(f"loading the checkpoint of step {step}")
        checkpoints.load(step, learner)
        log.info("Resumed at step %d.", step)

    context.begin_stage("opening the logs and trackers")
    timer = SaveTimer(checkpoints, plan.checkpoint_bytes, _pods(context), save_seconds)
    budget = BudgetTimer(context.pod_context.budget_deadline, started, timer.most_seconds, checked.data)
    sinks = _open_sinks(context, job.metadata.name, run_state, step, budget)
    context.world.on_leader(context.store.keep_pushing)
    recorder = Recorder(context, run_state, sinks, checkpoints, timer, learner, algorithm.state)
    return Started(algorithm, recorder, budget, state.record)


def _pods(context: Context) -> int:
    return context.world.size // context.world.ranks_per_pod


def _check_room(context: Context, plan: TrainingPlan) -> tuple[str | None, float]:
    """Checks the free space. Returns a warning if there is one, and the seconds between saves that the space allows."""
    run = context.store.path
    seconds = 60.0 * context.spec.checkpoint.every_minutes
    if context.store.is_bucket:
        share = plan.checkpoint_bytes // _pods(context) if context.spec.max_steps else 0
        check_own_disk(run, share + plan.trainer_disk_bytes + plan.sync_bytes)
        return None, seconds
    sizes = run, context.spec, plan.checkpoint_bytes, plan.sync_bytes
    shortage = check_room(*sizes)
    if has_room_for_any_saves(*sizes):
        return shortage, seconds
    return shortage or "checkpoint.everyMinutes has no effect, because the volume lacks room for its saves.", math.inf


def _open_checkpoints(context: Context) -> Checkpoints:
    """Opens the checkpoints. However the rank ends, it waits for a write under way before the folder is unlocked."""
    memory_limit = float(context.pod_context.variables.get(pod.MEMORY_LIMIT, math.inf))
    checkpoints = Checkpoints(context.store, context.world, context.renderer, memory_limit)
    return context.exits.enter_context(closing(checkpoints))


def _check_and_claim(context: Context, job: RLJob, run: OpenRun | None) -> Collective[Checked]:
    """Checks the data and the rewards, and only then claims the run folder for this job.

    vLLM waits for the claim. A run that has a checkpoint has shown that its rewards work, so it skips their dry run.
    """
    spec = context.spec
    orchestrator = context.orchestrator
    store = context.store
    resume_source: ResumeSource | None = None

    def open_resume_source() -> bool:
        """Returns whether the run is new."""
        nonlocal resume_source
        assert run
        resume_source = _resume_source(context, job, run)
        return not saved_steps(store.path)

    def claim(summary: DataSummary) -> tuple[dict[str, int], list[str]]:
        """Claims the run folder, and returns the checksums in job.json and any warnings."""
        assert run
        inherited = resume_source.check_data(summary) if resume_source else Inherited()
        pins = context.pins | ({HAS_IMAGES: True} if summary.has_images or spec.named_environments else {})
        checksums = run.folder.claim(job.metadata.name, job.spec, summary, inherited, pins)
        store.push(pod.JOB_RECORD)
        if resume_source:
            resume_source.copy_into(store)
        return checksums, run.folder.warnings + (resume_source.warnings if resume_source else [])

    context.begin_stage("reading the data")
    is_new = context.world.on_leader(open_resume_source)
    code = context.exits.enter_context(context.pod_context.copy_of_code(spec.code_maps))
    orchestrator.start(job, spec, context.pod_context, code)

    context.begin_stage("loading the rewards" + (" and the environment" if spec.named_environments else ""))
    found = orchestrator.check(dry_run=is_new)
    for finding in found.findings:
        if finding.is_final:
            raise InputError(finding.text)

    context.begin_stage("preparing the run folder")
    checksums, warnings = context.world.on_leader(lambda: claim(found.data))
    pull_on_other_pods(store, context.world)
    orchestrator.remove_unused_cache()
    warnings += [finding.text for finding in found.findings]
    fingerprints = fingerprints_of(spec, found.data, found.code, found.environment.code)
    return Checked(found.data, fingerprints, checksums, warnings)


def _resume_source(context: Context, job: RLJob, run: OpenRun) -> ResumeSource | None:
    """Returns the run that resumeFrom names, or None once this run has a checkpoint of its own."""
    resume_from = context.spec.resume_from
    output = context.pod_context.output
    if not resume_from or saved_steps(output):
        return None
    if not resume_from.path or not run.resumed:
        raise InputError(f"The checkpoints in {output} are gone. Create the job again, to resume {resume_from.job}.")
    return ResumeSource(run.resumed, Path(resume_from.path), job.spec)


def _open_sinks(context: Context, name: str, run_state: RunState, step: int, budget: BudgetTimer) -> list[Sink]:
    """Opens the leader's metric sinks. The first rank of each other pod opens only an endpoint for its pod's probe."""
    pod_context = context.pod_context
    output = pod_context.output
    world = context.world
    settings = context.spec.logging
    sinks: list[Sink] = []
    if world.is_leader:
        sinks += [Journal(output, step), Console(name, step, context.spec.max_steps)]
        sinks.append(Advisor(run_state, output / "metrics.jsonl", budget.seconds_left))
        if settings.tensorboard:
            sinks.append(trackers.tensorboard(output, step))
        if settings.wandb:
            sinks.append(trackers.wandb(output, name, settings.wandb))
    port = pod_context.variables.get(pod.PORT)
    usage = context.orchestrator.sandbox_usage_on_leader
    if port and world.rank % world.ranks_per_pod == 0:
        sinks.append(MetricsServer(name, run_state if world.is_leader else None, pod_context.address, int(port), usage))
    return [context.exits.enter_context(closing(sink)) for sink in sinks]

"""`rljob run` and `rljob eval`: do on this machine what the operator does in a cluster."""

import json
import logging
import math
import os
import secrets
import signal
import sys
import tempfile
import threading
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path

from rljob_api import InputError, Report, RLJob, Spec, pod
from rljob_api.errors import JobError, ThresholdMissed
from rljob_api.manifest import Manifest, read_manifest
from rljob_api.redact import printable
from rljob_api.stop_rule import THRESHOLD_MISSED, describe_ending, goal_of
from rljob_cli.local import as_in_manifest, in_order, relative_to, write_config_maps
from rljob_trainer.delivery.command import export
from rljob_trainer.generation.process import ServerProcess
from rljob_trainer.generation.server import TEACHER_ARGUMENT, find_vllm
from rljob_trainer.runs.answers import answers_name
from rljob_trainer.runs.checkpoints import saved_steps
from rljob_trainer.runtime.launch import exit_status, launch
from rljob_trainer.runtime.pod_context import PodContext
from rljob_trainer.runtime.processes import LOOPBACK_ONLY, free_port

log = logging.getLogger(__name__)
EXPORT_PAUSES = (2, 5, 10, 20, 40, 80)  # seconds before each retry


def evaluate(arguments: Namespace) -> None:
    """A run folder would be resumed, and its last checkpoint measured in place of the manifest's model."""
    if any(map(saved_steps, [arguments.output, *arguments.output.glob("*")])):
        raise InputError(
            f"{arguments.output} holds a run. Give another --output. To measure a checkpoint of that run, add"
            " --set spec.model.name=DIR/checkpoints/step-N/model."
        )
    only_validating = ["spec.maxSteps=0", "spec.stop.consecutive=1", "spec.resumeFrom=null", "spec.export=null"]
    manifest = read_manifest(arguments.file, [*arguments.set, *only_validating])
    for job in (job for job in manifest.jobs if job.spec.policy_jobs):
        raise InputError(
            f"{job.metadata.name} has fromJob: {job.spec.policy_jobs[0]}, and `rljob eval` trains no earlier stage."
            " Name the model to measure: --set spec.model.fromJob=null --set spec.model.name=FOLDER."
        )
    _run_all(manifest, arguments)


def run(arguments: Namespace) -> None:
    _run_all(read_manifest(arguments.file, arguments.set), arguments)


def _run_all(manifest: Manifest, arguments: Namespace) -> None:
    jobs = _in_order(manifest)
    output = arguments.output.resolve()
    with tempfile.TemporaryDirectory(prefix="rljob-") as temporary:
        scratch = Path(temporary)
        write_config_maps(manifest, scratch / "maps")
        (scratch / "models").mkdir()
        for job in jobs:
            name = job.metadata.name
            folder = output / name if len(jobs) > 1 else output
            job = job.replace(spec=relative_to(job.spec, arguments.file.resolve().parent))
            if job.spec.vllm_replicas and job.spec.trainer.gpus:
                job = job.replace(spec=on_gpus(job.spec, _gpu_count()))
            report = _run_one(job, folder, scratch, arguments.metrics_port)
            if status := exit_status(report):
                message = as_in_manifest(report.message or "", scratch / "maps")
                stage = f"{name} has failed. " if len(jobs) > 1 else ""
                raise (InputError if status == InputError.exit_status else JobError)(stage + message)
            print((folder / "result.json").read_text(), end="", flush=True)
            if report.reason == THRESHOLD_MISSED:
                raise ThresholdMissed(describe_ending(job.spec, report))
            print(printable(f"{name}: {_last_words(job.spec, report, folder)}"), file=sys.stderr)
            if job.spec.export:
                _export(job, folder)
            checkpoint = report.best.checkpoint if report.best else report.checkpoint
            (scratch / "models" / name).symlink_to(folder / str(checkpoint) / "model")


def _last_words(spec: Spec, report: Report, folder: Path) -> str:
    answers = folder / answers_name(0)
    if not spec.max_steps and report.validation and answers.exists():
        goal = goal_of(spec)
        value = math.nan if report.validation.value is None else report.validation.value
        return f"{goal.metric} on {goal.dataset} is {value:g}. Every answer is in {answers}."
    return describe_ending(spec, report)


def _in_order(manifest: Manifest) -> list[RLJob]:
    names = {job.metadata.name for job in manifest.jobs}
    for job in manifest.jobs:
        name = job.metadata.name
        for other in {*job.spec.upstream_jobs, *job.spec.policy_jobs} - names:
            raise InputError(
                f"{name} has fromJob: {other}, but the file has no job of that name. Give its model by name."
            )
        if job.spec.resumed_job not in (None, *names):
            raise InputError(f"{name} resumes {job.spec.resumed_job}, which is not in the file. Use resumeFrom.path.")
        if job.spec.uses_vllm:
            find_vllm()
    return in_order(manifest)


def _export(job: RLJob, folder: Path) -> None:
    """Every process of the job has ended, so no GPU waits for this."""
    assert job.spec.export
    pauses = list(EXPORT_PAUSES[: job.spec.backoff_limit])
    while True:
        try:
            return export(folder, job.spec.export.uri)
        except JobError as error:
            if not pauses or isinstance(error, InputError):
                raise type(error)(f"{error} The run is whole: the same command tries the export again.") from None
            log.warning("%s It is tried again in %d s.", error, pauses[0])
            time.sleep(pauses.pop(0))


def on_gpus(spec: Spec, available: int) -> Spec:
    """Colocates vLLM where there are GPUs for the trainer, and too few for its own servers beside them."""
    training = spec.trainer.replicas * spec.trainer.gpus
    generation = spec.generation
    without_generation = training + (spec.teacher.gpus * spec.teacher_replicas if spec.teacher else 0)
    wanted = without_generation + generation.replicas * generation.gpus
    if not without_generation <= available < wanted:
        return spec
    if spec.trainer.gpus % generation.gpus:
        raise InputError(f"The trainer and vLLM need {wanted} GPUs, and {available} are here. Lower generation.gpus.")
    log.warning("The trainer and vLLM would need %d GPUs, and %d are here. They take turns instead.", wanted, available)
    return spec.replace(generation=generation.replace(colocate=True, weight_transfer="volume"))


def _gpu_count() -> int:
    import torch

    return torch.cuda.device_count()


def _run_one(job: RLJob, folder: Path, scratch: Path, metrics_port: int | None) -> Report:
    spec = job.spec
    file = scratch / f"{job.metadata.name}.json"
    file.write_text(json.dumps(job.to_json()))
    variables = {
        **LOOPBACK_ONLY,
        **os.environ,
        pod.JOB_FILE: str(file),
        pod.REPORT_FILE: str(file.with_suffix(".report")),
        pod.OUTPUT: str(folder),
        pod.CONFIG_MAPS: str(scratch / "maps"),
        pod.REWARD_MODELS: str(scratch / "models"),
        pod.POLICY_RUNS: str(folder.parent),
        pod.CHECKED: str(folder / pod.JOB_RECORD),
        pod.TOKEN: secrets.token_urlsafe(32),
        pod.ADDRESS: "127.0.0.1",
        pod.LEADER: f"127.0.0.1:{free_port()}",
    }
    if spec.resumed_job:
        variables[pod.RESUME_FROM] = str(folder.with_name(spec.resumed_job))
    crashed: list[str] = []
    with ExitStack() as exits:
        servers = (exits.enter_context(_vllm(spec, at, variables, crashed)) for at in range(spec.vllm_replicas))
        variables[pod.GENERATION] = ",".join(servers)
        teachers = (exits.enter_context(_teacher(spec, at, variables, crashed)) for at in range(spec.teacher_replicas))
        variables[pod.TEACHER] = ",".join(teachers)
        if metrics_port:
            variables[pod.PORT] = str(metrics_port)
        try:
            report = launch(PodContext(variables), 1, spec.trainer.replicas * spec.trainer.ranks_per_pod)
        except KeyboardInterrupt:
            if not crashed:
                raise
    if crashed:
        raise JobError(crashed[0])
    return report


def _vllm(spec: Spec, index: int, variables: dict[str, str], crashed: list[str]) -> AbstractContextManager[str]:
    """Starts one server, on the GPUs after the trainer's and the earlier servers'."""
    first = spec.trainer.replicas * spec.trainer.gpus + index * spec.generation.gpus
    return _watched(
        ServerProcess(f"generation-{index}", variables, range(first, first + spec.generation.gpus)), crashed
    )


def _teacher(spec: Spec, index: int, variables: dict[str, str], crashed: list[str]) -> AbstractContextManager[str]:
    """On the GPUs after those of all of `_vllm`'s."""
    assert spec.teacher
    gpus = spec.teacher.gpus
    first = spec.trainer.replicas * spec.trainer.gpus + spec.vllm_replicas * spec.generation.gpus + index * gpus
    return _watched(
        ServerProcess(f"teacher-{index}", variables, range(first, first + gpus), [TEACHER_ARGUMENT]), crashed
    )


@contextmanager
def _watched(server: ServerProcess, crashed: list[str]) -> Iterator[str]:
    """Its address. If it ends by itself, `crashed` gets the cause."""
    leaving = threading.Event()

    def watch() -> None:
        server.process.wait()
        if not leaving.is_set() and not crashed:
            crashed.append(str(server.failure()))
            os.kill(os.getpid(), signal.SIGINT)  # the trainer saves and stops, rather than wait for it

    threading.Thread(target=watch, daemon=True).start()
    with closing(server):
        try:
            yield server.address
        finally:
            leaving.set()

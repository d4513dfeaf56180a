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
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from rljob_api import InputError, Report, RLJob, Spec, pod
from rljob_api.errors import JobError, ThresholdMissed
from rljob_api.manifest import Manifest, read_manifest
from rljob_api.redact import printable
from rljob_api.stop_rule import THRESHOLD_MISSED, describe_ending, goal_of
from rljob_cli.local import as_in_manifest, relative_to, write_config_maps
from rljob_operator.decide import upstream
from rljob_trainer.generation.process import ServerProcess
from rljob_trainer.generation.server import find_vllm
from rljob_trainer.runs.answers import answers_name
from rljob_trainer.runs.checkpoints import saved_steps
from rljob_trainer.runtime.launch import exit_status, launch
from rljob_trainer.runtime.pod_context import PodContext
from rljob_trainer.runtime.processes import LOOPBACK_ONLY, free_port

log = logging.getLogger(__name__)


def evaluate(arguments: Namespace) -> None:
    """A run folder would be resumed, and its last checkpoint measured in place of the manifest's model."""
    if any(map(saved_steps, [arguments.output, *arguments.output.glob("*")])):
        raise InputError(
            f"{arguments.output} holds a run. Give another --output. To measure a checkpoint of that run, add"
            " --set spec.model.name=DIR/checkpoints/step-N/model."
        )
    only_validating = ["spec.maxSteps=0", "spec.stop.consecutive=1", "spec.resumeFrom=null"]
    _run_all(read_manifest(arguments.file, [*arguments.set, *only_validating]), arguments)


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
                raise (InputError if status == InputError.exit_status else JobError)(message)
            print((folder / "result.json").read_text(), end="", flush=True)
            if report.reason == THRESHOLD_MISSED:
                raise ThresholdMissed(describe_ending(job.spec, report))
            print(printable(f"{name}: {_last_words(job.spec, report, folder)}"), file=sys.stderr)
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
    jobs = {job.metadata.name: job for job in manifest.jobs}
    for name, job in jobs.items():
        for other in job.spec.upstream_jobs:
            if other not in jobs or not upstream.makes_reward_model(jobs[other]):
                raise InputError(
                    f"{name} has fromJob: {other}, but the file has no job of that name that trains a reward model."
                )
        if job.spec.resumed_job not in (None, *jobs):
            raise InputError(f"{name} resumes {job.spec.resumed_job}, which is not in the file. Use resumeFrom.path.")
        if job.spec.uses_vllm:
            find_vllm()
    try:
        order = TopologicalSorter({name: upstream.names_of(job) for name, job in jobs.items()}).static_order()
        return [jobs[name] for name in order]
    except CycleError as error:
        raise InputError(f"These jobs wait for each other: {', '.join(error.args[1][1:])}.") from None


def on_gpus(spec: Spec, available: int) -> Spec:
    """Colocates vLLM where there are GPUs for the trainer, and too few for its own servers beside them."""
    training = spec.trainer.replicas * spec.trainer.gpus
    generation = spec.generation
    wanted = training + generation.replicas * generation.gpus
    if not training <= available < wanted:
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


@contextmanager
def _vllm(spec: Spec, index: int, variables: dict[str, str], crashed: list[str]) -> Iterator[str]:
    """Starts one server, on the GPUs after the trainer's and the earlier servers'."""
    first = spec.trainer.replicas * spec.trainer.gpus + index * spec.generation.gpus
    server = ServerProcess(f"generation-{index}", variables, range(first, first + spec.generation.gpus))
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

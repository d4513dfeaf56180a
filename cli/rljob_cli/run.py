"""`rljob run`: does on this machine what the operator does in a cluster."""

import json
import logging
import os
import secrets
import signal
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
from rljob_api.stop_rule import THRESHOLD_MISSED, describe_ending
from rljob_operator.decide import upstream
from rljob_trainer.generation.process import ServerProcess
from rljob_trainer.generation.server import find_vllm
from rljob_trainer.runtime.launch import exit_status, launch
from rljob_trainer.runtime.pod_context import PodContext
from rljob_trainer.runtime.processes import LOOPBACK_ONLY, free_port

log = logging.getLogger(__name__)


def run(arguments: Namespace) -> None:
    manifest = read_manifest(arguments.file, arguments.set)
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
                message = (report.message or "").replace(f"{scratch}/maps/", "ConfigMap ")
                raise (InputError if status == InputError.exit_status else JobError)(message)
            print((folder / "result.json").read_text(), end="", flush=True)
            if report.reason == THRESHOLD_MISSED:
                raise ThresholdMissed(describe_ending(job.spec, report))
            checkpoint = report.best.checkpoint if report.best else report.checkpoint
            (scratch / "models" / name).symlink_to(folder / str(checkpoint) / "model")


def write_config_maps(manifest: Manifest, folder: Path) -> None:
    for name, files in manifest.config_maps.items():
        (folder / name).mkdir(parents=True)
        for key, content in files.items():
            (folder / name / key).write_bytes(content)


def _in_order(manifest: Manifest) -> list[RLJob]:
    jobs = {job.metadata.name: job for job in manifest.jobs}
    for name, job in jobs.items():
        for missing in set(job.spec.config_maps) - manifest.config_maps.keys():
            raise InputError(f"{name} needs the ConfigMap {missing}, which is not among the file's documents.")
        for other in job.spec.upstream_jobs:
            if other not in jobs or not jobs[other].spec.algorithm.trains_reward_model:
                raise InputError(f"{name} has fromJob: {other}, but the file has no reward-model job of that name.")
        if job.spec.resumed_job not in (None, *jobs):
            raise InputError(f"{name} resumes {job.spec.resumed_job}, which is not in the file. Use resumeFrom.path.")
        if job.spec.uses_vllm:
            find_vllm()
    try:
        order = TopologicalSorter({name: upstream.names_of(job) for name, job in jobs.items()}).static_order()
        return [jobs[name] for name in order]
    except CycleError as error:
        raise InputError(f"These jobs wait for each other: {', '.join(error.args[1][1:])}.") from None


def relative_to(spec: Spec, base: Path) -> Spec:
    def path(uri: str | None) -> str | None:
        return uri if not uri or "://" in uri else os.path.normpath(base / os.path.expanduser(uri))

    def folder(name: str | None) -> str | None:
        return path(name) if name and (name.startswith((".", "~")) or (base / name).is_dir()) else name

    train, *validation = (source.replace(uri=path(source.uri)) for source in (spec.data.train, *spec.data.validation))
    rewards = [
        reward.replace(model=reward.model and reward.model.replace(name=folder(reward.model.name)))
        for reward in spec.rewards
    ]
    model = spec.model.replace(name=folder(spec.model.name))
    data = spec.data.replace(train=train, validation=validation)
    resume_from = spec.resume_from and spec.resume_from.replace(path=path(spec.resume_from.path))
    return spec.replace(model=model, data=data, rewards=rewards, resume_from=resume_from)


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

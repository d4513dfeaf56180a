"""Resolves a manifest's ConfigMaps, relative paths and chains of jobs for use on this machine."""

import os
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from rljob_api import InputError, RLJob, Spec, pod
from rljob_api.inputs import Pretrained
from rljob_api.manifest import Manifest
from rljob_api.trials import job_of, trials_of
from rljob_operator.decide import upstream
from rljob_trainer.base.pod_context import PodContext


def with_trials(manifest: Manifest, *, alike: bool = True) -> Manifest:
    """Returns the manifest with each sweep's trials added as jobs.

    If `alike` is false, a trial is left out when it differs from an earlier trial only in its optimizer or its seed.
    """
    jobs = list(manifest.jobs)
    names = {job.metadata.name for job in jobs}
    for sweep in manifest.sweeps:
        template = sweep.spec.template
        seen = []
        for job in (job_of(sweep, trial) for trial in trials_of(sweep)):
            if job.metadata.name in names:
                raise InputError(f"The RLJob {job.metadata.name} has the name of a trial of {sweep.metadata.name}.")
            rest = job.spec.replace(optimizer=template.optimizer, seed=template.seed)
            if alike or rest not in seen:
                seen.append(rest)
                jobs.append(job.replace(spec=job.spec.replace(export=template.export)))
    return Manifest(jobs, manifest.config_maps)


def write_config_maps(manifest: Manifest, folder: Path) -> None:
    for job in manifest.jobs:
        for missing in set(job.spec.config_maps) - manifest.config_maps.keys():
            raise InputError(
                f"{job.metadata.name} needs the ConfigMap {missing}, which is not among the file's documents."
            )
    for name, files in manifest.config_maps.items():
        (folder / name).mkdir(parents=True)
        for key, content in files.items():
            (folder / name / key).write_bytes(content)


def relative_to(spec: Spec, base: Path) -> Spec:
    def path(uri: str | None) -> str | None:
        return uri if not uri or "://" in uri else os.path.normpath(base / os.path.expanduser(uri))

    def folder(name: str | None) -> str | None:
        return path(name) if name and (name.startswith((".", "~")) or (base / name).is_dir()) else name

    rewards = [
        reward.replace(model=reward.model and reward.model.replace(name=folder(reward.model.name)))
        for reward in spec.rewards
    ]
    model = spec.model.replace(name=folder(spec.model.name))
    data = spec.data.map_sources(lambda source: source.replace(uri=path(source.uri)))
    resume_from = spec.resume_from and spec.resume_from.replace(path=path(spec.resume_from.path))
    grpo = spec.grpo and spec.grpo.replace(
        teacher=spec.teacher and spec.teacher.replace(name=folder(spec.teacher.name))
    )
    export = spec.export and spec.export.replace(uri=path(spec.export.uri))
    spec = spec.map_environments(lambda each: each.replace(harbor=path(each.harbor)))
    packages = spec.packages and [str(path(each)) if each.startswith((".", "~")) else each for each in spec.packages]
    return spec.replace(
        packages=packages, model=model, grpo=grpo, data=data, rewards=rewards, resume_from=resume_from, export=export
    )


def in_order(manifest: Manifest) -> list[RLJob]:
    """Returns the manifest's jobs, ordered so that each job comes after the jobs that it waits for."""
    jobs = {job.metadata.name: job for job in manifest.jobs}
    for name, job in jobs.items():
        for mismatch in upstream.mismatches(job, jobs):
            raise InputError(f"{name}: {mismatch}")
    try:
        order = TopologicalSorter({name: job.spec.awaited_jobs for name, job in jobs.items()}).static_order()
        return [jobs[name] for name in order if name in jobs]
    except CycleError as error:
        raise InputError(f"These jobs wait for each other, in a cycle: {', '.join(error.args[1][1:])}.") from None


def before_training(manifest: Manifest) -> list[RLJob]:
    """Returns the jobs in running order, with each `fromJob` replaced by the model that its chain of jobs starts from.

    The starting model has the same shape as the trained model, which does not exist yet.
    """
    jobs: dict[str, RLJob] = {}

    def origin(model: Any) -> Any:
        if not model or not model.from_job:
            return model
        if model.from_job not in jobs:
            raise InputError(
                f"fromJob: {model.from_job} is not in the file, so its model is unknown. Name one like it, as in"
                " --set spec.model.fromJob=null --set spec.model.name=NAME."
            )
        first = jobs[model.from_job].spec.model
        known = {"name": first.name, "revision": first.revision, "from_job": None}
        if isinstance(model, Pretrained):
            known["chat_template"] = model.chat_template or first.chat_template
        return model.replace(**known)

    for job in in_order(manifest):
        spec = job.spec
        grpo = spec.grpo and spec.grpo.replace(teacher=origin(spec.teacher))
        jobs[job.metadata.name] = job.replace(spec=spec.replace(model=origin(spec.model), grpo=grpo))
    return list(jobs.values())


def located(job: RLJob, manifest_file: Path, config_maps: Path) -> Spec:
    """Returns a job's spec with local paths, for a command that reads the job's data and rewards itself.

    References to other jobs are not resolved.
    """
    spec = relative_to(job.spec, manifest_file.resolve().parent)
    return PodContext({pod.CONFIG_MAPS: str(config_maps)}).with_data(spec)


def as_in_manifest(message: str, config_maps: Path) -> str:
    return message.replace(f"{config_maps}/", "ConfigMap ")

"""A manifest's ConfigMaps and relative paths, as files of this machine."""

import os
from pathlib import Path

from rljob_api import InputError, RLJob, Spec, pod
from rljob_api.manifest import Manifest
from rljob_trainer.runtime.pod_context import PodContext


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
    return spec.replace(model=model, data=data, rewards=rewards, resume_from=resume_from)


def located(job: RLJob, manifest_file: Path, config_maps: Path) -> Spec:
    """For a command that reads a job's data and rewards itself. Other jobs are not looked for."""
    spec = relative_to(job.spec, manifest_file.resolve().parent)
    own_inputs = spec.replace(rewards=[], resume_from=None)
    return spec.replace(data=PodContext({pod.CONFIG_MAPS: str(config_maps)}).locate(own_inputs).data)


def as_in_manifest(message: str, config_maps: Path) -> str:
    return message.replace(f"{config_maps}/", "ConfigMap ")

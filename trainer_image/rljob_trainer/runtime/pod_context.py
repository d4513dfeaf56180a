"""What a trainer process is told from outside, by the operator or by `rljob run`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from rljob_api import RLJob, Spec, pod
from rljob_api.inputs import Source
from rljob_api.manifest import parse_job
from rljob_api.rewards import Reward


@dataclass(frozen=True)
class PodContext:
    """The variables of `rljob_api.pod`, and the files that they name."""

    variables: Mapping[str, str]

    def __getitem__(self, name: str) -> str:
        return self.variables[name]

    @property
    def output(self) -> Path:
        return Path(self[pod.OUTPUT])

    @property
    def config_maps(self) -> Path:
        return Path(self[pod.CONFIG_MAPS])

    @property
    def address(self) -> str:
        return self[pod.ADDRESS]

    def job(self) -> RLJob:
        """Read anew each time: the file changes when the job is edited."""
        return parse_job(json.loads(Path(self[pod.JOB_FILE]).read_text()))

    def locate(self, spec: Spec) -> Spec:
        """The spec with paths in place of ConfigMaps and other jobs."""

        def located(source: Source) -> Source:
            if key := source.config_map:
                return source.replace(uri=str(self.config_maps / key.name / key.key), config_map=None)
            return source

        def with_folder(reward: Reward) -> Reward:
            if reward.model and reward.model.from_job:
                folder = Path(self[pod.REWARD_MODELS], reward.model.from_job)
                return reward.replace(model=reward.model.replace(name=str(folder), from_job=None))
            return reward

        spec = spec.replace(data=spec.data.map_sources(located), rewards=list(map(with_folder, spec.rewards)))
        if origin := spec.resume_from:
            path = str(self.output.parent / origin.path) if origin.path else self.variables.get(pod.RESUME_FROM)
            spec = spec.replace(resume_from=origin.replace(path=path))
        return spec

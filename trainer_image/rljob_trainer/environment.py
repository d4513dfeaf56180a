"""What a trainer process is told from outside, by the operator or by `rljob run`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from rljob_api import RLJob, Spec, pod
from rljob_api.inputs import Reward, ScoringModel, Source
from rljob_api.manifest import parse_job

S = TypeVar("S", bound=Source)


@dataclass(frozen=True)
class Environment:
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
        """The spec with paths in place of ConfigMaps and fromJob."""

        def source(each: S) -> S:
            if key := each.config_map:
                return each.but(uri=str(self.config_maps / key.name / key.key), config_map=None)
            return each

        def reward(each: Reward) -> Reward:
            if each.model and each.model.from_job:
                return each.but(model=ScoringModel(name=str(Path(self[pod.REWARD_MODELS], each.model.from_job))))
            return each

        data = spec.data.but(train=source(spec.data.train), validation=[source(each) for each in spec.data.validation])
        return spec.but(data=data, rewards=[reward(each) for each in spec.rewards])

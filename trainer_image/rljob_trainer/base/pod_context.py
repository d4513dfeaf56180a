"""Reads the settings that the operator or `rljob run` passes to a pod's process."""

import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rljob_api import RLJob, Spec, pod
from rljob_api.buckets import is_address, working_copy
from rljob_api.inputs import Source
from rljob_api.manifest import parse_job
from rljob_api.rewards import Reward
from rljob_api.spending import BudgetDeadline
from rljob_trainer.base.disk import copy_of


@dataclass(frozen=True)
class PodContext:
    """Gives access to the environment variables of `rljob_api.pod`, and to the files that they name."""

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
        """Reads the job from its file at every call, because the file changes when the job is edited."""
        return parse_job(json.loads(Path(self[pod.JOB_FILE]).read_text()))

    def budget_deadline(self) -> BudgetDeadline | None:
        """Reads the budget's deadline from its file at every call. Returns None if there is no such file."""
        try:
            return BudgetDeadline.model_validate_json(
                Path(self[pod.JOB_FILE]).with_name(pod.BUDGET_DEADLINE_FILE).read_bytes()
            )
        except FileNotFoundError:
            return None

    def run_of_job(self, job: str) -> Path | None:
        """Returns the run folder of a job in model.fromJob or the teacher's fromJob, if this pod may still read it."""
        runs = self.variables.get(pod.POLICY_RUNS)
        return self._in_bucket(job) or (Path(runs, job) if runs else None)

    def reward_model_of_job(self, job: str) -> Path:
        return self._in_bucket(job) or Path(self[pod.REWARD_MODELS], job)

    @contextmanager
    def copy_of_code(self, names: Iterable[str]) -> Iterator[Path]:
        """Yields a temporary copy of the named ConfigMaps, so that all workers run the same code.

        A kubelet updates a mounted ConfigMap in place, so an edit would reach only the workers that start later.
        """
        with tempfile.TemporaryDirectory(prefix="rljob-code-") as copy:
            for name in names:
                shutil.copytree(self.config_maps / name, Path(copy, name), ignore=shutil.ignore_patterns("..*"))
                Path(copy, name).chmod(0o700)  # copytree has copied the mode of the read-only volume.
            yield Path(copy)

    def with_policies(self, spec: Spec) -> Spec:
        """Returns the spec with the run folder's copies in place of the model's and the teacher's `fromJob`."""

        def located(model: Any) -> Any:
            if not model.from_job:
                return model
            return model.replace(name=str(copy_of(model.from_job, self.output) / "model"), from_job=None)

        grpo = spec.grpo and spec.grpo.replace(teacher=spec.teacher and located(spec.teacher))
        return spec.replace(model=located(spec.model), grpo=grpo)

    def with_destination(self, spec: Spec) -> Spec:
        """Returns the spec with a relative export folder resolved against the folder that holds the run folder."""
        if not spec.export or "://" in spec.export.uri:
            return spec
        return spec.replace(export=spec.export.replace(uri=str(self.output.parent / spec.export.uri)))

    def with_data(self, spec: Spec) -> Spec:
        def located(source: Source) -> Source:
            if key := source.config_map:
                return source.replace(uri=str(self.config_maps / key.name / key.key), config_map=None)
            return source

        data = spec.data.map_sources(located)
        if spec.environment and spec.environment.harbor and not data.training:
            data = data.replace(train=Source(uri=spec.environment.harbor))
        return spec.replace(data=data)

    def locate(self, spec: Spec) -> Spec:
        """Returns the spec with paths in place of its references to ConfigMaps and other jobs."""

        def with_folder(reward: Reward) -> Reward:
            if reward.model and reward.model.from_job:
                folder = self.reward_model_of_job(reward.model.from_job)
                return reward.replace(model=reward.model.replace(name=str(folder), from_job=None))
            return reward

        spec = self.with_data(spec).replace(rewards=list(map(with_folder, spec.rewards)))
        if resume_from := spec.resume_from:
            given = resume_from.path or self.variables.get(pod.RESUME_FROM)
            spec = spec.replace(resume_from=resume_from.replace(path=given and str(self._folder(given))))
        return self.with_destination(self.with_policies(spec))

    def _in_bucket(self, job: str) -> Path | None:
        address = json.loads(self.variables.get(pod.JOBS_IN_BUCKETS, "{}")).get(job)
        return self._folder(address) if address else None

    def _folder(self, given: str) -> Path:
        """Returns the working copy of an address. A relative path starts at the folder that holds the run folder."""
        return working_copy(Path(self[pod.WORKING_COPIES]), given) if is_address(given) else self.output.parent / given

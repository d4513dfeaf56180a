"""Guards the run folder, so that it has one writer at a time and always belongs to the same job."""

import errno
import fcntl
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic.alias_generators import to_camel

from rljob_api import InputError, Spec, pod
from rljob_api.algorithms import ALGORITHMS
from rljob_api.base import Json
from rljob_api.environment import Environment
from rljob_api.errors import JobError
from rljob_api.inputs import Source
from rljob_api.redact import redact
from rljob_api.rewards import Reward
from rljob_trainer.base.disk import out_of_space, read_json, saved_steps, write_json
from rljob_trainer.data.cache import READING
from rljob_trainer.data.datasets import DataSummary
from rljob_trainer.run.migrations import changed_checksums, checksums_in, warnings_of_other_tokens
from rljob_trainer.run.optimizer_history import EARLIER_OPTIMIZERS, earlier_optimizers

# The IDENTITY fields must stay the same for a run to resume. Pods, logging, the stop rule and the like may change. So
# may the optimizer's settings, because its saved moments depend on none of them.
_ALGORITHMS = (to_camel(row.field) for row in ALGORITHMS)
IDENTITY = ("model", "data", *_ALGORITHMS, "rewards", "environment", "environments", "validation", "seed")
# The _NOT_IDENTITY keys may change even inside the IDENTITY fields. A server may move, and so may data, since the
# data's checksums are compared. Validations may become more or less frequent, since each one is counted. Router replay
# only removes noise from the gradient. The choice of prompts and the early end of a validation only save tokens.
_NOT_IDENTITY = (
    "uri",
    "configMap",
    "url",
    "apiKeyEnv",
    "concurrency",
    "timeoutSeconds",
    "correct",
    "test",
    "env",
    "everySteps",
    "routerReplay",
    "promptSelection",
    "endEarly",
)
# The _PLACEMENT keys say where an environment or a teacher runs, and may also change when a run resumes.
_PLACEMENT = ("openEnv", "mcp", "harbor", "replicas", "template", "gpus", "args")
# The keys inside the _FREE_FORM fields are the user's own, so every one of them is compared.
_FREE_FORM = (".kwargs", ".parameters", ".chatTemplateKwargs")
_WORK = ("metrics.jsonl", "checkpoints", "result.json")


class Inherited(NamedTuple):
    """Holds what a run's job.json takes over from the run that resumeFrom names."""

    checksums: Mapping[str, int] = {}
    optimizers: Sequence[Json] = ()


class RunFolder:
    """Holds a run folder, which stays locked until this object is closed. Only the leader opens the folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.warnings: list[str] = []
        self._marker = path / pod.JOB_RECORD
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = (path / ".lock").open("a")
        except OSError as error:
            raise out_of_space(error, path) or _unwritable(path, error) from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # EAGAIN and EACCES mean that the lock is taken. Any other error means that the file system has no locks.
            if error.errno in (errno.EAGAIN, errno.EACCES):
                self._lock.close()
                raise JobError(f"Another trainer is writing to {path}.") from None

    def check_settings(self, spec: Spec) -> None:
        """Raises InputError if the folder holds the work of a job with other settings."""
        if earlier := self._earlier_job():
            self._refuse(other_settings(earlier, spec, IDENTITY))

    def claim(self, name: str, spec: Spec, data: DataSummary, inherited: Inherited, pins: Json) -> dict[str, int]:
        """Records the job in job.json, and returns the data's checksums.

        Raises InputError if the folder holds work on other training data. A validation set keeps its earliest known
        checksum, which is the folder's own, or else is `inherited` from the run that resumeFrom names.
        """
        known = dict(inherited.checksums)
        optimizers = inherited.optimizers
        if earlier := self._earlier_job():
            if steps := saved_steps(self.path):
                optimizers = earlier_optimizers(earlier, steps[-1], spec.optimizer)
            self._refuse(other_data(earlier, data))
            known |= checksums_in(earlier)
            self.warnings += warnings_of_other_tokens(earlier, data.checksums("train"))
        checksums = data.checksums("validation") | known | data.checksums("train")
        job = {"name": name, "spec": _without_secrets(spec).to_json(), "reading": READING}
        job |= {EARLIER_OPTIMIZERS: optimizers} if optimizers else {}
        write_json(self._marker, job | {"checksums": checksums, "pins": pins})
        return checksums

    def close(self) -> None:
        self._lock.close()

    def _earlier_job(self) -> Json | None:
        """Returns the job.json of an earlier job, if that job has left work in this folder."""
        if not any((self.path / entry).exists() for entry in _WORK):
            return None
        if not self._marker.exists():
            raise InputError(f"{self.path} has results that are not an rljob run's. Use another folder.")
        return read_json(self._marker)

    def _refuse(self, changed: list[str]) -> None:
        if changed:
            raise InputError(f"{self.path} holds a run with other settings ({', '.join(changed)}). Use another folder.")


def other_settings(job: Json, spec: Spec, fields: Iterable[str]) -> list[str]:
    """Returns the paths, within `fields`, at which a folder's job.json differs from `spec`."""
    # The stored spec is parsed again, so that a field which has been added since gets its default on both sides.
    old = Spec.model_validate(job["spec"]).to_json()
    new = spec.to_json()
    return [found for key in fields for found in _differences(old.get(key), new.get(key), f"spec.{key}")]


def other_data(job: Json, data: DataSummary) -> list[str]:
    """Returns, in words, the parts of the training data that are known to differ from those in a folder's job.json."""
    return changed_checksums(job, data.checksums("train")) if job.get("reading") == READING else []


def _unwritable(path: Path, error: OSError) -> InputError:
    message = f"The run folder {path} cannot be written: {error.strerror}."
    if isinstance(error, PermissionError) and pod.WORKER in os.environ:
        volume = path.parent.stat()
        message += (
            f" The pod runs as user {os.getuid()}, and the volume belongs to {volume.st_uid}:{volume.st_gid} with mode"
            f" {volume.st_mode & 0o7777:o}. Most shared volumes ignore fsGroup: set runAsUser or supplementalGroups in"
            " the securityContext of trainer.template and generation.template, or let this user write there."
        )
    return InputError(message)


def _without_secrets(spec: Spec) -> Spec:
    """Returns the spec without the templates, arguments and logins that may hold secrets. Run folders get shared."""

    def redacted(source: Source) -> Source:
        return source.replace(uri=source.uri and redact(source.uri))

    def without_login(reward: Reward) -> Reward:
        server = reward.judge or reward.http
        return reward.replace(**{reward.kind: server.replace(url=redact(server.url))}) if server else reward

    def without_addresses(each: Environment) -> Environment:
        open_env, harbor = (address and redact(address) for address in (each.open_env, each.harbor))
        return each.replace(
            open_env=open_env, harbor=harbor, mcp=each.mcp and list(map(redact, each.mcp)), template=None
        )

    spec = spec.map_environments(without_addresses)
    if spec.grpo and spec.teacher:
        spec = spec.replace(grpo=spec.grpo.replace(teacher=spec.teacher.replace(template=None, args=[])))
    return spec.replace(
        sandbox=spec.sandbox and spec.sandbox.replace(template=None),
        packages=spec.packages and list(map(redact, spec.packages)),
        export=spec.export and spec.export.replace(template=None),
        data=spec.data.map_sources(redacted),
        rewards=list(map(without_login, spec.rewards)),
        trainer=spec.trainer.replace(template=None),
        generation=spec.generation.replace(template=None, args=[]),
    )


def _differences(old: object, new: object, path: str) -> list[str]:
    if isinstance(old, list) and isinstance(new, list):
        old = dict(enumerate(old))
        new = dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict) and not path.endswith(_FREE_FORM):
        keys = [key for key in old | new if key not in (*_NOT_IDENTITY, *_PLACEMENT)]
        return [found for key in keys for found in _differences(old.get(key), new.get(key), f"{path}.{key}")]
    return [] if old == new else [path]

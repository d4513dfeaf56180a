"""The run folder: one writer at a time, and one job for good."""

import errno
import fcntl
from pathlib import Path
from typing import Any

from rljob_api import InputError, Spec
from rljob_api.errors import JobError
from rljob_trainer.runs.disk import read_json, write_json

# The fields that make a run what it is. Pods, logging, the stop rule and the like may change between attempts.
IDENTITY = ("model", "data", "grpo", "rewardModel", "rewards", "optimizer", "validation", "seed")
_WORK = ("metrics.jsonl", "checkpoints", "result.json")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.result = path / "result.json"
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = (path / ".lock").open("a")
        except OSError as error:
            raise InputError(f"The run folder {path} cannot be written: {error.strerror}.") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):  # any other: this file system has no locks
                self._lock.close()
                raise JobError(f"Another trainer is writing to {path}.") from None

    def claim(self, name: str, spec: Spec, checksum: int) -> None:
        marker = self.path / "job.json"
        if any((self.path / entry).exists() for entry in _WORK):
            if not marker.exists():
                raise InputError(f"{self.path} has results that are not an rljob run's. Use another folder.")
            before = read_json(marker)
            # Through the model, so that a field added since gets its default on both sides.
            old = Spec.model_validate(before["spec"]).to_json()
            new = spec.to_json()
            changed = [found for key in IDENTITY for found in _differences(old.get(key), new.get(key), f"spec.{key}")]
            if changed or before["checksum"] != checksum:
                what = ", ".join(changed) or "the training data"
                raise InputError(f"{self.path} holds a run with other settings ({what}). Use another folder.")
        write_json(marker, {"name": name, "spec": _without_pods(spec).to_json(), "checksum": checksum})

    def close(self) -> None:
        self._lock.close()


def _without_pods(spec: Spec) -> Spec:
    """Templates and arguments may hold secrets, and run folders get shared."""
    return spec.replace(trainer=spec.trainer.replace(template=None), generation=spec.generation.replace(template=None, args=[]))


def _differences(old: Any, new: Any, path: str) -> list[str]:
    if isinstance(old, list) and isinstance(new, list):
        old = dict(enumerate(old))
        new = dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        keys = [key for key in old | new if key not in ("uri", "configMap")]  # data may move; its checksum may not
        return [found for key in keys for found in _differences(old.get(key), new.get(key), f"{path}.{key}")]
    return [] if old == new else [path]

"""The places that a model can go to. In none can a model that is half written be loaded."""

import json
import os
import shutil
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

import fsspec

from rljob_api.errors import InputError, JobError
from rljob_api.redact import redact
from rljob_trainer.runs.disk import sync

MARKER = "rljob.json"  # it names the job, which may replace its own export and nothing else
UPLOADS = 4  # files at a time
Files = Mapping[str, Path]  # by the name that each gets


class Destination(Protocol):
    """Each library's own errors pass through."""

    def owner(self) -> str | None:
        """The job whose export is there. It is None for an empty place, and empty for one that holds something else."""

    def put(self, files: Files) -> None:
        """In place of any earlier export."""


class Folder:
    """The model is written beside it, and then renamed."""

    def __init__(self, path: str) -> None:
        self._path = Path(path).resolve()

    def owner(self) -> str | None:
        if not os.access(next(filter(Path.exists, self._path.parents)), os.W_OK) or self._path.is_mount():
            raise InputError("it cannot be written. Name a new folder inside a volume")
        if not self._path.exists() or (self._path.is_dir() and not any(self._path.iterdir())):
            return None
        return _job_in((self._path / MARKER).read_bytes()) if (self._path / MARKER).exists() else ""

    def put(self, files: Files) -> None:
        draft, replaced = (self._path.with_name(f".{self._path.name}.{state}") for state in ("partial", "replaced"))
        for leftover in (draft, replaced):
            shutil.rmtree(leftover, ignore_errors=True)
        draft.mkdir(parents=True)
        try:
            for name, source in files.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                sync(Path(shutil.copyfile(source, draft / name)))
        except OSError:
            shutil.rmtree(draft, ignore_errors=True)  # a full disk needs its space back
            raise
        if self._path.exists():
            self._path.rename(replaced)
        draft.rename(self._path)
        sync(self._path.parent)
        shutil.rmtree(replaced, ignore_errors=True)


class S3Folder:
    """S3 cannot rename. Nothing loads a model without its config.json, so that goes first and comes last."""

    def __init__(self, uri: str) -> None:
        self._store, self._path = fsspec.core.url_to_fs(
            uri.rstrip("/"), use_listings_cache=False, skip_instance_cache=True
        )

    def owner(self) -> str | None:
        self._store.ls(self._path.partition("/")[0])  # a missing bucket would else look empty
        present = self._names()
        if not present:
            return None
        return _job_in(self._store.cat_file(f"{self._path}/{MARKER}")) if MARKER in present else ""

    def put(self, files: Files) -> None:
        def upload(name: str) -> None:
            self._store.put_file(str(files[name]), f"{self._path}/{name}")

        present = self._names()
        for name in [*present & {"config.json"}, *present - files.keys()]:
            self._store.rm_file(f"{self._path}/{name}")
        upload(MARKER)
        with ThreadPoolExecutor(UPLOADS) as pool:
            list(pool.map(upload, files.keys() - {MARKER, "config.json"}))
        upload("config.json")

    def _names(self) -> set[str]:
        return {path.removeprefix(self._path).strip("/") for path in self._store.find(self._path)} - {""}


class HubRepository:
    """One commit, so history keeps whatever was there. A new repository is private."""

    def __init__(self, uri: str) -> None:
        self._name = uri.removeprefix("hf://").rstrip("/")

    def owner(self) -> str | None:
        from huggingface_hub import get_token

        if not get_token():
            raise InputError("there is no HF_TOKEN")
        return None

    def put(self, files: Files) -> None:
        from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi

        hub = HfApi()
        hub.create_repo(self._name, private=True, exist_ok=True)
        present = (file.rfilename for file in hub.model_info(self._name).siblings or ())
        stale = [name for name in present if name not in files and ".safetensors" in name and "/" not in name]
        operations: list[CommitOperation] = [CommitOperationDelete(name) for name in stale]
        operations += (CommitOperationAdd(name, source) for name, source in files.items())
        hub.create_commit(self._name, operations, commit_message="Export from rljob")


def deliver(uri: str, job: str, files: Files | None) -> None:
    """Without `files` it only finds out whether it could. An InputError says that no other try will do better."""
    kind = S3Folder if uri.startswith("s3://") else HubRepository if uri.startswith("hf://") else Folder
    try:
        destination: Destination = kind(uri)
        if (owner := destination.owner()) not in (None, job):
            what = f"the export of the job {owner:.60}" if owner else "files that are no export of this job"
            raise InputError(f"it holds {what}. Empty it, or name another place")
        if files:
            destination.put(files)
    except Exception as error:
        failure = InputError if isinstance(error, InputError | PermissionError) else JobError
        cause = error if isinstance(error, JobError) else f"{type(error).__name__}: {' '.join(str(error).split()):.500}"
        raise failure(redact(f"export.uri {uri}: {str(cause).rstrip('.')}.")) from None


def obstacles(uri: str, job: str) -> list[str]:
    """Warnings for the start of a job. There is time to mend what they name, so they stop nothing."""
    try:
        deliver(uri, job, None)
    except JobError as error:
        return [f"As things stand, the export will fail. {error}"]
    return []


def _job_in(marker: bytes) -> str:
    try:
        return str(json.loads(marker)["job"])
    except (ValueError, LookupError, TypeError):
        return ""

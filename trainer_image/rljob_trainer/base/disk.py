"""Defines the paths in a run folder, writes files so that they survive a crash, and reports a full disk."""

import errno
import json
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rljob_api.base import Json
from rljob_api.errors import InputError, JobError, causes_of

DATA_CACHE = "data-cache"  # The data cache is a folder inside the run folder.
RESULT = "result.json"
STANDINGS = "sweep.json"  # This file is in the folder of a sweep that `rljob run` runs.
SPENDING = "spending.json"  # Only `rljob run` writes this file. In a cluster, the status counts the GPU time.
FORMAT = 2
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_MORE_STORAGE = "The last checkpoint is whole. Give the job more storage, or lower checkpoint.keepLast and keepBest."


class Damaged(InputError):
    """A file of the run folder is missing, or does not hold what was written."""


def checkpoint_name(step: int) -> str:
    return f"checkpoints/step-{step}"


def saved_steps(run: Path) -> list[int]:
    names = (re.fullmatch(r"step-(\d+)", path.name) for path in run.glob("checkpoints/step-*"))
    return sorted(int(name[1]) for name in names if name)


def run_of(path: Path) -> Path:
    """Returns the run folder that `path` is, or that it is a checkpoint of."""
    return path.parent.parent if path.parent.name == "checkpoints" and re.fullmatch(r"step-\d+", path.name) else path


def copy_of(job: str, run: Path) -> Path:
    """Returns the folder in which a run keeps its copy of another job's model."""
    return run / "from-jobs" / job


def write_json(path: Path, data: Json) -> None:
    draft = path.with_name(f".{path.name}.partial")
    draft.write_text(json.dumps({"format": FORMAT, **data}) + "\n")
    sync(draft)
    draft.replace(path)
    sync(path.parent)


def write_whole(path: Path, content: bytes) -> None:
    """Writes a file that several threads may write at once. No reader sees a part of the file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(8)}")
    draft.write_bytes(content)
    draft.replace(path)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Reports a missing file as Damaged, and any other OSError as a JobError, which allows another attempt."""
    try:
        yield
    except FileNotFoundError:
        raise Damaged(f"{path} is missing") from None
    except OSError as error:
        raise JobError(f"{path} cannot be read: {error}") from None


def read_json(path: Path) -> Json:
    with reading(path):
        return parse_json(path.read_bytes(), str(path))


def parse_json(content: bytes, path: str) -> Json:
    """Parses a record that `write_json` has written. `path` names the record in errors."""
    try:
        data: Json = json.loads(content)
        version = data["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{path} is damaged, or was not written by rljob: {error}") from None
    if version not in range(1, FORMAT + 1):
        raise InputError(f"{path} has format {version}, and this rljob reads formats 1 to {FORMAT}. Upgrade rljob.")
    return data


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def out_of_space(error: BaseException, folder: Path, advice: str = _MORE_STORAGE) -> JobError | None:
    """Returns the error to report if a full disk caused `error`, and None otherwise.

    The message names the file that the error names, or else `folder`.
    """
    causes = causes_of(error)
    if not any(map(_means_full_disk, causes)):
        return None
    named = (cause.filename for cause in causes if isinstance(cause, OSError) and cause.filename)
    return JobError(f"The disk is full: {next(named, folder)} cannot be written. {advice}".strip())


def _means_full_disk(error: BaseException) -> bool:
    """Recognizes a full disk by the errno or, for error types without an errno, by the system's text for one.

    safetensors, shutil.copytree and Rust extensions such as tokenizers keep only that text. A test write could not
    replace the text, because safetensors deletes its unfinished file, which frees the space again.
    """
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno in _FULL
    without_errno: list[type] = [Exception, RuntimeError, OSError, shutil.Error]
    # safetensors can have raised the error only if it has been imported.
    if safetensors := sys.modules.get("safetensors"):
        without_errno.append(safetensors.SafetensorError)
    return type(error) in without_errno and any(os.strerror(code) in str(error) for code in _FULL)


def link_or_copy(source: str, target: str) -> None:
    """Hard-links a file, or else copies it. Runs can share a checkpoint's files, which are never edited in place."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)

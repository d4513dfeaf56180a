"""Writes that survive a crash, and say so when the disk is full."""

import errno
import json
import os
from pathlib import Path
from typing import Any

from rljob_api.errors import InputError, JobError

FORMAT = 2


def write_json(path: Path, data: dict[str, Any]) -> None:
    draft = path.with_name(f".{path.name}.partial")
    draft.write_text(json.dumps({"format": FORMAT, **data}) + "\n")
    sync(draft)
    draft.replace(path)
    sync(path.parent)


def read_json(path: Path) -> dict[str, Any]:
    try:
        data: dict[str, Any] = json.loads(path.read_text())
        version = data["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or was not written by rljob: {error}") from None
    if version not in range(1, FORMAT + 1):
        raise InputError(f"{path} has format {version}, and this rljob reads formats 1 to {FORMAT}. Upgrade rljob.")
    return data


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def out_of_space(error: BaseException, folder: Path) -> JobError | None:
    """torch and safetensors each wrap the system's error in their own, so its text is what is left."""
    text = f"{error} {error.__context__}"
    if any(os.strerror(code) in text for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)):
        return JobError(
            f"The disk that holds {folder} is full. The last checkpoint is whole. Give the job more storage,"
            " or lower checkpoint.keepLast and keepBest."
        )
    return None

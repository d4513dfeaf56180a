"""Describes a run folder that is not on this machine, and that `rljob fetch`, `logs` and `report` copy files from."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from tqdm import tqdm

from rljob_api import RLJob

BAR_AFTER_SECONDS = 1


@dataclass(frozen=True)
class RemoteFile:
    """Describes a file as it was when its folder was listed. A running job may have added to the file since."""

    path: str  # The path is relative to the run folder.
    size: int
    modified: float


class RemoteRun(Protocol):
    job: RLJob | None
    files: list[RemoteFile]
    digests: dict[str, str | None]  # The storage may know the digest of each checkpoint's model.

    def list_again(self) -> None:
        """Brings `files` up to date."""

    def copy(self, wanted: Sequence[RemoteFile], folder: Path) -> None:
        """Copies files from the run folder to the same relative paths under the local `folder`.

        Each copy continues from the bytes that are already there, so a broken connection loses nothing.
        """


def begin_copying(wanted: Sequence[RemoteFile], folder: Path) -> tqdm:
    """Creates the local files that do not exist yet, and returns a progress bar that counts what they hold."""
    for file in wanted:
        (folder / file.path).parent.mkdir(parents=True, exist_ok=True)
        (folder / file.path).touch()
    held = sum((folder / file.path).stat().st_size for file in wanted)
    total = sum(file.size for file in wanted)
    return tqdm(initial=held, total=total, unit="B", unit_scale=True, delay=BAR_AFTER_SECONDS, disable=None)

"""Finds the runs that the report's arguments name, and keeps local copies of those that are elsewhere."""

import re
from argparse import Namespace
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path

from rljob_api import InputError, RLJob
from rljob_api.buckets import is_address, working_copy
from rljob_api.errors import JobError
from rljob_api.job import name_from
from rljob_api.status import Status
from rljob_cli.kubectl import Kubectl
from rljob_cli.open_run import open_run
from rljob_cli.remote_run import RemoteFile, RemoteRun
from rljob_cli.report.run import FILES, NotStarted, has_started
from rljob_cli.report.sweep_table import trials_in
from rljob_trainer.base.disk import STANDINGS
from rljob_trainer.storage.layout import named
from rljob_trainer.storage.opening import store_at

OVERLAP_BYTES = 4096  # So much of a copied file's end is copied again, to see whether the file has only grown.


class Place:
    """A Place is a local folder with one run, with the trials of a sweep, or with the jobs and sweeps of a manifest."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def status(self) -> Status | None:
        """Returns the RLJob's status, if the run is that of a job in a cluster."""
        return None

    def parts(self) -> list[Path]:
        """Returns the folder of each job and each sweep."""
        if _is_job_or_sweep(self.folder):
            return [self.folder]
        return sorted(filter(_is_job_or_sweep, self.folder.glob("*/"))) or [self.folder]

    def refresh(self) -> None:
        """Brings the FILES of every run up to date."""

    def fetch(self, run: Path, names: Collection[str]) -> None:
        """Brings further files of one run up to date."""

    def rest(self) -> None:
        """Gives up whatever could keep a job from running, until it is needed again."""

    def close(self) -> None:
        pass


def _is_job_or_sweep(folder: Path) -> bool:
    return has_started(folder) or (folder / STANDINGS).exists() or bool(trials_in(folder))


class InBucket(Place):
    """Keeps a working copy of a folder in a bucket."""

    def __init__(self, address: str, scratch: Path) -> None:
        super().__init__(working_copy(scratch, address))
        self._store = store_at(self.folder)

    def refresh(self) -> None:
        self._store.pull(re.compile(rf"([^/]+/)?(trial-\d+/)?({named(*FILES, STANDINGS).pattern})"))

    def fetch(self, run: Path, names: Collection[str]) -> None:
        self._store.pull(named(*((run / name).relative_to(self.folder).as_posix() for name in names)))


class InCluster(Place):
    """Keeps a copy of the run folder of an RLJob, or of an RLSweep's best trial."""

    def __init__(self, name: str, arguments: Namespace, scratch: Path) -> None:
        super().__init__(scratch / "cluster" / name)
        self._name = name
        self._arguments = arguments
        self._exits = ExitStack()
        self._remote: RemoteRun | None = None
        self._job: RLJob | None = None
        self._has_read = False
        self._copied: dict[str, RemoteFile] = {}

    @property
    def status(self) -> Status | None:
        return self._job.status if self._job else None

    def refresh(self) -> None:
        before = self.status
        if self._job:
            self._job = Kubectl.of(self._arguments).job(self._job.metadata.name)
        if self._has_read and not self._is_running and self.status == before:
            return
        self._has_read = False
        self.fetch(self.folder, FILES)
        self._has_read = True
        if not has_started(self.folder):
            raise NotStarted(f"The job {self._name} has no metrics yet.")

    def fetch(self, run: Path, names: Collection[str]) -> None:
        try:
            if self._remote:
                self._remote.list_again()
            else:
                self._remote = self._open()
            mirror(self._remote, names, self.folder, self._copied)
        except JobError:
            self.close()
            raise

    def rest(self) -> None:
        """Ends the reader pod unless the job is running, so that the volume can move to the next attempt's node."""
        if not self._is_running:
            self.close()

    def close(self) -> None:
        self._remote = None
        self._exits.close()

    @property
    def _is_running(self) -> bool:
        return bool(self._job and self._job.status.phase == "Running")

    def _open(self) -> RemoteRun:
        try:
            if not self._job and (job := Kubectl.of(self._arguments).job(self._name)) and not job.status.attempts:
                raise NotStarted(f"The RLJob {self._name} has not started, so it has no run folder.")
            remote = self._exits.enter_context(open_run(self._arguments, self._name))
        except NotStarted:
            raise
        except JobError as error:
            cause = str(error).rpartition("\n")[2]  # kubectl logs each failed try, and then sums them up.
            raise InputError(f"{self._name} is no folder here, and cannot be read from the cluster: {cause}") from None
        self._job = remote.job
        return remote


def mirror(remote: RemoteRun, names: Collection[str], folder: Path, copied: dict[str, RemoteFile]) -> None:
    """Makes the named files in `folder` equal to the remote ones. `copied` says how each was when it was last copied.

    Of a file that has only grown, only the new end is copied. A resuming job also cuts its files, and replaces some.
    """
    listed = {file.path: file for file in remote.files if file.path in names}
    for name in set(names) - set(listed):
        copied.pop(name, None)
        (folder / name).unlink(missing_ok=True)
    changed = [file for file in listed.values() if copied.get(file.path) != file]
    ends: dict[str, tuple[int, bytes]] = {}
    for file in changed:
        path = folder / file.path
        size = path.stat().st_size if copied.pop(file.path, None) else 0
        if path.suffix == ".jsonl" and "/" not in file.path and OVERLAP_BYTES < size < file.size:
            with path.open("rb+") as local:
                ends[file.path] = (local.seek(size - OVERLAP_BYTES), local.read())
                local.truncate(size - OVERLAP_BYTES)
        else:
            path.unlink(missing_ok=True)
    remote.copy(changed, folder)
    for name, (start, end) in ends.items():
        with (folder / name).open("rb+") as local:
            local.seek(start)
            if local.read(len(end)) != end:
                local.truncate(0)
    remote.copy([file for file in changed if not (folder / file.path).stat().st_size], folder)
    copied |= {file.path: file for file in changed}


def place_of(given: str, arguments: Namespace, scratch: Path) -> Place:
    """Returns the place that an argument names. What does not exist here, and could be a job's name, is a job."""
    if is_address(given):
        return InBucket(given, scratch)
    if Path(given).exists() or given != name_from(given):
        return Place(Path(given))
    return InCluster(given, arguments, scratch)

"""Reads a run folder in a bucket, with this machine's own credentials."""

import io
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from tqdm import tqdm

from rljob_api import InputError, RLJob, pod
from rljob_api.buckets import checked_address
from rljob_api.errors import JobError
from rljob_api.sweep import SweepStatus
from rljob_cli.remote_run import RemoteFile, begin_copying
from rljob_trainer.base.disk import STANDINGS, parse_json, run_of
from rljob_trainer.storage.bucket_store import BucketStore
from rljob_trainer.storage.commits import until_no_conflict
from rljob_trainer.storage.files import BLOCK_BYTES, for_each
from rljob_trainer.storage.opening import bucket_at

RUNS_SUGGESTED = 5


class BucketRun:
    """Implements a RemoteRun. The address may also be that of a sweep's folder, and then means its best trial."""

    def __init__(self, address: str, job: RLJob | None) -> None:
        self.job = job
        self._bucket = bucket_at(checked_address(address))
        if standings := self._bucket.entry(STANDINGS):
            stored = parse_json(self._bucket.open(STANDINGS, standings).read(), f"{self._bucket.address}/{STANDINGS}")
            if not (best := SweepStatus.model_validate(stored).best):
                raise InputError(f"The sweep in {address} has no best trial yet.")
            self._bucket = bucket_at(checked_address(f"{self._bucket.address}/{best.trial}"))
        self.list_again()
        if not job and not any(name == pod.JOB_RECORD or name.startswith("logs/") for name in self._entries):
            raise InputError(f"There is no run in {address}. {self._suggestions()}".strip())

    def list_again(self) -> None:
        self._entries, self.digests = BucketStore(Path(), self._bucket).listing()
        self.files = [RemoteFile(name, entry.size, entry.modified) for name, entry in sorted(self._entries.items())]

    def copy(self, wanted: Sequence[RemoteFile], folder: Path) -> None:
        with begin_copying(wanted, folder) as bar:
            for_each((file.path for file in wanted), lambda name: self._copy(name, folder / name, bar))

    def _copy(self, name: str, target: Path, bar: tqdm) -> None:
        entry = self._entries[name]
        with target.open("r+b") as file:
            for trying in until_no_conflict(self._bucket):
                with trying, self._bucket.open(name, entry) as source:
                    source.seek(file.seek(0, io.SEEK_END))
                    for block in iter(partial(source.read, min(BLOCK_BYTES, entry.size + 1)), b""):
                        bar.update(file.write(block))
                    return
                # A running job has replaced the file, so its copy starts again.
                file.truncate(0)
                if not (newer := self._bucket.entry(name)):
                    raise JobError(f"{self._bucket.address}/{name} has been removed meanwhile. Repeat the command.")
                entry = newer

    def _suggestions(self) -> str:
        """Names the newest runs under the address, since a cluster job's folder has a suffix that is hard to guess."""
        if (run := run_of(Path(self._bucket.address))) != Path(self._bucket.address):
            return f"That is a checkpoint. Give the address of its run, {run.name}, with --step."
        records = [file for file in self.files if file.path.endswith(f"/{pod.JOB_RECORD}")]
        newest = sorted(records, key=lambda file: -file.modified)[:RUNS_SUGGESTED]
        runs = ", ".join(file.path.rpartition("/")[0] for file in newest)
        return f"These folders in it have one: {runs}." if runs else ""

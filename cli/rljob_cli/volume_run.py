"""Reads a cluster job's run folder through a reader pod, whether or not the job still has pods of its own."""

import json
import subprocess
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path, PurePosixPath

from tqdm import tqdm

from rljob_api import InputError, RLJob
from rljob_api.errors import JobError
from rljob_cli.in_pod import BLOCK_BYTES
from rljob_cli.kubectl import Kubectl
from rljob_cli.remote_run import RemoteFile, begin_copying

FILES_PER_CALL = 40
TRIES = 3  # A download fails after this many kubectl calls in a row that bring no data.


class VolumeRun:
    """Implements a RemoteRun, for as long as the reader pod that mounts the folder runs."""

    def __init__(self, kubectl: Kubectl, pod: str, name: str, job: RLJob | None) -> None:
        self.job = job
        self.digests: dict[str, str | None] = {}
        self._kubectl = kubectl
        self._exec = ("exec", pod, "--", "python3", "-c", files("rljob_cli").joinpath("in_pod.py").read_text())
        self._folder = job.status.run_folder.path if job and job.status.run_folder else self._find(name)
        self.list_again()

    def list_again(self) -> None:
        self.files = [RemoteFile(*entry) for entry in json.loads(self._kubectl.run(*self._exec, "list", self._folder))]
        for path in (PurePosixPath(file.path) for file in self.files):
            if path.is_absolute() or ".." in path.parts:
                raise JobError(f"The volume lists {path}, which is outside the run folder.")

    def copy(self, wanted: Sequence[RemoteFile], folder: Path) -> None:
        def copied(file: RemoteFile) -> int:
            return (folder / file.path).stat().st_size

        with begin_copying(wanted, folder) as bar:
            fruitless = 0
            while missing := [file for file in wanted if copied(file) < file.size][:FILES_PER_CALL]:
                before = sum(map(copied, missing))
                complaint = self._receive([(file.path, copied(file), file.size) for file in missing], folder, bar)
                fruitless = fruitless + 1 if sum(map(copied, missing)) == before else 0
                if fruitless == TRIES:
                    raise JobError(f"{missing[0].path} cannot be copied: {complaint}")

    def _find(self, name: str) -> str:
        if found := json.loads(self._kubectl.run(*self._exec, "find", name)):
            return str(found)
        raise InputError(f"There is no RLJob named {name}, and its claim has no run folder.")

    def _receive(self, spans: list[tuple[str, int, int]], folder: Path, bar: tqdm) -> str:
        """Appends byte ranges of remote files to their local copies, and returns kubectl's error output.

        If the connection breaks, the bytes that have arrived are kept.
        """
        command = self._kubectl.command(*self._exec, "send", self._folder, json.dumps(spans))
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as kubectl:
            assert kubectl.stdout
            for path, start, end in spans:
                with (folder / path).open("ab") as file:
                    while start < end and (block := kubectl.stdout.read(min(BLOCK_BYTES, end - start))):
                        start += file.write(block)
                        bar.update(len(block))
            return kubectl.communicate()[1].decode(errors="replace").strip()

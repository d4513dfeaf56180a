"""Runs a child process with its own process group and log. The child cannot outlive this process."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from rljob_trainer.base.processes import die_with_parent

T = TypeVar("T")


class Process:
    def __init__(
        self, command: Sequence[str], log: Path, env: Mapping[str, str] | None = None, descriptors: Sequence[int] = ()
    ) -> None:
        self.log = log
        with log.open("a") as output:
            self._process = subprocess.Popen(
                command,
                env=env,
                cwd=log.parent,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=descriptors,
                start_new_session=True,
                preexec_fn=die_with_parent,
            )
        self.pid = self._process.pid
        self._swept = False

    def status(self) -> int | None:
        """Returns the exit status as a container runtime reports it, or None while the process runs.

        Once the process has exited, the rest of its group is killed.
        """
        status = self._process.poll()
        if status is not None:
            self.kill()
        return 128 - status if status and status < 0 else status

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        if not self._swept:
            self._swept = True
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()


def wait_until(check: Callable[[], T | None], what: str, seconds: float = 120) -> T:
    deadline = time.monotonic() + seconds
    last = None
    while time.monotonic() < deadline:
        try:
            if result := check():
                return result
        except (OSError, LookupError) as error:
            last = error
        time.sleep(0.2)
    raise TimeoutError(f"Waited {seconds:g} s for {what}. {last!r:.500}")

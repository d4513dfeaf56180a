"""Makes sandboxes without a cluster, as bubblewrap processes that see this machine's programs and none of its data."""

import asyncio
import math
import os
import secrets
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

import psutil

from rljob_api import InputError
from rljob_api.sandbox import Sandbox
from rljob_trainer.workers.errors import SandboxLost, ScoringError, brief
from rljob_trainer.workers.sandboxes import supervisor
from rljob_trainer.workers.sandboxes.client import Connection

DISK_BYTES = 2**30  # A sandbox's files are kept in memory, and may take this many bytes.
SUPERVISOR = "/rljob/supervisor.py"
_PROGRAMS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")
_FOR_A_NETWORK = ("/etc/resolv.conf", "/etc/nsswitch.conf", "/etc/ssl/certs", "/etc/pki/tls/certs")
_NEVER_UNCONFINED = "The model's code never runs outside a sandbox."


def command(listener: int, memory_bytes: int, *, has_network: bool, folder: str = "/tmp") -> list[str]:
    """Returns the command that starts a supervisor, which serves on the socket with the descriptor `listener`."""
    if not (program := shutil.which("bwrap")):
        raise InputError(f"A sandbox needs bubblewrap, and bwrap is not on PATH. Install it. {_NEVER_UNCONFINED}")
    words = [program, "--unshare-all", "--unshare-user", "--disable-userns", *["--share-net"] * has_network]
    words += ["--cap-drop", "ALL", "--as-pid-1", "--new-session", "--die-with-parent", "--hostname", "sandbox"]
    words += ["--size", str(DISK_BYTES), "--tmpfs", "/", "--proc", "/proc", "--dev", "/dev"]
    words += ["--size", str(memory_bytes), "--tmpfs", "/dev/shm", "--remount-ro", "/dev", "--dir", "/tmp"]
    for path in (*_PROGRAMS, *_FOR_A_NETWORK * has_network, *_python_folders()):
        is_link = os.path.islink(path) and path in _PROGRAMS[:6]
        words += ["--symlink", os.readlink(path), path] if is_link else ["--ro-bind-try", path, path]
    words += ["--ro-bind", supervisor.__file__, SUPERVISOR, "--dir", folder, "--chdir", folder]
    return [*words, sys.executable, "-I", "-S", SUPERVISOR, str(memory_bytes), str(listener)]


def is_read_only(path: str) -> bool:
    """Returns whether a path lies among this machine's programs, which a sandbox sees but cannot change."""
    return any(Path(path).is_relative_to(folder) for folder in _PROGRAMS)


def variables(key: str) -> dict[str, str]:
    path = os.pathsep.join([str(Path(sys.executable).parent), "/usr/local/bin", "/usr/bin", "/bin"])
    return {"PATH": path, "HOME": "/tmp", "LANG": "C.UTF-8", supervisor.KEY_VARIABLE: key}


def _python_folders() -> Iterator[str]:
    """Yields the parts of this Python's installation. A whole prefix may be a project's folder, with data in it."""
    for prefix in dict.fromkeys((sys.base_prefix, sys.prefix)):
        if not Path(prefix).is_relative_to("/usr"):
            yield from (f"{prefix}/{part}" for part in ("bin", "lib", "lib64", "pyvenv.cfg"))


class Bubblewrap:
    """Starts a process for each sandbox. That takes a few hundredths of a second, so none is kept warm."""

    def __init__(self, settings: Sandbox) -> None:
        self._settings = settings
        self._cores = cycle(sorted(os.sched_getaffinity(0)))
        self._processes: dict[Connection, subprocess.Popen[bytes]] = {}

    async def open(self, task_image: str | None) -> Connection:
        settings = self._settings
        key = secrets.token_hex(16)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            words = command(listener.fileno(), settings.memory_bytes, has_network=settings.network == "open")
            connection = Connection("127.0.0.1", listener.getsockname()[1], key)
            self._processes[connection] = process = subprocess.Popen(
                words,
                env=variables(key),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=[listener.fileno()],
            )
        try:
            await connection.greet()
        except SandboxLost:
            process.kill()
            cause = brief(process.communicate()[1].decode(errors="replace").strip())
            del self._processes[connection]
            raise InputError(f"bubblewrap cannot make a sandbox here: {cause}. {_NEVER_UNCONFINED}") from None
        except asyncio.CancelledError:
            self.discard(connection)
            raise
        self._confine(process, {next(self._cores) for _ in range(math.ceil(settings.cpus))})
        return connection

    def discard(self, connection: Connection) -> None:
        """Ends a sandbox. Its first process dies with bubblewrap, and takes all other processes with it."""
        if process := self._processes.pop(connection, None):
            with process:
                process.kill()

    async def why_lost(self, connection: Connection) -> ScoringError:
        return SandboxLost("its sandbox was lost")

    async def close(self) -> None:
        for connection in list(self._processes):
            self.discard(connection)

    def _confine(self, process: subprocess.Popen[bytes], cores: set[int]) -> None:
        for child in psutil.Process(process.pid).children():
            child.cpu_affinity(sorted(cores))

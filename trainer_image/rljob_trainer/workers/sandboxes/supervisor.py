"""Is the first process of a sandbox. It runs commands for its callers, and enforces the limits on them.

The program runs inside any image, so it imports only the standard library. Linux lets no process signal the first
process of its own PID namespace, so the model's code cannot end the supervisor.

A connection carries one request and one reply. Each is a line of JSON, followed by `size` bytes. While a command runs,
the supervisor sends empty lines to show that it is alive.
"""

from __future__ import annotations

import ctypes
import json
import os
import select
import signal
import socket
import stat
import sys
import time
from contextlib import suppress

TYPE_CHECKING = False  # Importing typing would add a fifth to the start of every sandbox.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

KEY_VARIABLE = "RLJOB_SANDBOX_KEY"
MAX_FILE_BYTES = 2**26
MAX_HEADER_BYTES = 2**20
MAX_TASKS = 512  # A sandbox may have this many processes and threads.
MAX_STRANGERS = 64  # At most this many connections may be open without having shown the key.
TICK_SECONDS = 0.02
HEARTBEAT_SECONDS = 5
REACH_SECONDS = 0.5  # A server in the same cluster that accepts no connection in this time is out of reach.
# The time that a command waits for a CPU is not counted, up to this many times its limit.
MAX_STRETCH = 10
_PR_SET_DUMPABLE = 4


class Command:
    """Tracks one running command, and keeps the start of its output."""

    def __init__(self, request: dict[str, Any], stdin: bytes, caller: socket.socket) -> None:
        self.caller = caller
        self.limit: str | None = None
        self.is_cut = False
        self.timeout: float = request["timeout"]
        self._room: int = request["max_output"]
        self._started = time.monotonic()
        self._waits: dict[int, float] = {}
        pipes = os.pipe(), os.pipe()
        self.streams = bytearray(), bytearray()
        # `outputs` maps each pipe that is still open to the stream that it fills.
        self.outputs = {reading: stream for (reading, _), stream in zip(pipes, self.streams, strict=True)}
        source = os.memfd_create("stdin")
        os.pwrite(source, stdin, 0)
        standard = [source, *(writing for _, writing in pipes)]
        self.pid = os.fork()
        if not self.pid:
            _become(request, standard)
        for descriptor in standard:
            os.close(descriptor)

    def take(self, pipe: int, data: bytes) -> None:
        output = self.outputs[pipe]
        self.is_cut |= len(output) + len(data) > self._room
        output += data[: self._room - len(output)]

    def seconds(self, members: list[int]) -> float:
        """Returns the time that counts against the command's limit. A busy machine must not fail a right program."""
        elapsed = time.monotonic() - self._started
        for pid in members:
            with suppress(OSError):
                self._waits[pid] = int(_read(f"/proc/{pid}/schedstat").split()[1]) / 1e9
        # The processes may have waited at the same time, so only the longest wait is certain.
        return max(elapsed - max(self._waits.values(), default=0), elapsed / MAX_STRETCH)


def _become(request: dict[str, Any], standard: list[int]) -> None:
    """Turns a forked process into the command."""
    try:
        for number, descriptor in enumerate(standard):
            os.dup2(descriptor, number)
        os.setsid()
        os.nice(5)  # The supervisor must get a CPU when it needs one.
        for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored, signal.SIG_DFL)
        os.chdir(request["cwd"] or ".")
        os.execvpe(request["argv"][0], request["argv"], {**os.environ, **request["env"]})
    except BaseException as error:
        os.write(2, f"{request['argv'][0]}: {error}\n".encode(errors="replace"))
    finally:
        os._exit(127)


class Supervisor:
    def __init__(self, listener: socket.socket, key: str, memory_bytes: int) -> None:
        self._listener = listener
        self._key = key
        self._memory_bytes = memory_bytes
        # A pod that is made again has the same key, so a caller also names the instance that it has met.
        self._instance = os.urandom(8).hex()
        self._commands: dict[int, Command] = {}
        self._strangers: dict[socket.socket, bytearray] = {}
        self._poll = select.poll()
        self._handlers: dict[int, Callable[[], None]] = {}
        self._has_children = False
        self._watch(listener.fileno(), self._accept)

    def serve(self) -> None:
        checked = greeted = time.monotonic()
        while True:
            for descriptor, _ in self._poll.poll(1000 * TICK_SECONDS if self._has_children else None):
                if handler := self._handlers.get(descriptor):
                    handler()
            self._reap()
            now = time.monotonic()
            if self._has_children and now - checked >= TICK_SECONDS:
                checked = now
                self._enforce()
            if now - greeted >= HEARTBEAT_SECONDS:
                greeted = now
                for command in self._commands.values():
                    with suppress(OSError):
                        command.caller.send(b"\n")

    def wake_on_exits(self) -> None:
        """Makes the end of a child interrupt the wait for events."""
        reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._watch(reading, lambda: self._drain(reading, None))

    def _watch(self, descriptor: int, handler: Callable[[], None]) -> None:
        os.set_blocking(descriptor, False)
        self._handlers[descriptor] = handler
        self._poll.register(descriptor, select.POLLIN)

    def _forget(self, descriptor: int) -> None:
        del self._handlers[descriptor]
        self._poll.unregister(descriptor)

    def _accept(self) -> None:
        with suppress(OSError):
            caller, _ = self._listener.accept()
            if len(self._strangers) >= MAX_STRANGERS:
                self._dismiss(next(iter(self._strangers))).close()
            self._strangers[caller] = bytearray()
            self._watch(caller.fileno(), lambda: self._hear(caller))

    def _dismiss(self, caller: socket.socket) -> socket.socket:
        del self._strangers[caller]
        self._forget(caller.fileno())
        return caller

    def _hear(self, caller: socket.socket) -> None:
        """Reads more of a request, and answers the request once its first line is whole and has the key."""
        received = self._strangers[caller]
        try:
            received += (data := caller.recv(2**16))
            if data and b"\n" not in data and len(received) < MAX_HEADER_BYTES:
                return
            header, _, payload = received.partition(b"\n")
            request = json.loads(header)
            if request["key"] != self._key or request["instance"] not in (None, self._instance):
                raise PermissionError
            caller.settimeout(30)
            while len(payload) < request["size"]:
                payload += (data := caller.recv(2**20))
                if not data:
                    raise ConnectionError
        except BlockingIOError:
            return
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            self._dismiss(caller).close()
            return
        self._answer(self._dismiss(caller), request, bytes(payload))

    def _answer(self, caller: socket.socket, request: dict[str, Any], payload: bytes) -> None:
        try:
            match request["op"]:
                case "run":
                    self._start(Command(request, payload, caller))
                case "read":
                    _reply(caller, {}, _read_file(request["path"]))
                case "write":
                    _write_file(request["path"], payload, request["mode"])
                    _reply(caller, {})
                case "empty":
                    _empty(request["path"])
                    _reply(caller, {})
                case "reaches":
                    socket.create_connection((request["host"], request["port"]), REACH_SECONDS).close()
                    _reply(caller, {})
                case _:
                    _reply(caller, {"instance": self._instance})
        except (OSError, ValueError, RecursionError) as error:
            _reply(
                caller, {"errno": getattr(error, "errno", None), "error": getattr(error, "strerror", 0) or str(error)}
            )

    def _start(self, command: Command) -> None:
        self._commands[command.pid] = command
        self._has_children = True
        for pipe in command.outputs:
            self._watch(pipe, lambda pipe=pipe: self._drain(pipe, command))  # type: ignore[misc]

    def _drain(self, pipe: int, command: Command | None) -> None:
        """Reads from a pipe. What a command's background processes write after its end is thrown away."""
        with suppress(BlockingIOError):
            if not (data := os.read(pipe, 2**20)):
                self._forget(pipe)
                os.close(pipe)
                if command:
                    del command.outputs[pipe]
            elif command and command.pid in self._commands:
                command.take(pipe, data)

    def _reap(self) -> None:
        try:
            # A process that has ended is first only looked at, since its times can be read until it is reaped.
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                command = self._commands.get(ended.si_pid)
                seconds = command.seconds([command.pid]) if command else 0
                status = os.waitpid(ended.si_pid, 0)[1]
                if command:
                    self._conclude(command, os.waitstatus_to_exitcode(status), seconds)
        except ChildProcessError:
            self._has_children = False

    def _conclude(self, command: Command, code: int, seconds: float) -> None:
        for pipe in list(command.outputs):
            self._drain(pipe, command)
        del self._commands[command.pid]
        stdout, stderr = command.streams
        result = {"exit_code": 128 - code if code < 0 else code, "limit": command.limit, "is_cut": command.is_cut}
        _reply(command.caller, result | {"seconds": seconds, "stdout_size": len(stdout)}, bytes(stdout + stderr))

    def _enforce(self) -> None:
        sessions: dict[int, list[int]] = {}
        tasks = pages = 0
        for pid in (int(name) for name in os.listdir("/proc") if name.isdigit() and name != "1"):
            with suppress(OSError, IndexError):
                fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
                sessions.setdefault(int(fields[3]), []).append(pid)
                tasks += int(fields[17])
                pages += int(fields[21])
            if tasks > MAX_TASKS:
                return self._kill_all("processes")
        # Forked processes share pages, so a sum that is too high is checked with the slower count of each one's share.
        shares = (_own_bytes(pid) for members in sessions.values() for pid in members)
        if pages * os.sysconf("SC_PAGE_SIZE") > self._memory_bytes and sum(shares) > self._memory_bytes:
            return self._kill_all("memory")
        for command in self._commands.values():
            if command.seconds(members := sessions.get(command.pid, [])) > command.timeout:
                command.limit = command.limit or "time"
                for pid in (-command.pid, command.pid, *members):
                    with suppress(OSError):
                        os.kill(pid, signal.SIGKILL)
        return None

    def _kill_all(self, limit: str) -> None:
        for command in self._commands.values():
            command.limit = command.limit or limit
        with suppress(OSError):
            os.kill(-1, signal.SIGKILL)


def _own_bytes(pid: int) -> int:
    """Returns a process's share of the memory that it uses, or all of that memory if the share cannot be read."""
    with suppress(OSError, IndexError):
        return 1024 * int(_read(f"/proc/{pid}/smaps_rollup").split(b"\nPss:")[1].split()[0])
    with suppress(OSError):
        return os.sysconf("SC_PAGE_SIZE") * int(_read(f"/proc/{pid}/statm").split()[1])
    return 0


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _open_plain_file(path: str, flags: int) -> int:
    """Opens a file, but no pipe or device, on which the supervisor could wait for ever."""
    descriptor = os.open(path, flags | os.O_NONBLOCK, 0o666)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError("Not a plain file")
    return descriptor


def _read_file(path: str) -> bytes:
    with open(path, "rb", opener=_open_plain_file) as file:
        if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
            raise OSError(f"The file has more than {MAX_FILE_BYTES >> 20} MiB")
        return file.read(MAX_FILE_BYTES)


def _write_file(path: str, data: bytes, mode: int | None) -> None:
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, "wb", opener=_open_plain_file) as file:
        file.write(data)
        if mode:
            os.fchmod(file.fileno(), mode)


def _empty(folder: str) -> None:
    if os.path.islink(folder) or not os.path.isdir(folder):
        with suppress(FileNotFoundError):
            os.unlink(folder)
        os.makedirs(folder)
    for parent, folders, files in os.walk(folder, topdown=False, onerror=_raise):
        for path in (os.path.join(parent, name) for name in (*files, *folders)):
            os.unlink(path) if os.path.islink(path) or not os.path.isdir(path) else os.rmdir(path)


def _raise(error: OSError) -> None:
    raise error


def _reply(caller: socket.socket, header: dict[str, Any], payload: bytes = b"") -> None:
    with caller, suppress(OSError):
        caller.sendall(json.dumps(header | {"size": len(payload)}).encode() + b"\n" + payload)


def main(memory_bytes: str, place: str, port: str = "") -> None:
    """Serves at an address and a port or, without a port, on the inherited socket whose descriptor `place` is."""
    if os.getpid() != 1:  # Anywhere else, killing all other processes would reach beyond the sandbox.
        sys.exit("A sandbox needs a process namespace of its own. Remove shareProcessNamespace and hostPID.")
    # The other processes can then neither trace the supervisor nor read its memory and its files.
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if port:
        listener = socket.create_server((place, int(port)), family=socket.AF_INET6 if ":" in place else socket.AF_INET)
    else:
        listener = socket.socket(fileno=int(place))
    listener.set_inheritable(False)
    key = os.environ[KEY_VARIABLE]
    for name in [name for name in os.environ if name.startswith("RLJOB_")]:
        del os.environ[name]
    supervisor = Supervisor(listener, key, int(memory_bytes))
    supervisor.wake_on_exits()
    supervisor.serve()


if __name__ == "__main__":
    main(*sys.argv[1:])

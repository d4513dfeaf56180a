"""Calls a sandbox's supervisor. Users' code gets a Sandbox, and rljob's own code uses the Connection inside it."""

import asyncio
import inspect
import json
import os
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rljob_api.base import Json
from rljob_api.sandbox import SANDBOX
from rljob_trainer.workers.errors import SandboxLost
from rljob_trainer.workers.sandboxes.supervisor import HEARTBEAT_SECONDS, MAX_FILE_BYTES

DEFAULT_SECONDS = 60
OUTPUT_BYTES = 2**20  # A command's result keeps this much of its standard output, and of its standard error.
SILENCE_SECONDS = 12 * HEARTBEAT_SECONDS  # A sandbox that is silent for this long is lost.
MAX_COMMAND_BYTES = 2**17 - 1  # Linux allows no longer argument.
Limit = Literal["time", "memory", "processes"]
_LIMITS = {"time": "ran out of time", "memory": "used too much memory", "processes": "started too many processes"}


@dataclass(frozen=True)
class Result:
    """Says how a command has ended."""

    exit_code: int
    stdout: str
    stderr: str
    limit: Limit | None = None  # If the command was killed at one of the sandbox's limits, `limit` names it.
    is_cut: bool = False  # If true, the command wrote more than was kept.
    seconds: float = 0  # The command took this long, without the time that it waited for a CPU.

    def __str__(self) -> str:
        """Returns the result as a terminal would show it, for a tool to return to the model."""
        notes = ["[The rest of the output was cut.]"] if self.is_cut else []
        if self.limit:
            notes.append(f"[The command was killed, because it {_LIMITS[self.limit]}.]")
        elif self.exit_code:
            notes.append(f"[Exit code {self.exit_code}]")
        return "\n".join(filter(None, [self.stdout.rstrip("\n"), self.stderr.rstrip("\n"), *notes]))


@dataclass(frozen=True)
class Connection:
    """Holds all that is needed to call one sandbox, from any process of the job."""

    host: str
    port: int
    key: str = field(repr=False)
    instance: str | None = None  # If `instance` is set, only the supervisor of that name answers.

    async def run(
        self,
        argv: Sequence[str],
        seconds: float,
        stdin: bytes = b"",
        *,
        variables: Mapping[str, str] | None = None,
        folder: str | None = None,
        output_bytes: int = OUTPUT_BYTES,
    ) -> Result:
        if sum(len(_as_bytes(word)) for word in argv) > MAX_COMMAND_BYTES:
            raise ValueError(f"A command may have at most {MAX_COMMAND_BYTES:,} bytes. Write longer text to a file.")
        request = {"argv": argv, "timeout": seconds, "env": variables or {}, "cwd": folder, "max_output": output_bytes}
        reply, output = await self._call("run", request, stdin)
        stdout, stderr = (
            part.decode(errors="replace") for part in (output[: reply["stdout_size"]], output[reply["stdout_size"] :])
        )
        return Result(reply["exit_code"], stdout, stderr, reply["limit"], reply["is_cut"], reply["seconds"])

    async def read(self, path: str) -> bytes:
        return (await self._call("read", {"path": path}))[1]

    async def write(self, path: str, data: bytes, mode: int | None = None) -> None:
        await self._call("write", {"path": path, "mode": mode}, data)

    async def empty(self, folder: str) -> None:
        """Makes `folder` an empty folder, without running any program, since the model may have replaced it."""
        await self._call("empty", {"path": folder})

    async def greet(self) -> str:
        """Returns the name of the supervisor's instance."""
        return str((await self._call("greet", {}))[0]["instance"])

    async def reaches(self, host: str, port: int) -> bool:
        """Returns whether the sandbox can open a connection to a server."""
        try:
            await self._call("reaches", {"host": host, "port": port})
        except OSError:
            return False
        return True

    async def _call(self, operation: str, request: Json, payload: bytes = b"") -> tuple[Json, bytes]:
        """Sends one request. Raises an OSError if the operation has failed inside the sandbox."""
        if len(payload) > MAX_FILE_BYTES:
            raise ValueError(f"A sandbox takes at most {MAX_FILE_BYTES >> 20} MiB in one call.")
        header = request | {"op": operation, "key": self.key, "instance": self.instance, "size": len(payload)}
        try:
            reply, data = await self._exchange(json.dumps(header).encode() + b"\n" + payload)
        except (OSError, EOFError, ValueError, LookupError, TypeError) as error:
            raise SandboxLost(f"its sandbox was lost ({type(error).__name__})") from None
        if "error" in reply:
            raise (
                OSError(reply["errno"], reply["error"], request.get("path"))
                if reply["errno"]
                else OSError(reply["error"])
            )
        return reply, data

    async def _exchange(self, request: bytes) -> tuple[Json, bytes]:
        async with asyncio.timeout(SILENCE_SECONDS) as silence:
            reader, writer = await asyncio.open_connection(self.host, self.port)
            try:
                writer.write(request)
                while (line := await reader.readline()) == b"\n":
                    silence.reschedule(asyncio.get_running_loop().time() + SILENCE_SECONDS)
                reply = json.loads(line)
                return reply, await reader.readexactly(min(reply["size"], 2 * MAX_FILE_BYTES))
            finally:
                writer.transport.abort()


class Sandbox:
    """Is an episode's own sandbox, as users' code sees it.

    In async code, each method returns an awaitable. Anywhere else it waits, and returns its result.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def run(self, command: str | Sequence[str], timeout: float = DEFAULT_SECONDS, input: str | bytes = "") -> Any:
        """Runs a shell line, or a list of a program and its arguments, and returns a Result."""
        argv = ["sh", "-c", command] if isinstance(command, str) else [os.fspath(word) for word in command]
        if not argv or not timeout > 0:
            raise ValueError("A sandbox needs a command, and a timeout above 0.")
        return _in_this_context(self._connection.run(argv, float(timeout), _as_bytes(input)))

    def read(self, path: str | os.PathLike[str], *, binary: bool = False) -> Any:
        """Returns a file's text or, with `binary`, its bytes."""

        async def content() -> str | bytes:
            data = await self._connection.read(os.fspath(path))
            return data if binary else data.decode(errors="replace")

        return _in_this_context(content())

    def write(self, path: str | os.PathLike[str], data: str | bytes) -> Any:
        """Writes a file, and makes the folders above it."""
        return _in_this_context(self._connection.write(os.fspath(path), _as_bytes(data)))


def takes_sandbox(function: Callable[..., object]) -> bool:
    try:
        return SANDBOX in inspect.signature(function).parameters
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return False


def _as_bytes(data: str | bytes) -> bytes:
    return data.encode(errors="replace") if isinstance(data, str) else bytes(data)


def _in_this_context(call: Coroutine[Any, Any, Any]) -> Any:
    """Returns a task if an event loop runs on this thread, so that a call whose `await` was forgotten still happens."""
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        loop = None
    return loop.create_task(call) if loop else asyncio.run(call)

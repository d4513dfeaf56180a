"""Worker processes with a time limit. Only a process can be stopped in the middle of 9^9^9^9."""

import asyncio
import json
import os
import signal
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import suppress
from typing import Any

START_SECONDS = 600


class WorkerFailed(Exception):
    pass


class WorkerPool:
    def __init__(self, *setup: str) -> None:
        self._setup = setup
        self._idle: list[Process] = []
        self._places = asyncio.Semaphore(min(8, os.cpu_count() or 1))

    async def start(self) -> None:
        """Starts one worker, to find out now whether it can."""
        self._idle.append(await self._spawn())

    async def call(self, request: Any, seconds: float) -> Any:
        async with self._places:
            worker = self._idle.pop() if self._idle else await self._spawn()
            value = await _ask(worker, request, seconds)
            self._idle.append(worker)
            return value

    async def close(self) -> None:
        while self._idle:
            await _kill(self._idle.pop())

    async def _spawn(self) -> Process:
        command = (sys.executable, "-m", "rljob_trainer.rewards.worker")
        worker = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, start_new_session=True)
        await _ask(worker, self._setup, START_SECONDS)
        return worker


async def _ask(worker: Process, request: Any, seconds: float) -> Any:
    assert worker.stdin and worker.stdout
    try:
        worker.stdin.write(json.dumps(request, default=str).encode() + b"\n")
        line = await asyncio.wait_for(worker.stdout.readline(), seconds)
        reply = json.loads(line) if line else {"error": f"its process ended with status {await worker.wait()}"}
        if "error" in reply:
            raise WorkerFailed(reply["error"])
    except BaseException:
        await _kill(worker)
        raise
    return reply["value"]


async def _kill(worker: Process) -> None:
    """With all that it has started: asyncio waits until nobody holds the worker's pipes."""
    if worker.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)
    await worker.wait()

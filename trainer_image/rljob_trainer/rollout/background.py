"""An event loop on its own thread, so that generation and rewards go on while the main thread trains."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from rljob_api.errors import Interrupted

T = TypeVar("T")
CANCEL_SECONDS = 5.0
POLL_SECONDS = 0.2


class Background:
    def __init__(self, stopping: threading.Event) -> None:
        self._loop = asyncio.new_event_loop()
        self._stopping = stopping
        threading.Thread(target=self._loop.run_forever, name="rollouts", daemon=True).start()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        return self.start(work).result()

    def finishes_soon(self, future: Future[T]) -> bool:
        """Waits a moment for work that may take long, and gives it up if the process has been asked to stop."""
        wait([future], POLL_SECONDS)
        if self._stopping.is_set() and future.cancel():
            raise Interrupted
        return future.done()

    def close(self, *last: Coroutine[Any, Any, None]) -> None:
        async def finish() -> None:
            for work in last:
                await work
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            if others:  # one may never end: asyncio waits for ever on a process whose start was cancelled
                await asyncio.wait(others, timeout=CANCEL_SECONDS)

        self.silence()
        self.call(finish())
        self._loop.call_soon_threadsafe(self._loop.stop)

    def silence(self) -> None:
        """What fails from now on fails because it is being closed."""
        self._loop.set_exception_handler(lambda *_: None)

"""An event loop on its own thread, so that generation and rewards go on while the main thread trains."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, TypeVar

from rljob_api.errors import Interrupted
from rljob_trainer.threads import Errands

T = TypeVar("T")
CANCEL_SECONDS = 5.0


class Background:
    def __init__(self, stopping: threading.Event, *, runs_ahead: bool) -> None:
        self._loop, self._stopping = asyncio.new_event_loop(), stopping
        self._runs_ahead, self._errands = runs_ahead, Errands()
        threading.Thread(target=self._loop.run_forever, name="rollouts", daemon=True).start()

    def worker(self) -> Executor:
        """For one model's passes. In a synchronous job they all fall inside `wait_for`, whose caller runs them."""
        return ThreadPoolExecutor(1) if self._runs_ahead else self._errands

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        """For work that may take long, and is given up when the process is asked to stop."""
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        future.add_done_callback(lambda _: self._errands.submit(lambda: None))  # ends the wait below
        while not future.done():
            self._errands.run_one(patience=0.2)
            if self._stopping.is_set() and not future.done():
                future.cancel()
                raise Interrupted
        return future.result()

    def close(self, *last: Coroutine[Any, Any, None]) -> None:
        async def finish() -> None:
            for work in last:
                await work
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            if others:  # one may never end: asyncio waits for ever on a process whose start was cancelled
                await asyncio.wait(others, timeout=CANCEL_SECONDS)

        self._loop.set_exception_handler(lambda *_: None)  # what fails now fails because it is being closed
        self.call(finish())
        self._loop.call_soon_threadsafe(self._loop.stop)

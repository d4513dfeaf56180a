"""An event loop on its own thread, so that generation and rewards go on while the main thread trains."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import wait
from typing import Any, TypeVar

from rljob_api.errors import Interrupted

T = TypeVar("T")


class Background:
    def __init__(self, stopping: threading.Event) -> None:
        self._loop, self._stopping = asyncio.new_event_loop(), stopping
        threading.Thread(target=self._loop.run_forever, name="rollouts", daemon=True).start()

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        """For work that may take long, and is given up when the process is asked to stop."""
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        while not wait([future], timeout=0.2).done:
            if self._stopping.is_set():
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
            await asyncio.gather(*others, return_exceptions=True)

        self._loop.set_exception_handler(lambda *_: None)  # what fails now fails because it is being closed
        self.call(finish())
        self._loop.call_soon_threadsafe(self._loop.stop)

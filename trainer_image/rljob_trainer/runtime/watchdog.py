"""Ends a process that has stopped making progress, so that its GPUs go to a new attempt."""

import faulthandler
import threading
from collections.abc import Callable


class Watchdog:
    def __init__(self, seconds: float, give_up: Callable[[str], None]) -> None:
        self._seconds = seconds
        self._give_up = give_up
        self._timer: threading.Timer | None = None

    def expect(self, what: str) -> None:
        self.close()
        self._timer = threading.Timer(self._seconds, self._on_timeout, [what])
        self._timer.daemon = True
        self._timer.start()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _on_timeout(self, what: str) -> None:
        faulthandler.dump_traceback()
        self._give_up(
            f"No progress: {what} took more than trainer.stepTimeoutSeconds ({self._seconds:g})."
            " The log has the stack of every thread."
        )

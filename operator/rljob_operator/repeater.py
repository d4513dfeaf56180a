"""The operator's threads."""

import logging
import threading
import time
from collections.abc import Callable

log = logging.getLogger(__name__)
RETRY_SECONDS = 2
STUCK_SECONDS = 300  # each call of the API server has a time limit far below this


class Repeater:
    """Does `work` again and again on a thread of its own, with a pause between, whatever it raises."""

    def __init__(self, name: str, work: Callable[[], None], pause: float = 0) -> None:
        self.name = name
        self._work = work
        self._pause = pause
        self._busy_since: float | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    @property
    def stuck(self) -> bool:
        since = self._busy_since
        return since is not None and time.monotonic() - since > STUCK_SECONDS

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Returns at once. The work under way is finished."""
        self._stopping.set()

    def join(self, timeout: float) -> None:
        self._thread.join(timeout)

    def _run(self) -> None:
        pause = 0.0
        while not self._stopping.wait(pause):
            self._busy_since = time.monotonic()
            try:
                self._work()
                pause = self._pause
            except Exception as error:
                log.error("%s failed, and is tried again: %s", self.name, error)
                pause = RETRY_SECONDS
            self._busy_since = None

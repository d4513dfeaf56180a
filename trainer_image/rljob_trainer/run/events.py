"""Writes events.jsonl, which has a line for each start, resume, warning and ending of a run, including a failure."""

import json
import logging
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from rljob_api.buckets import with_addresses
from rljob_api.redact import redact

log = logging.getLogger(__name__)
EVENTS = "events.jsonl"
FORECAST = "forecast"  # A warning with this topic is about the future, and means nothing once the run has ended.


class EventLog:
    """Logs a run's events, but writes nothing until the log is opened.

    Only the leader opens the log, and only once it knows that the run folder belongs to this job.
    """

    def __init__(self) -> None:
        self._path: Path | None = None
        self._warned: set[str] = set()

    def open(self, run: Path) -> None:
        self._path = run / EVENTS
        if self._path.exists():  # A crash may have left half a line.
            with self._path.open("rb+") as file:
                file.truncate(file.read().rfind(b"\n") + 1)

    def warn(self, step: int, message: str, topic: str | None = None) -> bool:
        """Records a warning and returns True, unless this attempt has already recorded the same message."""
        if message in self._warned:
            return False
        self._warned.add(message)
        self.add("warning", step, message=message, topic=topic)
        return True

    def add(
        self, event: Literal["start", "resume", "warning", "ending"], step: int | None, **texts: str | None
    ) -> None:
        """Appends an event. A failed write is only logged, since the event may be that the disk is full."""
        if not self._path:
            return
        line = {"time": datetime.now(UTC).isoformat(timespec="seconds"), "event": event, "step": step}
        line |= {name: with_addresses(redact(text)) for name, text in texts.items() if text}
        try:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(line) + "\n")
        except OSError as error:
            log.warning("%s cannot be written: %s", self._path, error)

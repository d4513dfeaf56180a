"""Counts what a job's sandboxes do, for Prometheus."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import monotonic

from rljob_trainer.base.stats import Histogram

WAIT_BOUNDS = [0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300]


@dataclass
class SandboxUsage:
    """Holds the present number of sandboxes, and totals since the attempt began."""

    in_use: int = 0
    waiting: int = 0  # This many episodes and programs wait for a sandbox.
    waits: Histogram = field(default_factory=lambda: Histogram.of([], WAIT_BOUNDS))
    # A sandbox has failed to `start`, was `lost`, or was `exhausted` by its programs.
    failures: dict[str, int] = field(default_factory=lambda: dict.fromkeys(("start", "lost", "exhausted"), 0))

    @contextmanager
    def wait(self) -> Iterator[None]:
        """Counts a `with` block as one wait for a sandbox."""
        since = monotonic()
        self.waiting += 1
        try:
            yield
        finally:
            self.waiting -= 1
        self.waits = self.waits.merge(Histogram.of([monotonic() - since], WAIT_BOUNDS))

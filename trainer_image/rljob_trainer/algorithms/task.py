"""What the loop asks of a kind of training. Every rank makes every call."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from rljob_api import Spec
from rljob_api.status import Metrics
from rljob_trainer.model.setup import Models
from rljob_trainer.rendering.renderer import Renderer
from rljob_trainer.runtime.pod_context import PodContext
from rljob_trainer.runtime.world import World
from rljob_trainer.types import StepRecord


class Stopwatch:
    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._since = time.perf_counter()

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[stage] += time.perf_counter() - start

    def lap(self) -> dict[str, float]:
        """Seconds by stage since the last lap. `other` makes them add up to `total`."""
        since = self._since
        self._since = time.perf_counter()
        stages = self._seconds
        self._seconds = defaultdict(float)
        return {**stages, "other": self._since - since - sum(stages.values()), "total": self._since - since}


@dataclass(frozen=True)
class Context:
    spec: Spec
    pod_context: PodContext
    world: World
    renderer: Renderer
    stopping: threading.Event = field(default_factory=threading.Event)
    clock: Stopwatch = field(default_factory=Stopwatch)
    warnings: list[str] = field(default_factory=list)


class Task(Protocol):
    models: Models  # once it has started

    def check_inputs(self) -> int:
        """On the leader alone, before any model loads. Returns a checksum of the training data."""

    def start(self, state: dict[str, Any] | None) -> None:
        """Loads the model. The leader is given what `state` made for the checkpoint being resumed."""

    def step(self, step: int, max_steps: int) -> StepRecord: ...

    def validate(self, step: int) -> Metrics: ...

    def state(self) -> Callable[[], dict[str, Any]]:
        """Takes the state now, cheaply. It is only turned into JSON if a checkpoint needs it."""

    def close(self) -> None: ...

"""What the trainer asks of a generation engine."""

from dataclasses import dataclass
from typing import Protocol

from rljob_trainer.model.weights import Weights
from rljob_trainer.types import Completion


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    count: int
    max_tokens: int
    temperature: float  # 0 is greedy
    top_p: float
    seed: int


@dataclass(frozen=True)
class Response:
    completions: list[Completion]
    version: int  # of the oldest weights that wrote any of it
    worker: str


class Engine(Protocol):
    async def publish(self, weights: Weights | None, version: int) -> None:
        """No request made after this returns starts on older weights. Those under way may go on.

        `weights` is None for an engine that shares the trainer's own model.
        """

    async def generate(self, request: Request) -> Response: ...

    async def close(self) -> None: ...

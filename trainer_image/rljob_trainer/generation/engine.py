"""What the trainer asks of a generation engine."""

from dataclasses import dataclass
from typing import Protocol

from rljob_trainer.types import Completion

SERVED_NAME = "policy"  # of the model, in requests to vLLM


@dataclass(frozen=True)
class Request:
    """`count` completions of one prompt."""

    prompt: list[int]
    count: int
    max_tokens: int
    temperature: float  # 0 is greedy
    top_p: float
    seed: int


@dataclass(frozen=True)
class Response:
    """The completions of one Request, and the engine process that sampled them."""

    completions: list[Completion]
    version: int  # of the oldest weights that wrote any of it
    worker: str


class Engine(Protocol):
    """It lives on the orchestrator's event loop. Its Driver gives it new weights."""

    async def generate(self, request: Request) -> Response: ...

    async def close(self) -> None: ...

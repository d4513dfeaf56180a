"""Defines the interface of a generation engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from rljob_api import Grpo
from rljob_trainer.base.images import Image
from rljob_trainer.base.types import Completion
from rljob_trainer.text.renderer import Renderer

SERVED_NAME = "policy"  # Requests to vLLM call the model by this name.


@dataclass(frozen=True)
class Stops:
    """Holds the token ids and strings that end a completion before its token limit, and the ids that it cannot have."""

    ids: Sequence[int]
    strings: Sequence[str] = ()
    # `spell` turns tokens into text, for an engine that has no tokenizer.
    spell: Callable[[list[int]], str] | None = None
    banned: tuple[int, ...] = ()  # No completion may have one of these tokens.

    def end(self, completion: list[int]) -> bool:
        """Returns whether the last token ends the completion, given that no earlier token did."""
        if completion[-1] in self.ids:
            return True
        if not self.strings:
            return False
        assert self.spell
        most_tokens = max(len(string.encode()) for string in self.strings)  # Every token has at least one byte.
        tail = self.spell(completion[-most_tokens - 1 :])
        return any(string in tail for string in self.strings)


def stops_of(renderer: Renderer, grpo: Grpo | None) -> Stops:
    return Stops(renderer.stop_ids, (grpo and grpo.stop_strings) or (), renderer.spell, renderer.banned_ids)


@dataclass(frozen=True)
class Request:
    """Asks the engine for `count` completions of one prompt."""

    prompt: list[int]
    count: int
    max_tokens: int
    temperature: float  # A temperature of 0 means greedy decoding.
    top_p: float
    seed: int
    stop_strings: tuple[str, ...] = ()  # A request's stop strings apply in addition to the job's own.
    # The named worker has a prefix of the prompt in its cache. The name only affects routing.
    cached_on: str | None = field(default=None, compare=False, repr=False)
    # If this is set, the completions have the routes of the tokens from this position on, where the engine has routes.
    routes_from: int | None = field(default=None, compare=False, repr=False)
    # `images` holds every image that the prompt's token ids name, and may hold others too.
    images: Sequence[Image] = field(default=(), compare=False, repr=False)


@dataclass(frozen=True)
class Response:
    """Holds the completions of one Request, and names the engine process that sampled them."""

    completions: list[Completion]
    version: int  # If several versions of the weights sampled the tokens, `version` is the oldest.
    worker: str


class Engine(Protocol):
    """Samples completions on the orchestrator's event loop. A Driver gives the engine new weights."""

    async def generate(self, request: Request) -> Response: ...

    async def close(self) -> None: ...

"""The nouns of the trainer."""

from dataclasses import dataclass, field
from typing import Any

from rljob_api.status import Metrics
from rljob_trainer.stats import Stats

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Row:
    """A data row for a policy."""

    where: str  # the file and line, for messages
    prompt: Messages
    answer: str | None
    conversational: bool  # whether the file held messages rather than text
    columns: dict[str, Any]


@dataclass(frozen=True)
class Preference:
    """A data row for a reward model. `chosen` and `rejected` continue `prompt`."""

    where: str
    prompt: Messages
    chosen: Messages
    rejected: Messages


@dataclass(frozen=True)
class Prompt:
    row: Row
    ids: list[int]


@dataclass(frozen=True)
class Completion:
    ids: list[int]
    logprobs: list[float]
    truncated: bool


@dataclass(frozen=True)
class Route:
    """Tokens that go through the model together, and how many of the last need a log-probability."""

    ids: list[int]
    scored: int = 0


@dataclass(frozen=True)
class Sample:
    """An answer, ready to be trained on."""

    prompt: list[int]
    completion: Completion
    advantage: float

    @property
    def routes(self) -> tuple[Route, ...]:
        return (Route(self.prompt + self.completion.ids, len(self.completion.ids)),)


@dataclass(frozen=True)
class Pair:
    chosen: list[int]
    rejected: list[int]

    @property
    def routes(self) -> tuple[Route, ...]:
        return Route(self.chosen), Route(self.rejected)


@dataclass(frozen=True)
class Group:
    """The answers to one data row."""

    ticket: int  # its place in the stream of rows
    version: int  # of the oldest weights that wrote any of it
    prompt: list[int]
    completions: list[Completion]
    rewards: list[float]
    advantages: list[float]
    stats: Stats

    @property
    def flat(self) -> bool:
        return not any(self.advantages)


@dataclass(frozen=True)
class StepRecord:
    step: int
    train: Stats = field(default_factory=Stats)
    rollout: Stats = field(default_factory=Stats)
    timing: dict[str, float] = field(default_factory=dict)
    validation: Metrics = field(default_factory=dict)
    samples: list[dict[str, Any]] = field(default_factory=list)

"""Defines the interface through which rollouts and validations run episodes."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from rljob_api import Spec
from rljob_trainer.base.types import Prompt, Trajectory


@dataclass(frozen=True)
class Sampling:
    """Holds the settings with which the episodes of one prompt are sampled."""

    episodes: int
    max_new_tokens: int  # The token limit applies to each turn.
    temperature: float  # A temperature of 0 means greedy decoding.
    top_p: float
    seed: int
    is_measured: bool = False  # The episodes of a validation or a test count as measured.
    keeps_routes: bool = False  # If true, the completions say which experts sampled them, for router replay.

    @classmethod
    def of(cls, spec: Spec, episodes: int, max_new_tokens: int, temperature: float) -> "Sampling":
        """Returns a job's sampling settings, with the job's own seed.

        `for_prompt` then derives the seed of each prompt.
        """
        return cls(episodes, max_new_tokens, temperature, spec.step_shape.top_p if temperature else 1.0, spec.seed)

    def routes_from(self, known_tokens: int) -> int | None:
        """Returns `Request.routes_from` for a prompt that begins with `known_tokens` tokens of earlier turns."""
        return max(known_tokens - 1, 0) if self.keeps_routes else None

    def for_prompt(self, key: str) -> "Sampling":
        """Returns a copy of the settings with a seed for one prompt.

        `key` must be unique to that prompt within the job.
        """
        return replace(self, seed=random.Random(f"{self.seed}/{key}").getrandbits(62))


class EpisodeRunner(Protocol):
    """Runs and scores groups of episodes, many groups at a time, on the orchestrator's event loop."""

    async def run_group(self, prompt: Prompt, sampling: Sampling, step: int) -> list[Trajectory]:
        """Returns each episode's trajectory. A failed episode has `score.error`. A raised error ends the attempt."""


@dataclass(frozen=True)
class RoutedRunner:
    """Gives each prompt to the runner of its data set."""

    runner_for: Callable[[str], EpisodeRunner]

    async def run_group(self, prompt: Prompt, sampling: Sampling, step: int) -> list[Trajectory]:
        return await self.runner_for(prompt.dataset).run_group(prompt, sampling, step)

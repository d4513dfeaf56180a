"""What the rollouts ask of an environment."""

from dataclasses import dataclass
from typing import Protocol

from rljob_trainer.types import Prompt, Trajectory


@dataclass(frozen=True)
class Sampling:
    """How the episodes of one prompt are drawn."""

    episodes: int
    max_new_tokens: int  # in one turn
    temperature: float  # 0 is greedy
    top_p: float
    seed: int


class Environment(Protocol):
    """It lives on the orchestrator's event loop, and runs many groups at a time."""

    async def run_group(self, prompt: Prompt, sampling: Sampling, step: int) -> list[Trajectory]:
        """One trajectory an episode. A failure of one is its score's `error`; what is raised ends the attempt."""

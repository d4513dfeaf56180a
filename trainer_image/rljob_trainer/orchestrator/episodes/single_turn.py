"""Runs the episodes of a job without an environment. Each episode is one completion, which the rewards score."""

from dataclasses import dataclass
from functools import cached_property

from rljob_api import InputError
from rljob_trainer.base.types import Prompt, Trajectory, Turn
from rljob_trainer.inference.engine import Engine, Request
from rljob_trainer.orchestrator.episodes.base import Sampling
from rljob_trainer.text.renderer import Renderer
from rljob_trainer.text.tool_calls import ToolCallParser, reply_text
from rljob_trainer.workers.rewards.base import RewardInput
from rljob_trainer.workers.rewards.scorer import RewardScorer


@dataclass(frozen=True)
class SingleTurnRunner:
    """Samples a group with one request, so the engine reads the prompt once, and calls each reward once a group."""

    engine: Engine
    renderer: Renderer
    scorer: RewardScorer
    max_steps: int

    async def run_group(self, prompt: Prompt, sampling: Sampling, step: int) -> list[Trajectory]:
        request = Request(
            prompt.ids,
            sampling.episodes,
            sampling.max_new_tokens,
            sampling.temperature,
            sampling.top_p,
            sampling.seed,
            routes_from=sampling.routes_from(0),
            images=prompt.images,
        )
        response = await self.engine.generate(request)
        ids = [completion.ids for completion in response.completions]
        texts = [reply_text(self.renderer, prompt.ids, each) for each in ids]
        parser = self._parser if prompt.row.tools else None
        parsed = [parser.parse(prompt.ids, each, prompt.row.tools or [], 0).message for each in ids if parser]
        opening = self.renderer.opening(prompt.ids)
        group = RewardInput(
            prompt.row, texts, ids, step, self.max_steps, prompt.dataset, opening, parsed=parsed, images=prompt.images
        )
        scores = await self.scorer.score(group)
        return [
            Trajectory([Turn(prompt.ids, completion, response.version, response.worker)], score, images=prompt.images)
            for completion, score in zip(response.completions, scores, strict=True)
        ]

    @cached_property
    def _parser(self) -> ToolCallParser | None:
        """Returns the parser of tool calls, or None if their format is unknown.

        The rewards then see the calls as text.
        """
        try:
            return ToolCallParser(self.renderer)
        except InputError:
            return None

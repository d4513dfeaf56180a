"""Rows go in and scored groups come out, up to maxStaleness steps ahead of training."""

import asyncio
import random
from dataclasses import dataclass, field
from typing import Any

from rljob_api import Spec
from rljob_trainer.data.datasets import Datasets
from rljob_trainer.data.order import row_for
from rljob_trainer.generation.engine import Engine, Request, Response
from rljob_trainer.metrics.stats import Mean, Stats
from rljob_trainer.rendering.renderer import Renderer
from rljob_trainer.rewards.functions import RewardInput
from rljob_trainer.rewards.scorer import RewardScorer, Scores
from rljob_trainer.rollout.buffer import group_from_json, group_to_json, select
from rljob_trainer.rollout.groups import Batch, make_batch, make_group
from rljob_trainer.types import Group, Prompt

VALIDATION_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class BufferState:
    """Every prompt_index below `next_ticket` has been trained on, or is in `ready`, or is in `unfinished`."""

    next_ticket: int = 0
    unfinished: list[int] = field(default_factory=list)
    ready: list[Group] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"ready": [group_to_json(group) for group in self.ready]}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "BufferState":
        return cls(data["next_ticket"], data["unfinished"], [group_from_json(each) for each in data["ready"]])


class Dispatcher:
    def __init__(
        self, spec: Spec, renderer: Renderer, data: Datasets[Prompt], engine: Engine, scorer: RewardScorer
    ) -> None:
        assert spec.grpo
        self._spec = spec
        self._grpo = spec.grpo
        self._renderer = renderer
        self._data = data
        self._engine = engine
        self._scorer = scorer
        self._flying: dict[asyncio.Task[Group], tuple[int, int]] = {}  # each one's prompt_index and version
        self._trained: list[Group] = []
        self.restore(BufferState())

    def restore(self, place: BufferState) -> None:
        self._next_ticket = place.next_ticket
        self._again = list(place.unfinished)
        self._ready = list(place.ready)

    async def place(self) -> BufferState:
        return BufferState(
            self._next_ticket, sorted([*self._again, *(t for t, _ in self._flying.values())]), [*self._ready]
        )

    async def next_batch(self, version: int) -> Batch:
        grpo = self._grpo
        dropped = 0
        size = grpo.prompts_per_step
        ahead = grpo.max_staleness
        may_drop = size * (grpo.dynamic_sampling.max_rounds - 1) if grpo.dynamic_sampling else 0
        while True:
            for task in [task for task in self._flying if task.done()]:
                del self._flying[task]
                if task.result().zero_variance and dropped < may_drop:
                    dropped += 1
                else:
                    self._ready.append(task.result())
            while len(self._flying) + len(self._ready) < size * (ahead + 1):
                self._launch(version)
            if groups := select(self._ready, [born for _, born in self._flying.values()], version, size, ahead):
                break
            # A synchronous job goes in whole rounds, so that what it trains on does not depend on timing.
            await asyncio.wait(self._flying, return_when="FIRST_COMPLETED" if ahead else "FIRST_EXCEPTION")
        chosen = {group.prompt_index for group in groups}
        self._ready = [group for group in self._ready if group.prompt_index not in chosen]
        self._trained = groups
        return make_batch(groups, version, grpo, dropped=dropped, waiting=len(self._ready))

    def samples(self, count: int) -> list[dict[str, Any]]:
        """Of the last batch: the first answer of each group, then the second, and so on."""
        picks = [(group, at) for at in range(self._grpo.generations_per_prompt) for group in self._trained][:count]
        return [self._describe(group, at) for group, at in picks]

    def _describe(self, group: Group, at: int) -> dict[str, Any]:
        row = self._prompt(group.prompt_index).row
        sample = group.samples[at]
        return {
            "prompt": row.prompt[-1]["content"],
            "completion": self._renderer.decode(sample.token_ids[sample.loss_mask].tolist()),
            "reward": group.rewards[at],
            "advantage": float(sample.advantages[sample.loss_mask][0]),
            "answer": row.answer,
            "row": row.where,
            "version": group.version,
        }

    async def validate(self, name: str, version: int) -> dict[str, float]:
        settings = self._spec.validation
        prompts = self._data.validation[name]
        stats = Stats()
        count = settings.samples_per_prompt
        temperature = settings.temperature
        if temperature is None:
            temperature = 0 if count == 1 else self._grpo.temperature
        for start in range(0, len(prompts), VALIDATION_ROWS_AT_ONCE):
            rows = range(start, min(start + VALIDATION_ROWS_AT_ONCE, len(prompts)))
            answers = (self._answer(prompts[at], count, temperature, f"{name}/{at}", version) for at in rows)
            for response, scores in await asyncio.gather(*answers):
                assert response.version == version, "validation must measure the weights that get saved"
                stats += _validation_stats(response, scores, bool(self._spec.verifiable))
        return stats.summary()

    def _prompt(self, prompt_index: int) -> Prompt:
        train = self._data.train
        return train[row_for(prompt_index, len(train), self._spec.seed, self._spec.data.shuffle)]  # type: ignore[no-any-return]

    def _launch(self, version: int) -> None:
        if self._again:
            prompt_index = self._again.pop(0)
        else:
            prompt_index = self._next_ticket
            self._next_ticket = self._next_ticket + 1
        self._flying[asyncio.create_task(self._roll_out(prompt_index, version))] = prompt_index, version

    async def _roll_out(self, prompt_index: int, version: int) -> Group:
        prompt = self._prompt(prompt_index)
        grpo = self._grpo
        response, scores = await self._answer(
            prompt, grpo.generations_per_prompt, grpo.temperature, prompt_index, version
        )
        return make_group(prompt_index, prompt.ids, response, scores, grpo)

    async def _answer(
        self, prompt: Prompt, count: int, temperature: float, key: object, step: int
    ) -> tuple[Response, Scores]:
        seed = random.Random(f"{self._spec.seed}/{key}").getrandbits(62)
        top_p = self._grpo.top_p if temperature else 1.0
        response = await self._engine.generate(
            Request(prompt.ids, count, self._grpo.max_new_tokens, temperature, top_p, seed)
        )
        ids = [completion.ids for completion in response.completions]
        replies = RewardInput(
            prompt.row, [self._renderer.decode(each) for each in ids], ids, step, self._spec.max_steps
        )
        return response, await self._scorer.score(replies)


def _validation_stats(response: Response, scores: Scores, verifiable: bool) -> Stats:
    verdicts = {"accuracy": Mean.of(scores.correct), "pass_at_k": Mean.of([any(scores.correct)])} if verifiable else {}
    return Stats(verdicts) | {
        "reward": Mean.of(scores.rewards),
        "mean_tokens": Mean.of(len(completion.ids) for completion in response.completions),
        "truncation_rate": Mean.of(completion.truncated for completion in response.completions),
    }

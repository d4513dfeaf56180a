"""The environment of a job that has `spec.environment`: episodes of many turns, played by the user's code."""

import asyncio
from dataclasses import dataclass

from rljob_api import Spec
from rljob_trainer.environments.base import Sampling
from rljob_trainer.environments.episode import Episode, Rules
from rljob_trainer.environments.protocol import End, WorkerEnded
from rljob_trainer.environments.workers import Workers
from rljob_trainer.generation.engine import Engine
from rljob_trainer.rendering.renderer import Renderer
from rljob_trainer.rewards.base import Outcome, RewardInput
from rljob_trainer.rewards.errors import RewardError
from rljob_trainer.rewards.scorer import RewardScorer
from rljob_trainer.rewards.term import pause_before
from rljob_trainer.types import Prompt, Score, Trajectory, Transcript


@dataclass(frozen=True)
class _Played:
    """The last try of an episode. It has an `end` or an `error`."""

    episode: Episode
    transcript: Transcript
    end: End | None = None
    error: RewardError | None = None


def failure_at(prompt: Prompt, error: RewardError) -> RewardError:
    """An error of the same kind, which names the row."""
    return type(error)(f"{prompt.row.where}: the environment failed: {error}")


class MultiTurnEnvironment:
    """Each episode goes at its own pace. Only the rewards beside the environment's own wait for the whole group."""

    def __init__(self, engine: Engine, renderer: Renderer, scorer: RewardScorer, workers: Workers, spec: Spec) -> None:
        self._engine = engine
        self._scorer = scorer
        self._workers = workers
        self._rules = Rules(spec, renderer)
        self._places = asyncio.Semaphore(self._rules.settings.concurrency)

    async def run_group(self, prompt: Prompt, sampling: Sampling, step: int) -> list[Trajectory]:
        played = await asyncio.gather(*(self._play(prompt, sampling, place) for place in range(sampling.episodes)))
        ended = [each for each in played if each.end]
        scores = iter(await self._scorer.score(self._to_score(prompt, ended, step)) if ended else ())
        return [
            Trajectory(
                turns=each.episode.history.turns,
                score=next(scores) if each.end else Score(None, error=each.error),
                transcript=each.transcript,
                out_of_tokens=each.episode.out_of_tokens,
            )
            for each in played
        ]

    async def _play(self, prompt: Prompt, sampling: Sampling, place: int) -> _Played:
        """A retry starts from the beginning. After a crash the last is alone, since the crash may be another's."""
        retries = self._rules.spec.error_policy.retries
        alone = False
        attempt = 0
        while True:
            episode = Episode(self._rules, self._engine, sampling, f"{place}/{attempt}")
            try:
                async with self._places, self._workers.connect(alone=alone) as channel:
                    end = await episode.play(channel, self._rules.start(prompt))
                return _Played(episode, episode.transcript(end), end)
            except RewardError as error:
                if attempt == retries:
                    return _Played(episode, episode.transcript(None), error=failure_at(prompt, error))
                alone = isinstance(error, WorkerEnded) and attempt + 1 == retries
            await pause_before(attempt)
            attempt += 1

    def _to_score(self, prompt: Prompt, ended: list[_Played], step: int) -> RewardInput:
        return RewardInput(
            row=prompt.row,
            texts=[each.transcript.last_reply for each in ended],
            ids=[[token for turn in each.episode.history.turns for token in turn.completion.ids] for each in ended],
            step=step,
            max_steps=self._rules.spec.max_steps,
            dataset=prompt.dataset,
            opening=self._rules.renderer.opening(prompt.ids),
            outcomes=[_outcome(each.transcript, each.end) for each in ended if each.end],
        )


def _outcome(transcript: Transcript, end: End) -> Outcome:
    opening = transcript.opening
    return Outcome(transcript.messages[:opening], transcript.messages[opening:], end.reward, end.attributes)

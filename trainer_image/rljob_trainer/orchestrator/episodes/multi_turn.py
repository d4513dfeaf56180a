"""Runs the episodes of a job that has `spec.environment`. The user's code leads each episode through its turns."""

import asyncio
from dataclasses import dataclass, replace
from itertools import count

from rljob_api.environment import ENVIRONMENT
from rljob_trainer.base.types import Prompt, Score, Trajectory, Transcript
from rljob_trainer.inference.engine import Engine
from rljob_trainer.orchestrator.episodes.base import Sampling
from rljob_trainer.orchestrator.episodes.episode import Episode, EpisodeRules
from rljob_trainer.orchestrator.episodes.replay import Recorded, Replay
from rljob_trainer.workers.envs.local import Workers
from rljob_trainer.workers.envs.protocol import End, EpisodeTimeout, WorkerEnded
from rljob_trainer.workers.errors import ConnectionFailed, Outage, ScoringError
from rljob_trainer.workers.rewards.base import RewardInput
from rljob_trainer.workers.rewards.scorer import RewardScorer
from rljob_trainer.workers.rewards.term import pause_before
from rljob_trainer.workers.sandboxes.client import Connection
from rljob_trainer.workers.sandboxes.pool import Lease, SandboxPool, all_of, lease_from

_OF_A_PROCESS = (WorkerEnded, EpisodeTimeout)  # Another episode in the same process may have caused these errors.
_NOT_OF_THE_REPLY = (Outage, ConnectionFailed, *_OF_A_PROCESS)


@dataclass(frozen=True)
class _Played:
    """Holds the outcome of one try of an episode. Either `end` or `error` is set."""

    episode: Episode
    transcript: Transcript
    replies: list[Recorded]
    end: End | None = None
    error: ScoringError | None = None
    first_error: ScoringError | None = None  # The error of the episode's first try is kept across retries.

    def to_trajectory(self, score: Score | None) -> Trajectory:
        """Returns this try of the episode as a trajectory.

        `score` comes from the rewards, and is None if the try failed.
        """
        if score and self.end:
            worked = score.worked | {ENVIRONMENT}
            score = replace(
                score, worked=worked, first_error=self.first_error or score.first_error, gave_up=self.end.gave_up
            )
        else:
            score = Score(None, error=self.error, failed=frozenset([ENVIRONMENT]), first_error=self.first_error)
        episode = self.episode
        return Trajectory(episode.history.turns, score, self.transcript, episode.out_of_tokens, episode.images.all)


def failure_at(prompt: Prompt, error: ScoringError) -> ScoringError:
    """Returns an error of the same type whose message also names the row."""
    return type(error)(f"{prompt.row.where}: the environment failed: {error}")


class MultiTurnRunner:
    """Runs each episode of a group at its own pace, and then calls the job's other rewards on the whole group."""

    def __init__(
        self,
        engine: Engine,
        scorer: RewardScorer,
        workers: Workers,
        rules: EpisodeRules,
        sandboxes: SandboxPool | None = None,
    ) -> None:
        self._sandboxes = sandboxes
        self._engine = engine
        self._scorer = scorer
        self._workers = workers
        self._rules = rules
        self._slots = asyncio.Semaphore(self._rules.settings.concurrency)

    async def run_group(self, prompt: Prompt, sampling: Sampling, step: int) -> list[Trajectory]:
        """Plays and scores a group. An episode's sandbox ends with the episode, unless a reward looks into it."""
        pool = self._sandboxes
        if not pool or not self._scorer.takes_sandboxes(prompt.dataset):
            played = await asyncio.gather(
                *(self._play_and_end(prompt, sampling, at) for at in range(sampling.episodes))
            )
            return await self._scored(prompt, played, step, [])
        async with pool.leases(sampling.episodes) as leases:
            played = await asyncio.gather(*(self._play(prompt, sampling, at, lease) for at, lease in enumerate(leases)))
            used = [lease for lease, each in zip(leases, played, strict=True) if each.end]
            trajectories = await self._scored(prompt, played, step, await all_of(used))
            losses = await asyncio.gather(*(lease.loss() for lease in leases))
        return [
            replace(each, end=None, error=failure_at(prompt, loss)).to_trajectory(None) if loss else trajectory
            for each, trajectory, loss in zip(played, trajectories, losses, strict=True)
        ]

    async def _scored(
        self, prompt: Prompt, played: list[_Played], step: int, sandboxes: list[Connection]
    ) -> list[Trajectory]:
        ended = [each for each in played if each.end]
        group = replace(self._to_score(prompt, ended, step), sandboxes=sandboxes) if ended else None
        scores = iter(await self._scorer.score(group) if group else ())
        return [each.to_trajectory(next(scores) if each.end else None) for each in played]

    async def _play_and_end(self, prompt: Prompt, sampling: Sampling, index: int) -> _Played:
        with lease_from(self._sandboxes) as lease:
            return await self._play(prompt, sampling, index, lease)

    async def _play(self, prompt: Prompt, sampling: Sampling, index: int, lease: Lease | None) -> _Played:
        """Plays an episode with retries. A retry starts from the beginning, and reuses the replies of the failed try.

        Another episode may have caused a crash or a timeout, so such a failure is final only if the episode had a
        process to itself.
        """
        retries = self._rules.retries
        kept = last = await self._try(prompt, sampling, index, Replay(self._engine, []), lease, alone=False)
        first_error = kept.error
        alone = False
        for retry in count():
            needs_own_process = isinstance(last.error, _OF_A_PROCESS)
            if last.end or (retry >= retries and (alone or not needs_own_process)):
                break
            if lease:
                lease.end()  # A retry starts in a new sandbox.
            await pause_before(retry)
            alone = needs_own_process and retry + 1 >= retries
            replay = Replay(self._engine, kept.replies)
            last = await self._try(prompt, sampling, index, replay, lease, alone=alone)
            went_another_way = bool(last.end) or replay.has_sampled
            if not replay.unused or (went_another_way and _may_start_over(kept, sampling)):
                kept = last
            elif went_another_way:
                break
        return replace(kept, first_error=first_error)

    async def _try(
        self, prompt: Prompt, sampling: Sampling, index: int, replay: Replay, lease: Lease | None, *, alone: bool
    ) -> _Played:
        episode = Episode(self._rules, replay, sampling, f"{index}/0", lease, prompt.images)
        try:
            async with self._slots, self._workers.connect(alone=alone) as channel:
                end = await episode.play(channel, self._rules.start(prompt))
        except ScoringError as error:
            return _Played(episode, episode.transcript(None), replay.used, error=failure_at(prompt, error))
        return _Played(episode, episode.transcript(end), replay.used, end)

    def _to_score(self, prompt: Prompt, ended: list[_Played], step: int) -> RewardInput:
        return RewardInput(
            row=prompt.row,
            texts=[each.transcript.last_reply for each in ended],
            ids=[[token for turn in each.episode.history.turns for token in turn.completion.ids] for each in ended],
            step=step,
            max_steps=self._rules.max_steps,
            dataset=prompt.dataset,
            opening=ended[0].episode.open_thinking,
            outcomes=[each.episode.outcome(each.end) for each in ended if each.end],
            images=list({image for each in ended for image in each.episode.images.all}),
        )


def _may_start_over(failed: _Played, sampling: Sampling) -> bool:
    """Returns whether a retry may replace a failed try even if the environment, and so the model, answered differently.

    Such a retry could be a second chance for a reply that the environment has refused, so a validation never allows it.
    """
    return not sampling.is_measured and isinstance(failed.error, _NOT_OF_THE_REPLY)

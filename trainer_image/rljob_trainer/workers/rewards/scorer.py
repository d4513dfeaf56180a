"""Computes the weighted sum of a job's rewards, and decides whether a sample is correct."""

import asyncio
import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from rljob_api import InputError, Spec
from rljob_api.environment import ENVIRONMENT
from rljob_api.errors import JobError
from rljob_api.rewards import named
from rljob_trainer.base.actors import ProcessEnded
from rljob_trainer.base.types import Score
from rljob_trainer.workers.errors import ROUNDING, Outage, ScoringError, Unscored, UserCodeBug
from rljob_trainer.workers.packages import variables_for
from rljob_trainer.workers.rewards.base import Loaded, RewardInput, TermScore
from rljob_trainer.workers.rewards.term import Term, make_function
from rljob_trainer.workers.sandboxes.opening import local_pool
from rljob_trainer.workers.sandboxes.pool import SandboxPool
from rljob_trainer.workers.variables import Access, named_secrets


class RewardScorer:
    """Scores groups of completions with all the terms of a job's reward.

    A failure to score does not raise. It becomes the `error` of each affected Score, and such a Score has no reward.
    """

    def __init__(
        self, spec: Spec, config_maps: Path, without: Collection[str] = (), sandboxes: SandboxPool | None = None
    ) -> None:
        """Builds the weighted terms of the job's reward, except the terms that `without` names.

        Without `sandboxes`, a job that needs sandboxes gets its own, on this machine.
        """
        self._own_sandboxes = None if sandboxes else local_pool(spec)
        self._taking_sandboxes: set[str] = set()
        self._spec = spec
        access = Access(secrets=named_secrets(spec), packages=variables_for(spec.packages))
        self._retries = spec.error_policy.retries
        self._terms = {
            name: Term(reward, make_function(reward, spec, config_maps, access, sandboxes or self._own_sandboxes))
            for name, reward in named(spec.rewards).items()
            if name not in without
        }
        self._deciding = {name: spec.deciding(name) for name in spec.data.set_names}
        self._deciding_instead = {name: spec.deciding_instead(name) for name in spec.data.set_names}
        self._weights = {ENVIRONMENT: 1.0} | {name: term.config.weight for name, term in self._terms.items()}
        # With a teacher, a sample can be trained on even if it has no score.
        self._has_teacher = spec.teacher is not None

    async def start(self) -> dict[str, Loaded]:
        """Loads every term, so that a term which cannot work is reported before the policy loads."""
        starts = {name: asyncio.ensure_future(self._start(name)) for name in self._terms}
        await asyncio.gather(*starts.values(), return_exceptions=True)  # A failure must leave no term half loaded.
        loaded = {name: start.result() for name, start in starts.items()}
        self._taking_sandboxes = {name for name, term in loaded.items() if term.takes_sandbox}
        return loaded

    def takes_sandboxes(self, dataset: str) -> bool:
        """Returns whether a term for this data set looks into each episode's own sandbox."""
        return any(self._terms[name].config.applies_to(dataset) for name in self._taking_sandboxes)

    async def score(self, group: RewardInput) -> list[Score]:
        return [self.combine(terms, group) for terms in await self.score_terms(group, self._retries)]

    async def score_terms(
        self, group: RewardInput, retries: int, without: Collection[str] = ()
    ) -> list[dict[str, TermScore]]:
        """Returns, for each completion, the scores of the terms that apply to the group's data set."""
        names = [name for name, term in self._terms.items() if term.config.applies_to(group.dataset)]
        names = [name for name in names if name not in without]
        scored = await asyncio.gather(*(self._terms[name].score(group, retries) for name in names))
        by_term = dict(zip(names, scored, strict=True))
        if group.outcomes and self._spec.has_environment_term(group.dataset):
            by_term = {
                ENVIRONMENT: [TermScore(outcome.reward, solved=outcome.solved) for outcome in group.outcomes]
            } | by_term
        return [{name: scores[index] for name, scores in by_term.items()} for index in range(len(group.texts))]

    def combine(self, terms: Mapping[str, TermScore], group: RewardInput) -> Score:
        values = {name: score.value for name, score in terms.items()}
        deciding = self._deciding[group.dataset]
        if terms.get(ENVIRONMENT) == TermScore(None):
            deciding = self._deciding_instead[group.dataset] or deciding
        errors = {name: self.explain(name, term.error, group) for name, term in terms.items() if term.error}
        first_errors = (self.explain(name, term.first_error, group) for name, term in terms.items() if term.first_error)
        score = Score(
            reward=None,
            correct=_is_correct([self._as_verdict(name, terms[name]) for name in deciding if name in terms]),
            terms=values,
            timed_out=frozenset(name for name, term in terms.items() if term.timed_out),
            failed=frozenset(errors),
            worked=frozenset(name for name, term in terms.items() if term.is_graded and not term.error),
            first_error=next(first_errors, None),
        )
        if errors:  # An outage takes precedence, because the sample is then left out whatever else has failed.
            return replace(score, error=max(errors.values(), key=lambda error: isinstance(error, Outage)))
        weighted = [self._weighted(name, term) for name, term in terms.items() if term.value is not None]
        if not weighted and not self._has_teacher:
            return replace(score, error=Unscored(f"{group.row.where}: every reward returned None"))
        return replace(score, reward=math.fsum(weighted))

    def explain(self, name: str, error: JobError, group: RewardInput) -> ScoringError:
        """Returns an error of the same kind as `error`, whose message also names the row and the term."""
        python = self._terms[name].config.python
        function = f" ({python.function})" if python else ""
        kind = UserCodeBug if isinstance(error, InputError) else ScoringError
        if isinstance(error, ScoringError):
            kind = type(error)
        return kind(f'{group.row.where}: reward "{name}"{function} failed: {error}')

    async def close(self) -> None:
        for term in self._terms.values():
            await term.close()
        if self._own_sandboxes:
            await self._own_sandboxes.close()

    def _as_verdict(self, name: str, term: TermScore) -> TermScore:
        """Returns the score of a term that decides correctness.

        Under a penalty pattern, a completion is correct if it does not match.
        """
        if name in self._terms and self._terms[name].config.is_penalty_pattern:
            return replace(term, solved=not term.value and not term.timed_out)
        return term

    def _weighted(self, name: str, term: TermScore) -> float:
        """Returns a term's weighted value.

        A check that ran out of time gets the full penalty of a negative weight, so that a completion cannot escape a
        penalty by making the check hang.
        """
        weight = self._weights[name]
        return min(weight, 0) if term.timed_out else weight * (term.value or 0)

    async def _start(self, name: str) -> Loaded:
        try:
            return await self._terms[name].start()
        except JobError as error:
            kind = InputError if isinstance(error, InputError | ProcessEnded) else JobError
            raise kind(f'reward "{name}" cannot be loaded: {error}') from None


def is_full_marks(value: float | None) -> bool:
    return value is not None and value >= 1 - ROUNDING


def _is_correct(deciding: list[TermScore]) -> bool | None:
    """Returns whether the deciding terms all accept a sample, or None if there is no such term or one has failed.

    A term that returns None is ignored. If every term returns None, the sample counts as wrong, because leaving the
    sample out would inflate accuracy.
    """
    if not deciding or any(score.error for score in deciding):
        return None
    scored = [score for score in deciding if score.value is not None]
    return bool(scored) and all(
        is_full_marks(score.value) if score.solved is None else score.solved for score in scored
    )

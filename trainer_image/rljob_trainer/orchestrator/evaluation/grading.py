"""Computes the metrics of a validation that samples answers, and the lines of its answers file.

A failed answer counts as wrong. It never drops out of a mean, which would then cover only the survivors. Each value
that the failure has cost the answer is replaced by the worst value in the set.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rljob_api import Spec
from rljob_api.base import Json
from rljob_api.environment import ENVIRONMENT
from rljob_api.redact import redact
from rljob_api.rewards import TERM_METRIC
from rljob_api.stop_rule import Goal
from rljob_api.training import TEACHER_KL
from rljob_trainer.base.images import readable
from rljob_trainer.base.stats import Mean, Stats
from rljob_trainer.base.types import Prompt, Score, Trajectory
from rljob_trainer.text.renderer import Renderer
from rljob_trainer.workers.errors import Unscored


@dataclass(frozen=True)
class Answer:
    """Holds the parts of one trajectory that the metrics need, without the token ids."""

    score: Score
    tokens: int  # The model sampled this many tokens for the answer.
    truncated: bool
    is_cut_short: bool  # An episode is cut short if the environment failed before its end.

    @classmethod
    def of(cls, trajectory: Trajectory) -> "Answer":
        is_cut_short = trajectory.transcript is not None and ENVIRONMENT in trajectory.score.failed
        return cls(trajectory.score, trajectory.sampled_tokens, trajectory.truncated, is_cut_short)

    @property
    def has_failed(self) -> bool:
        """Returns whether the answer has no proper score.

        None from every reward term counts as a failure, because a reward could otherwise hide wrong answers.
        """
        return self.score.error is not None or self.score.gave_up


@dataclass(frozen=True)
class AnsweredRow:
    """Holds the answers to one row of a validation or test set."""

    unit: bytes  # Rows that are copies of each other share this key, and count as one row.
    answers: list[Answer]
    # Only a job with a teacher has a mean divergence from the teacher. Its count is 0 if an episode was cut short.
    teacher_kl: Mean | None = None
    extra_tokens: int = 0  # These tokens were sampled only to measure that divergence.


@dataclass(frozen=True)
class Rubric:
    """Holds the parts of a job's spec that say how the answers to one set are graded."""

    is_verifiable: bool  # A set is verifiable if one of its rewards decides whether an answer is correct.
    weights: Mapping[str, float]  # Each reward term of the set maps to its weight.
    failure_reward: float
    environment_decides: bool  # If true, the environment's verdict decides whether an episode is correct.

    @classmethod
    def of(cls, spec: Spec, dataset: str) -> "Rubric":
        deciding = spec.deciding(dataset)
        return cls(bool(deciding), spec.term_weights(dataset), spec.error_policy.reward, ENVIRONMENT in deciding)


class Grading:
    """Turns the answers to one set into each row's metrics. All answers are needed to find the set's worst values."""

    def __init__(self, rubric: Rubric, goal: Goal, rows: Sequence[AnsweredRow]) -> None:
        answers = [answer for row in rows for answer in row.answers]
        scores = [answer.score for answer in answers]
        self._goal = goal
        self._is_verifiable = rubric.is_verifiable
        self._weights = rubric.weights
        self._seen = {name: _range_of([score.terms.get(name) for score in scores]) for name in self._weights}
        self._failure_reward = rubric.failure_reward
        self._rewards = _range_of([self._failure_reward, *(score.reward for score in scores)])
        self._most_tokens = max(answer.tokens for answer in answers)
        divergences = [row.teacher_kl for row in rows if row.teacher_kl and row.teacher_kl.count]
        self._most_kl = max(divergences, key=lambda each: each.value, default=None)

    def row_stats(self, row: AnsweredRow) -> Stats:
        answers = row.answers
        verdicts = [correct for answer in answers if (correct := self.correct(answer)) is not None]
        judged = {"accuracy": Mean.of(verdicts), "pass_at_k": Mean.of([any(verdicts)] if verdicts else [])}
        by_term = {
            TERM_METRIC + name: Mean.of(value for answer in answers if (value := self._term(answer, name)) is not None)
            for name in self._weights
        }
        stats = Stats(judged if self._is_verifiable else {}) | {
            "reward": Mean.of(reward for answer in answers if (reward := self.reward(answer)) is not None),
            **by_term,
            "mean_tokens": Mean.of(map(self._tokens, answers)),
            "truncation_rate": Mean.of(map(self._truncated, answers)),
            "error_rate": Mean.of(answer.score.error is not None for answer in answers),
        }
        if row.teacher_kl is None:
            return stats
        is_lost = not row.teacher_kl.count and self._watches_fall_of(TEACHER_KL)
        return stats | {TEACHER_KL: (self._most_kl or row.teacher_kl) if is_lost else row.teacher_kl}

    def correct(self, answer: Answer) -> bool | None:
        return False if answer.has_failed and self._is_verifiable else answer.score.correct

    def reward(self, answer: Answer) -> float | None:
        """Returns an answer's reward.

        A failed answer gets errorPolicy.reward, unless the set has a lower reward or the answer's terms add up to less.
        If the stop rule wants a low reward, a failed answer gets a high reward instead.
        """
        if not answer.has_failed:
            return answer.score.reward
        lowest, highest = self._rewards
        if self._watches_fall_of("reward"):
            return max(highest, 1)
        parts = []
        for name, weight in self._weights.items():
            if self._has_lost(answer, name):
                parts.append(min(weight * value for value in (int(weight < 0), *self._seen[name])))
            else:
                parts.append(weight * (answer.score.terms.get(name) or 0))
        return min(lowest, math.fsum(parts))

    def _term(self, answer: Answer, name: str) -> float | None:
        """Returns an answer's value for one term, or the term's worst value if a failure has cost the answer that term.

        The worst value is a high value for a penalty, and for a term that the stop rule wants low.
        """
        if not self._has_lost(answer, name):
            return answer.score.terms.get(name)
        metric = TERM_METRIC + name
        sign = self._goal.sign if self._goal.metric == metric else self._weights[name]
        if sign < 0:
            return max([1, *self._seen[name]])
        return min([0, self._failure_reward, *self._seen[name]]) if answer.has_failed else min(self._seen[name])

    def _has_lost(self, answer: Answer, name: str) -> bool:
        score = answer.score
        return (
            answer.is_cut_short
            or isinstance(score.error, Unscored)
            or name in score.failed
            or name in score.timed_out
            or (score.gave_up and name == ENVIRONMENT)
        )

    def _tokens(self, answer: Answer) -> int:
        return self._most_tokens if answer.is_cut_short and self._watches_fall_of("mean_tokens") else answer.tokens

    def _truncated(self, answer: Answer) -> bool:
        return answer.truncated or (answer.is_cut_short and self._watches_fall_of("truncation_rate"))

    def _watches_fall_of(self, metric: str) -> bool:
        """Returns whether the job aims to lower the given metric."""
        return self._goal.metric == metric and self._goal.sign < 0


def _range_of(values: Sequence[float | None]) -> list[float]:
    """Returns the lowest and the highest value, or an empty list if all values are None."""
    known = [value for value in values if value is not None]
    return [min(known), max(known)] if known else []


def answer_line(prompt: Prompt, index: int, trajectory: Trajectory, renderer: Renderer) -> Json:
    """Returns a line for validations/step-N.jsonl. `index` is the row's index in its set, the same at every step."""
    row = prompt.row
    score = trajectory.score
    if trajectory.transcript:
        said = trajectory.transcript.to_line()
    else:
        said = {"prompt": readable(row.prompt_text), "completion": renderer.decode(trajectory.turns[-1].completion.ids)}
    line = {
        "dataset": prompt.dataset,
        "index": index,
        "row": row.where,
        **said,
        "answer": row.answer or row.gold,
        "reward": score.reward,
        "rewards": dict(score.terms),
        "correct": score.correct,
        "truncated": trajectory.truncated,
    }
    line |= {"images": [image.name for image in trajectory.images]} if trajectory.images else {}
    return line | ({"error": redact(str(score.error))} if score.error else {})

"""Calls the rewards on a few rows, before any model loads."""

import asyncio
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from rljob_api import Spec
from rljob_api.rewards import Terms, named
from rljob_trainer.base.types import Prompt, Score
from rljob_trainer.data.datasets import Datasets
from rljob_trainer.text.renderer import Renderer
from rljob_trainer.workers.errors import CompletionBug, ScoringError, UserCodeBug
from rljob_trainer.workers.rewards.base import RewardInput
from rljob_trainer.workers.rewards.extraction import final_answer
from rljob_trainer.workers.rewards.math_answers import PROSE
from rljob_trainer.workers.rewards.scorer import RewardScorer, is_full_marks

ROWS = 3  # A dry run takes this many rows of each set.
NON_ANSWER = "Sorry, no idea."


@dataclass(frozen=True)
class RewardDryRun:
    """Holds one row's scores in a dry run.

    `right` has a score for each form of the correct answer, and `wrong` is the score of NON_ANSWER.
    """

    title: str  # The title names the row's data set.
    dataset: str
    where: str
    answer: str | None
    right: list[Score]
    wrong: Score
    errors: Mapping[str, ScoringError]  # The name of each failed reward term maps to its error.

    def best(self, term: str) -> float | None:
        return max((value for score in self.right if (value := score.terms[term]) is not None), default=None)


@dataclass(frozen=True)
class Finding:
    """Describes a problem that the user should know of before paying for a run."""

    text: str
    is_fault: bool = False  # A fault makes `rljob check` fail.
    is_final: bool = False  # A final fault also fails a job, because no other completion would fare better.


async def dry_run_rewards(scorer: RewardScorer, spec: Spec, data: Datasets, renderer: Renderer) -> list[RewardDryRun]:
    """Scores the first, the middle and the last row of each set. A failed call is not retried.

    With an environment, the user's own terms are left out, since they may need a whole episode.
    """
    users_own = [name for name, term in named(spec.rewards).items() if term.is_users_own]

    async def attempt(title: str, prompt: Prompt) -> RewardDryRun:
        row = prompt.row
        answer = _answer_text(row.answer or row.gold)
        right = [] if answer is None else [answer]
        is_formula = answer is not None and not PROSE.match(answer)  # Inside \boxed{}, any prose would equal itself.
        if is_formula and any(term.math for term in spec.terms_for(prompt.dataset).values()):
            right.append(f"\\boxed{{{answer}}}")
        texts = [*right, NON_ANSWER]
        group = RewardInput(
            row,
            texts,
            renderer.encode(texts),
            0,
            spec.max_steps,
            prompt.dataset,
            is_extracted=True,
            images=prompt.images,
        )
        left_out = users_own if spec.environment_name(prompt.dataset) else []
        by_text = await scorer.score_terms(group, retries=0, without=left_out)
        *scores, wrong = (scorer.combine(terms, group) for terms in by_text)
        errors = {
            name: scorer.explain(name, score.error, group)
            for terms in by_text
            for name, score in terms.items()
            if score.error
        }
        return RewardDryRun(title, prompt.dataset, row.where, answer, scores, wrong, errors)

    return await asyncio.gather(*(attempt(title, prompt) for title, prompt in dry_run_prompts(data)))


def dry_run_prompts(data: Datasets) -> Iterator[tuple[str, Prompt]]:
    """Yields the prompts for a dry run, each with the title of its set."""
    for title, dataset in data.by_title.items():
        if dataset.has_prompts:
            for row in sorted({(len(dataset) - 1) * part // (ROWS - 1) for part in range(ROWS)}):
                yield title, data.prompt(dataset, row)


def findings(spec: Spec, dry_runs: list[RewardDryRun]) -> list[Finding]:
    """Returns what the dry runs have found. A finding that several sets share is reported only once."""
    found: dict[tuple[str, str], Finding] = {}
    for title in dict.fromkeys(dry_run.title for dry_run in dry_runs):
        own = [dry_run for dry_run in dry_runs if dry_run.title == title]
        dataset = own[0].dataset
        for key, finding in _of_one_set(spec.terms_for(dataset), spec.deciding(dataset), own):
            if key not in found or finding.is_final > found[key].is_final:
                found[key] = finding
    return list(found.values())


def _of_one_set(
    terms: Terms, deciding: list[str], dry_runs: list[RewardDryRun]
) -> Iterator[tuple[tuple[str, str], Finding]]:
    for name, term in terms.items():
        if name not in dry_runs[0].wrong.terms:
            continue
        errors = [dry_run.errors[name] for dry_run in dry_runs if name in dry_run.errors]
        checks_answer = term.needs_answer or (term.is_users_own and name in deciding)
        missed = [dry_run for dry_run in dry_runs if dry_run.right and not is_full_marks(dry_run.best(name))]
        if errors:
            is_certain = all(
                isinstance(error, UserCodeBug) and not isinstance(error, CompletionBug) for error in errors
            )
            scored = any(
                score.terms[name] is not None for dry_run in dry_runs for score in (*dry_run.right, dry_run.wrong)
            )
            text = f"{str(errors[0]).rstrip('.')}. That was on a dry-run completion."
            yield (name, "error"), Finding(text, is_fault=True, is_final=is_certain and not scored)
        elif checks_answer and missed:
            dry_run = missed[0]
            text = (
                f'{dry_run.where}: the gold answer itself does not score: reward "{name}" gives {dry_run.answer!r:.80}'
                f" {dry_run.best(name)}. Check the answer column, unless the reward wants more than the bare answer."
            )
            yield (name, "gold"), Finding(text, is_fault=term.needs_answer and len(missed) == len(dry_runs))
    if all(dry_run.wrong.correct for dry_run in dry_runs):
        text = (
            f"{dry_runs[0].title}: the reply {NON_ANSWER!r} counts as correct, so accuracy would mislead. It is decided"
            f" by {', '.join(deciding)}. Set correct: true on the reward that checks the answer."
        )
        yield ("", "lenient"), Finding(text)


def _answer_text(gold: object) -> str | None:
    first = gold[0] if isinstance(gold, list) and gold else gold
    return final_answer(str(first)) if isinstance(first, str | int | float) and first != "" else None

"""Finds the validation rows that a run has gained and lost between two steps, overall and for each reward term."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean

from rljob_api.base import Json

ROWS_SHOWN = 100  # The report shows at most this many validation rows in each list, such as the list of lost rows.
CHARACTERS_SHOWN = 1500  # A longer prompt, completion or answer is cut to this length.


@dataclass(frozen=True)
class Outcome:
    """Holds a validation row's mean score at one step, and the answer whose score is nearest to that mean."""

    score: float
    answer: Json


@dataclass(frozen=True)
class RowList:
    """Holds validation rows that fared alike, such as the rows whose score fell between two steps.

    Each shown row is a pair of outcomes, from the earlier step and from the later step. The earlier outcome is None if
    the run has only one validation.
    """

    title: str
    count: int
    shown: list[tuple[Outcome | None, Outcome]]


@dataclass(frozen=True)
class View:
    """Groups the validation rows into lists by one measure, which is the overall result or a single reward term."""

    name: str
    lists: list[RowList]

    @property
    def images(self) -> set[str]:
        """Returns the names of the images in the rows that are shown."""
        return {name for rows in self.lists for _, after in rows.shown for name in after.answer.get("images", ())}


Rows = Mapping[tuple[str, int], list[Json]]  # The answers of one step are keyed by data set and row index.


def by_row(answers: Iterable[Json]) -> Rows:
    rows: dict[tuple[str, int], list[Json]] = {}
    for answer in answers:
        texts = {key: _cut(answer[key]) for key in ("prompt", "completion", "answer")}
        rows.setdefault((answer["dataset"], answer["index"]), []).append(answer | texts)
    return rows


def views(first: Rows, best: Rows) -> list[View]:
    """Groups the validation rows by how they fared, and returns one view overall and one for each reward term.

    `first` is empty if the run has only one validation. The overall view judges a row by its reward if no term decides
    whether the row is correct.
    """

    def overall(answer: Json) -> float | None:
        value: float | None = answer["reward" if answer["correct"] is None else "correct"]
        return value

    def of_term(name: str) -> Callable[[Json], float | None]:
        return lambda answer: answer["rewards"].get(name)

    terms = dict.fromkeys(name for answers in best.values() for answer in answers for name in answer["rewards"])
    return [_view("Overall", overall, first, best), *(_view(name, of_term(name), first, best) for name in terms)]


def _view(name: str, score: Callable[[Json], float | None], first: Rows, best: Rows) -> View:
    def outcome(answers: list[Json]) -> Outcome | None:
        scored = [(float(value), answer) for answer in answers if (value := score(answer)) is not None]
        if not scored:
            return None
        mean = fmean(value for value, _ in scored)
        return Outcome(mean, min(scored, key=lambda pair: abs(pair[0] - mean))[1])

    pairs = [(outcome(first.get(row, [])), after) for row, answers in best.items() if (after := outcome(answers))]
    below = [(before, after) for before, after in pairs if after.score < 1 and not _gain((before, after))]
    errors = (next((each for each in answers if each.get("error")), None) for answers in best.values())
    with_error: list[tuple[Outcome | None, Outcome]] = [(None, Outcome(0, answer)) for answer in errors if answer]
    failed = [_row_list("Failed", with_error)] if with_error else []
    if not first:
        return View(name, [*failed, _row_list("Below 1", below)])
    pairs.sort(key=lambda pair: -abs(_gain(pair)))
    lost = _row_list("Lost", [pair for pair in pairs if _gain(pair) < 0])
    gained = _row_list("Gained", [pair for pair in pairs if _gain(pair) > 0])
    return View(name, [*failed, lost, gained, _row_list("Still below 1", below)])


def _gain(pair: tuple[Outcome | None, Outcome]) -> float:
    before, after = pair
    return after.score - before.score if before else 0


def _row_list(title: str, pairs: list[tuple[Outcome | None, Outcome]]) -> RowList:
    return RowList(title, len(pairs), pairs[:ROWS_SHOWN])


def _cut(value: object) -> str:
    """Shortens a long text by cutting out its middle, because a completion's answer is at the end."""
    text = "" if value is None else str(value)
    half = CHARACTERS_SHOWN // 2
    return text if len(text) <= CHARACTERS_SHOWN else f"{text[:half]} […] {text[-half:]}"

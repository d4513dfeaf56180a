"""Which validation rows a run has gained and lost between two steps, overall and for each term."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean

from rljob_api.base import Json

ROWS_SHOWN = 100  # of each list
CHARACTERS_SHOWN = 1500  # of a text


@dataclass(frozen=True)
class Outcome:
    """One row at one step: its mean score, and the answer that stands for it."""

    score: float
    answer: Json


@dataclass(frozen=True)
class Listed:
    """Rows that have fared alike, each before and after. A lone validation has no before."""

    title: str
    count: int
    shown: list[tuple[Outcome | None, Outcome]]


@dataclass(frozen=True)
class View:
    """The rows by one measure."""

    name: str
    lists: list[Listed]


Rows = Mapping[tuple[str, int], list[Json]]  # the answers of one step, by set and place in it


def by_row(answers: Iterable[Json]) -> Rows:
    rows: dict[tuple[str, int], list[Json]] = {}
    for answer in answers:
        texts = {key: _cut(answer[key]) for key in ("prompt", "completion", "answer")}
        rows.setdefault((answer["dataset"], answer["index"]), []).append(answer | texts)
    return rows


def views(first: Rows, best: Rows) -> list[View]:
    """`first` is empty where there is only one validation. A row is judged by its reward if no term decides."""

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
    failed = [_listed("Failed", with_error)] if with_error else []
    if not first:
        return View(name, [*failed, _listed("Below 1", below)])
    pairs.sort(key=lambda pair: -abs(_gain(pair)))
    lost = _listed("Lost", [pair for pair in pairs if _gain(pair) < 0])
    gained = _listed("Gained", [pair for pair in pairs if _gain(pair) > 0])
    return View(name, [*failed, lost, gained, _listed("Still below 1", below)])


def _gain(pair: tuple[Outcome | None, Outcome]) -> float:
    before, after = pair
    return after.score - before.score if before else 0


def _listed(title: str, pairs: list[tuple[Outcome | None, Outcome]]) -> Listed:
    return Listed(title, len(pairs), pairs[:ROWS_SHOWN])


def _cut(value: object) -> str:
    """The middle goes, since the answer is at the end."""
    text = "" if value is None else str(value)
    half = CHARACTERS_SHOWN // 2
    return text if len(text) <= CHARACTERS_SHOWN else f"{text[:half]} […] {text[-half:]}"

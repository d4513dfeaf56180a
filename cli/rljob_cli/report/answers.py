"""Gives the page the validation answers of a run. The page's script compares two steps, and lists their rows."""

import base64
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from pathlib import Path

from rljob_api.base import Json, map_texts
from rljob_cli.report.run import Run, json_lines
from rljob_trainer.base.images import NAME
from rljob_trainer.run.answers import answers_name, preview_name

MOST_ANSWERS = 20_000  # The page shows at most this many answers of one validation.
MOST_CHARACTERS = 4000  # A longer text is cut to this length.
_SHOWN = ("dataset", "index", "row", "prompt", "completion", "messages", "answer", "images", "error")
_SCORES = ("step", "reward", "rewards", "correct", "truncated")
Fetch = Callable[[Collection[str]], None]  # A Fetch function copies the named files into a run's folder.


def answers_at(folder: Path, step: int) -> Json | None:
    """Returns the answers of one validation, or None if the run has not kept them."""
    lines = json_lines(folder / answers_name(step))
    answers = list(map(shown, islice(lines, MOST_ANSWERS)))
    return {"answers": answers, "leftOut": sum(1 for _ in lines)} if answers else None


def previews_of(folder: Path, names: Collection[str], fetch: Fetch) -> dict[str, str]:
    """Returns the small copy of each named image that the run has kept, in base64."""
    paths = {name: preview_name(name) for name in names if NAME.fullmatch(name)}
    if paths:
        fetch(set(paths.values()))
    kept = {name: folder / path for name, path in paths.items() if (folder / path).exists()}
    return {name: base64.b64encode(path.read_bytes()).decode() for name, path in kept.items()}


def images_in(validation: Json) -> set[str]:
    return {name for answer in validation["answers"] for name in answer.get("images", ())}


def shown(line: Json) -> Json:
    """Returns the parts of an answer or a sample that the page shows. Of a row's path, only the file's name is left."""
    kept = {key: line[key] for key in (*_SHOWN, *_SCORES) if line.get(key) is not None}
    kept["row"] = kept.get("row", "").rpartition("/")[2]
    return dict(map_texts(_cut, kept))


def by_importance(run: Run) -> Iterator[int]:
    """Yields the answered steps. The two compared steps and the last come first, and the rest fill the gaps evenly."""
    steps = run.answered_steps
    answered = set(steps)
    # The more often 2 divides a position, the wider is the gap that its step fills.
    spread = [step for at, step in sorted(enumerate(steps), key=lambda pair: -(pair[0] & -pair[0]))]
    yield from dict.fromkeys(step for step in (*run.compared, *steps[-1:], *spread) if step in answered)


def _cut(text: str) -> str:
    """Shortens a long text by cutting out its middle, because a completion's answer is at the end."""
    half = MOST_CHARACTERS // 2
    return text if len(text) <= MOST_CHARACTERS else f"{text[:half]} […] {text[-half:]}"

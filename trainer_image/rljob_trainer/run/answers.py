"""Writes the answers of each validation to validations/step-N.jsonl, and those of the test to test.jsonl."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rljob_api.base import Json
from rljob_trainer.base.disk import out_of_space, sync, write_whole
from rljob_trainer.base.image_files import preview_of
from rljob_trainer.base.images import Image

FOLDER = "validations"
PREVIEWS = "images"  # This folder has a small copy of each image that an answer was given for.
TEST_ANSWERS = "test.jsonl"


def answers_name(step: int) -> str:
    return f"{FOLDER}/step-{step}.jsonl"


def answered_steps(run: Path) -> list[int]:
    names = (re.fullmatch(r"step-(\d+)\.jsonl", path.name) for path in run.glob(f"{FOLDER}/step-*"))
    return sorted(int(name[1]) for name in names if name)


def preview_name(image: str) -> str:
    return f"{PREVIEWS}/{image}.webp"


def keep_previews(run: Path, images: Iterable[Image]) -> None:
    for image in images:
        if not (path := run / preview_name(image.name)).exists():
            try:
                write_whole(path, preview_of(image))
            except OSError as error:
                raise out_of_space(error, path.parent) or error from None


@contextmanager
def writing_answers(run: Path, name: str) -> Iterator[Callable[[Json], object]]:
    """Yields a function that adds a line to the file `name`. The file appears only once it is complete."""
    draft = run / FOLDER / ".answers.partial"
    try:
        draft.parent.mkdir(exist_ok=True)
        with draft.open("w") as file:
            yield lambda line: file.write(json.dumps(line, default=str) + "\n")
        sync(draft)
        draft.replace(run / name)
    except OSError as error:
        raise out_of_space(error, draft.parent) or error from None

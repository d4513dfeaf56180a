"""Tokenized sets as Arrow files in the run folder, so that a later attempt only maps them into memory."""

import hashlib
import json
import zlib
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

import pyarrow

from rljob_api.errors import JobError
from rljob_api.inputs import Data, Source
from rljob_trainer.data.encoders import Encoder
from rljob_trainer.data.files import fingerprint
from rljob_trainer.data.rows import read_cells
from rljob_trainer.data.tokenizing import SCHEMA, encode_all
from rljob_trainer.rendering.renderer import Renderer
from rljob_trainer.runs.disk import out_of_space, sync, write_json
from rljob_trainer.types import Prompt, Row

KEY_DIGITS = 32
CACHED_FILES = "[0-9a-f]" * KEY_DIGITS + ".*"  # a glob


@dataclass(frozen=True)
class SetSummary:
    """What one pass over a set has found."""

    rows: int
    longest: int  # tokens in a sequence
    checksum: int  # of the tokens and answers
    columns_checksum: int  # of the other columns, where rewards read them
    notes: dict[str, int]  # rows skipped or cut, by cause


class Dataset:
    """A tokenized set, with rows read from its file on demand."""

    def __init__(self, path: Path) -> None:
        """Raises an OSError or a ValueError if the set is not there, whole."""
        self.path = path
        self.summary = SetSummary(**json.loads(path.with_suffix(".json").read_text())["summary"])
        self.table = pyarrow.ipc.open_file(pyarrow.memory_map(str(path))).read_all()

    def __len__(self) -> int:
        return self.summary.rows

    def sequences(self, row: int) -> list[list[int]]:
        return list(self.table["sequences"][row].as_py())

    def prompt(self, row: int) -> Prompt:
        (ids,) = self.sequences(row)
        return Prompt(Row(**json.loads(self.table["row"][row].as_py())), ids)


def load_dataset(source: Source, data: Data, encoder: Encoder, renderer: Renderer, folder: Path) -> Dataset:
    """From the cache in `folder` if the files, the settings and the tokenizer are the same. Else it is made anew."""
    assert source.uri, "a ConfigMap is given as a path by now"
    key = repr((version("rljob"), source, fingerprint(source.uri), encoder, renderer.fingerprint))
    path = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:KEY_DIGITS]}.arrow"
    with suppress(OSError, ValueError):
        return Dataset(path)
    try:
        _write(path, source, data, encoder, renderer)
    except OSError as error:
        path.unlink(missing_ok=True)
        raise out_of_space(error, folder) or JobError(f"The data cannot be cached in {folder}: {error}") from None
    return Dataset(path)


def _write(path: Path, source: Source, data: Data, encoder: Encoder, renderer: Renderer) -> None:
    """The summary is written last, and says that the Arrow file is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".json").unlink(missing_ok=True)
    notes: Counter[str] = Counter()
    rows = longest = checksum = columns_checksum = 0
    with pyarrow.ipc.new_file(str(path), SCHEMA) as file:
        for chunk in encode_all(read_cells(source, data), encoder, renderer):
            file.write_batch(chunk.table)
            notes += chunk.notes
            rows += len(chunk.table)
            longest = max(longest, chunk.longest)
            checksum = zlib.crc32(chunk.identity, checksum)
            columns_checksum = zlib.crc32(chunk.columns, columns_checksum)
    sync(path)
    summary = SetSummary(rows, longest, checksum, columns_checksum, dict(notes))
    write_json(path.with_suffix(".json"), {"summary": asdict(summary)})

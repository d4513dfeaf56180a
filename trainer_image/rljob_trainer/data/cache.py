"""Caches tokenized sets as Arrow files in the run folder, so that a later attempt only memory-maps them."""

import hashlib
import json
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pyarrow
from numpy.typing import NDArray

from rljob_api.errors import InputError, JobError
from rljob_trainer.base.disk import out_of_space, saved_steps, sync, write_json
from rljob_trainer.base.images import Image, images_in
from rljob_trainer.base.types import MaskedSequence, Prompt, Row
from rljob_trainer.data import images
from rljob_trainer.data.columns import wanted_names
from rljob_trainer.data.dataset_spec import DatasetSpec
from rljob_trainer.data.encoders import Encoder
from rljob_trainer.data.files import fingerprint
from rljob_trainer.data.notes import Notes
from rljob_trainer.data.rows import read_with_columns
from rljob_trainer.data.tokenizing import SCHEMA, UNIT, encode_all
from rljob_trainer.model_files.vision import why_blind
from rljob_trainer.text.renderer import Renderer

# Raise the version number READING whenever the same files and settings may give other tokens than before. Caches are
# then rebuilt, and a run that began under another number resumes with a warning if its tokens have changed.
READING = 3
KEY_DIGITS = 32
MAX_COLUMNS = 4096  # All rows of a data set together may have at most MAX_COLUMNS column names.
CACHED_FILES = "[0-9a-f]" * KEY_DIGITS + ".*"  # The CACHED_FILES glob matches the files of the cache.
_TOTALS_LEFT_OUT = "rows were left out, because they end a table and look like its totals. If one is data, move it up"


@dataclass(frozen=True)
class SetSummary:
    """Holds the facts that were collected while a data set was tokenized."""

    rows: int
    longest: int  # `longest` is the number of tokens in the longest sequence.
    checksum: int  # `checksum` covers the tokens and the answers.
    columns_checksum: int  # `columns_checksum` covers the rows' columns, if a reward or an environment reads them.
    notes: dict[str, int]  # `notes` maps each warning about rows to the number of rows that it applies to.
    columns: list[str]  # `columns` lists every column that occurs in at least one row.
    unread: list[str]  # `unread` lists the columns that are in no prompt and are not the answer.
    # `places` maps each warning about rows to the first row that it applied to.
    places: dict[str, str] = field(default_factory=dict)
    # `skipped` counts the rows or pairs that the encoder skipped. A cache of an earlier release has no count.
    skipped: int = 0
    images: int = 0
    most_patches: int = 0  # The vision tower computes this many patches for the largest image.


class Dataset:
    """Gives access to a tokenized data set, whose rows are read from the cache on demand."""

    def __init__(self, name: str, path: Path) -> None:
        """Opens a cached set. Raises an OSError, ValueError or TypeError if it is missing, damaged or outdated."""
        self.name = name
        self.path = path
        # The warning is set if the data files could not be read, so that an earlier cache is used.
        self.warning: str | None = None
        self.summary = SetSummary(**json.loads(path.with_suffix(".json").read_text())["summary"])
        self.table = pyarrow.ipc.open_file(pyarrow.memory_map(str(path))).read_all()
        if self.summary.images and not _proof_of_images(path).exists():
            raise FileNotFoundError(_proof_of_images(path))

    def __len__(self) -> int:
        return self.summary.rows

    def sequences(self, row: int) -> list[list[int]]:
        return list(self.table["sequences"][row].as_py())

    def masked(self, row: int) -> list[MaskedSequence]:
        return list(map(MaskedSequence, self.sequences(row), self.table["spans"][row].as_py()))

    def images(self, ids: Sequence[int] | NDArray[np.int32]) -> tuple[Image, ...]:
        """Returns the images that some of this set's token ids name."""
        names = images_in(ids) if self.summary.images else ()
        return tuple(Image(name, self.path.parent / images.FOLDER / name) for name, _ in names)

    def unit(self, row: int) -> bytes:
        """Returns a key that a held-out row shares with its copies, and with other pairs from the same source row."""
        return bytes(self.table[UNIT][row].as_py())

    @property
    def distinct_rows(self) -> int:
        """Returns the number of distinct rows in a held-out set, as told apart by `unit`."""
        return len(self.table[UNIT].unique())

    @property
    def copies(self) -> int:
        """Returns the number of rows in a held-out set that repeat an earlier row."""
        columns = [UNIT] if self.has_prompts else [UNIT, "tokens_hash"]
        return len(self) - len(set(zip(*(self.table[name].to_pylist() for name in columns), strict=True)))

    @property
    def has_prompts(self) -> bool:
        return bool(self.table["row"][0].is_valid)

    def prompt(self, row: int) -> Prompt:
        ids = self.sequences(row)[-1]
        return Prompt(Row(**json.loads(self.table["row"][row].as_py())), ids, self.name, self.images(ids))


def load_dataset(set_spec: DatasetSpec, encoder: Encoder, renderer: Renderer, folder: Path) -> Dataset:
    """Returns a set from the cache in `folder`.

    The set is tokenized first unless the cache has it for the same files, settings and tokenizer.
    """
    source = set_spec.source
    needed = [name for name in SCHEMA.names if set_spec.is_held_out or name != UNIT]
    settings = _digest((needed, source, encoder, renderer.fingerprint))
    try:
        files = source.uri and fingerprint(source.uri)
        key = version("rljob"), READING, needed, source, files, encoder, renderer.fingerprint
        path = folder / f"{_digest(key)}.arrow"
        with suppress(OSError, ValueError, TypeError):
            cached = Dataset(set_spec.name, path)
            # The key does not cover the files of images, which a user may still be mending before the first checkpoint.
            if not cached.summary.images or saved_steps(folder.parent):
                return cached
        _write_or_explain(path, set_spec, encoder, renderer, settings)
    except JobError as error:
        if not (earlier := _cached_by_earlier_attempt(set_spec, folder, settings)):
            raise
        earlier.warning = f"{error} The run goes on with the rows that it has cached."
        return earlier
    return Dataset(set_spec.name, path)


def _proof_of_images(path: Path) -> Path:
    """Returns the path of a file that exists once all images of a cached set are copied.

    A bucket stores the cached tokens but not the images, so a new attempt may find the tokens alone.
    """
    return path.parent / images.FOLDER / f"{path.stem}.whole"


def _digest(key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:KEY_DIGITS]


def _cached_by_earlier_attempt(set_spec: DatasetSpec, folder: Path, settings: str) -> Dataset | None:
    """Returns the rows that an earlier attempt cached from remote files, if the run has saved a checkpoint.

    A link or a credential may expire during a run, and a job's data settings cannot be edited.
    """
    if "://" not in (set_spec.source.uri or "") or not saved_steps(folder.parent):
        return None
    for summary in folder.glob("*.json"):
        with suppress(OSError, ValueError, TypeError):
            if json.loads(summary.read_text()).get("settings") == settings:
                return Dataset(set_spec.name, summary.with_suffix(".arrow"))
    return None


def _write_or_explain(path: Path, set_spec: DatasetSpec, encoder: Encoder, renderer: Renderer, settings: str) -> None:
    try:
        _write(path, set_spec, encoder, renderer, settings)
    except OSError as error:
        path.unlink(missing_ok=True)
        folder = path.parent
        raise out_of_space(error, folder) or JobError(f"The data cannot be cached in {folder}: {error}") from None


def _write(path: Path, set_spec: DatasetSpec, encoder: Encoder, renderer: Renderer, settings: str) -> None:
    """Tokenizes a set into the cache. The summary is written last, so it proves that the Arrow file is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".json").unlink(missing_ok=True)
    notes = Notes()
    present: dict[str, None] = {}
    used: set[str] = set()
    rows = longest = checksum = columns_checksum = 0
    read_columns = wanted_names(set_spec.source.columns, set_spec.data)
    blindness = None if renderer.vision else why_blind(renderer.model, renderer.config)
    copier = images.ImageCopier(path.parent / images.FOLDER, read_columns, blindness)
    with pyarrow.ipc.new_file(str(path), SCHEMA) as file:
        records = read_with_columns(set_spec.source, set_spec.data, partial(notes.add, _TOTALS_LEFT_OUT))
        for chunk in encode_all(copier.copy_all(records), encoder, renderer):
            file.write_batch(chunk.table)
            notes.update(chunk.notes)
            rows += len(chunk.table)
            longest = max(longest, chunk.longest)
            checksum = zlib.crc32(chunk.identity, checksum)
            columns_checksum = zlib.crc32(chunk.columns, columns_checksum)
            present |= dict.fromkeys(chunk.present)
            used |= chunk.used
            if len(present) > MAX_COLUMNS:
                raise InputError(
                    f"{set_spec.title} has more than {MAX_COLUMNS} columns. Nest the rare ones in an object."
                )
    sync(path)
    if copier.count:
        _proof_of_images(path).touch()
    unread = [name for name in present if name not in used]
    summary = SetSummary(
        rows,
        longest,
        checksum,
        columns_checksum,
        dict(notes.counts),
        list(present),
        unread,
        notes.places,
        notes.skipped,
        copier.count,
        max(map(renderer.vision.most_patches, copier.sizes), default=0) if renderer.vision else 0,
    )
    write_json(path.with_suffix(".json"), {"summary": asdict(summary), "settings": settings})

"""Finds the images of a data set's records, and keeps a checked copy of each, so that a row needs only their names."""

import re
from collections.abc import Iterable, Iterator, Set
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

from rljob_api.base import Json
from rljob_api.errors import InputError
from rljob_api.redact import redact
from rljob_trainer.base.disk import write_whole
from rljob_trainer.base.image_files import MAX_BYTES, BadImage, as_image, from_data_url
from rljob_trainer.base.images import IMAGE_PARTS, PLACEHOLDER, marked, size_of
from rljob_trainer.data.columns import Record, matching
from rljob_trainer.data.files import read_start
from rljob_trainer.data.messages import spelled_in
from rljob_trainer.data.rows import listed_in

FOLDER = "images"  # The token cache has the copies in this folder.
USUAL_COLUMNS = ("images", "image")
MAX_IMAGES = 64  # A row may have this many images.
AT_ONCE = 8  # This many rows have their images fetched and decoded at the same time.
# A column named image may also hold a container's image, which is no picture.
_PICTURE = re.compile(
    r"\s*(?:(?:data:|https?://|s3://|hf://)|.*\.(?:png|jpe?g|jfif|webp|gif|bmp|tiff?|heic|avif)\s*\Z)", re.I
)
_SPELLED_PART = re.compile(r"""["']type["']\s*:\s*["'](?:input_)?image""")
_SOURCE_KEYS = ("bytes", "image", "image_url", "url", "path", "value", "base64")


class ImageCopier:
    """Replaces the images in records by their marks, and copies them into a folder."""

    def __init__(self, folder: Path | None, read_columns: Set[str], blindness: str | None = None) -> None:
        """`read_columns` may hold messages. If the model takes no images, `blindness` says why.

        Without a `folder`, the images are checked and named, and not copied.
        """
        self.count = 0
        self.sizes: set[tuple[int, int]] = set()
        self._folder = folder
        self._read_columns = (*read_columns, "completions")
        self._blindness = blindness
        self._with_pictures: set[str] = set()
        self._doubts: dict[str, InputError] = {}

    def copy_all(self, records: Iterable[Record]) -> Iterator[Record]:
        remaining = iter(records)
        with ThreadPoolExecutor(AT_ONCE) as threads:
            while batch := list(islice(remaining, 4 * AT_ONCE)):
                for record in batch:
                    self._refuse_a_mixed_column(record)
                self.count += sum(threads.map(self._copy, filter(self._may_have_images, batch)))
                yield from batch

    def _refuse_a_mixed_column(self, record: Record) -> None:
        """Stops at a column that has both pictures and other values, since some rows would lose their images."""
        for column in () if record.names("images") else matching(tuple(record.values), USUAL_COLUMNS):
            for source in _sources_in(record[column]):
                if _is_picture(source):
                    self._with_pictures.add(column)
                elif column not in self._doubts:
                    self._doubts[column] = record.error(
                        f'column "{column}" has pictures, and also {redact(str(source))!r:.80}, which is not named like'
                        " one. Correct that value, or name the column in columns.images to read all of it as images."
                    )
            if column in self._with_pictures and column in self._doubts:
                raise self._doubts[column]

    def _may_have_images(self, record: Record) -> bool:
        return bool(_column_of(record)) or any(map(_has_parts, record.values.values()))

    def _copy(self, record: Record) -> int:
        """Copies a record's images, and returns their number."""
        copied = 0

        def copy(source: Any) -> str:
            nonlocal copied
            if (copied := copied + 1) > MAX_IMAGES:
                raise record.error(f"a row may have at most {MAX_IMAGES} images.")
            return self._mark_of(source, record)

        def with_marks(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(with_marks, value))
            if not isinstance(value, dict):
                return value
            if value.get("type") in IMAGE_PARTS:
                return {"type": "text", "text": copy(source) if (source := _source_in(value)) else PLACEHOLDER}
            return {key: with_marks(item) for key, item in value.items()}

        for name in matching(tuple(record.values), self._read_columns):
            value = record.values[name]
            if _has_parts(value):
                parts = spelled_in(value, record, f'column "{name}"') if isinstance(value, str) else value
                record.values[name] = with_marks(parts)
                if record.values[name] != parts:
                    record.images = []
        if column := _column_of(record):
            sources = _sources_in(record.take(column))
            record.images = list(map(copy, sources))
            if column in record.values and not all(isinstance(each, str) and each[:5] != "data:" for each in sources):
                record.values[column] = [PLACEHOLDER] * len(sources)  # The cache keeps a row's columns.
        return copied

    def _mark_of(self, source: Any, record: Record) -> str:
        if self._blindness:
            raise record.error(f"the row has an image, and {self._blindness}.")
        is_address = isinstance(source, str) and not source.startswith("data:")
        address = _beside(source.strip(), record.where.rpartition(", ")[0]) if is_address else ""
        try:
            image = as_image(read_start(address, MAX_BYTES + 1) if address else _file_in(source))
        except BadImage as error:
            raise record.error(f"{f'the image {redact(address):.300}' if address else 'an image'} {error}.") from None
        except InputError as error:
            raise record.error(f"the image {error}") from None
        if self._folder and not (path := self._folder / image.name).exists():
            write_whole(path, image.read())
        self.sizes.add(size_of(image.name))
        return marked(image.name)


def _column_of(record: Record) -> str | None:
    """Returns the name of the record's column of images. That column may be empty in this record."""
    if record.names("images"):
        return record.find("images")
    columns = matching(tuple(record.values), USUAL_COLUMNS)
    found = [column for column in columns if all(map(_is_picture, _sources_in(record[column])))]
    if len(filled := [column for column in found if _sources_in(record[column])]) > 1:
        raise record.error(f'"{filled[0]}" and "{filled[1]}" could both be the images. Name one in columns.images.')
    return next(iter(filled + found), None)


def _is_picture(source: Any) -> bool:
    return isinstance(source, bytes) or (isinstance(source, str) and bool(_PICTURE.match(source)))


def _has_parts(value: Any) -> bool:
    """Returns whether a value may have a message with an image among its parts."""
    if isinstance(value, str):
        return value[:1] == "[" and bool(_SPELLED_PART.search(value))
    if isinstance(value, list):
        return any(_has_parts(item) for item in value if isinstance(item, dict))
    if not isinstance(value, dict):
        return False
    return value.get("type") in IMAGE_PARTS or any(_has_parts(item) for item in value.values() if type(item) is list)


def _sources_in(value: Any) -> list[Any]:
    """Returns each image of a cell, as a file's bytes, a path, an address or a data URL."""
    if isinstance(value, str):
        value = [] if value.strip() == "[]" else listed_in(value.strip()) or value.strip()
    entries = value if isinstance(value, list) else [value]
    return [(_source_in(each) or each) if isinstance(each, dict) else each for each in entries if each]


def _source_in(part: Json) -> Any:
    """Returns the image in a message's part, or in an object as `datasets` and verl write it. Bytes come first."""
    key = next((key for key in _SOURCE_KEYS if part.get(key)), None)
    if key == "base64":
        return f"data:;base64,{part[key]}"
    value = part[key] if key else None
    return _source_in(value) if isinstance(value, dict) else value


def _file_in(source: Any) -> bytes:
    if isinstance(source, bytes):
        return source
    if isinstance(source, str):
        return from_data_url(source)
    raise BadImage("is neither a path, an address, a data URL nor the bytes of a file")


def _beside(address: str, data_file: str) -> str:
    """Returns the address of an image. A relative path starts from the folder of the data file that names it."""
    if "://" in address or address.startswith("/"):
        return address
    folder, slash, _ = data_file.partition("?")[0].rpartition("/")
    return folder + slash + str(PurePosixPath(address.replace("\\", "/")))

"""Reads the rows of files whose cells have types: Parquet files, Arrow files and Excel workbooks."""

import json
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, time, timedelta
from pathlib import Path
from typing import Any

import numpy

from rljob_api import InputError
from rljob_api.base import Json

MAX_WORKBOOK_BYTES = 2**31  # MAX_WORKBOOK_BYTES limits a workbook's unzipped size.
BATCH_ROWS = 1024
_LITERAL = re.compile(r'"[^"]*"|\\.')  # _LITERAL matches the text that an Excel number format shows literally.
Decoder = Callable[[Any], Any]


def columnar_rows(path: Path, name: str, *, is_parquet: bool) -> Iterator[tuple[Json, bool]]:
    """Yields each row of a Parquet or Arrow file, and whether the file fills in missing keys with nulls."""
    import pyarrow.parquet

    try:
        if is_parquet:
            with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
                yield from _decoded(file.schema_arrow, file.iter_batches(_batch_rows(file.schema_arrow)))
            return
        with pyarrow.memory_map(str(path)) as source:
            is_stream = source.read(6) != b"ARROW1"
            source.seek(0)
            table = (pyarrow.ipc.open_stream if is_stream else pyarrow.ipc.open_file)(source).read_all()
            yield from _decoded(table.schema, table.to_batches(_batch_rows(table.schema)))
    except (pyarrow.ArrowException, OSError, ValueError, RecursionError) as error:
        raise InputError(f"{name} is not a whole {'Parquet' if is_parquet else 'Arrow'} file: {error}") from None


def _batch_rows(schema: Any) -> int:
    """Returns how many rows to read at once. A column of bytes holds images, which take much memory."""
    return 16 if any("binary" in str(field.type) for field in schema) else BATCH_ROWS


def _decoded(schema: Any, batches: Iterable[Any]) -> Iterator[tuple[Json, bool]]:
    """Yields rows with their class labels, JSON values and float32 values decoded.

    The `datasets` library stores a label as a number, with the names in the metadata. It stores objects of mixed shapes
    as JSON.
    """
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    of_json = {field.name: decoder for field in schema if (decoder := _json_decoder(field.type))}
    of_labels = {column: _label_decoder(names) for column, each in features.items() if (names := _label_names(each))}
    of_floats = {field.name: _shortest_float32 for field in schema if str(field.type) == "float"}
    decoders = {name: decoder for name, decoder in (of_floats | of_json | of_labels).items() if name in schema.names}
    for batch in batches:
        for row in batch.to_pylist():
            yield row | {column: decode(row[column]) for column, decode in decoders.items()}, not of_json


def _json_decoder(kind: Any) -> Decoder | None:
    """Returns a function that parses the JSON within values of an Arrow type, or None if the type holds no JSON."""
    import pyarrow

    decode: Decoder
    if getattr(kind, "extension_name", None) == "arrow.json":
        decode = json.loads
    elif pyarrow.types.is_struct(kind):
        if not (inner := {field.name: decoder for field in kind if (decoder := _json_decoder(field.type))}):
            return None
        decode = lambda value: value | {key: decoder(value[key]) for key, decoder in inner.items()}  # noqa: E731
    elif hasattr(kind, "value_field") and (of_items := _json_decoder(kind.value_type)):
        decode = lambda value: list(map(of_items, value))  # noqa: E731
    else:
        return None
    return lambda value: None if value is None else decode(value)


def _shortest_float32(value: float | None) -> float | None:
    """Returns a float32 in its shortest form, such as 0.1, which Python would widen to 0.10000000149011612."""
    return None if value is None else float(str(numpy.float32(value)))


def _label_names(feature: object) -> list[str] | None:
    return feature.get("names") if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" else None


def _label_decoder(names: list[str]) -> Decoder:
    """Returns a function that maps a label's number to its name.

    The number -1 marks a row without a label, and becomes None. A column that was cast to another type keeps its
    values.
    """
    by_number = dict(enumerate(names))
    return lambda value: by_number.get(value) if isinstance(value, int) else value


def sheets_of(path: Path, name: str) -> Iterator[tuple[str, Iterator[list[str]]]]:
    """Yields the title of each visible sheet, and its rows as the texts that a CSV export would have."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_WORKBOOK_BYTES:
                raise InputError(f"{name} has over {MAX_WORKBOOK_BYTES >> 30} GiB unzipped. Save it as CSV.")
        with path.open("rb") as file:
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # Some programs record a wrong size for a sheet.
                if sheet.sheet_state == "visible":
                    yield sheet.title, ([_shown(cell, name) for cell in row] for row in sheet.iter_rows())
    except (zipfile.BadZipFile, LookupError, ValueError, OSError, SyntaxError) as error:
        raise InputError(
            f"{name} is a zip archive, and no .xlsx workbook: {error}. Unzip it, or save it as CSV."
        ) from None


def _shown(cell: Any, name: str) -> str:
    from openpyxl.utils.escape import unescape

    if cell.data_type == "e":
        raise InputError(
            f'{name}: cell {cell.coordinate} of the sheet "{cell.parent.title}" has the error {cell.value}.'
            " Correct its formula, or empty it."
        )
    number_format = cell.number_format or ""
    has_seconds = "s" in number_format.lower()
    match value := cell.value:
        case None:
            return ""
        case bool():
            return str(value).lower()
        case datetime() if value.time() == time():
            return value.date().isoformat()
        case time() if not has_seconds:
            return value.isoformat("minutes")
        case timedelta():
            minutes, seconds = divmod(round(value.total_seconds()), 60)
            return f"{minutes // 60}:{minutes % 60:02}" + (f":{seconds:02}" if has_seconds else "")
        case int() | float() if "%" in _LITERAL.sub("", number_format):
            return f"{100 * value:.15g}%"
        case float():
            return f"{value:.15g}"  # Excel shows at most 15 digits.
    return str(unescape(str(value))).replace("\r\n", "\n")

"""Opening a text file as people save it."""

from pathlib import Path
from typing import TextIO

import chardet

ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
SAMPLE_BYTES = 2**26  # the encoding is told from this much of a file


def open_text(path: Path) -> TextIO:
    """In UTF-8, UTF-16 or Windows-1252. Line ends become \\n, and reading a byte that does not fit raises."""
    with path.open("rb") as file:
        sample = file.read(SAMPLE_BYTES)
    found = chardet.detect(sample, max_bytes=SAMPLE_BYTES, include_encodings=ENCODINGS, no_match_encoding="utf-8")
    return path.open(encoding=found["encoding"])

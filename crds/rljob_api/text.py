"""Opening a text file as people save it."""

import codecs
import logging
from pathlib import Path
from typing import TextIO

log = logging.getLogger(__name__)


def open_text(path: Path, shown_as: str) -> TextIO:
    """UTF-8, or UTF-16 with its byte-order mark, or else Windows-1252. Line ends become \\n."""
    with path.open("rb") as file:
        head = file.read(2)
    if head in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return path.open(encoding="utf-16")
    try:
        with path.open(encoding="utf-8") as text:
            while text.read(1 << 20):
                pass
    except UnicodeDecodeError:
        log.warning("%s is not UTF-8, so it is read as Windows-1252.", shown_as)
        return path.open(encoding="cp1252")
    return path.open(encoding="utf-8-sig")

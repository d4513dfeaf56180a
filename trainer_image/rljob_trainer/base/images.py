"""Spells an image in a message's text and in token ids, so that whatever compares prompts also compares their images.

An image has a name, which is a digest of its pixels followed by its size. In a text, the image is that name between two
marks. In token ids, each of the image's own tokens is a negative number, and the first three numbers spell the name.
"""

import base64
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

MARK = "\ufdd1"  # Unicode reserves U+FDD1 for a program's internal use.
PLACEHOLDER = "<image>"  # Data files mark the place of an image in this way, and rewards see an image in this way.
IMAGE_PARTS = ("image", "image_url", "input_image")  # A message's part is an image if it has one of these types.
NAME_TOKENS = 3
MAX_SIDE = 2**14 - 1  # A name has 14 bits for the width, and 14 for the height.
DIGEST_BYTES = 7
NAME = re.compile("[0-9a-f]{21}")
NAMED = re.compile(f"{MARK}({NAME.pattern}){MARK}")
# An environment's worker has no name for a new image, so it puts the image's file between the marks, in base64.
INLINE = re.compile(f"{MARK}:([A-Za-z0-9+/=]*){MARK}")
_WORD_DIGITS = 7
_FIRST = 2**30  # Only the first token of an image has this bit.


@dataclass(frozen=True)
class Image:
    """Refers to an upright RGB image. Its file is read only when it is needed, or when another process is sent it."""

    name: str
    file: Path | bytes = field(compare=False, repr=False)

    def read(self) -> bytes:
        return self.file if isinstance(self.file, bytes) else self.file.read_bytes()

    def __reduce__(self) -> tuple[Any, ...]:
        return Image, (self.name, self.read())


def name_of(digest: bytes, width: int, height: int) -> str:
    return f"{digest.hex()}{width << 14 | height:07x}"


def size_of(name: str) -> tuple[int, int]:
    """Returns an image's width and height."""
    return divmod(int(name[-_WORD_DIGITS:], 16), MAX_SIDE + 1)


def marked(name: str) -> str:
    return f"{MARK}{name}{MARK}"


def inline(file: bytes) -> str:
    return f"{MARK}:{base64.b64encode(file).decode()}{MARK}"


def readable(text: str) -> str:
    """Returns a text for a log or an answers file, in which each image is <image NAME>."""
    return NAMED.sub(r"<image \1>", text) if MARK in text else text


def with_placeholders(text: str) -> str:
    return NAMED.sub(PLACEHOLDER, text) if MARK in text else text


def tokens_of(name: str, count: int) -> list[int]:
    """Returns the `count` token ids that stand for an image."""
    words = [int(name[at : at + _WORD_DIGITS], 16) for at in range(0, len(name), _WORD_DIGITS)]
    return [-(_FIRST + words[0]), *(-1 - word for word in words[1:]), *[-1] * (count - NAME_TOKENS)]


def is_first_token(token: Any) -> Any:
    """Returns whether a token id, or each id in an array, is the first of an image."""
    return token <= -_FIRST


def images_in(ids: Sequence[int] | NDArray[np.integer]) -> list[tuple[str, NDArray[np.intp]]]:
    """Returns the name of each image in some token ids, with the places of the image's tokens.

    An image is left out if the ids begin within it, or end within its name.
    """
    tokens = np.asarray(ids, np.int64)
    places = np.flatnonzero(tokens < 0)
    found = []
    for own in np.split(places, np.flatnonzero(is_first_token(tokens[places])))[1:]:
        if len(own) >= NAME_TOKENS:
            first, *others = tokens[own[:NAME_TOKENS]].tolist()
            found.append(("".join(f"{word:07x}" for word in (-first - _FIRST, *(-1 - each for each in others))), own))
    return found


def used_by(ids: Sequence[int] | NDArray[np.integer], images: Iterable[Image]) -> tuple[Image, ...]:
    """Returns the image for each place in some token ids that has one."""
    by_name = {image.name: image for image in images}
    return tuple(by_name[name] for name, _ in images_in(ids)) if by_name else ()


def cut(ids: list[int], limit: int) -> list[int]:
    """Returns the first `limit` token ids, without an image of which only a part would remain."""
    if len(ids) <= limit:
        return ids
    return ids[: next((int(own[0]) for _, own in images_in(ids) if own[0] < limit <= own[-1]), limit)]

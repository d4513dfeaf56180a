"""Turns what an environment shows to the model into a message's content. No address or path is ever fetched."""

import sys
from collections.abc import Mapping
from typing import Any

from rljob_trainer.base.images import IMAGE_PARTS, inline
from rljob_trainer.workers.errors import UserCodeBug

# A text is cut to this length. That is more than any context holds, so the model could not read the rest.
MAX_CHARACTERS = 4_000_000
_STARTS_OF_FILES = (b"\x89PNG", b"\xff\xd8\xff", b"RIFF")


def as_content(value: object) -> str:
    """Returns the content for an image, for a list of texts and images, or else for the str() of any value."""
    if is_image(value):
        return _of_image(value)
    if isinstance(value, list | tuple) and any(map(is_image, value)):
        return "".join(each["text"][:MAX_CHARACTERS] if _is_text_block(each) else as_content(each) for each in value)
    if isinstance(value, list) and value and all(map(_is_text_block, value)):
        value = "".join(block["text"] for block in value)
    elif isinstance(value, Mapping) and any(map(is_image, value.values())):  # A gym's observation may have parts.
        return "\n".join(f"{key}: {as_content(each)}" for key, each in value.items())
    return str(value)[:MAX_CHARACTERS]


def is_image(value: Any) -> bool:
    """Returns whether a value is a Pillow image, an array of RGB bytes, an image's file, or a block of an image."""
    if isinstance(value, bytes):
        return value.startswith(_STARTS_OF_FILES)
    if isinstance(value, Mapping):
        # A search's result may also be of the type image, with a web address. That result stays text.
        source = _source_in(value) if value.get("type") in IMAGE_PARTS else None
        return source.startswith("data:") if isinstance(source, str) else is_image(source)
    pillow = sys.modules.get("PIL.Image")  # The value can be Pillow's only if users' code has imported Pillow.
    is_array = getattr(value, "ndim", 0) == 3 and str(value.dtype) == "uint8" and value.shape[2] in (3, 4)
    return is_array or bool(pillow and isinstance(value, pillow.Image))


def of_data_url(url: str) -> str:
    """Returns the content for an image's URL. Raises a ValueError unless the URL holds the image itself."""
    from rljob_trainer.base.image_files import from_data_url

    if not url.startswith("data:"):
        raise ValueError("an image must be a data URL. rljob fetches no address that the model may have written")
    return inline(from_data_url(url))


def _of_image(value: Any) -> str:
    import PIL.Image
    import PIL.ImageOps

    from rljob_trainer.base.image_files import encoded

    value = _source_in(value) if isinstance(value, Mapping) else value
    try:
        if isinstance(value, str):
            return of_data_url(value)
        if isinstance(value, bytes):
            return inline(value)
        picture = value if isinstance(value, PIL.Image.Image) else PIL.Image.fromarray(value)
        picture = PIL.ImageOps.exif_transpose(picture)
        return inline(encoded(picture.convert("RGB") if picture.mode in ("CMYK", "YCbCr", "HSV") else picture))
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise UserCodeBug(f"it gave an image that cannot be read: {error}") from None


def _source_in(block: Mapping[str, Any]) -> Any:
    source = next((block[key] for key in ("image", "image_url", "url") if block.get(key) is not None), None)
    return source.get("url") if isinstance(source, Mapping) else source


def _is_text_block(block: Any) -> bool:
    return isinstance(block, Mapping) and block.get("type") == "text" and isinstance(block.get("text"), str)

"""Decodes the files of images, and brings them into the one form that the trainer and vLLM both read."""

import base64
import binascii
import hashlib
import io

import numpy as np
import PIL.Image
from PIL import ExifTags, ImageOps

from rljob_trainer.base.images import DIGEST_BYTES, MAX_SIDE, Image, name_of

MAX_BYTES = 20 * 2**20
MAX_PIXELS = 2**26
MAX_ASPECT = 200  # Qwen's processor refuses an image whose one side is more than this many times the other.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
PREVIEW_SIDE = 384


class BadImage(ValueError):
    """A file cannot be used as an image. The message is the end of a sentence that begins with the image's name."""


def as_image(file: bytes) -> Image:
    """Returns an image that is upright, in RGB and on white. A file that is all of that already is kept as it is."""
    if len(file) > MAX_BYTES:
        raise BadImage(f"has more than {MAX_BYTES >> 20} MiB")
    try:
        given = _opened(file)
        is_plain = given.mode == "RGB" and not given.has_transparency_data and not getattr(given, "is_animated", False)
        is_upright = given.getexif().get(ExifTags.Base.Orientation, 1) == 1
        picture = given if is_plain and is_upright else _in_rgb(ImageOps.exif_transpose(given))
        digest = hashlib.blake2b(picture.tobytes(), digest_size=DIGEST_BYTES).digest()
    except BadImage:
        raise
    except PIL.UnidentifiedImageError:
        raise BadImage("is no PNG, JPEG, WebP, GIF or BMP file") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise BadImage(f"is damaged ({error})") from None
    if picture is not given:
        is_photo = given.format in ("JPEG", "MPO")  # A photo would take ten times the bytes as a PNG file.
        file = encoded(picture, "JPEG", quality=97, subsampling=0) if is_photo else encoded(picture)
    return Image(name_of(digest, *picture.size), file)


def decoded(image: Image) -> PIL.Image.Image:
    return PIL.Image.open(io.BytesIO(image.read()))


def encoded(picture: PIL.Image.Image, kind: str = "PNG", **options: int) -> bytes:
    file = io.BytesIO()
    picture.save(file, kind, compress_level=1, exif=b"", **options)
    return file.getvalue()


def preview_of(image: Image) -> bytes:
    """Returns a small copy of an image, as a WebP file."""
    picture = decoded(image)
    picture.thumbnail((PREVIEW_SIDE, PREVIEW_SIDE))
    return encoded(picture, "WEBP")


def from_data_url(url: str) -> bytes:
    header, _, data = url.partition(",")
    if not header.lower().startswith("data:") or not header.lower().endswith(";base64"):
        raise BadImage("is no data URL of the form data:image/png;base64,…")
    try:
        return base64.b64decode(data + "==")
    except (binascii.Error, ValueError):
        raise BadImage("is a data URL with damaged base64") from None


def _opened(file: bytes) -> PIL.Image.Image:
    """Reads a file's header, and refuses a large image before any pixel is decoded."""
    too_large = BadImage(f"has more than {MAX_PIXELS:,} pixels, or more than {MAX_SIDE:,} on one side")
    try:
        picture = PIL.Image.open(io.BytesIO(file), formats=FORMATS)
    except PIL.Image.DecompressionBombError:
        raise too_large from None
    if picture.width * picture.height > MAX_PIXELS or max(picture.size) > MAX_SIDE:
        raise too_large
    if max(picture.size) > MAX_ASPECT * min(picture.size):
        raise BadImage(f"has {picture.width} by {picture.height} pixels, which is more than {MAX_ASPECT} to 1")
    return picture


def _in_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    if picture.mode.startswith("I"):  # Pillow would turn every 16-bit value above 255 into white.
        values = np.asarray(picture)
        grey = np.where(values == picture.info.get("transparency", -1), 255, values >> 8)
        picture = PIL.Image.fromarray(grey.astype(np.uint8))
    if picture.has_transparency_data:
        picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")

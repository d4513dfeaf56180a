"""Keeps the images that an environment shows during one episode."""

import asyncio
import base64
import re
from collections.abc import Iterable

from rljob_trainer.base.image_files import BadImage, as_image
from rljob_trainer.base.images import INLINE, MARK, NAMED, Image, marked
from rljob_trainer.base.types import Messages
from rljob_trainer.workers.errors import UserCodeBug


class ShownImages:
    """Holds the images of an episode's row, and those that its environment has sent since."""

    def __init__(self, of_row: Iterable[Image]) -> None:
        self._by_name = {image.name: image for image in of_row}

    @property
    def all(self) -> tuple[Image, ...]:
        return tuple(self._by_name.values())

    async def take_from(self, messages: Messages) -> Messages:
        """Returns the messages with a name in place of each new image. Decoding delays no other episode."""
        if not any(MARK in message["content"] for message in messages):
            return messages
        return await asyncio.to_thread(lambda: [each | {"content": self._named(each["content"])} for each in messages])

    def _named(self, text: str) -> str:
        known = NAMED.sub(lambda found: found[0] if found[1] in self._by_name else "", text)
        return INLINE.sub(self._add, known)

    def _add(self, found: re.Match[str]) -> str:
        try:
            image = as_image(base64.b64decode(found[1] + "=="))
        except ValueError as error:
            raise UserCodeBug(
                f"it gave an image that {error if isinstance(error, BadImage) else 'is damaged'}"
            ) from None
        return marked(self._by_name.setdefault(image.name, image).name)

"""Converts between the marks of images in a text, and the token ids that a model has for those images."""

from collections.abc import Callable
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

from rljob_api import InputError
from rljob_trainer.base.images import NAME_TOKENS, NAMED, images_in, marked, size_of, tokens_of
from rljob_trainer.model_files.vision import Size, Vision

Tokenize = Callable[[list[str]], list[list[int]]]
Chunk = list[int] | str  # A chunk of a prompt is either token ids, or the name of an image.


class _Layout(NamedTuple):
    """Describes the text that an image of one size gets."""

    text: str
    own: int  # This many tokens of the text are the image's own, which the tower's output replaces.
    # Without the white space at its ends, the text has this many other tokens before and after the image's own.
    before: int
    after: int
    spaces: tuple[str, str]  # This white space begins and ends the text. The tokenizer may join it to its neighbours.


class ImageTokens:
    """Expands images into token ids as the model's processor does, and finds them again."""

    def __init__(self, vision: Vision, tokenizer: Any, tokenize: Tokenize) -> None:
        self.vision = vision
        self._tokenizer = tokenizer
        self._tokenize = tokenize
        self._layout = lru_cache(4096)(self._layout_of)
        self.placeholder = self._spell(vision.placeholder_id)
        self.reserved = list(filter(None, map(self._spell, vision.reserved_ids)))

    def with_marks(self, text: str, names: list[str]) -> str | None:
        """Replaces the placeholders that a chat template has written. Returns None unless each image has one."""
        first, *rest = text.split(self.placeholder)
        if len(rest) != len(names):
            return None
        return first + "".join(marked(name) + following for name, following in zip(names, rest, strict=True))

    def encode(self, text: str) -> list[int]:
        layouts = [(name, self._layout(size_of(name))) for name in NAMED.findall(text)]
        texts = (layout.text for _, layout in layouts)
        (ids,) = self._tokenize([NAMED.sub(lambda _: next(texts), text)])
        own = chain.from_iterable(tokens_of(name, layout.own) for name, layout in layouts)
        return [next(own) if token == self.vision.image_id else token for token in ids]

    def chunks(self, ids: list[int]) -> list[Chunk]:
        """Undoes the expansion of each image. The tokens of an image that `ids` has only a part of are dropped."""
        chunks: list[Chunk] = []
        done = 0
        space = ""
        for name, own in images_in(ids):
            layout = self._layout(size_of(name))
            if len(own) == layout.own:
                chunks += [self._trimmed(ids[done : max(own[0] - layout.before, done)], space, layout.spaces[0]), name]
                done = own[-1] + 1 + layout.after
                space = layout.spaces[1]
        return [*chunks, self._trimmed(ids[done:], space, "")]

    def with_placeholders(self, ids: list[int]) -> list[int]:
        """Returns a prompt with one token for each image, which is the form that vLLM takes."""
        placeholder = [self.vision.placeholder_id]
        return list(chain.from_iterable(placeholder if isinstance(each, str) else each for each in self.chunks(ids)))

    def _trimmed(self, ids: list[int], leading: str, trailing: str) -> list[int]:
        """Returns the token ids between two images, without the white space that belongs to those images."""
        ids = [token for token in ids if token >= 0]
        if leading and ids:
            ids[:1] = self._tokenize([self._spell(ids[0]).removeprefix(leading)])[0]
        if trailing and ids:
            ids[-1:] = self._tokenize([self._spell(ids[-1]).removesuffix(trailing)])[0]
        return ids

    def _layout_of(self, size: Size) -> _Layout:
        text = self.vision.text_of(size, self._spell)
        (ids,) = self._tokenize([core := text.strip()])
        own = [at for at, token in enumerate(ids) if token == self.vision.image_id]
        if len(own) < NAME_TOKENS:
            raise InputError(
                f"An image of {size[0]} by {size[1]} pixels gets {len(own)} tokens, and rljob needs {NAME_TOKENS}."
                " Raise data.maxImagePixels."
            )
        leading, _, trailing = text.partition(core)
        return _Layout(text, len(own), own[0], len(ids) - 1 - own[-1], (leading, trailing))

    def _spell(self, token: int) -> str:
        return str(self._tokenizer.decode([token]))

"""Describes how each family of vision-language models turns an image into tokens, and into inputs for its tower.

transformers' whole processors need torchvision for videos, so rljob loads only the part for images.
"""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import transformers

from rljob_api.base import Json
from rljob_api.inputs import Pretrained
from rljob_trainer.model_files.pretrained import PROCESSOR_FILES, has_towers, loading

Size = tuple[int, int]  # A size is a width and a height.
Spell = Callable[[int], str]  # A Spell function returns the text of a token.


class Vision(ABC):
    """Holds what rljob must know of a model in order to give it images."""

    processor_class: ClassVar[str]
    tower_inputs: ClassVar[tuple[str, ...]] = ("pixel_values",)
    sees_whole_image: ClassVar[bool] = False  # If true, an image's tokens also attend to its later tokens.

    def __init__(self, model: Pretrained, config: Any, max_pixels: int | None) -> None:
        self._model = model
        self._config = config
        self._max_pixels = max_pixels
        self.image_id: int = config.image_token_id  # The tower's output replaces the embeddings of this token.

    @property
    def placeholder_id(self) -> int:
        """Returns the token that a chat template writes once for each image."""
        return self.image_id

    @property
    def reserved_ids(self) -> tuple[int, ...]:
        """Returns the tokens that stand for an image or a video, which the model must never sample."""
        ids = {self.image_id, self.placeholder_id, getattr(self._config, "video_token_id", None)}
        return tuple(sorted(token for token in ids if token is not None))

    @cached_property
    def processor(self) -> Any:
        with loading(self._model) as files:
            processor = getattr(transformers, self.processor_class).from_pretrained(
                files.model, revision=files.revision
            )
        for edge, value in self._limited_size(processor, self._max_pixels).items() if self._max_pixels else ():
            processor.size[edge] = value
        return processor

    @property
    def options(self) -> Json:
        """Returns the settings in which the job's processor differs from the model's own."""
        size = self._limited_size(self.processor, self._max_pixels) if self._max_pixels else None
        return {"size": size} if size else {}

    def save_options(self, folder: Path) -> None:
        """Writes `options` into a saved model's files, so that the model is served as it was trained."""
        for path in (folder / name for name in PROCESSOR_FILES[:2]) if self.options else ():
            whole = json.loads(path.read_bytes()) if path.exists() else {}
            if "image_processor_type" in (settings := whole.get("image_processor", whole)):
                for overriding in ("min_pixels", "max_pixels"):
                    settings.pop(overriding, None)
                settings |= self.options
                path.write_text(json.dumps(whole, indent=2))

    @abstractmethod
    def text_of(self, size: Size, spell: Spell) -> str:
        """Returns the text that replaces the placeholder of an image."""

    @abstractmethod
    def most_patches(self, size: Size | None) -> int:
        """Returns how many patches the tower computes for an image of this size, or for the largest of all images."""

    def grid_of(self, size: Size) -> tuple[int, int] | None:
        """Returns the rows and columns of an image's tokens, if the model's rotary positions follow that grid."""
        return None

    def _limited_size(self, processor: Any, most_pixels: int) -> Json:
        """Returns the processor's `size` under data.maxImagePixels. It is empty if all images get one size anyway."""
        return {}


class QwenVision(Vision):
    """Gives an image a token for each square of patches, at about the image's own size."""

    processor_class = "Qwen2VLImageProcessorPil"
    tower_inputs = ("pixel_values", "image_grid_thw")

    def text_of(self, size: Size, spell: Spell) -> str:
        return spell(self.image_id) * math.prod(self.grid_of(size))

    def most_patches(self, size: Size | None) -> int:
        processor = self.processor
        if size:
            return int(processor.get_number_of_image_patches(size[1], size[0]))
        return int(processor.size.longest_edge // processor.patch_size**2)

    def grid_of(self, size: Size) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        processor = self.processor
        side = processor.patch_size * processor.merge_size
        height, width = smart_resize(size[1], size[0], side, processor.size.shortest_edge, processor.size.longest_edge)
        return height // side, width // side

    def _limited_size(self, processor: Any, most_pixels: int) -> Json:
        most = min(processor.size.longest_edge, most_pixels)
        return {"shortest_edge": min(processor.size.shortest_edge, most), "longest_edge": most}


class GemmaVision(Vision):
    """Scales every image to one square."""

    processor_class = "Gemma3ImageProcessorPil"
    sees_whole_image = True

    @property
    def placeholder_id(self) -> int:
        return int(self._config.boi_token_id)

    def text_of(self, size: Size, spell: Spell) -> str:
        own = spell(self.image_id) * self._config.mm_tokens_per_image
        return f"\n\n{spell(self.placeholder_id)}{own}{spell(self._config.eoi_token_id)}\n\n"

    def most_patches(self, size: Size | None) -> int:
        return _patches_of_a_square(self._config)


class IdeficsVision(Vision):
    """Scales an image to a fixed longer side, cuts it into square tiles, and adds a square of the whole image."""

    processor_class = "Idefics3ImageProcessorPil"
    tower_inputs = ("pixel_values", "pixel_attention_mask")

    def text_of(self, size: Size, spell: Spell) -> str:
        around = "<fake_token_around_image>"
        tile = spell(self.image_id) * (_patches_of_a_square(self._config) // self._config.scale_factor**2)
        rows, columns = (range(1, count + 1) for count in self._tiles(size))
        lines = ["".join(f"{around}<row_{row}_col_{column}>{tile}" for column in columns) + "\n" for row in rows]
        return "".join([*lines, "\n" if lines else "", f"{around}<global-img>{tile}{around}"])

    def most_patches(self, size: Size | None) -> int:
        return (math.prod(self._tiles(size or (1, 1))) + 1) * _patches_of_a_square(self._config)

    def _tiles(self, size: Size) -> tuple[int, int]:
        _, rows, columns = self.processor.get_number_of_image_patches(size[1], size[0], {})
        return rows, columns

    def _limited_size(self, processor: Any, most_pixels: int) -> Json:
        tile = processor.max_image_size["longest_edge"]
        side = max(math.isqrt(most_pixels) // tile, 1) * tile
        return {"longest_edge": min(processor.size.longest_edge, side)}


_FAMILIES: dict[str, type[Vision]] = {
    "qwen3_5": QwenVision,
    "qwen3_5_moe": QwenVision,
    "gemma3": GemmaVision,
    "idefics3": IdeficsVision,
}


def vision_of(model: Pretrained, config: Any, max_pixels: int | None = None) -> Vision | None:
    """Returns how a model takes images, or None if rljob cannot give it any."""
    family = _FAMILIES.get(config.model_type)
    if family and config.image_token_id < config.get_text_config().vocab_size:
        return family(model, config, max_pixels)
    return None


def why_blind(model: Pretrained, config: Any) -> str:
    """Returns the end of a sentence that says why a model takes no images."""
    if not has_towers(config):
        return f"model {model.name} has no vision tower"
    return f"rljob cannot give images to {config.model_type}, only to {', '.join(_FAMILIES)}"


def _patches_of_a_square(config: Any) -> int:
    return int((config.vision_config.image_size // config.vision_config.patch_size) ** 2)

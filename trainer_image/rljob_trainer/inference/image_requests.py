"""Sends prompts with images to vLLM, whose route for completions takes only text and token ids."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass

from rljob_api.base import Json
from rljob_api.errors import InputError
from rljob_trainer.base.images import Image, used_by
from rljob_trainer.text.image_tokens import ImageTokens


@dataclass(frozen=True)
class ImageRequests:
    """Builds the part of a request that holds a prompt with images."""

    tokens: ImageTokens
    is_on_gpu: bool
    is_tower_trained: bool = False

    def prompt(self, ids: list[int], images: Sequence[Image], weights: str = "") -> Json:
        """Returns the fields of a request that hold the prompt.

        vLLM caches the tower's output under each image's `uuid`, and keeps that cache when the weights change. If the
        tower is trained, the `uuid` therefore also has the label of the `weights`.
        """
        if self.tokens.vision.sees_whole_image and not self.is_on_gpu:
            raise InputError(
                "In this model the tokens of an image all attend to each other, which vLLM's CPU build cannot compute."
                " Give vLLM a GPU, or set generation.engine: transformers."
            )
        version = weights if self.is_tower_trained else ""
        parts = [
            {"type": "image_url", "url": _data_url(image), "uuid": image.name + version}
            for image in used_by(ids, images)
        ]
        return {"token_ids": self.tokens.with_placeholders(ids), "content_parts": parts, "return_token_ids": True}

    def check(self, ids: list[int], reply: Json) -> None:
        """Checks that vLLM has given the images as many tokens as the trainer does."""
        ours = sum(token < 0 for token in ids)
        theirs = reply["prompt_token_ids"].count(self.tokens.vision.image_id)
        if ours != theirs:
            raise InputError(
                f"vLLM gives the images of a prompt {theirs} tokens, and the trainer gives them {ours}. Set the size of"
                " images in data.maxImagePixels, and not in vLLM's --mm-processor-kwargs."
            )


def _data_url(image: Image) -> str:
    """Returns an image as a data URL. vLLM finds the format in the file itself."""
    return f"data:image/png;base64,{base64.b64encode(image.read()).decode()}"

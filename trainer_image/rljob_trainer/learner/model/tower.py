"""Runs a model's vision tower, and lays out a prefix tree's images for the decoder."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rljob_api.errors import JobError
from rljob_trainer.base.image_files import decoded
from rljob_trainer.base.images import Image, images_in, size_of
from rljob_trainer.batching.image_nodes import Nodes, grid_positions, reach_in
from rljob_trainer.learner.hardware import upload
from rljob_trainer.learner.model.architecture import tower_weights
from rljob_trainer.model_files.vision import Vision

KEPT_BYTES = 2**29  # A frozen tower keeps its latest outputs on the device, up to this many bytes.


def working_bytes(config: Any, patches: int, value_bytes: int, *, is_trained: bool) -> int:
    """Estimates the memory that a tower needs beside its weights, for an image of `patches` patches.

    A trained tower keeps the activations of all its layers, but only for one image at a time.
    """
    tower = config.vision_config
    layer = value_bytes * (10 * tower.hidden_size + 3 * tower.intermediate_size)
    layers = getattr(tower, "depth", None) or tower.num_hidden_layers
    pixels = 4 * 3 * tower.patch_size**2 * getattr(tower, "temporal_patch_size", 1)
    return int(patches * (pixels + layer * (layers if is_trained else 1)) + (0 if is_trained else KEPT_BYTES))


@dataclass(frozen=True, eq=False)
class TreeImages:
    """Holds the images of one prefix tree, in the order of their nodes."""

    placed: list[tuple[Image, Nodes]]
    positions: NDArray[np.int64]  # The rotary positions are [1, nodes], or [3, 1, nodes] if they follow a grid.
    reach: NDArray[np.int32] | None  # If this is set, each node attends to the nodes up to its reach.


class Tower:
    """Turns images into the embeddings of their tokens. A frozen tower encodes an image once, without a gradient."""

    def __init__(self, model: Any, vision: Vision, device: torch.device) -> None:
        self.vision = vision
        self.is_trained = any(weight.requires_grad for weight in tower_weights(model).values())
        self.keeps_outputs = not self.is_trained
        self._model = model
        self._device = device
        self._kept: OrderedDict[Image, Tensor] = OrderedDict()
        self._kept_bytes = 0

    def lay_out(
        self,
        token_ids: NDArray[np.int64],
        positions: NDArray[np.int64],
        ends: NDArray[np.int32],
        images: Iterable[Image],
    ) -> TreeImages:
        """Finds the images among a tree's nodes. `ends` are the ends of the nodes' subtrees."""
        by_name = {image.name: image for image in images}
        found = images_in(token_ids)
        if grids := [(nodes, grid) for name, nodes in found if (grid := self.vision.grid_of(size_of(name)))]:
            positions = grid_positions(positions, ends, grids)
        reach = reach_in(len(ends), (nodes for _, nodes in found)) if self.vision.sees_whole_image else None
        return TreeImages([(by_name[name], nodes) for name, nodes in found], positions[..., None, :], reach)

    def embed(self, embeddings: Tensor, images: TreeImages | None, own: range) -> Tensor:
        """Puts the images into the embeddings of the nodes `own`, which have the shape [1, nodes, width]."""
        placed = (
            [each for each in images.placed if each[1][0] < own.stop and each[1][-1] >= own.start] if images else []
        )
        outputs = {image: self._output(image) for image in dict(placed)}
        rows, places = [], []
        for image, nodes in placed:
            if len(outputs[image]) != len(nodes):
                raise JobError(f"The tower gives {len(outputs[image])} tokens for an image that has {len(nodes)}.")
            start, stop = np.searchsorted(nodes, [own.start, own.stop])
            rows.append(outputs[image][start:stop])
            places.append(nodes[start:stop] - own.start)
        if rows:
            at = upload(np.concatenate(places), self._device)
            embeddings = embeddings.index_copy(1, at, torch.cat(rows).to(embeddings.dtype)[None])
        if self.is_trained and torch.is_grad_enabled():
            # FSDP sums the gradients of the same weights on all ranks, so a rank without images needs them too.
            embeddings = embeddings + 0 * sum(each.flatten()[0] for each in tower_weights(self._model).values())
        return embeddings

    def _output(self, image: Image) -> Tensor:
        if image in self._kept:
            self._kept.move_to_end(image)
            return self._kept[image]
        prepared = self.vision.processor([decoded(image)], return_tensors="np")
        inputs = {name: upload(np.asarray(prepared[name]), self._device) for name in self.vision.tower_inputs}
        if self.is_trained and torch.is_grad_enabled():
            return checkpoint(self._encode, inputs, use_reentrant=False, preserve_rng_state=False)  # type: ignore[no-any-return]
        with torch.no_grad():
            output = self._encode(inputs)
        if self.keeps_outputs:
            self._keep(image, output)
        return output

    def _encode(self, inputs: dict[str, Tensor]) -> Tensor:
        output = self._model.base_model.get_image_features(**inputs, return_dict=True).pooler_output
        return (output if isinstance(output, Tensor) else torch.cat(output)).flatten(0, -2)

    def _keep(self, image: Image, output: Tensor) -> None:
        self._kept[Image(image.name, b"")] = output
        self._kept_bytes += output.nbytes
        while self._kept_bytes > KEPT_BYTES:
            self._kept_bytes -= self._kept.popitem(last=False)[1].nbytes

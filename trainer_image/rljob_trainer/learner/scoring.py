"""Wraps a frozen reward model as a function from conversations to scores."""

from collections.abc import Sequence

import torch
import transformers

from rljob_api import InputError
from rljob_api.inputs import Pretrained
from rljob_trainer.base.images import Image, cut
from rljob_trainer.base.types import Messages, TrainingSample
from rljob_trainer.learner.mesh import Mesh
from rljob_trainer.learner.model.loading import load_network
from rljob_trainer.learner.passes import Passes
from rljob_trainer.learner.world import World
from rljob_trainer.text.renderer import Renderer

MAX_MICRO_BATCH_TOKENS = 4096  # Without gradients, only one layer's activations exist at a time.


class ConversationScorer:
    """Scores conversations with a reward model's own chat template and tokenizer, cut at that model's own length.

    The scorer has a World of one rank to itself, so its methods are not collective.
    """

    def __init__(self, model: Pretrained, on_gpu: bool, micro_batch_tokens: int | None) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._renderer = Renderer(model)
        config = self._renderer.config
        if config.num_labels != 1 or not any("SequenceClassification" in name for name in config.architectures or []):
            raise InputError(f"{model.name} is not a reward model: a sequence classifier with one output.")
        world = World(device=torch.device("cuda", 0) if on_gpu else torch.device("cpu"))
        longest = self._renderer.max_length
        self._network = load_network(model, world, Mesh(), sampling=None, trained=False, longest=longest)
        self._passes = Passes(world, min(micro_batch_tokens or MAX_MICRO_BATCH_TOKENS, MAX_MICRO_BATCH_TOKENS))

    def score(self, conversations: list[Messages], where: str, images: Sequence[Image] = ()) -> list[float]:
        renderer = self._renderer
        encoded = renderer.encode([renderer.render(messages, where) for messages in conversations])
        samples = [TrainingSample.to_score(cut(ids, renderer.max_length)).with_images(images) for ids in encoded]
        (rank_batch,) = self._network.packer(self._passes.micro_batch_tokens).pack([[sample] for sample in samples])
        scores = self._passes.evaluate(self._network, rank_batch)
        return [scores[sample].item() for sample in samples]

"""The score of a reward model."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import torch

from rljob_api import InputError
from rljob_api.inputs import Pretrained
from rljob_trainer.model.loading import load_network
from rljob_trainer.model.network import Network
from rljob_trainer.model.parallelize import Layout
from rljob_trainer.model.passes import Passes
from rljob_trainer.rendering.renderer import Renderer
from rljob_trainer.rewards.functions import RewardFn, RewardInput, TermScores
from rljob_trainer.runtime.world import World
from rljob_trainer.types import TrainingSample

MICRO_BATCH_TOKENS = 4096  # without gradients, only one layer's activations exist at a time


class ModelReward(RewardFn):
    def __init__(self, model: Pretrained, device: torch.device, micro_batch_tokens: int | None) -> None:
        self._renderer = Renderer(model)
        self._world = World(device=device)
        self._passes = Passes(self._world, micro_batch_tokens or MICRO_BATCH_TOKENS)
        config = self._renderer.config
        if config.num_labels != 1 or not any("SequenceClassification" in name for name in config.architectures or []):
            raise InputError(f"{model.name} is not a reward model: a sequence classifier with one output.")
        self._network: Network | None = None
        self._worker = ThreadPoolExecutor(1)

    async def score(self, replies: RewardInput) -> TermScores:
        return await asyncio.get_running_loop().run_in_executor(self._worker, self._score, replies)

    async def close(self) -> None:
        self._worker.shutdown(cancel_futures=True)

    def _score(self, replies: RewardInput) -> TermScores:
        renderer = self._renderer
        row = replies.row
        self._network = self._network or load_network(
            renderer.model, self._world, Layout(), sampling=None, trained=False, longest=renderer.max_length
        )
        texts = [
            renderer.render([*row.prompt, {"role": "assistant", "content": text}], row.where) for text in replies.texts
        ]
        examples = [[TrainingSample.to_score(ids[: renderer.max_length])] for ids in renderer.encode(texts)]
        return TermScores([float(score) for (score,) in self._passes.evaluate(self._network, examples)])

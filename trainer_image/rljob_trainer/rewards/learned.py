"""The score of a reward model."""

import asyncio
from concurrent.futures import Executor

import torch

from rljob_api import InputError
from rljob_api.inputs import Pretrained
from rljob_trainer.chat import Chat
from rljob_trainer.model.network import Network, load_network
from rljob_trainer.model.packing import deal
from rljob_trainer.rewards.terms import Marks, Replies, Term
from rljob_trainer.types import Route
from rljob_trainer.world import World


class ModelTerm(Term):
    def __init__(self, model: Pretrained, device: torch.device, budget: int, worker: Executor) -> None:
        self._chat, self._device, self._budget = Chat(model), device, budget
        config = self._chat.config
        if config.num_labels != 1 or not any("SequenceClassification" in name for name in config.architectures or []):
            raise InputError(f"{model.name} is not a reward model: a sequence classifier with one output.")
        self._network: Network | None = None
        self._worker = worker

    async def score(self, replies: Replies) -> Marks:
        return await asyncio.get_running_loop().run_in_executor(self._worker, self._score, replies)

    async def close(self) -> None:
        self._worker.shutdown(cancel_futures=True)

    @torch.no_grad()
    def _score(self, replies: Replies) -> Marks:
        chat, row = self._chat, replies.row
        self._network = self._network or load_network(chat, World(device=self._device), scorer=True, trained=False)
        texts = [
            chat.render([*row.prompt, {"role": "assistant", "content": text}], row.where) for text in replies.texts
        ]
        units = [(Route(ids[: chat.max_length]),) for ids in chat.encode(texts)]
        scores: dict[int, float] = {}
        for batch in deal(units, self._budget, 1, shared=self._network.takes_trees)[0]:
            scores.update(zip(batch, self._network([units[at][0] for at in batch]).tolist(), strict=True))
        return Marks([scores[at] for at in range(len(units))])

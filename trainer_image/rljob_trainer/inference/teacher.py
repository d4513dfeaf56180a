"""Implements the orchestrator's client for the teacher model of a distillation."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing, suppress
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from rljob_api import InputError
from rljob_api.inputs import Pretrained
from rljob_trainer.base import replica_pool
from rljob_trainer.base.replica_pool import ReplicaPool, route
from rljob_trainer.base.types import TrainingSample
from rljob_trainer.inference.engine import SERVED_NAME
from rljob_trainer.inference.image_requests import ImageRequests
from rljob_trainer.inference.replica import IMAGE_ROUTE, TEXT_ROUTE, Replica, Unreachable
from rljob_trainer.inference.retries import send_with_retries
from rljob_trainer.text.renderer import Renderer


class TeacherClient(Protocol):
    """Gives a teacher's log-probabilities, on the orchestrator's event loop."""

    async def logprobs(self, samples: Sequence[TrainingSample]) -> list[NDArray[np.float32]]:
        """Returns the log-probabilities of each sample's trained tokens at temperature 1. An error ends the attempt."""

    async def close(self) -> None: ...


def check_teacher(model: Pretrained, student: Renderer, longest: int) -> None:
    """Refuses a teacher that cannot read the student's token ids, or cannot read sequences of `longest` tokens."""
    teacher = Renderer(model.replace(chat_template=str(student.tokenizer.chat_template)))
    ours = student.tokenizer.get_vocab()
    theirs = teacher.tokenizer.get_vocab()
    if different := [token for token, index in ours.items() if theirs.get(token) != index]:
        raise InputError(
            f"The teacher {model.name} has another vocabulary than {student.model.name}: {len(different)} of the"
            f" student's {len(ours)} tokens differ, such as {min(different)!r:.40}. Use a teacher of the same family."
        )
    if teacher.max_length < longest:
        raise InputError(
            f"The teacher {model.name} reads {teacher.max_length} tokens, and a sequence may have {longest}. Lower"
            " data.maxPromptTokens, grpo.maxNewTokens or environment.maxTokens."
        )


class VllmTeacher:
    """Queries a teacher that vLLM serves. Its weights never change, so any replica that answers can take a request."""

    def __init__(self, addresses: list[str], token: str, images: ImageRequests | None = None) -> None:
        self._images = images
        self._token = token
        self._pool: ReplicaPool[Replica] = ReplicaPool(addresses, self._monitor)

    async def logprobs(self, samples: Sequence[TrainingSample]) -> list[NDArray[np.float32]]:
        self._pool.start()
        return await asyncio.gather(*map(self._logprobs_of, samples))

    async def close(self) -> None:
        await self._pool.close()

    async def _logprobs_of(self, sample: TrainingSample) -> NDArray[np.float32]:
        ids = sample.token_ids.tolist()
        sampling = {"max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
        images = self._images if sample.images else None
        if images:
            prompt = await asyncio.to_thread(images.prompt, ids, sample.images)
            path, body = IMAGE_ROUTE, prompt | {"sampling_params": sampling}
        else:
            path, body = TEXT_ROUTE, {"prompt": ids, **sampling}
        reply = await send_with_retries(
            self._pool,
            choose=lambda failed_on: route(self._pool.members, avoid=failed_on),
            send=lambda replica: replica.post(path, body | {"model": SERVED_NAME}),
            service="the teacher",
        )
        if images:
            images.check(ids, reply)
        by_position = (reply if images else reply["choices"][0])["prompt_logprobs"]
        return np.array(
            [by_position[at][str(ids[at])]["logprob"] for at in np.flatnonzero(sample.loss_mask)], np.float32
        )

    async def _monitor(self, url: str) -> None:
        """Keeps a replica in the pool while it answers. Closing a silent replica sends its requests elsewhere."""
        while True:
            with suppress(Unreachable):
                async with aclosing(Replica(url, self._token)) as replica:
                    await replica.check()
                    with self._pool.holding(replica):
                        await replica.watch()
            await asyncio.sleep(replica_pool.POLL_SECONDS)

"""What a way of sending weights does, on the ranks and on the leader's event loop."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from rljob_trainer.generation.replica import Replica
from rljob_trainer.generation.server import SERVED_NAME
from rljob_trainer.model.weights import Weights
from rljob_trainer.runtime.world import World


class WeightSync(ABC):
    """Every rank has one. No way ever puts the whole model in one host's memory."""

    pauses = True  # a replica cannot generate while it loads

    def __init__(self, weights: Weights, world: World) -> None:
        self._weights = weights
        self._world = world
        self._attempt = world.on_leader(lambda: secrets.token_hex(4))

    # On every rank's main thread

    @abstractmethod
    def stage(self, version: int) -> Future[None]:
        """Names the present weights `version`. The future is done when a replica may ask for them."""

    def serve(self, expected: int = 0) -> None:  # noqa: B027
        """Does the ranks' part for the replicas that have asked, after a short wait for `expected` of them.

        It is called after `stage`, and again and again while the ranks wait for generation.
        """

    def close(self) -> None:  # noqa: B027
        """Frees what is left. Other ranks may have gone."""

    # On the leader's event loop

    @abstractmethod
    async def load(self, replica: Replica, version: int) -> int:
        """Gives a replica `version` or a newer one, and returns which."""

    async def prune(self, newest: int) -> None:  # noqa: B027
        """Drops older versions that nothing uses."""

    @contextmanager
    def using(self, version: int) -> Iterator[None]:
        """Around a request that was sent to a replica with `version`."""
        yield

    def model_name(self, version: int) -> str:
        return SERVED_NAME

    def label(self, version: int) -> str:
        """A name that no other weights have had. As a request's cache_salt, it hides the prefixes of older ones."""
        return f"{self._attempt}-{version}"

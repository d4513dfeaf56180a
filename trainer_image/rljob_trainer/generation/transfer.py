"""The ways in which new weights reach a vLLM process."""

import asyncio
import secrets
import shutil
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from rljob_trainer.generation.replica import Replica
from rljob_trainer.generation.server import SERVED_NAME
from rljob_trainer.model.weights import Weights
from rljob_trainer.threads import in_passing_thread


@asynccontextmanager
async def paused(replica: Replica) -> AsyncIterator[None]:
    """Answers under way go on afterwards, from the keys and values that they have. See `cache_salt` for new ones."""
    await replica.post("/pause", mode="keep", clear_cache="false")
    yield
    await replica.post("/resume")


class VolumeTransfer:
    """Each version is a folder on the volume that all pods share."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._attempt = folder, secrets.token_hex(4)
        self._staged: set[int] = set()
        self._users: Counter[int] = Counter()
        shutil.rmtree(folder, ignore_errors=True)

    def path(self, version: int) -> Path:
        return self._folder / f"{self._attempt}-{version}"

    def model_name(self, version: int) -> str:
        return SERVED_NAME

    def cache_salt(self, version: int) -> str:
        """vLLM shares cached prefixes only among requests with one salt, so none sees those of older weights."""
        return self.path(version).name

    @contextmanager
    def using(self, version: int) -> Iterator[None]:
        """Keeps a version's files while a request may need them."""
        yield

    async def stage(self, weights: Weights, version: int) -> None:
        await asyncio.wrap_future(in_passing_thread(self._write, weights, self.path(version)))
        self._staged.add(version)

    async def prune(self, newest: int) -> None:
        for version in [each for each in self._staged if each < newest and not self._users[each]]:
            self._staged.discard(version)
            await asyncio.to_thread(shutil.rmtree, self.path(version), ignore_errors=True)

    async def load(self, replica: Replica, version: int) -> None:
        with self._holding(version):
            async with paused(replica):
                call = {"method": "reload_weights", "kwargs": {"weights_path": str(self.path(version))}}
                await replica.post("/collective_rpc", call)

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _write(self, weights: Weights, folder: Path) -> None:
        weights.save_tensors(folder, tied_too=True)

    @contextmanager
    def _holding(self, version: int) -> Iterator[None]:
        self._users[version] += 1
        try:
            yield
        finally:
            self._users[version] -= 1


class AdapterTransfer(VolumeTransfer):
    """Each version is a LoRA adapter with its own name. Nothing pauses."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._loaded: dict[Replica, set[int]] = {}

    def model_name(self, version: int) -> str:
        return self.path(version).name

    @contextmanager
    def using(self, version: int) -> Iterator[None]:
        with self._holding(version):
            yield

    async def load(self, replica: Replica, version: int) -> None:
        loaded = self._loaded.setdefault(replica, set())
        with self._holding(version):
            adapter = {"lora_name": self.model_name(version), "lora_path": str(self.path(version))}
            await replica.post("/v1/load_lora_adapter", adapter)
        loaded.add(version)
        for old in loaded - self._staged:
            loaded.discard(old)
            await replica.post("/v1/unload_lora_adapter", {"lora_name": self.model_name(old)})

    def _write(self, weights: Weights, folder: Path) -> None:
        weights.save_adapter(folder)

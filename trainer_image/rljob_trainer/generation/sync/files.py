"""Weights as files on the volume that all pods share. A replica reads them whenever it is ready to."""

import asyncio
import shutil
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from pathlib import Path

from rljob_trainer.generation.replica import Replica
from rljob_trainer.generation.sync.base import WeightSync
from rljob_trainer.model.export import Export
from rljob_trainer.model.weights import Weights
from rljob_trainer.runtime.world import World

UNWRITTEN_FILES = 2  # that a rank may hold in host memory


class FileSync(WeightSync):
    """Each version is a folder of shards, which all ranks write."""

    def __init__(self, weights: Weights, world: World, folder: Path) -> None:
        super().__init__(weights, world)
        self._folder = folder
        self._writing: list[Future[None]] = []
        self._kept: set[int] = set()
        self._users: Counter[int] = Counter()
        world.on_leader(lambda: shutil.rmtree(folder, ignore_errors=True))

    def path(self, version: int) -> Path:
        return self._folder / self.label(version)

    def stage(self, version: int) -> Future[None]:
        wait(self._writing)
        export = Export(self._world, self._world.publish_group, backlog=UNWRITTEN_FILES)
        self._write(export, self.path(version))
        self._writing = [export.finish(self._folder)]
        return self._writing[0]

    def close(self) -> None:
        wait(self._writing)
        if self._world.is_leader:
            shutil.rmtree(self._folder, ignore_errors=True)

    async def load(self, replica: Replica, version: int) -> int:
        with self._holding(version):
            await replica.call("rljob_begin", tied=self._weights.tied)
            await replica.call("rljob_load_files", folder=str(self.path(version)))
            await replica.call("rljob_finish")
        return version

    async def prune(self, newest: int) -> None:
        self._kept.add(newest)
        for version in [old for old in self._kept if old < newest and not self._users[old]]:
            self._kept.discard(version)
            await asyncio.to_thread(shutil.rmtree, self.path(version), ignore_errors=True)

    def _write(self, export: Export, folder: Path) -> None:
        export.write_model(self._weights, folder, at_least=self._world.size)

    @contextmanager
    def _holding(self, version: int) -> Iterator[None]:
        self._users[version] += 1
        try:
            yield
        finally:
            self._users[version] -= 1


class AdapterSync(FileSync):
    """Each version is a LoRA adapter with a name of its own, so a completion ends on the one that it began with."""

    pauses = False

    def model_name(self, version: int) -> str:
        return self.label(version)

    @contextmanager
    def using(self, version: int) -> Iterator[None]:
        with self._holding(version):
            yield

    async def load(self, replica: Replica, version: int) -> int:
        """It asks what the replica has. One that was only out of reach has its adapters, and refuses them twice."""
        with self._holding(version):
            listed = (await replica.get("/v1/models"))["data"]
            loaded = {model["id"] for model in listed if model["id"].startswith(self._attempt)}
            if self.label(version) not in loaded:
                adapter = {"lora_name": self.label(version), "lora_path": str(self.path(version))}
                await replica.post("/v1/load_lora_adapter", adapter)
        for name in loaded - {self.label(kept) for kept in (version, *self._kept)}:
            await replica.post("/v1/unload_lora_adapter", {"lora_name": name})
        return version

    def _write(self, export: Export, folder: Path) -> None:
        export.write_adapter(self._weights, folder)

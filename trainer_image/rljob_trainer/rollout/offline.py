"""The orchestrator's side of an algorithm that trains on the data as it is."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from rljob_trainer.data.cache import Dataset
from rljob_trainer.data.datasets import Datasets
from rljob_trainer.rollout.packing import Packer
from rljob_trainer.types import Shard, TrainingSample


@dataclass(frozen=True)
class OfflineSource:
    """A row is one example. The step says where in the data the job is, so a checkpoint keeps nothing of this."""

    data: Datasets
    to_sample: Callable[[list[int]], TrainingSample]  # for each of a row's sequences

    async def batch(self, step: int, size: int, packer: Packer) -> list[Shard]:
        return self._pack(map(self.data.training_row, range((step - 1) * size, step * size)), packer)

    async def validation_batch(self, name: str, rows: range, packer: Packer) -> list[Shard]:
        return self._pack(((self.data.validation[name], row) for row in rows), packer)

    def _pack(self, rows: Iterable[tuple[Dataset, int]], packer: Packer) -> list[Shard]:
        return packer.pack([list(map(self.to_sample, dataset.sequences(row))) for dataset, row in rows])

"""Builds the orchestrator's batches for an offline algorithm, which trains on fixed data and not on rollouts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from rljob_api.inputs import Split
from rljob_trainer.base.types import BETWEEN_SIDES, Example, Origin, RankBatch, TrainingSample
from rljob_trainer.batching.packing import Packer
from rljob_trainer.data.cache import Dataset
from rljob_trainer.data.datasets import Datasets

ToExamples = Callable[[Dataset, int], list[Example]]  # A ToExamples function returns the training examples of one row.


def scored_pair(dataset: Dataset, row: int) -> list[Example]:
    return [list(map(TrainingSample.to_score, dataset.sequences(row)))]


def masked_pair(dataset: Dataset, row: int) -> list[Example]:
    """Returns a row's DPO pair as one example. A side has several samples if the template rewrites earlier turns."""
    masked = dataset.masked(row)
    chosen = masked.index(BETWEEN_SIDES) if len(masked) > 2 else 1
    samples = [TrainingSample.to_imitate(each) for each in masked if each.ids]
    return [[replace(sample, is_rejected=index >= chosen) for index, sample in enumerate(samples)]]


def masked_sequences(dataset: Dataset, row: int) -> list[Example]:
    return [[TrainingSample.to_imitate(masked)] for masked in dataset.masked(row)]


@dataclass(frozen=True)
class OfflineSource:
    """Packs batches straight from the data. The step determines the rows, so a checkpoint needs no state from here."""

    data: Datasets
    to_examples: ToExamples
    rows_per_step: int

    async def batch(self, step: int, packer: Packer) -> list[RankBatch]:
        indices = range((step - 1) * self.rows_per_step, step * self.rows_per_step)
        return self._pack(map(self.data.training_row, indices), packer)

    async def held_out_batch(self, split: Split, name: str, rows: range, packer: Packer) -> list[RankBatch]:
        """Packs rows of a held-out set. Each sample carries its origin, so that the ranks can count each row once."""
        dataset = self.data.of(split)[name]
        return packer.pack(
            [
                [replace(sample, origin=Origin(dataset.unit(row), row)) for sample in example]
                for row in rows
                for example in self._examples(dataset, row)
            ]
        )

    async def steps_with_new_rows(self, max_steps: int) -> int:
        """Returns the number of steps, up to `max_steps`, after which the job only repeats rows."""
        return -(-self.data.prompts_until_all_are_seen(max_steps * self.rows_per_step) // self.rows_per_step)

    def _pack(self, rows: Iterable[tuple[Dataset, int]], packer: Packer) -> list[RankBatch]:
        return packer.pack([example for dataset, row in rows for example in self._examples(dataset, row)])

    def _examples(self, dataset: Dataset, row: int) -> list[Example]:
        examples = self.to_examples(dataset, row)
        return [[sample.with_images(dataset.images(sample.token_ids)) for sample in example] for example in examples]

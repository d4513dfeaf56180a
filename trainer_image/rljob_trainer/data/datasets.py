"""All of a job's data: read, tokenized and checked before any model loads."""

import logging
from dataclasses import dataclass
from pathlib import Path

import pyarrow.compute

from rljob_api import InputError, Spec
from rljob_api.inputs import Source
from rljob_trainer.data.cache import CACHED_FILES, Dataset, SetSummary, load_dataset
from rljob_trainer.data.encoders import Encoder
from rljob_trainer.rendering.renderer import Renderer

log = logging.getLogger(__name__)
TRAINING_DATA = "the training data"


@dataclass(frozen=True)
class DataSummary:
    """What the ranks know of the data."""

    train: SetSummary
    validation: dict[str, SetSummary]
    warnings: list[str]  # rows that were skipped, cut or leaked

    @property
    def longest(self) -> int:
        return max(summary.longest for summary in (self.train, *self.validation.values()))

    @property
    def checksums(self) -> dict[str, int]:
        """By what each covers, in words."""
        named = {TRAINING_DATA: self.train}
        named |= {f"the validation set {name}": summary for name, summary in self.validation.items()}
        found = {name: summary.checksum for name, summary in named.items()}
        return found | {f"the columns of {name}": summary.columns_checksum for name, summary in named.items()}


class Datasets:
    """The training and validation sets, none of them empty."""

    def __init__(self, spec: Spec, encoder: Encoder, renderer: Renderer, folder: Path) -> None:
        self._folder = folder
        self._warnings: list[str] = []

        def load(name: str, source: Source) -> Dataset:
            dataset = load_dataset(source, spec.data, encoder, renderer, folder)
            notes = [f"{name}: {count} {what}." for what, count in dataset.summary.notes.items()]
            if not len(dataset):
                raise InputError(" ".join([f"{name} has no usable rows.", *notes]))
            log.info("%s: %d rows", name, len(dataset))
            self._warnings += notes
            return dataset

        self.train = load("data.train", spec.data.train)
        self.validation = {
            source.name: load(f"validation set {source.name}", source) for source in spec.data.validation
        }
        self._warnings += filter(None, map(self._leak_warning, self.validation))

    async def summary(self) -> DataSummary:
        validation = {name: dataset.summary for name, dataset in self.validation.items()}
        return DataSummary(self.train.summary, validation, self._warnings)

    async def remove_other_files(self) -> None:
        """What earlier attempts cached, and this one does not use."""
        used = {dataset.path.stem for dataset in (self.train, *self.validation.values())}
        for path in self._folder.glob(CACHED_FILES):
            if path.stem not in used:
                path.unlink(missing_ok=True)

    def _leak_warning(self, name: str) -> str | None:
        dataset = self.validation[name]
        is_leaked = pyarrow.compute.is_in(dataset.table["tokens_hash"], self.train.table["tokens_hash"])
        if not (leaked := pyarrow.compute.sum(is_leaked).as_py()):
            return None
        return (
            f"validation set {name}: {leaked} of {len(dataset)} rows also occur in the training set,"
            " so its metrics will overstate what was learned."
        )

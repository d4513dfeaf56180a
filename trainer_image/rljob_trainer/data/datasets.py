"""Reads, tokenizes and checks all of a job's data before any model loads."""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow.compute

from rljob_api import InputError, Spec
from rljob_api.inputs import Data, Split
from rljob_trainer.base.types import Prompt
from rljob_trainer.data.cache import CACHED_FILES, Dataset, SetSummary, load_dataset
from rljob_trainer.data.columns import matching
from rljob_trainer.data.dataset_spec import DatasetSpec
from rljob_trainer.data.encoders import Encoder
from rljob_trainer.data.order import position_in_mixture, row_for
from rljob_trainer.text.renderer import Renderer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataSummary:
    """Holds the facts about a job's data that the ranks need, without the rows themselves."""

    sets: list[tuple[DatasetSpec, SetSummary]]
    warnings: list[str]  # The warnings tell of rows that were skipped, cut, leaked or copied, for example.
    # `distinct` maps the title of each held-out set to its number of distinct rows.
    distinct: dict[str, int] = field(default_factory=dict)

    @property
    def has_images(self) -> bool:
        return any(summary.images for _, summary in self.sets)

    @property
    def image_patches(self) -> int:
        """Returns how many patches the vision tower computes for the data's largest image."""
        return max((summary.most_patches for _, summary in self.sets), default=0)

    def rows(self, split: Split) -> dict[str, int]:
        return {set_spec.name: summary.rows for set_spec, summary in self.sets if set_spec.split == split}

    def distinct_rows(self, split: Split) -> dict[str, int]:
        """Returns each held-out set's number of rows, counting copies and the pairs of one source row once.

        A validation may count fewer, since it also joins the rows whose environment writes the same first prompt.
        """
        return {set_spec.name: self.distinct[set_spec.title] for set_spec, _ in self.sets if set_spec.split == split}

    def longest(self, spec: Spec, model_length: int) -> int:
        """Returns the most tokens that a sequence can have, including the tokens that may be sampled after a prompt."""
        lengths = (
            spec.episode_tokens(model_length, environment)
            if (environment := spec.environment_for(set_spec.name))
            else summary.longest + (spec.validation_new_tokens if set_spec.is_held_out else spec.step_shape.new_tokens)
            for set_spec, summary in self.sets
        )
        return min(max(lengths), model_length)

    def checksums(self, split: Split) -> dict[str, int]:
        own = (checksums_of(set_spec, summary) for set_spec, summary in self.sets if set_spec.split == split)
        return {what: checksum for checksums in own for what, checksum in checksums.items()}


def checksums_of(set_spec: DatasetSpec, summary: SetSummary) -> dict[str, int]:
    """Returns a set's checksums, each under a phrase that says what it covers."""
    return {set_spec.described: summary.checksum, f"the columns of {set_spec.described}": summary.columns_checksum}


def unused_columns(summary: SetSummary, asked_for: Collection[str]) -> list[str]:
    """Returns the columns that neither the model nor a reward is known to read.

    `asked_for` holds the column names that the rewards ask for.
    """
    named = matching(tuple(summary.unread), tuple(name.partition(".")[0] for name in asked_for))
    return [column for column in summary.unread if column not in named]


class Datasets:
    """Holds a job's training, validation and test sets. An empty set raises an InputError."""

    def __init__(
        self, data: Data, seed: int, sets: Sequence[tuple[DatasetSpec, Encoder]], renderer: Renderer, folder: Path
    ) -> None:
        self._data = data
        self._seed = seed
        self._folder = folder
        self._loaded = [(set_spec, _load(set_spec, encoder, renderer, folder)) for set_spec, encoder in sets]
        self.by_title = {set_spec.title: dataset for set_spec, dataset in self._loaded}
        self.training = list(self.of("train").values())
        self._no_values = dict.fromkeys(name for _, dataset in self._loaded for name in dataset.summary.columns)

    def of(self, split: Split) -> dict[str, Dataset]:
        return {set_spec.name: dataset for set_spec, dataset in self._loaded if set_spec.split == split}

    def training_row(self, prompt_index: int, skipped: int = 0) -> tuple[Dataset, int]:
        """Returns the set and the row at a position in the endless stream of training prompts.

        With `skipped`, the row is the one that comes so many turns later in the same set.
        """
        data = self._data
        seed: int | str = self._seed
        dataset = self.training[0]
        if data.mixture:
            which, prompt_index = position_in_mixture(prompt_index, tuple(source.weight for source in data.mixture))
            dataset = self.training[which]
            seed = f"{seed}/{dataset.name}"
        return dataset, row_for(prompt_index + skipped, len(dataset), seed, data.shuffle)

    def prompts_until_all_are_seen(self, at_most: int) -> int:
        """Returns how many prompts it takes to see every training row once, up to `at_most`."""
        unseen = {dataset: len(dataset) for dataset in self.training}
        for prompt_index in range(at_most):
            if max(unseen.values()) <= 0:
                return prompt_index
            unseen[self.training_row(prompt_index)[0]] -= 1
        return at_most

    def prompt(self, dataset: Dataset, row: int) -> Prompt:
        """Returns a row as a prompt. A column that only other rows have, in any set, is given the value None."""
        prompt = dataset.prompt(row)
        return replace(prompt, row=replace(prompt.row, columns=self._no_values | prompt.row.columns))

    def summary(self) -> DataSummary:
        warnings = [dataset.warning for _, dataset in self._loaded if dataset.warning]
        warnings += (note for set_spec, dataset in self._loaded for note in _notes(set_spec, dataset))
        warnings += filter(None, (self._leak_warning(set_spec, dataset) for set_spec, dataset in self._loaded))
        held_out = {set_spec.title: dataset for set_spec, dataset in self._loaded if set_spec.is_held_out}
        distinct = {title: dataset.distinct_rows for title, dataset in held_out.items()}
        warnings += (
            f"{title}: {copies} of {len(dataset)} rows are copies of others. Equal rows count once, so its metrics are"
            f" over {distinct[title]} rows."
            for title, dataset in held_out.items()
            if (copies := dataset.copies)
        )
        return DataSummary([(set_spec, dataset.summary) for set_spec, dataset in self._loaded], warnings, distinct)

    def remove_other_files(self) -> None:
        """Deletes the files that earlier attempts cached and that this attempt does not use."""
        used = {dataset.path.stem for _, dataset in self._loaded}
        for path in self._folder.glob(CACHED_FILES):
            if path.stem not in used:
                path.unlink(missing_ok=True)

    def _leak_warning(self, set_spec: DatasetSpec, dataset: Dataset) -> str | None:
        if not self.training or not set_spec.is_held_out:
            return None
        trained = pyarrow.chunked_array([chunk for each in self.training for chunk in each.table["tokens_hash"].chunks])
        if not (leaked := pyarrow.compute.sum(pyarrow.compute.is_in(dataset.table["tokens_hash"], trained)).as_py()):
            return None
        return (
            f"{set_spec.title}: {leaked} of {len(dataset)} rows also occur in the training set,"
            " so its metrics will overstate what was learned."
        )


def _load(set_spec: DatasetSpec, encoder: Encoder, renderer: Renderer, folder: Path) -> Dataset:
    dataset = load_dataset(set_spec, encoder, renderer, folder)
    if not len(dataset):
        raise InputError(" ".join([f"{set_spec.title} has no usable rows.", *_notes(set_spec, dataset)]))
    for role in ("system", "tools"):
        name = getattr(set_spec.source.columns, role)
        if name and not matching(tuple(dataset.summary.columns), (name, name.partition(".")[0])):
            raise InputError(
                f'{set_spec.title}: columns.{role} names "{name}", which no row has.'
                f" The columns are: {', '.join(dataset.summary.columns):.300}."
            )
    log.info("%s: %d rows", set_spec.title, len(dataset))
    return dataset


def _notes(set_spec: DatasetSpec, dataset: Dataset) -> Iterator[str]:
    for what, count in dataset.summary.notes.items():
        where = dataset.summary.places.get(what)
        yield f"{set_spec.title}: {count} {what}." + (f" The first is at {where}." if where else "")

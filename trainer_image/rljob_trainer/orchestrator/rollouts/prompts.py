"""Chooses the training row for each prompt index.

An index alone fixes the training set, so a mixture keeps its weights. Each set's rows come up in the order of its
epochs, and adaptive selection passes over some of those that have taught little.
"""

import random
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass, field

from rljob_api import Grpo
from rljob_api.base import Json
from rljob_trainer.base.types import Group
from rljob_trainer.data.cache import Dataset
from rljob_trainer.data.datasets import Datasets
from rljob_trainer.orchestrator.rollouts.history import RowHistory
from rljob_trainer.orchestrator.rollouts.screening import ScreeningGain, screen_size


@dataclass(frozen=True)
class PromptState:
    """Holds the state of the prompt selection that a checkpoint stores. Each set is known by its name."""

    skipped: Mapping[str, int] = field(default_factory=dict)  # Each set has passed over this many turns of its rows.
    # `rows` maps each prompt index that has been started, and is neither trained on nor dropped, to its row.
    rows: Mapping[int, int] = field(default_factory=dict)
    gains: Mapping[str, ScreeningGain] = field(default_factory=dict)
    histories: Mapping[str, RowHistory] = field(default_factory=dict)

    def to_json(self) -> Json:
        return {
            "skipped": dict(self.skipped),
            "rows": list(self.rows.items()),
            "gains": {name: astuple(gain) for name, gain in self.gains.items()},
            "histories": {name: history.to_json() for name, history in self.histories.items()},
        }

    @classmethod
    def from_json(cls, data: Json) -> "PromptState":
        gains = {name: ScreeningGain(*sums) for name, sums in data["gains"].items()}
        histories = {name: RowHistory.from_json(stored) for name, stored in data["histories"].items()}
        return cls(data["skipped"], dict(data["rows"]), gains, histories)


class PromptSelector:
    """Chooses rows by what it has learned. It learns only between two steps, so no choice depends on timing."""

    def __init__(self, config: Grpo, data: Datasets, seed: int, state: PromptState) -> None:
        self._group_size = config.generations_per_prompt
        self._data = data
        self._seed = seed
        self._skipped = dict(state.skipped)
        self._rows = dict(state.rows)
        self._gains = dict(state.gains)
        self._histories: dict[str, RowHistory] = {}
        # With a teacher, every group has something to teach.
        if config.prompt_selection == "adaptive" and not config.teacher:
            self._histories = {each.name: _history_of(each, state) for each in data.training}

    def resume(self, pending: Iterable[int]) -> None:
        """Keeps only the rows of the `pending` prompt indices.

        An index for which the checkpoint lists no row gets the row that uniform selection gives it.
        """
        self._rows = {index: self._rows.get(index, self._data.training_row(index)[1]) for index in pending}

    def row_for(self, prompt_index: int, step: int) -> tuple[Dataset, int]:
        """Returns the set and the row of a prompt index. The first call for an index chooses its row."""
        dataset, _ = self._data.training_row(prompt_index)
        name = dataset.name
        history = self._histories.get(name)
        draw = random.Random(f"{self._seed}/selection/{prompt_index}")
        while prompt_index not in self._rows:
            _, row = self._data.training_row(prompt_index, self._skipped.get(name, 0))
            if not history or draw.random() < history.chance(row, step):
                self._rows[prompt_index] = row
            else:
                self._skipped[name] = self._skipped.get(name, 0) + 1
        return dataset, self._rows[prompt_index]

    def screen_size(self, dataset: Dataset, row: int) -> int:
        """Returns how many rollouts should screen a row before its group is sampled, or 0 for no screening."""
        history = self._histories.get(dataset.name)
        gain = self._gains.get(dataset.name, ScreeningGain())
        return screen_size(self._group_size) if history and history.is_new(row) and gain.pays(self._group_size) else 0

    def learn(self, groups: Iterable[Group], step: int) -> None:
        """Learns from the groups that a step has trained on or dropped. Their indices must not be used again."""
        size = screen_size(self._group_size)
        for group in sorted(groups, key=lambda group: group.prompt_index):
            dataset, row = self.row_for(group.prompt_index, step)
            del self._rows[group.prompt_index]
            history = self._histories.get(dataset.name)
            if not history or group.error or len(group.rewards) < 2:
                continue
            rewards = [*group.screen, *group.rewards]
            if history.is_new(row) and (group.is_screened_out or len(rewards) >= size + 2):
                gain = self._gains.get(dataset.name, ScreeningGain())
                self._gains[dataset.name] = gain.after(rewards[:size], rewards[size:])
            history.add(row, step, rewards)

    def state(self) -> PromptState:
        """Returns the state for a checkpoint. It shares the histories, and so holds only until the next `learn`."""
        return PromptState(dict(self._skipped), dict(self._rows), dict(self._gains), self._histories)


def _history_of(dataset: Dataset, state: PromptState) -> RowHistory:
    """Returns a set's stored history, unless a newer release reads another number of rows from the same files."""
    stored = state.histories.get(dataset.name)
    return stored if stored and len(stored.records) == len(dataset) else RowHistory.of_new_rows(len(dataset))

"""Encodes records as token ids: as prompts, or as the two sides of a pair for a reward model."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Protocol

from rljob_api import InputError, Spec
from rljob_api.inputs import Data
from rljob_trainer.base.images import cut
from rljob_trainer.base.types import Row
from rljob_trainer.data.code_tests import tests_of
from rljob_trainer.data.columns import Record
from rljob_trainer.data.dataset_spec import DatasetSpec
from rljob_trainer.data.harbor import TASK_COLUMN, check_task_names
from rljob_trainer.data.rows import listed_in, to_preferences, to_row
from rljob_trainer.data.writer import Writer

_LISTED_ANSWER = 'answers spell a list, and are graded as one text. If each entry is right, name the column "answers"'


@dataclass(frozen=True)
class Encoded:
    """Holds one row of a tokenized data set."""

    sequences: list[list[int]]  # If the `row` field is set, the last token sequence is that row's prompt.
    row: Row | None = None  # Environments and rewards are given `row`.
    # If `columns_matter` is true, the user's code reads the row's columns, so a resumed run must find them unchanged.
    columns_matter: bool = False
    # If `columns_set_task` is true, an environment reads the columns, so rows with equal prompts may be different
    # tasks.
    columns_set_task: bool = False
    # `spans` holds the spans of the loss mask for each masked sequence. The masked sequences come first.
    spans: list[list[list[int]]] = field(default_factory=list)
    source: str | None = None  # `source` is the file and line that a pair came from. One record may make several pairs.


class Encoder(Protocol):
    """Turns records into rows of a tokenized set.

    An encoder holds only settings, because it is sent to other processes and its repr is part of the cache's key.
    """

    def encode(self, records: list[Record], writer: Writer) -> Iterator[Encoded]:
        """Yields the encoded rows, and counts the rows that are skipped or cut in the writer's notes."""


def skipped_for_length(units: str, data: Data) -> str:
    return f"{units} were skipped, being over data.maxPromptTokens ({data.max_prompt_tokens})"


def cut_at(units: str, limit: int) -> str:
    return f"{units} were cut at {limit} tokens"


@dataclass(frozen=True)
class PromptEncoder:
    """Encodes records as prompts to sample from. A prompt that is too long is skipped or refused, and never cut."""

    data: Data
    max_new_tokens: int
    limited_by: str  # `limited_by` names the manifest's field that `max_new_tokens` comes from.
    needs_answer: bool
    columns_matter: bool
    test_columns: tuple[str, ...] = ()  # Each row must have readable tests in these columns.

    @classmethod
    def of(cls, spec: Spec, set_spec: DatasetSpec, new_tokens: int) -> "PromptEncoder":
        """Returns the encoder for one set. `new_tokens` is the algorithm's own maxNewTokens."""
        terms = spec.terms_for(set_spec.name).values()
        own_limit = set_spec.is_held_out and spec.validation.max_new_tokens
        return cls(
            set_spec.data,
            max_new_tokens=own_limit or new_tokens,
            limited_by=f"{'validation' if own_limit else spec.algorithm.field}.maxNewTokens",
            needs_answer=any(term.needs_answer for term in terms),
            columns_matter=any(term.is_users_own or term.code for term in terms),
            test_columns=tuple(term.code.tests for term in terms if term.code),
        )

    def encode(self, records: list[Record], writer: Writer) -> Iterator[Encoded]:
        rows = [to_row(record, self.data, needs_answer=self.needs_answer) for record in records]
        check_tests(records, self.test_columns)
        return self.encode_rows(rows, writer)

    def encode_rows(self, rows: list[Row], writer: Writer) -> Iterator[Encoded]:
        limit = self.data.max_prompt_tokens
        renderer = writer.renderer
        room = renderer.max_length - self.max_new_tokens
        if room < (limit or 1):
            raise InputError(
                f"data.maxPromptTokens ({limit or 'unset'}) and {self.limited_by} ({self.max_new_tokens}) do not fit in"
                f" the {renderer.max_length} tokens of {renderer.model.name}. Lower them."
            )
        why = f"so with {self.limited_by} ({self.max_new_tokens}) it exceeds the model's {renderer.max_length}"
        for row, ids in _prompts(rows, writer, self.data, room, why):
            yield Encoded([ids], row, self.columns_matter)


@dataclass(frozen=True)
class EpisodeEncoder:
    """Encodes records for an environment, which may add to their prompts or write its own prompts."""

    data: Data
    max_tokens: int  # A whole episode may have up to `max_tokens` tokens.
    needs_answer: bool
    test_columns: tuple[str, ...] = ()
    tasks: tuple[str, ...] | None = None  # In a Harbor environment, each row must name one of these tasks.

    def encode(self, records: list[Record], writer: Writer) -> Iterator[Encoded]:
        check_tests(records, self.test_columns)
        if self.tasks:
            check_task_names(records, set(self.tasks))
        rows = [to_row(record, self.data, needs_answer=self.needs_answer, needs_prompt=False) for record in records]
        if self.tasks:
            rows = [replace(row, where=f"Harbor task {row.columns[TASK_COLUMN]}") for row in rows]
        room = min(self.max_tokens, writer.renderer.max_length) - 1
        why = "so it leaves no room for a reply within environment.maxTokens or the model's length"
        for row, ids in _prompts(rows, writer, self.data, room, why):
            yield Encoded([ids], row, columns_matter=True, columns_set_task=True)


def check_tests(records: list[Record], columns: tuple[str, ...]) -> None:
    for record, column in product(records, columns):
        tests_of(record, column)


def _prompts(rows: list[Row], writer: Writer, data: Data, room: int, why: str) -> Iterator[tuple[Row, list[int]]]:
    """Yields each row with the ids of its prompt.

    A prompt over maxPromptTokens is skipped. A prompt over `room` tokens is an error, whose message includes `why`.
    """
    limit = data.max_prompt_tokens
    texts = [writer.text(row.prompt, row.tools, row.where, for_reply=True) for row in rows]
    for row, ids in zip(rows, writer.renderer.encode_up_to(texts, limit or room), strict=True):
        if isinstance(row.answer, str) and listed_in(row.answer):
            writer.notes.add(_LISTED_ANSWER, row.where)
        if limit and len(ids) > limit:
            writer.notes.skip(skipped_for_length("prompts", data))
        elif len(ids) > room:
            raise InputError(
                f"{row.where}: the prompt has over {room} tokens, {why}. Set data.maxPromptTokens to skip such rows."
            )
        else:
            yield row, ids


@dataclass(frozen=True)
class PairEncoder:
    """Encodes each preference pair as two sequences: the chosen conversation, and then the rejected conversation."""

    data: Data
    max_tokens: int

    def encode(self, records: list[Record], writer: Writer) -> Iterator[Encoded]:
        renderer, notes = writer.renderer, writer.notes
        limit = min(self.max_tokens, renderer.max_length)
        prompt_limit = self.data.max_prompt_tokens
        pairs = [pair for record in records for pair in to_preferences(record, self.data)]
        if not pairs:  # Records make no pairs if all of their ranked completions are tied.
            return

        texts = [
            writer.text(pair.prompt + side, pair.tools, pair.where, for_reply=False)
            for pair in pairs
            for side in (pair.chosen, pair.rejected)
        ]
        sides = renderer.encode_up_to(texts, limit)
        prompts: list[list[int]] = [[]] * len(pairs)
        if prompt_limit:
            asked = [renderer.render(pair.prompt, pair.where, tools=pair.tools) for pair in pairs]
            prompts = renderer.encode_up_to(asked, prompt_limit)
        for pair, prompt, chosen, rejected in zip(pairs, prompts, sides[0::2], sides[1::2], strict=True):
            if prompt_limit and len(prompt) > prompt_limit:
                notes.skip(skipped_for_length("pairs", self.data))
            elif cut(chosen, limit) == cut(rejected, limit):
                notes.skip(f"pairs were skipped, their sides being equal within {limit} tokens")
            else:
                if max(len(chosen), len(rejected)) > limit:
                    notes.count(cut_at("pairs", limit))
                yield Encoded([cut(chosen, limit), cut(rejected, limit)], source=pair.where)

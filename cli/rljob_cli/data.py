"""`rljob data` prints a data file's rows as the trainer reads them."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from itertools import chain
from typing import Any

from rljob_api import InputError
from rljob_api.base import map_texts
from rljob_api.inputs import Columns, Source
from rljob_trainer.base.images import readable
from rljob_trainer.base.types import Messages
from rljob_trainer.data.columns import Record, wanted_names
from rljob_trainer.data.conversations import to_conversation
from rljob_trainer.data.images import ImageCopier
from rljob_trainer.data.rows import holds_preferences, read_with_columns, to_preferences, to_row


def source_of(file: str, settings: list[str]) -> Source:
    columns = {role: name for role, _, name in (setting.partition("=") for setting in settings)}
    for role, name in columns.items():
        if role not in Columns.model_fields or not name:
            raise InputError(
                f"--column {role}: write ROLE=NAME, where ROLE is one of {', '.join(Columns.model_fields)}."
            )
    if not file:
        raise InputError("FILE is empty.")
    return Source(uri=file, columns=Columns(**columns))


def records_of(source: Source) -> Iterator[Record]:
    return ImageCopier(None, wanted_names(source.columns, None)).copy_all(read_with_columns(source))


def rows_of(source: Source) -> Iterator[dict[str, Any]]:
    records = records_of(source)
    first = next(records)
    if holds_preferences(first):
        for pair in (pair for record in chain([first], records) for pair in to_preferences(record, None)):
            yield {"prompt": pair.prompt, "chosen": _reply(pair.chosen), "rejected": _reply(pair.rejected)}
    else:
        has_answers = False
        for record in chain([first], records):
            has_answers = has_answers or record.find("answer") is not None
            row = to_row(record, None, needs_answer=has_answers)
            yield {"prompt": row.prompt, "answer": row.answer}


def conversations_of(source: Source) -> Iterator[dict[str, Any]]:
    for conversation in (to_conversation(record, None) for record in records_of(source)):
        yield {"messages": conversation.messages, "trained": conversation.trained}


def data(arguments: Namespace) -> None:
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    for row in (conversations_of if arguments.sft else rows_of)(source_of(arguments.file, arguments.column)):
        print(json.dumps(map_texts(readable, row), ensure_ascii=False, default=str))


def _reply(messages: Messages) -> str | Messages:
    return messages[0]["content"] if len(messages) == 1 and messages[0]["role"] == "assistant" else messages

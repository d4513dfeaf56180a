"""Reads a record as a conversation for SFT.

The record holds messages, ShareGPT, Alpaca, or a prompt and a completion.
"""

from dataclasses import dataclass

from rljob_api.base import Json
from rljob_api.inputs import Data
from rljob_trainer.base.types import Messages, Row
from rljob_trainer.data.columns import Record, matching
from rljob_trainer.data.messages import messages_in, tools_of, trained_turns
from rljob_trainer.data.rows import answer_of, completed, gold_of, prompt_of, reply_of

WHOLE_COLUMNS = ("messages", "conversations", "conversation")
KTO_COLUMNS = ("label", "kto_tag")  # A KTO column is true for a good reply, and false for a bad reply.


@dataclass(frozen=True)
class Conversation:
    """Holds one row of SFT data as messages."""

    messages: Messages
    trained: list[int]  # `trained` lists the indices of the turns that the model learns. The list may be empty.
    tools: list[Json] | None
    conversational: bool  # `conversational` is true if the file held messages rather than text.
    kto_column: str | None = None  # `kto_column` names the column that says whether the reply is good.
    is_good: bool = True

    def as_row(self, record: Record, *, needs_answer: bool) -> Row:
        """Returns a row whose prompt is the conversation before its last learned turn.

        If the record has no answer column, the text of that turn is the answer.
        """
        last = self.trained[-1]
        gold = gold_of(record)
        if gold is None or (self.kto_column and record.find("answer") == self.kto_column):
            gold = answer = self.messages[last]["content"].strip()
        else:
            answer = answer_of(record) if needs_answer else None
        prompt = self.messages[:last]
        return Row(
            record.where, prompt, answer if needs_answer else None, self.conversational, record.values, gold, self.tools
        )


def to_conversation(record: Record, data: Data | None) -> Conversation:
    record.assume("system", "tools")
    given, conversational = _given(record, data)
    reply, is_answer = _completion(record, given)
    messages = completed(given + reply, record, data)
    trained = trained_turns(messages, len(messages) - len(reply) if reply else 0, record)
    kto_column = None if is_answer else _kto_column(record)
    is_good = not kto_column or str(record.take(kto_column)).casefold() in ("true", "1")
    return Conversation(messages, trained if is_good else [], tools_of(record), conversational, kto_column, is_good)


def _given(record: Record, data: Data | None) -> tuple[Messages, bool]:
    """Returns the record's messages without the completion column, and whether the file held messages."""
    template = data.prompt_template if data else None
    whole = (
        record.require("prompt")
        if record.names("prompt")
        else next(filter(None, map(record.named, WHOLE_COLUMNS)), None)
    )
    if whole and (messages := messages_in(record, whole, is_expected=whole.casefold() in WHOLE_COLUMNS)):
        if template and messages[-1]["role"] != "user":
            raise record.error("data.promptTemplate makes a prompt, and this row is a whole conversation. Remove it.")
        if not template:
            return messages, True
    return prompt_of(record, data)


def _completion(record: Record, given: Messages) -> tuple[Messages, bool]:
    """Returns the reply to learn, and whether that reply is the text of a KTO column.

    The reply is an empty list if the `given` messages already contain it.
    """
    is_whole = given[-1]["role"] != "user" or any(message["role"] == "assistant" for message in given)
    column = record.find("completion") if record.names("completion") or given[-1]["role"] != "assistant" else None
    if column:
        return reply_of(record, column), False
    if given[-1]["role"] == "user" and (column := record.find("answer")):
        answer = answer_of(record)
        reply = [{"role": "assistant", "content": answer if isinstance(answer, str) else answer[0]}]
        return reply, column.casefold() in KTO_COLUMNS
    return [] if is_whole else reply_of(record, record.require("completion")), False


def _kto_column(record: Record) -> str | None:
    """Returns the column that marks the reply as good or bad, unless `columns` names that column as the answer."""
    found = (column for column in matching(tuple(record.values), KTO_COLUMNS) if column != record.given("answer"))
    return next((column for column in found if str(record[column]).casefold() in _kto_marks(column)), None)


def _kto_marks(column: str) -> tuple[str, ...]:
    """Returns the values that mark a reply as good or bad. A `label` of 0 or 1 may be a class, so it is no mark."""
    return ("true", "false") if column.casefold() == "label" else ("true", "false", "1", "0")

"""Encodes records as token ids with a loss mask on the assistant's turns: conversations for SFT, and pairs for DPO."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rljob_api.base import Json
from rljob_api.inputs import Data
from rljob_trainer.base.types import BETWEEN_SIDES, MaskedSequence, Messages
from rljob_trainer.data.columns import Record
from rljob_trainer.data.conversations import to_conversation
from rljob_trainer.data.encoders import Encoded, PromptEncoder, check_tests, cut_at, skipped_for_length
from rljob_trainer.data.messages import trained_turns
from rljob_trainer.data.rows import to_preferences
from rljob_trainer.data.writer import Writer
from rljob_trainer.text.masks import MaskedTurns, encode_turns

_LABEL_OF_ZERO = 'rows are learned although their "label" is 0. If that marks a bad reply, write false and true'


class _TurnsToLearn(NamedTuple):
    """Holds a conversation, and the indices of the turns that the model learns."""

    messages: Messages
    trained: Sequence[int]
    tools: list[Json] | None
    where: str


@dataclass(frozen=True)
class ConversationEncoder:
    """Encodes each conversation as one sequence, or as several if the chat template rewrites earlier turns."""

    data: Data
    max_tokens: int
    prompts: PromptEncoder | None  # The prompt encoder is set if answers are also generated for the set's rows.

    def encode(self, records: list[Record], writer: Writer) -> Iterator[Encoded]:
        notes = writer.notes
        limit = min(self.max_tokens, writer.renderer.max_length)
        conversations = [to_conversation(record, self.data) for record in records]
        to_learn = [
            _TurnsToLearn(each.messages, each.trained, each.tools, record.where)
            for each, record in zip(conversations, records, strict=True)
        ]
        for record, each, (masked, is_cut) in zip(
            records, conversations, _encode(to_learn, writer, limit), strict=True
        ):
            if not each.is_good:
                notes.skip(
                    f'rows were skipped, since their "{each.kto_column}" is false, which marks a bad reply',
                    record.where,
                )
                continue
            if str(record["label"]) == "0" and not record.names("answer") and each.messages[-1]["content"] != "0":
                notes.add(_LABEL_OF_ZERO, record.where)
            if not masked:
                why = f"having no assistant's token within {limit}" if each.trained else "since they mark no turn"
                notes.skip(f"rows were skipped, {why}")
                continue
            if _has_long_prompt(masked[-1], self.data):
                notes.skip(skipped_for_length("rows", self.data))
                continue
            if is_cut:
                notes.count(cut_at("rows", limit))
            encoded = _as_encoded(masked)
            if not self.prompts:
                yield encoded
                continue
            check_tests([record], self.prompts.test_columns)
            row = each.as_row(record, needs_answer=self.prompts.needs_answer)
            for prompt in self.prompts.encode_rows([row], writer):
                yield replace(prompt, sequences=encoded.sequences + prompt.sequences, spans=encoded.spans)


@dataclass(frozen=True)
class MaskedPairEncoder:
    """Encodes each pair as the sequences of the chosen side, followed by the sequences of the rejected side.

    The loss mask covers the assistant's turns from the first message in which the sides differ.
    """

    data: Data
    max_tokens: int

    def encode(self, records: list[Record], writer: Writer) -> Iterator[Encoded]:
        notes = writer.notes
        limit = min(self.max_tokens, writer.renderer.max_length)
        pairs = [(record, pair) for record in records for pair in to_preferences(record, self.data)]
        to_learn = [
            _TurnsToLearn(messages, trained_turns(messages, len(pair.prompt), record), pair.tools, pair.where)
            for record, pair in pairs
            for messages in (pair.prompt + pair.chosen, pair.prompt + pair.rejected)
        ]
        sides = _encode(to_learn, writer, limit)
        for (record, _), (chosen, chosen_is_cut), (rejected, rejected_is_cut) in zip(
            pairs, sides[0::2], sides[1::2], strict=True
        ):
            if not chosen or not rejected or [each.ids for each in chosen] == [each.ids for each in rejected]:
                notes.skip(f"pairs were skipped, their sides being equal or without a reply within {limit} tokens")
            elif _has_long_prompt(chosen[-1], self.data):
                notes.skip(skipped_for_length("pairs", self.data))
            else:
                if chosen_is_cut or rejected_is_cut:
                    notes.count(cut_at("pairs", limit))
                between = [BETWEEN_SIDES] if chosen[1:] or rejected[1:] else []
                yield replace(_as_encoded(chosen + between + rejected), source=record.where)


def _encode(to_learn: list[_TurnsToLearn], writer: Writer, limit: int) -> list[MaskedTurns]:
    written = [writer.turns(*conversation, limit) for conversation in to_learn]
    return [
        masked if len(turns) == len(conversation.trained) else masked._replace(is_cut=True)
        for conversation, turns, masked in zip(
            to_learn, written, encode_turns(writer.renderer, written, limit), strict=True
        )
    ]


def _has_long_prompt(masked: MaskedSequence, data: Data) -> bool:
    return masked.spans[0][0] > (data.max_prompt_tokens or len(masked.ids))


def _as_encoded(masked: list[MaskedSequence]) -> Encoded:
    return Encoded([each.ids for each in masked], spans=[each.spans for each in masked])

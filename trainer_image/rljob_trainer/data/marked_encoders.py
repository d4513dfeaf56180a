"""From records to token ids of which the assistant's are marked: conversations for SFT, and pairs for DPO."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from rljob_api import InputError
from rljob_api.inputs import Data
from rljob_trainer.data.columns import Cells
from rljob_trainer.data.conversations import to_conversation
from rljob_trainer.data.encoders import Encoded, PromptEncoder, cut_at, skipped_for_length
from rljob_trainer.data.rows import to_preferences
from rljob_trainer.rendering.masks import MarkedTexts, encode_marked, mark_turns
from rljob_trainer.rendering.renderer import Renderer
from rljob_trainer.types import Marked, Messages, Preference

_LOSES_TEXT = "rows have a turn whose start the chat template leaves out. If that is thinking, set model.chatTemplate"
_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_ODD_ROLE = f"rows have a turn that is not learned, since its role is none of {', '.join(_USUAL_ROLES)}"


@dataclass(frozen=True)
class ConversationEncoder:
    """A row has one sequence, and more where the template rewrites earlier turns."""

    data: Data
    max_tokens: int
    prompts: PromptEncoder | None  # for a set whose rows are also answered anew

    def encode(self, records: list[Cells], renderer: Renderer, notes: Counter[str]) -> Iterator[Encoded]:
        limit = min(self.max_tokens, renderer.max_length)
        conversations = [to_conversation(cells, self.data) for cells in records]
        texts = [
            mark_turns(renderer, each.messages, each.trained, each.tools, cells.where, limit)
            for each, cells in zip(conversations, records, strict=True)
        ]
        for cells, each, (marked, is_cut) in zip(
            records, conversations, _encode(texts, renderer, limit, notes), strict=True
        ):
            if each.tools and not renderer.takes_tools:
                raise cells.error("the row has tools, which this chat template leaves out. Set model.chatTemplate.")
            if any(message["role"] not in _USUAL_ROLES for message in each.messages):
                notes[_ODD_ROLE] += 1
            if not marked:
                why = f"having no assistant's token within {limit}" if each.trained else "since they mark no turn"
                notes[f"rows were skipped, {why}"] += 1
                continue
            if _has_long_prompt(marked[-1], self.data):
                notes[skipped_for_length("rows", self.data)] += 1
                continue
            if is_cut:
                notes[cut_at("rows", limit)] += 1
            encoded = _as_encoded(marked)
            if not self.prompts:
                yield encoded
                continue
            row = each.as_row(cells, needs_answer=self.prompts.needs_answer)
            for prompt in self.prompts.encode_rows([row], renderer, notes):
                yield replace(prompt, sequences=encoded.sequences + prompt.sequences, spans=encoded.spans)


@dataclass(frozen=True)
class MarkedPairEncoder:
    """The chosen side, and then the rejected one. Each is the sequence in which its last turn is written."""

    data: Data
    max_tokens: int

    def encode(self, records: list[Cells], renderer: Renderer, notes: Counter[str]) -> Iterator[Encoded]:
        limit = min(self.max_tokens, renderer.max_length)
        pairs = [pair for cells in records for pair in to_preferences(cells, self.data)]
        texts = [_side(pair, side, renderer, limit) for pair in pairs for side in (pair.chosen, pair.rejected)]
        sides = _encode(texts, renderer, limit, notes)
        for pair, (chosen, chosen_is_cut), (rejected, rejected_is_cut) in zip(
            pairs, sides[0::2], sides[1::2], strict=True
        ):
            if not chosen or not rejected or chosen[0].ids == rejected[0].ids:
                notes[f"pairs were skipped, their sides being equal or without a reply within {limit} tokens"] += 1
            elif _has_long_prompt(chosen[0], self.data):
                notes[skipped_for_length("pairs", self.data)] += 1
            else:
                if chosen_is_cut or rejected_is_cut:
                    notes[cut_at("pairs", limit)] += 1
                yield replace(_as_encoded([chosen[0], rejected[0]]), source=pair.where)


def _side(pair: Preference, side: Messages, renderer: Renderer, limit: int) -> MarkedTexts:
    turns = [place for place, message in enumerate(side, len(pair.prompt)) if message["role"] == "assistant"]
    if not turns or not turns[0]:
        raise InputError(f"{pair.where}: each side needs an assistant's turn, after a prompt.")
    texts = mark_turns(renderer, pair.prompt + side, turns, None, pair.where, limit)
    return replace(texts, texts=texts.texts[:1])


def _encode(
    conversations: list[MarkedTexts], renderer: Renderer, limit: int, notes: Counter[str]
) -> list[tuple[list[Marked], bool]]:
    """For each, its sequences that have something to learn, and whether it was cut."""
    encoded = iter(encode_marked(renderer, [text for each in conversations for text in each.texts], limit))
    found = []
    for each in conversations:
        own = list(islice(encoded, len(each.texts)))
        found.append(([marked for marked, _ in own if marked.spans], each.is_cut or any(cut for _, cut in own)))
        if each.loses_text:
            notes[_LOSES_TEXT] += 1
    return found


def _has_long_prompt(marked: Marked, data: Data) -> bool:
    return marked.spans[0][0] > (data.max_prompt_tokens or len(marked.ids))


def _as_encoded(marked: list[Marked]) -> Encoded:
    return Encoded([each.ids for each in marked], spans=[each.spans for each in marked])

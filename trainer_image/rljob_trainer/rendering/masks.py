"""Which tokens of a conversation are the assistant's own, for any chat template, with or without markers.

A turn is what the template adds to the prompt for it, up to and with its end token. Where the template writes a turn
otherwise once another follows, as Qwen 3's drops its thinking, the turn is learned from a sequence of its own.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from os.path import commonprefix

from rljob_api import InputError
from rljob_api.base import Json
from rljob_trainer.rendering.renderer import Renderer
from rljob_trainer.types import Marked, Messages

CHARACTERS_A_TOKEN = 32  # at most, on the mean. More of a text than that is not even tokenized


@dataclass(frozen=True)
class MarkedText:
    """A rendered conversation that ends with its last trained turn."""

    text: str
    spans: list[tuple[int, int]] = field(default_factory=list)  # of characters, from the last turn to the first


@dataclass(frozen=True)
class MarkedTexts:
    """One conversation. The first text has its last turn, and any others have turns that it lacks."""

    texts: list[MarkedText]
    is_cut: bool  # later turns are left out, since they cannot be within the limit
    loses_text: bool  # the template leaves out the start of a turn, such as its thinking


def mark_turns(
    renderer: Renderer, messages: Messages, trained: Sequence[int], tools: list[Json] | None, where: str, limit: int
) -> MarkedTexts:
    """`trained` has the places of assistant turns, in order. `limit` is in tokens."""
    turns = []
    loses_text = False
    for place in trained:
        if 2 * place > limit:  # a message has at least two tokens
            break
        prompt = renderer.render(messages[:place], where, for_reply=True, tools=tools)
        if len(prompt) > CHARACTERS_A_TOKEN * limit:
            break
        whole = renderer.render(messages[: place + 1], where, tools=tools)
        start = len(prompt) if whole.startswith(prompt) else len(commonprefix([prompt, whole]))
        turns.append((whole[:start], *_until_its_end(renderer, whole[start:])))
        loses_text |= _squeezed(messages[place]["content"][:40]) not in _squeezed(
            whole[max(start - 20, 0) : start + 400]
        )

    texts: list[MarkedText] = []
    for before, turn, has_end in reversed(turns):
        text = before + turn
        if not texts or not texts[-1].text.startswith(text):
            texts.append(MarkedText(text if has_end else text + (renderer.tokenizer.eos_token or "")))
        end = len(text)
        if not has_end:  # the next turn's first token may be what ends this one
            end += next((len(each) for each in renderer.turn_ends.values() if texts[-1].text.startswith(each, end)), 0)
        texts[-1].spans.append((len(before), end))
    return MarkedTexts(texts, len(turns) < len(trained), loses_text)


def encode_marked(renderer: Renderer, texts: list[MarkedText], limit: int) -> list[tuple[Marked, bool]]:
    """Each within `limit` tokens, and whether that cut it. A token is trained on if any of it is in a span."""
    if not renderer.tokenizer.is_fast:
        raise InputError(
            f"model {renderer.model.name} needs a tokenizer.json, which says where each token is in a text."
        )
    if not texts:
        return []
    prefixes = [each.text[: CHARACTERS_A_TOKEN * limit] for each in texts]
    encoded = renderer.tokenizer(prefixes, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    found = []
    for each, prefix, ids, offsets in zip(texts, prefixes, encoded.input_ids, encoded.offset_mapping, strict=True):
        starts = [start for start, _ in offsets[:limit]]
        ends = [end for _, end in offsets[:limit]]
        spans = [(max(bisect_right(ends, start), 1), bisect_left(starts, end)) for start, end in reversed(each.spans)]
        marked = Marked(ids[:limit], [[first, last] for first, last in spans if first < last])
        found.append((marked, len(ids) > limit or len(prefix) < len(each.text)))
    return found


def _until_its_end(renderer: Renderer, turn: str) -> tuple[str, bool]:
    """Without what follows its end token, and whether it has one."""
    pieces = renderer.split_at_turn_ends(turn)
    ends = []
    while len(pieces) > 1 and pieces[-1].strip() in renderer.turn_ends.values():
        ends.append(pieces.pop().strip())
    return ("".join([*pieces, ends[-1]]), True) if ends else (turn.rstrip(), False)


def _squeezed(text: str) -> str:
    return "".join(text.split())

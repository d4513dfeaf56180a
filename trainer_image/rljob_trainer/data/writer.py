"""Renders a row's messages as text for every algorithm, and checks that the chat template has left nothing out."""

import re
from collections.abc import Callable, Sequence
from functools import partial

from rljob_api import InputError
from rljob_api.base import Json
from rljob_trainer.base.images import PLACEHOLDER
from rljob_trainer.base.types import Messages
from rljob_trainer.data.messages import KNOWN_KEYS, ROLES
from rljob_trainer.data.notes import Notes
from rljob_trainer.text.omissions import TOOLS_INDEX, Kind, Part, missing, shape_of, stand_in_for
from rljob_trainer.text.renderer import Renderer
from rljob_trainer.text.thinking import END_THINK, THINK
from rljob_trainer.text.turns import WrittenTurn, write_turn

# No text averages more characters for each token, so a longer prompt is known to be too long without being tokenized.
MAX_CHARACTERS_PER_TOKEN = 32
Tools = list[Json] | None
Shown = Callable[[int], str]  # A Shown function maps a message's index to the text that must contain the message.

_TEMPLATED_TWICE = (
    "prompts already hold a chat template's markers, and so are templated twice. The markers are read as plain text."
    " Remove them, or set model.chatTemplate to one that adds nothing: {{ messages[-1].content }}"
)
_NO_IMAGE = (
    f"rows have {PLACEHOLDER} with no image for it, so it is read as plain text. Set columns.images, and keep"
    f" {PLACEHOLDER} out of the system prompt"
)
_LEFT_OUT = "the chat template leaves out. Set model.chatTemplate to one that shows it all"
_STRAY_TAG = re.compile(rf"(?!\s*{THINK})(?s:.*)[^\n]{END_THINK}")
_READ_AS_THINKING = f"rows have a reply with {END_THINK} inside a line, and all before it is read as thinking"
_ODD_ROLE = f"rows have a turn that is not learned, since its role is none of {', '.join(ROLES)}"


class Writer:
    """Renders rows with the chat template, and notes each part that the template leaves out.

    A missing tool call or answer in a turn that is learned is an error.
    """

    def __init__(self, renderer: Renderer, notes: Notes) -> None:
        self.renderer = renderer
        self.notes = notes
        self._lost_by_shape: dict[object, list[Part]] = {}

    def text(self, messages: Messages, tools: Tools, where: str, *, for_reply: bool) -> str:
        """Renders a prompt, or a whole conversation for a reward model to score."""
        render = partial(self.renderer.render, where=where, for_reply=for_reply)
        text = render(messages, tools=tools)

        def in_stand_in(made_up: Messages, its_tools: Tools) -> Shown:
            written = render(made_up, tools=its_tools)
            return lambda _: written

        plain = self.renderer.literals.unmarked(text)
        self._check(messages, tools, where, for_reply, lambda _: plain, in_stand_in)
        return text

    def turns(
        self, messages: Messages, trained: Sequence[int], tools: Tools, where: str, limit: int
    ) -> list[WrittenTurn]:
        """Renders the assistant's turns at the ascending indices `trained`, except turns far past `limit` tokens."""
        turns: dict[int, WrittenTurn] = {}
        for index in trained:
            if 2 * index > limit:  # A message has at least two tokens, so this turn lies past the token limit.
                break
            turn = write_turn(self.renderer, messages[: index + 1], tools, where)
            if len(turn.prompt) > MAX_CHARACTERS_PER_TOKEN * limit:
                break
            turns[index] = turn
        if not turns:
            return []

        def in_stand_in(made_up: Messages, its_tools: Tools) -> Shown:
            return self._shown_in({at: write_turn(self.renderer, made_up[: at + 1], its_tools, where) for at in turns})

        used = messages[: max(turns) + 1]
        for part in self._check(used, tools, where, tuple(turns), self._shown_in(turns), in_stand_in):
            is_vital = part.kind is Kind.CALL or (
                part.kind is Kind.TEXT and "tool_calls" not in used[part.message_index]
            )
            if part.message_index in turns and is_vital:
                raise InputError(
                    f"{where}, message {part.message_index + 1}: the chat template of {self.renderer.model.name}"
                    f" leaves out {part.kind} of this turn, so the model would learn to leave it out too. Change the"
                    " row, or set model.chatTemplate."
                )
        if any(message["role"] not in ROLES for message in messages):
            self.notes.add(_ODD_ROLE, where)
        return list(turns.values())

    def _shown_in(self, turns: dict[int, WrittenTurn]) -> Shown:
        """Returns a function that gives the text in which each message must appear.

        A learned message must be in its own reply. Any other message must be in the prompt of the next learned turn.
        """
        unmarked = self.renderer.literals.unmarked

        def shown(index: int) -> str:
            return unmarked(
                turns[index].reply if index in turns else next(turns[at] for at in turns if at > index).prompt
            )

        return shown

    def _check(
        self,
        messages: Messages,
        tools: Tools,
        where: str,
        purpose: object,
        shown: Shown,
        in_stand_in: Callable[[Messages, Tools], Shown],
    ) -> list[Part]:
        """Notes every part that the template leaves out, and returns the parts that all rows of this shape lose."""
        read = list(map(self.renderer.as_read, messages))
        key = purpose, shape_of(read, tools)
        if key not in self._lost_by_shape:
            stand_in = stand_in_for(read, tools)
            try:
                self._lost_by_shape[key] = missing(*stand_in, in_stand_in(*stand_in))
            except InputError:  # The template accepted the real messages, but refuses the made-up ones.
                self._lost_by_shape[key] = []
        for part in self._lost_by_shape[key] + missing(read, tools, shown):
            if part.message_index == TOOLS_INDEX:
                self.notes.add(f"rows have tools, which {_LEFT_OUT}", where)
            else:
                note = f"rows have {part.kind} in {read[part.message_index]['role']:.20} messages that {_LEFT_OUT}"
                self.notes.add(note, where, f"message {part.message_index + 1}")
        for number, message in enumerate(read, 1):
            self._note_doubts(message, where, f"message {number}")
        return self._lost_by_shape[key]

    def _note_doubts(self, message: Json, where: str, within: str) -> None:
        if self.renderer.vision and message["role"] != "assistant" and PLACEHOLDER in message["content"]:
            self.notes.add(_NO_IMAGE, where, within)
        elif message["role"] != "assistant" and self.renderer.has_markers(message["content"]):
            self.notes.add(_TEMPLATED_TWICE, where, within)
        elif message["role"] == "assistant" and self.renderer.literals.are_in(message["content"]):
            self.notes.add(
                "rows have a reply that spells a chat template's marker, which is read as plain text", where, within
            )
        if (
            message["role"] == "assistant"
            and self.renderer.template.thinking_tags
            and _STRAY_TAG.match(message["content"])
        ):
            self.notes.add(_READ_AS_THINKING, where, within)
        for key in sorted(message.keys() - KNOWN_KEYS):
            if not self.renderer.template.reads(key):
                self.notes.add(f'rows have a message with the key "{key:.40}", which nothing reads', where, within)

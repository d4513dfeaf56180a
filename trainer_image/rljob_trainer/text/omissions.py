"""Finds the parts of a conversation that a chat template has left out."""

import json
from collections.abc import Callable, Iterator
from enum import StrEnum
from typing import NamedTuple

from rljob_api.base import Json
from rljob_trainer.base.images import NAMED
from rljob_trainer.base.types import Messages
from rljob_trainer.text.dialect import PARAMETERS
from rljob_trainer.text.thinking import END_THINK, THINKING_FIELDS, tagged, thought_and_said

TOOLS_INDEX = -1  # The tools belong to no message, so TOOLS_INDEX stands in for their message index.


class Kind(StrEnum):
    """Names the kinds of parts that a conversation has. Each value is the wording that a warning uses."""

    TEXT = "text"
    THINKING = "thinking"
    CALL = "a tool call"
    TOOLS = "tools"


class Part(NamedTuple):
    """A Part is a piece of a conversation that must appear in the rendered text."""

    message_index: int  # The message index is TOOLS_INDEX if the part belongs to the tools.
    kind: Kind
    text: str


def parts_of(messages: Messages, tools: list[Json] | None) -> Iterator[Part]:
    for tool in tools or ():
        yield Part(TOOLS_INDEX, Kind.TOOLS, str(tool.get("function", tool).get("name", "")))
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            yield from (Part(index, Kind.TEXT, text) for text in NAMED.split(message["content"])[::2])
            continue
        thought, said = thought_and_said(message)
        yield Part(index, Kind.THINKING, thought)
        yield Part(index, Kind.TEXT, said)
        for call in message.get("tool_calls", ()):
            function = call["function"]
            # An agent may send a tool call's arguments as text.
            keys = function["arguments"] if isinstance(function["arguments"], dict) else ()
            yield from (Part(index, Kind.CALL, text) for text in (function["name"], *keys))


def missing(messages: Messages, tools: list[Json] | None, shown: Callable[[int], str]) -> list[Part]:
    """Returns the parts that the template left out. `shown` maps a message's index to the text that must contain it."""
    return [part for part in parts_of(messages, tools) if not has_text(shown(part.message_index), part.text)]


def has_text(shown: str, text: str) -> bool:
    """Returns whether `shown` contains `text`, even if the template has trimmed, indented or quoted the text."""
    if text.strip() in shown:
        return True
    spellings = (text, json.dumps(text, ensure_ascii=False)[1:-1], json.dumps(text)[1:-1], repr(text)[1:-1])
    squeezed = "".join(shown.split())
    return any("".join(spelling.split()) in squeezed for spelling in spellings)


def shape_of(messages: Messages, tools: list[Json] | None) -> tuple[object, ...]:
    """Returns a key that is equal for conversations with the same roles and the same kinds of parts."""
    return (bool(tools), *map(_shape, messages))


def stand_in_for(messages: Messages, tools: list[Json] | None) -> tuple[Messages, list[Json] | None]:
    """Returns a made-up conversation of the same shape, in which each part is a unique word.

    A real part, such as "4", may be left out and still occur elsewhere in the rendered text. A unique word cannot.
    """
    made_up = {"type": "function", "function": {"name": "toolx", "description": "No.", "parameters": PARAMETERS}}
    return [_stand_in(message, index) for index, message in enumerate(messages)], [made_up] if tools else None


def _shape(message: Json) -> object:
    if len(message) == 2 and END_THINK not in message["content"]:
        return message["role"], not message["content"].strip()
    thought, said = thought_and_said(message)
    in_field = any(map(message.get, THINKING_FIELDS))
    return message["role"], not said.strip(), bool(thought), in_field, len(message.get("tool_calls", ()))


def _stand_in(message: Json, index: int) -> Json:
    thought, said = thought_and_said(message) if message["role"] == "assistant" else ("", message["content"])
    fields = {field: f"thought{index}x" for field in THINKING_FIELDS if message.get(field)}
    content = f"said{index}x" if said.strip() else ""
    if thought and not fields:
        content = tagged(f"thought{index}x", content or "\n")
    calls = [
        call | {"function": {"name": f"call{index}x{number}x", "arguments": {f"key{index}x{number}x": "value"}}}
        for number, call in enumerate(message.get("tool_calls", ()))
    ]
    return message | fields | {"content": content} | ({"tool_calls": calls} if calls else {})

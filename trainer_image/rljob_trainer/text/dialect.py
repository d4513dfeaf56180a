"""Finds the form in which a chat template expects its messages, by rendering made-up messages with the template."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count, product

from rljob_api.base import Json
from rljob_trainer.base.images import MARK, NAMED
from rljob_trainer.base.types import Messages
from rljob_trainer.text.thinking import (
    END_THINK,
    THINK_TAGS,
    THINKING_FIELDS,
    Tags,
    tagged,
    thought_and_said,
    with_think_tags,
)


def call_id(number: int) -> str:
    """Returns an id for a tool call. The id has nine letters or digits, because Mistral's templates require that."""
    return f"c{number:08d}"


ASKED: Json = {"role": "user", "content": "Hello"}
ANSWERED: Json = {"role": "assistant", "content": "Goodbye"}
THOUGHT = "Pondering"
CALL: Json = {"name": "look_up", "arguments": {"word": "otter"}}
CALLED: Json = ANSWERED | {"content": "", "tool_calls": [{"id": call_id(0), "type": "function", "function": CALL}]}
RESULT: Json = {"role": "tool", "name": CALL["name"], "tool_call_id": call_id(0), "content": "Mammal"}
PARAMETERS = {"type": "object", "properties": {"word": {"type": "string", "description": "Any."}}, "required": []}
TOOLS: list[Json] = [
    {"type": "function", "function": {"name": CALL["name"], "description": "No.", "parameters": PARAMETERS}}
]


@dataclass(frozen=True)
class Dialect:
    """A Dialect describes how the messages that a chat template expects differ from rljob's own.

    In rljob's own messages, the content is text and the arguments of each tool call are an object.
    """

    # If `has_parts` is true, a message's content is a list of parts, as for a model that also reads images.
    has_parts: bool = False
    has_text_arguments: bool = False  # If `has_text_arguments` is true, the arguments of a tool call are JSON text.
    empty_content: str | None = ""  # `empty_content` is the content of a message that only calls tools.
    # `thinking_field` names the message field that holds thinking. If it is None, the content holds the thinking.
    thinking_field: str | None = None
    reads_think_tags: bool = True  # If `reads_think_tags` is true, thinking may stay in the content, in <think> tags.
    tags: Tags = THINK_TAGS  # `tags` enclose any thinking that is written into the content.

    @classmethod
    def of(cls, write: Callable[[Messages], str], tags: Tags) -> "Dialect":
        """Finds the form of messages that a chat template expects, by trying candidate forms on made-up messages.

        `write` applies the template with TOOLS, and returns an empty text if the template refuses the messages.
        """

        def shows(dialect: Dialect, reply: Json) -> str:
            return write([dialect.translate(ASKED), dialect.translate(reply)]).partition(ASKED["content"])[2]

        found = next((each for each in (cls(), cls(has_parts=True)) if "Goodbye" in shows(each, ANSWERED)), cls())
        found = replace(found, tags=tags, reads_think_tags=tags is THINK_TAGS)
        for as_text, empty in product((False, True), ("", None)):
            candidate = replace(found, has_text_arguments=as_text, empty_content=empty)
            written = shows(candidate, CALLED)
            if "otter" in written and str(CALL["arguments"]) not in written and '\\"otter' not in written:
                found = candidate
                break
        for field, reply in product(THINKING_FIELDS, (ANSWERED, CALLED)):
            candidate = replace(found, thinking_field=field)
            if THOUGHT in (written := shows(candidate, reply | {field: THOUGHT})):
                inline = reply | {"content": tagged(THOUGHT, reply["content"] or "\n")}
                return replace(candidate, reads_think_tags=found.reads_think_tags and shows(found, inline) == written)
        return found

    def understood(self, message: Json) -> Json:
        """Returns an assistant's message with the model's own thinking tags replaced by <think> tags."""
        return message if self.reads_think_tags else message | {"content": with_think_tags(message["content"])}

    def translate(self, message: Json) -> Json:
        if message["role"] == "assistant":
            message = self._with_calls(self._with_thinking(message))
        if MARK in (message["content"] or ""):
            return message | {"content": _as_parts(message["content"])}
        if self.has_parts and message["content"] is not None:
            return message | {"content": [{"type": "text", "text": message["content"]}]}
        return message

    def _with_thinking(self, message: Json) -> Json:
        has_field = any(map(message.get, THINKING_FIELDS))
        if not has_field and (self.reads_think_tags or END_THINK not in message["content"]):
            return message
        thought, said = thought_and_said(message)
        others = {key: value for key, value in message.items() if key not in THINKING_FIELDS}
        if not self.thinking_field:
            return others | {"content": self.tags.opening + thought + self.tags.closing + self.tags.gap + said}
        return others | {"content": said} | ({self.thinking_field: thought} if thought else {})

    def _with_calls(self, message: Json) -> Json:
        if not (calls := message.get("tool_calls")):
            return message
        if self.has_text_arguments:
            calls = [call | {"function": _with_text_arguments(call["function"])} for call in calls]
        return message | {"content": message["content"] or self.empty_content, "tool_calls": calls}


def _as_parts(content: str) -> list[Json]:
    pieces = enumerate(NAMED.split(content))
    return [{"type": "image"} if at % 2 else {"type": "text", "text": piece} for at, piece in pieces if piece]


def with_linked_calls(messages: Messages) -> Messages:
    """Gives every tool call an id, and every result the id and the name of its call, as many templates require."""
    linked = []
    waiting: dict[str, str] = {}  # `waiting` maps the id of each unanswered call of the last reply to the tool's name.
    numbers = count()
    for message in messages:
        more: Json = {}
        if calls := message.get("tool_calls"):
            more = {"tool_calls": [{"id": call_id(next(numbers))} | call for call in calls]}
            waiting = {call["id"]: call["function"]["name"] for call in more["tool_calls"]}
        elif message["role"] == "tool" and waiting:
            own = message.get("tool_call_id") or next(iter(waiting))
            more = {"tool_call_id": own} | ({"name": message.get("name") or waiting[own]} if own in waiting else {})
            waiting.pop(own, None)
        linked.append(message | more)
    return linked


def _with_text_arguments(function: Json) -> Json:
    arguments = function["arguments"]
    return (
        function if isinstance(arguments, str) else function | {"arguments": json.dumps(arguments, ensure_ascii=False)}
    )

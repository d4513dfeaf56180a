"""Reads a file's messages into one form, with a role, text content, and an object of arguments for each tool call."""

import ast
import json
import re
from typing import Any

from rljob_api.base import Json
from rljob_trainer.base.images import IMAGE_PARTS, NAMED, PLACEHOLDER
from rljob_trainer.base.types import Messages
from rljob_trainer.data.columns import Record
from rljob_trainer.text.thinking import THINKING_FIELDS

ROLES = ("system", "developer", "user", "assistant", "tool")
# A message's key from MARKS says whether the model learns that turn. If any turn's mark is true, unmarked turns are not
# learned.
MARKS = ("train", "training", "trainable", "loss")
# A turn's weight is 1 unless a key from WEIGHTS gives it.
WEIGHTS = ("weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask")
MASKED = "masked"  # torchtune uses the key "masked" to mark a turn that is not learned.
KNOWN_KEYS = {"role", "content", "tool_calls", "tool_call_id", "name", MASKED, *THINKING_FIELDS, *MARKS, *WEIGHTS}
QUOTED = re.compile(r'"(?:[^"\\]|\\.)*+"' r"|'(?:[^'\\]|\\.)*+'")

_OTHER_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
# A message with one of the _CALLING_ROLES has a tool call, or a list of calls, as its content.
_CALLING_ROLES = ("function_call", "tool_call")
_ARGUMENT_KEYS = ("arguments", "args", "parameters", "input")
_CALL_KEYS = {"name", "id", "type", "index", "function", *_ARGUMENT_KEYS}
_TEXT_PARTS = (None, "text", "input_text", "output_text")
_OBJECTS = re.compile(r"""\s*+(?:\[\s*+)?\{\s*+["']""")
_HAS_ROLE = re.compile(
    rf"""["'](?:role|from)["']\s*+:\s*+["']\s*+(?:{"|".join([*ROLES, *_OTHER_ROLES])})\s*+["']""", re.IGNORECASE
)
_HAS_CONTENT = re.compile(r"""["'](?:content|value|tool_calls)["']\s*+:""")
# numpy prints no commas between the objects of a list.
_MISSING_COMMA = re.compile(rf"({QUOTED.pattern})|\}}\s++(?=\{{)")


def messages_in(record: Record, column: str, *, is_expected: bool = False) -> Messages | None:
    """Returns the messages in a column, or None if the column holds plain text.

    A table's cell may spell messages as JSON, or as Python prints them.
    """
    value = record[column]
    if isinstance(value, str):
        is_spelled = _OBJECTS.match(value) and value.rstrip().endswith(("]", "}"))
        looks_like_messages = is_spelled and _HAS_ROLE.search(value) and _HAS_CONTENT.search(value)
        if not looks_like_messages and not (is_expected and _OBJECTS.match(value) and value.lstrip()[0] == "["):
            return None
        value = spelled_in(value, record, f'column "{column}"')
        # An object without a role is a JSON document that only quotes messages.
        if isinstance(value, dict) and not value.keys() & {"role", "from"}:
            return None
    return read_messages(value, record, column) if isinstance(value, list | dict) else None


def spelled_in(text: str, record: Record, what: str) -> Any:
    """Parses a value that is written as JSON, or as Python or numpy prints it."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        fault = error
    try:
        return json.loads(
            json.dumps(ast.literal_eval(_MISSING_COMMA.sub(lambda found: found[1] or "},", text.strip())))
        )
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise record.error(f"{what} is not valid JSON: {fault}.") from None


def read_messages(value: Any, record: Record, column: str) -> Messages:
    record.take(column)
    if not (listed := value if isinstance(value, list) else [value]):
        raise record.error(f'column "{column}" has no messages.')
    return [_message(each if isinstance(each, dict) else {}, record, column) for each in listed]


def with_images(messages: Messages, record: Record) -> Messages:
    """Replaces the placeholders by the record's images. Without placeholders, the images open the first user turn."""
    if record.images is None:
        return messages
    given = [each for each in messages if each["role"] != "assistant"]
    places = sum(each["content"].count(PLACEHOLDER) for each in given)
    if not places and record.images and (first := next((each for each in given if each["role"] == "user"), None)):
        unplaced = (mark for mark in record.images if not any(mark in each["content"] for each in given))
        opened = first | {"content": "".join(unplaced) + first["content"]}
        return [opened if each is first else each for each in messages]
    if places != len(record.images):
        raise record.error(f"the messages have {places} places for an image, and the row has {len(record.images)}.")
    marks = iter(record.images)
    return [
        each
        if each["role"] == "assistant"
        else each | {"content": re.sub(PLACEHOLDER, lambda _: next(marks), each["content"])}
        for each in messages
    ]


def trained_turns(messages: Messages, first: int, record: Record) -> list[int]:
    """Returns the indices of the assistant's turns from `first` on, except for turns that the row's marks exclude."""
    turns = {index: each for index, each in enumerate(messages) if index >= first and each["role"] == "assistant"}
    if not turns or 0 in turns:
        raise record.error("the conversation needs an assistant's turn to learn, after a prompt.")
    if all(len(turn) == 2 for turn in turns.values()):
        return list(turns)
    for turn in turns.values():
        for key in (*MARKS, *WEIGHTS, MASKED):
            if turn.get(key) not in (None, 0, 1):
                raise record.error(f"a turn's {key} must be 0 or 1, or true or false. A turn is learned whole, or not.")
    marks = {index: next((turn[key] for key in MARKS if key in turn), None) for index, turn in turns.items()}
    by_default = not any(marks.values())
    return [
        index
        for index, turn in turns.items()
        if all(turn.get(key, 1) for key in WEIGHTS) and not turn.get(MASKED)
        if (by_default if marks[index] is None else marks[index])
    ]


def tools_of(record: Record) -> list[Json] | None:
    """Returns the record's tool schemas in OpenAI's format, which chat templates expect."""
    column = record.given("tools")
    tools = record.take(column) if column else None
    if isinstance(tools, str):
        tools = tools.strip() and spelled_in(tools, record, f'column "{column}"')
    if not tools:
        return None
    if not isinstance(tools, list) or not all(
        isinstance(tool, dict) and isinstance(tool.get("function") or {}, dict) for tool in tools
    ):
        raise record.error(f'column "{column}" must be a list of tools, each a JSON schema.')
    schemas = (_without_nulls(tool, kept=() if record.is_padded else ("default", "const")) for tool in tools)
    return [schema if "function" in schema or "name" not in schema else _wrapped(schema) for schema in schemas]


def _wrapped(function: Json) -> Json:
    return {"type": "function", "function": {key: value for key, value in function.items() if key != "type"}}


def _message(fields: Json, record: Record, column: str) -> Json:
    message = {key: value for key, value in fields.items() if value is not None and key not in ("from", "value")}
    role = message.get("role", fields.get("from"))
    content = message.get("content", fields.get("value"))
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if content is None and (calls or any(map(message.get, THINKING_FIELDS))):
        content = ""
    if content and isinstance(content, list | dict):
        parts = content if isinstance(content, list) else [content]
        content = "".join(_part_text(part, record, column) for part in parts)
    if not isinstance(role, str) or not isinstance(content, str):
        raise record.error(f'column "{column}" must be text, or messages that each have a role and text content.')
    role = role.strip().lower()
    if role in _CALLING_ROLES:
        role, content, calls = "assistant", "", content
    spoken = {"role": _OTHER_ROLES.get(role, role), "content": record.whole(content)}
    message = spoken | message | spoken  # The keys have a fixed order, because a template may print a message as JSON.
    if message["role"] == "assistant" and NAMED.search(content):
        raise record.error("an assistant's message has an image, which the model cannot write.")
    if not calls:
        return message
    if message["role"] != "assistant":
        raise record.error(f"only the assistant's messages can have tool calls, and this one's role is {role:.40}.")
    calls = spelled_in(calls, record, "a tool call") if isinstance(calls, str) else calls
    read = [_call(call, record) for call in (calls if isinstance(calls, list) else [calls])]
    return message | {"tool_calls": read} if read else message


def _part_text(part: Any, record: Record, column: str) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, dict) else type(part).__name__
    if kind in IMAGE_PARTS:
        return PLACEHOLDER
    if kind in _TEXT_PARTS:
        for key in ("text", "value", "content"):
            if isinstance(part.get(key), str):
                return str(part[key])
    what = "with no text or value" if kind in _TEXT_PARTS else f"of type {kind!s:.40}"
    raise record.error(f'column "{column}" has a content part {what}. Only text and images are read, so remove it.')


def _call(call: Any, record: Record) -> Json:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise record.error("a tool call needs a name and arguments.")
    given = {key: value for fields in (call, function) for key, value in fields.items() if value is not None}
    keys = [key for key in _ARGUMENT_KEYS if key in given]
    if unknown := sorted(given.keys() - _CALL_KEYS) + keys[1:]:
        raise record.error(
            f'a tool call has the key "{unknown[0]:.40}", which is not understood. A call has a "name" and "arguments".'
        )
    arguments = given[keys[0]] if keys else {}
    if record.is_padded:
        arguments = _without_nulls(arguments)
    for _ in range(2):  # Some files encode the arguments as JSON twice.
        if isinstance(arguments, str):
            arguments = spelled_in(arguments, record, "a call's arguments") if arguments.strip() else {}
    if not isinstance(arguments, dict):
        raise record.error(f'the arguments of a call of "{function["name"]:.40}" must be an object.')
    record.whole(json.dumps(arguments, ensure_ascii=False, default=str))
    identified = {"id": str(given["id"])} if given.get("id") else {}
    return identified | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _without_nulls(value: Any, kept: tuple[str, ...] = ()) -> Any:
    """Removes the nulls with which Parquet and Arrow fill in missing keys. Keys in `kept` keep their nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item, kept) for key, item in value.items() if item is not None or key in kept}
    return [_without_nulls(item, kept) for item in value] if isinstance(value, list) else value

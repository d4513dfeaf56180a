"""Reading tool calls out of a reply, with transformers' response parser."""

import json
from dataclasses import dataclass
from os.path import commonprefix

from pydantic import BaseModel, Field
from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

from rljob_api import InputError
from rljob_api.base import FreeForm, Json
from rljob_trainer.rendering.renderer import Renderer
from rljob_trainer.rendering.thinking import END_THINK, THINK

PREFIX_TOKENS = 64  # of a prompt's end, in which a tokenizer's own response template finds the start of the turn
MAX_CALLS = 128  # in one reply
# For tokenizers that have no `response_template`: the field of one that describes a call, by family.
CALL_FORMATS: dict[str, Json] = {
    "Qwen 2.5, Qwen 3 and Hermes": {
        "open": "<tool_call>",
        "close": "</tool_call>",
        "content": "json",
        "transform": {"function": "{content}"},
    },
    "Qwen3-Coder and Qwen 3.5": {
        "open_pattern": r"<tool_call>\s*+<function=(?P<tool>[^<>]++)>",
        "close": "</tool_call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<parameter=(?P<key>[^<>]++)>\n?(?P<value>.*?)\n?</parameter>"},
        "transform": {"function": {"name": "{tool}", "arguments": "{content}"}},
    },
    "Llama 3": {
        "open_pattern": r'\A\s*+(?:<\|python_tag\|>|(?=\{\s*+"(?:name|type)"[\s\S]*"parameters"))',
        "content": "json",
        "transform": {"function": {"name": "{content.name}", "arguments": "{content.parameters}"}},
    },
}
_EXAMPLE: Json = {"name": "look_up", "arguments": {"word": "otter"}}
_PARAMETERS = {"type": "object", "properties": {"word": {"type": "string", "description": "Any."}}}
_EXAMPLE_TOOLS = [
    {"type": "function", "function": {"name": "look_up", "description": "No.", "parameters": _PARAMETERS}}
]


class _Call(BaseModel):
    name: str = Field(min_length=1)
    arguments: FreeForm = {}


@dataclass(frozen=True)
class Parsed:
    """A reply as a chat template takes it back. Thinking stays in its content, unless the tokenizer says otherwise."""

    message: Json
    malformed: str | None = None  # why what looks like a call is none. The message then has the whole text


def call_id(number: int) -> str:
    """Mistral's templates insist on nine letters or digits."""
    return f"c{number:08d}"


class ToolCallParser:
    """For one model. An InputError says that its chat template has no tools, or writes calls in an unknown way."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        own = getattr(renderer.tokenizer, "response_template", None)
        self._is_tokenizers = bool(own)
        self._template = load_response_template(own or _matching_template(renderer))

    def parse(self, prompt_ids: list[int], ids: list[int], tools: list[Json], first_number: int) -> Parsed:
        """The calls' ids are numbered from `first_number`. A call in the model's thinking is none."""
        text = self._renderer.opening(prompt_ids) + self._renderer.decode(ids)
        plain = {"role": "assistant", "content": text}
        try:
            message = self._read(text, prompt_ids, ids, tools)
            found = message.pop("tool_calls", [])
            if len(found) > MAX_CALLS:
                raise ValueError(f"a reply may have at most {MAX_CALLS} calls")
            calls = [_checked(call["function"], call_id(number)) for number, call in enumerate(found, first_number)]
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            return Parsed(plain, f"The tool call is malformed: {error.__cause__ or error!s:.300}")
        return Parsed(message | {"tool_calls": calls} if calls else plain)

    def _read(self, text: str, prompt_ids: list[int], ids: list[int], tools: list[Json]) -> Json:
        if self._is_tokenizers:
            prefix = self._renderer.spell(prompt_ids[-PREFIX_TOKENS:])
            read = parse_response(self._renderer.spell(ids), self._template, prefix=prefix, tools=tools)
            return {"role": "assistant", "content": "", **read}
        thought, closing, said = text.rpartition(END_THINK)
        read = {} if THINK in said else parse_response(said, self._template, prefix="", tools=tools)
        content = thought + closing + "".join(read.get("content", [])).rstrip()
        return {"role": "assistant", "content": content, "tool_calls": read.get("tool_calls", [])}


def _checked(function: object, identifier: str) -> Json:
    """Within the limits of what can be sent on: no NaN, no half of a character, and bounded in size and depth."""
    if not isinstance(function, dict) or not isinstance(function.get("arguments", {}), dict) or "name" not in function:
        raise ValueError("it needs a name, and an object of arguments")
    if function.keys() - {"name", "arguments"} and "arguments" not in function:
        raise ValueError('its arguments must be under "arguments"')
    call = _Call.model_validate(function).model_dump()
    json.dumps(call, ensure_ascii=False, allow_nan=False).encode()
    return {"id": identifier, "type": "function", "function": call}


def _response_template(call_format: Json) -> Json:
    content = {"content": "text", "content_args": {"strip": False}, "repeats": True}
    return {
        "start_anchor_pattern": r"\Z",
        "fields": {"tool_calls": call_format | {"repeats": True}, "content": content},
    }


def _matching_template(renderer: Renderer) -> Json:
    """The one that reads back a call which the chat template has written."""
    name = renderer.model.name
    if not renderer.takes_tools:
        raise InputError(
            f"the chat template of {name} leaves tools out. Use a model that has them, or set model.chatTemplate."
        )
    written = _example_call(renderer)
    for template in map(_response_template, CALL_FORMATS.values()):
        try:
            if parse_response(written, template, prefix="").get("tool_calls") == [{"function": _EXAMPLE}]:
                return template
        except (ValueError, LookupError):
            continue
    raise InputError(
        f"the tool calls of {name} cannot be read: its tokenizer has no response_template, and its chat template writes"
        f" them in none of the known ways ({'; '.join(CALL_FORMATS)})."
    )


def _example_call(renderer: Renderer) -> str:
    """As the model would write it. A template that only asks for <tool_call> tags, and writes none, means Hermes's."""
    chat_template = str(renderer.tokenizer.chat_template)
    if "tool_calls" not in chat_template and "<tool_call>" in chat_template:
        return f"<tool_call>{json.dumps(_EXAMPLE)}</tool_call>"
    asked = [{"role": "user", "content": "Hello"}]
    call = {"role": "assistant", "content": "", "tool_calls": [{"id": call_id(0), "function": _EXAMPLE}]}
    prompt = renderer.render(asked, "a trial", for_reply=True, tools=_EXAMPLE_TOOLS)
    whole = renderer.render([*asked, call], "a trial", tools=_EXAMPLE_TOOLS)
    shared = len(commonprefix([prompt, whole]))
    return renderer.split_at_turn_ends(whole[shared:])[0].rpartition(END_THINK)[2]

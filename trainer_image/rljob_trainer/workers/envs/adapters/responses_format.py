"""Converts between OpenAI's Responses format and Chat Completions."""

import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field

from rljob_api.base import Json
from rljob_trainer.workers.envs.adapters.openai_format import (
    MODEL,
    ChatFormat,
    ChatRequest,
    Conversations,
    ImageUrl,
    as_message,
    named_events,
)
from rljob_trainer.workers.envs.protocol import Reply
from rljob_trainer.workers.errors import UserCodeBug


class _Text(BaseModel):
    type: Literal["input_text", "output_text", "summary_text", "reasoning_text"]
    text: str


class _Image(BaseModel):
    type: Literal["input_image"]
    text: ImageUrl = Field(alias="image_url")


_Content = list[Annotated[_Text | _Image, Field(discriminator="type")]] | str


class _Message(BaseModel):
    type: Literal["message"]
    role: str
    content: _Content


class _Call(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class _Output(BaseModel):
    type: Literal["function_call_output"]
    call_id: str
    output: _Content


class _Reasoning(BaseModel):
    type: Literal["reasoning"]
    content: list[_Text] | None = None


class _Tool(BaseModel):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None


def _as_items(given: object) -> object:
    """Spells out the short forms of the input: a bare text, and a message without a type."""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list):
        return items
    return [{"type": "message"} | item if isinstance(item, dict) else item for item in items]


_Item = Annotated[_Message | _Call | _Output | _Reasoning, Field(discriminator="type")]


class _Request(BaseModel):
    model: str = MODEL
    input: Annotated[list[_Item], BeforeValidator(_as_items)]
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[_Tool] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    text: Json | None = None
    max_output_tokens: int | None = None
    stream: bool | None = None
    # These fields refer to things that only OpenAI's own servers keep.
    conversation: None = None
    prompt: None = None
    background: Literal[False] | None = None


class ResponsesFormat:
    """Serves /responses."""

    error = staticmethod(ChatFormat.error)

    def __init__(self, body: bytes, earlier: Conversations) -> None:
        self._given = given = _Request.model_validate_json(body)
        if given.previous_response_id and given.previous_response_id not in earlier:
            raise UserCodeBug("previous_response_id names no response of this episode.")
        self._earlier = earlier
        self._messages = earlier.get(given.previous_response_id or "", []) + _as_messages(given.input)
        # The instructions hold for one request, and are not part of the conversation that a later one continues.
        system = [{"role": "system", "content": given.instructions}] if given.instructions else []
        functions = (tool.model_dump(exclude={"type"}, exclude_none=True) for tool in given.tools or ())
        self.request = ChatRequest.model_validate(
            given.model_dump(include={"model", "tool_choice", "parallel_tool_calls", "stream"})
            | {
                "messages": system + self._messages,
                "tools": [{"type": "function", "function": function} for function in functions],
                "response_format": (given.text or {}).get("format"),
                "max_tokens": given.max_output_tokens,
            }
        )

    def whole(self, reply: Reply) -> Json:
        name = _new_id("resp")
        message = as_message(reply)
        self._earlier[name] = [*self._messages, message]
        given = self._given
        return {
            "id": name,
            "object": "response",
            "created_at": int(time.time()),
            "model": given.model,
            "status": "incomplete" if reply.truncated else "completed",
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if reply.truncated else None,
            "instructions": given.instructions,
            "output": list(_as_output(message)),
            "parallel_tool_calls": given.parallel_tool_calls is not False,
            "previous_response_id": given.previous_response_id,
            "tool_choice": given.tool_choice or "auto",
            "tools": [tool.model_dump() for tool in given.tools or ()],
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": reply.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": reply.prompt_tokens + reply.completion_tokens,
            },
        }

    def stream(self, reply: Reply) -> str:
        events = enumerate(_events(self.whole(reply)))
        return named_events(
            event | {"type": f"response.{event['type']}", "sequence_number": at} for at, event in events
        )


def _as_messages(items: list[_Item]) -> list[Json]:
    """Returns chat messages. The thinking, the text and the calls of one reply are separate items, and are joined."""
    messages: list[Json] = []

    def reply() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        match item:
            case _Message(role="assistant"):
                reply()["content"] += _text_of(item.content)
            case _Message():
                messages.append({"role": item.role, "content": _text_of(item.content)})
            case _Call():
                call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
                reply().setdefault("tool_calls", []).append(call)
            case _Output():
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _text_of(item.output)})
            case _Reasoning() if item.content:
                reply()["reasoning_content"] = _text_of(item.content)
    return messages


def _text_of(content: Sequence[_Text | _Image] | str) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content)


def _as_output(message: Json) -> Iterator[Json]:
    if thinking := message.get("reasoning_content"):
        part = {"type": "reasoning_text", "text": thinking}
        yield {"type": "reasoning", "id": _new_id("rs"), "summary": [], "content": [part]}
    if message["content"] is not None:
        part = {"type": "output_text", "text": message["content"], "annotations": [], "logprobs": []}
        yield {"type": "message", "id": _new_id("msg"), "role": "assistant", "status": "completed", "content": [part]}
    for call in message.get("tool_calls", ()):
        names = {"id": _new_id("fc"), "call_id": call["id"]}
        yield {"type": "function_call", "status": "completed", **names, **call["function"]}


def _events(response: Json) -> Iterator[Json]:
    """Yields a finished response as the events of a stream, with one delta for each item."""
    begun: Json = response | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    yield {"type": "created", "response": begun}
    yield {"type": "in_progress", "response": begun}
    for at, item in enumerate(response["output"]):
        place = {"item_id": item["id"], "output_index": at}
        empty: Json = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
        yield {"type": "output_item.added", "output_index": at, "item": item | empty | {"status": "in_progress"}}
        if item["type"] == "function_call":
            yield {"type": "function_call_arguments.delta", "delta": item["arguments"], **place}
            yield {
                "type": "function_call_arguments.done",
                "arguments": item["arguments"],
                "name": item["name"],
                **place,
            }
        for part in item.get("content", ()):
            place |= {"content_index": 0}
            yield {"type": "content_part.added", "part": part | {"text": ""}, **place}
            yield {"type": f"{part['type']}.delta", "delta": part["text"], "logprobs": [], **place}
            yield {"type": f"{part['type']}.done", "text": part["text"], "logprobs": [], **place}
            yield {"type": "content_part.done", "part": part, **place}
        yield {"type": "output_item.done", "output_index": at, "item": item}
    yield {"type": response["status"], "response": response}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"

"""Converts between OpenAI's Chat Completions format and the messages that a chat template takes."""

import json
import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Annotated, Literal

from pydantic import AfterValidator, AliasPath, BaseModel, Field
from pydantic_core import from_json

from rljob_api.base import Json
from rljob_trainer.workers.envs.adapters.content import of_data_url
from rljob_trainer.workers.envs.protocol import Reply

MODEL = "policy"  # /models lists this name, but a request may name any model.
# An episode keeps the conversation of each response, under the ID by which a later request may continue it.
Conversations = dict[str, list[Json]]


class _TextPart(BaseModel):
    type: Literal["text"]
    text: str


# An image's URL is validated into the content that stands for the image.
ImageUrl = Annotated[str, AfterValidator(of_data_url)]


class _ImagePart(BaseModel):
    type: Literal["image_url"]
    text: ImageUrl = Field(validation_alias=AliasPath("image_url", "url"))


class _Function(BaseModel):
    name: str
    arguments: str | Json = ""

    def for_template(self) -> Json:
        arguments = self.arguments or {}
        if isinstance(arguments, str):
            with suppress(ValueError):
                arguments = from_json(arguments)
        return {"name": self.name, "arguments": arguments}


class _ToolCall(BaseModel):
    id: str = ""
    function: _Function


class _Message(BaseModel):
    role: str
    content: list[Annotated[_TextPart | _ImagePart, Field(discriminator="type")]] | str | None = None
    name: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None

    def for_template(self) -> Json:
        content = "".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        calls = [
            {"id": call.id, "type": "function", "function": call.function.for_template()}
            for call in self.tool_calls or ()
        ]
        others = self.model_dump(include={"name", "tool_call_id", "reasoning_content"}, exclude_none=True)
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": content or "", **others, **({"tool_calls": calls} if calls else {})}


def _is_free_choice(choice: str | Json | None) -> str | Json | None:
    if choice not in (None, "auto", "none"):
        raise ValueError("it must be auto or none, because a reply that is trained on cannot be forced to call a tool")
    return choice


def _is_plain_text(form: Json | None) -> Json | None:
    if form and form.get("type") != "text":
        raise ValueError("a reply that is trained on cannot be forced into a format. Ask for the format in the prompt")
    return form


class ChatRequest(BaseModel):
    """Holds the fields of a Chat Completions request that rljob reads.

    Requests in the other formats are converted to this one. Sampling settings are ignored, because the trainer must
    compute log-probabilities with the job's own. A demand on the form of the reply is refused for the same reason.
    """

    model: str = MODEL
    messages: list[_Message] = Field(min_length=1)
    tools: list[Json] | None = None
    tool_choice: Annotated[str | Json | None, AfterValidator(_is_free_choice)] = None
    parallel_tool_calls: bool | None = None
    response_format: Annotated[Json | None, AfterValidator(_is_plain_text)] = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: Literal[1] | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: Json | None = None

    def conversation(self) -> list[Json]:
        return [message.for_template() for message in self.messages]

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def tool_names(self) -> list[object]:
        functions = (tool.get("function", tool) for tool in self.tools or ())
        return [function.get("name") for function in functions if isinstance(function, dict)]

    def first_stop_in(self, text: str) -> str | None:
        return min((stop for stop in self.stop_strings if stop in text), key=text.index, default=None)


class ChatFormat:
    """Serves /chat/completions."""

    def __init__(self, body: bytes, earlier: Conversations) -> None:
        self.request = ChatRequest.model_validate_json(body)

    def whole(self, reply: Reply) -> Json:
        choice = {"index": 0, "message": as_message(reply), "finish_reason": _finish_reason(reply), "logprobs": None}
        return _envelope(self.request, "chat.completion") | {"choices": [choice], "usage": _usage(reply)}

    def stream(self, reply: Reply) -> str:
        return "".join(f"data: {data}\n\n" for data in [*map(json.dumps, _chunks(self.request, reply)), "[DONE]"])

    @staticmethod
    def error(why: str, code: str | None) -> Json:
        return {"error": {"message": why, "type": "invalid_request_error", "param": None, "code": code}}


def named_events(events: Iterable[Json]) -> str:
    """Returns a stream of server-sent events, each of which is named after its type."""
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)


def _chunks(request: ChatRequest, reply: Reply) -> Iterator[Json]:
    """Yields a reply as the chunks of a stream.

    The reply is complete before the first chunk, because tool calls are parsed from the whole reply.
    """
    envelope = _envelope(request, "chat.completion.chunk")
    message = as_message(reply)
    calls = [{"tool_calls": [{"index": index, **call}]} for index, call in enumerate(message.pop("tool_calls", ()))]
    for delta in (message, *calls):
        yield envelope | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield envelope | {"choices": [{"index": 0, "delta": {}, "finish_reason": _finish_reason(reply)}]}
    if (request.stream_options or {}).get("include_usage"):
        yield envelope | {"choices": [], "usage": _usage(reply)}


def _envelope(request: ChatRequest, kind: str) -> Json:
    return {
        "id": f"chatcmpl-{secrets.token_hex(8)}",
        "object": kind,
        "created": int(time.time()),
        "model": request.model,
    }


def as_message(reply: Reply) -> Json:
    content = reply.message["content"]
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in reply.message.get("tool_calls", ())
    ]
    thinking = {key: reply.message[key] for key in reply.message.keys() & {"reasoning_content"}}
    said = {"content": content or None, "tool_calls": calls} if calls else {"content": content}
    return {"role": "assistant"} | thinking | said


def _finish_reason(reply: Reply) -> str:
    if "tool_calls" in reply.message:
        return "tool_calls"
    return "length" if reply.truncated else "stop"


def _usage(reply: Reply) -> Json:
    total = reply.prompt_tokens + reply.completion_tokens
    return {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.completion_tokens, "total_tokens": total}

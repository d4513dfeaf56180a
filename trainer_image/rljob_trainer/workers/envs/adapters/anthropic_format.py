"""Converts between Anthropic's Messages format and OpenAI's Chat Completions."""

import json
import secrets
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, Field

from rljob_api.base import Json
from rljob_trainer.workers.envs.adapters.openai_format import MODEL, ChatRequest, Conversations, ImageUrl, named_events
from rljob_trainer.workers.envs.protocol import Reply
from rljob_trainer.workers.errors import UserCodeBug

# Claude Code puts a block with this start into its system prompt, and changes it in every request. Each turn would then
# begin a new conversation.
_BILLING = "x-anthropic-billing-header:"
T = TypeVar("T")
# Wherever the format has a list of blocks, it also allows a bare text.
_Blocks = Annotated[
    list[T], BeforeValidator(lambda given: [{"type": "text", "text": given}] if isinstance(given, str) else given or [])
]


class _Text(BaseModel):
    type: Literal["text"]
    text: str


def _as_url(source: object) -> object:
    return source.get("url") or f"data:;base64,{source.get('data')}" if isinstance(source, dict) else source


class _Image(BaseModel):
    type: Literal["image"]
    text: Annotated[ImageUrl, BeforeValidator(_as_url)] = Field(alias="source")


class _Thinking(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _ToolResult(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: _Blocks[Annotated[_Text | _Image, Field(discriminator="type")]] = []


class _Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: _Blocks[Annotated[_Text | _Image | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]]

    def as_chat(self) -> Iterator[Json]:
        """Yields a message for each tool's result, and then one for the rest."""
        results = [block for block in self.content if isinstance(block, _ToolResult)]
        for result in results:
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": _joined(result.content)}
        if len(results) < len(self.content) or not results:
            uses = (block for block in self.content if isinstance(block, _ToolUse))
            yield {
                "role": self.role,
                "content": _joined([block for block in self.content if isinstance(block, _Text | _Image)]),
                "reasoning_content": "".join(each.thinking for each in self.content if isinstance(each, _Thinking))
                or None,
                "tool_calls": [{"id": use.id, "function": {"name": use.name, "arguments": use.input}} for use in uses],
            }


class _Tool(BaseModel):
    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    parameters: Json = Field(alias="input_schema")


class _ToolChoice(BaseModel):
    type: str
    disable_parallel_tool_use: bool = False


class _Request(BaseModel):
    model: str = MODEL
    system: _Blocks[_Text] = []
    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    output_config: Json | None = None
    output_format: Json | None = None
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    stream: bool | None = None


class AnthropicFormat:
    """Serves /v1/messages."""

    def __init__(self, body: bytes, earlier: Conversations) -> None:
        given = _Request.model_validate_json(body)
        system = _joined([block for block in given.system if not block.text.startswith(_BILLING)])
        messages = [each for message in given.messages for each in message.as_chat()]
        functions = (tool.model_dump(exclude={"type"}, exclude_none=True) for tool in given.tools or ())
        choice = given.tool_choice
        self.request = ChatRequest.model_validate(
            given.model_dump(include={"model", "max_tokens", "stream"})
            | {
                "messages": [{"role": "system", "content": system}, *messages] if system else messages,
                "tools": [{"type": "function", "function": function} for function in functions],
                "tool_choice": choice and choice.type,
                "parallel_tool_calls": not (choice and choice.disable_parallel_tool_use),
                "response_format": (given.output_config or {}).get("format") or given.output_format,
                "stop": given.stop_sequences,
            }
        )
        if messages[-1]["role"] == "assistant":
            raise UserCodeBug(
                "The last message is the assistant's, and a reply that is trained on cannot be prefilled."
            )

    def whole(self, reply: Reply) -> Json:
        message = reply.message
        blocks: list[Json] = []
        if thinking := message.get("reasoning_content"):
            blocks.append({"type": "thinking", "thinking": thinking, "signature": "unsigned"})
        calls = message.get("tool_calls", ())
        if message["content"] or not calls:
            blocks.append({"type": "text", "text": message["content"]})
        for call in calls:
            function = call["function"]
            blocks.append(
                {"type": "tool_use", "id": call["id"], "name": function["name"], "input": function["arguments"]}
            )
        reasons = {
            "tool_use": calls,
            "stop_sequence": reply.stop_string,
            "max_tokens": reply.truncated,
            "end_turn": True,
        }
        return {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": self.request.model,
            "content": blocks,
            "stop_reason": next(reason for reason, holds in reasons.items() if holds),
            "stop_sequence": reply.stop_string,
            "usage": {"input_tokens": reply.prompt_tokens, "output_tokens": reply.completion_tokens},
        }

    def stream(self, reply: Reply) -> str:
        return named_events(_events(self.whole(reply)))

    @staticmethod
    def error(why: str, code: str | None) -> Json:
        return {"type": "error", "error": {"type": "invalid_request_error", "message": why}}


def _joined(blocks: Sequence[_Text | _Image]) -> str:
    return "\n".join(block.text for block in blocks)


def _events(message: Json) -> Iterator[Json]:
    """Yields a finished message as the events of a stream, with one delta for each block."""
    ending = {key: message[key] for key in ("stop_reason", "stop_sequence")}
    yield {"type": "message_start", "message": message | dict.fromkeys(ending) | {"content": []}}
    for index, block in enumerate(message["content"]):
        if (kind := block["type"]) == "tool_use":
            empty: Json = {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        else:
            empty = {kind: ""}
            delta = {"type": f"{kind}_delta", kind: block[kind]}
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, "usage": message["usage"]}
    yield {"type": "message_stop"}

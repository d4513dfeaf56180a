"""Implements `environment.mcp`, by opening a session at each MCP server for every episode."""

import asyncio
import json
from contextlib import AsyncExitStack
from typing import Any

from mcp import Client, MCPError
from mcp.types import INVALID_PARAMS, METHOD_NOT_FOUND

from rljob_api.base import Json
from rljob_api.redact import redact
from rljob_trainer.workers.envs.adapters.base import Dialogue, Policy
from rljob_trainer.workers.envs.adapters.content import of_data_url
from rljob_trainer.workers.envs.adapters.toolbox import ToolUse
from rljob_trainer.workers.envs.protocol import End, Start
from rljob_trainer.workers.errors import Outage, ScoringError, UserCodeBug, brief


class McpAdapter:
    """Lets the model call the servers' tools. A server that keeps state by session gives each episode its own."""

    gives_reward = False

    def __init__(self, addresses: list[str]) -> None:
        self._addresses = addresses

    async def play(self, start: Start, policy: Policy) -> End:
        address = self._addresses[0]
        try:
            async with AsyncExitStack() as sessions:
                tools: dict[str, tuple[Client, Json]] = {}
                for address in self._addresses:
                    client = await sessions.enter_async_context(Client(address))
                    for schema in await _schemas_of(client):
                        if (name := schema["function"]["name"]) in tools:
                            raise UserCodeBug(f"two MCP servers have a tool named {name:.100}")
                        tools[name] = client, schema
                address = " or ".join(self._addresses)
                return await _play(tools, start, policy)
        except Exception as error:
            while isinstance(error, ExceptionGroup):  # The client's tasks wrap whatever passes through them.
                error = error.exceptions[0]
            if isinstance(error, ScoringError):
                raise error from None
            raise Outage(brief(redact(f"the MCP server {address} failed: {type(error).__name__}: {error}"))) from None


async def _schemas_of(client: Client) -> list[Json]:
    pages = [await client.list_tools()]
    while cursor := pages[-1].next_cursor:
        pages.append(await client.list_tools(cursor=cursor))
    return [
        {
            "type": "function",
            "function": {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema},
        }
        for page in pages
        for tool in page.tools
    ]


async def _play(tools: dict[str, tuple[Client, Json]], start: Start, policy: Policy) -> End:
    if not tools:
        raise UserCodeBug("the MCP servers have no tools")
    dialogue = Dialogue(policy, start, [schema for _, schema in tools.values()], finds_calls=True)
    used = ToolUse()

    async def answer(call: Json) -> tuple[str, bool]:
        """Returns a call's result or error text, and whether the call failed."""
        name = call["function"]["name"]
        if name not in tools:
            return f"There is no tool {name:.100}. The tools are: {', '.join(tools)}.", True
        try:
            result = await tools[name][0].call_tool(name, call["function"]["arguments"])
        except MCPError as error:
            if error.code not in (INVALID_PARAMS, METHOD_NOT_FOUND):
                raise
            return error.message, True
        text = _text_of(result)
        if result.is_error:
            used.raised.setdefault(name, []).append(brief(text))
        else:
            used.add(name, call["id"], text)
        return text, result.is_error

    while calls := await dialogue.next_calls():
        for call, (text, failed) in zip(calls, await asyncio.gather(*map(answer, calls)), strict=True):
            dialogue.tell_result(call, text, failed=failed)
    return used.added_to(dialogue.end(None))


def _text_of(result: Any) -> str:
    if not result.content and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False)
    blocks = (getattr(block, "resource", block) for block in result.content)
    return "\n".join(map(_content_of, blocks))


def _content_of(block: Any) -> str:
    kind = getattr(block, "type", "binary")
    if kind == "image":
        return of_data_url(f"data:;base64,{block.data}")
    return getattr(block, "text", None) or f"[{kind} content]"

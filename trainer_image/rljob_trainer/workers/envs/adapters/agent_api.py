"""Serves each episode's model through OpenAI's and Anthropic's APIs, on the worker's loopback server."""

import hmac
import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from aiohttp import web
from pydantic import ValidationError

from rljob_api.base import Json
from rljob_trainer.text.thinking import Form, with_thinking_apart
from rljob_trainer.workers.envs.adapters.anthropic_format import AnthropicFormat
from rljob_trainer.workers.envs.adapters.base import Policy
from rljob_trainer.workers.envs.adapters.openai_format import MODEL, ChatFormat, ChatRequest, Conversations
from rljob_trainer.workers.envs.adapters.responses_format import ResponsesFormat
from rljob_trainer.workers.envs.protocol import MAX_ERROR_TEXTS, Ask, AtLimit, End, Reply
from rljob_trainer.workers.errors import ScoringError

BASE = "/agents/{episode}/v1"
# A client that serves many episodes uses this in place of an episode's name, and gives the episode's key as the model.
BY_MODEL = "by-model"
Format = type[ChatFormat | ResponsesFormat | AnthropicFormat]
# Anthropic's client adds /v1 to the base URL, and OpenAI's client expects the base URL to end with it.
_FORMATS: dict[str, Format] = {
    "/chat/completions": ChatFormat,
    "/responses": ResponsesFormat,
    "/messages": AnthropicFormat,
    "/v1/messages": AnthropicFormat,
}


class AgentSession:
    """Holds the state of one agent's episode.

    An agent sends its whole conversation with every request, so the session finds the earlier turn, if any, that the
    request continues.
    """

    def __init__(self, policy: Policy, form: Form = Form.SPLIT) -> None:
        self._form = form
        self.name = secrets.token_hex(8)
        self.key = f"{self.name}.{secrets.token_urlsafe(24)}"
        self.conversations: Conversations = {}
        self.at_limit = False
        # Only malformed calls and calls of unknown tools are listed, because the agent runs its tools itself.
        self.tool_errors: list[str] = []
        self._policy = policy
        # Conversations form a trie, in which a node and a message map to the next node.
        self._nodes: dict[tuple[int, str], int] = {}
        self._turn_at: dict[int, int] = {}  # The node at which a reply ends maps to the reply's turn.

    async def complete(self, request: ChatRequest) -> Reply | AtLimit:
        messages = request.conversation()
        node = self._node_after(-1, json.dumps(request.tools, sort_keys=True))
        follows = None
        known = 0
        for count, message in enumerate(messages, 1):
            node = self._node_after(node, _message_key(message))
            if node in self._turn_at:
                follows = self._turn_at[node]
                known = count
        ask = Ask(
            follows=follows,
            messages=messages[known:],
            tools=request.tools or None,
            finds_calls=bool(request.tools) and request.tool_choice != "none",
            max_tokens=request.max_completion_tokens or request.max_tokens,
            stop_strings=request.stop_strings,
        )
        answer = await self._policy.ask(ask)
        if isinstance(answer, AtLimit):
            self.at_limit = True
            return answer
        if self._form is Form.SPLIT:
            answer.message = with_thinking_apart(answer.message)
        if stop := request.first_stop_in(answer.message["content"]):
            answer.stop_string = stop
            answer.message["content"] = answer.message["content"].partition(stop)[0]
        if request.parallel_tool_calls is False and "tool_calls" in answer.message:
            del answer.message["tool_calls"][1:]
        self._turn_at[self._node_after(node, _message_key(answer.message))] = answer.turn
        called = [call["function"]["name"] for call in answer.message.get("tool_calls", ())]
        self.tool_errors += [answer.malformed] if answer.malformed else []
        self.tool_errors += [f"There is no tool {name:.100}." for name in called if name not in request.tool_names]
        return answer

    def end(self, reward: float | None, *, gave_up: bool = False) -> End:
        errors = self.tool_errors
        return End(reward=reward, tool_errors=len(errors), tool_error_texts=errors[:MAX_ERROR_TEXTS], gave_up=gave_up)

    def _node_after(self, node: int, step: str) -> int:
        return self._nodes.setdefault((node, step), len(self._nodes))


class AgentApi:
    """Holds the sessions of the episodes that are under way, and answers their requests."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._sessions: dict[str, AgentSession] = {}

    def routes(self) -> list[web.RouteDef]:
        return [
            *(web.post(BASE + path, partial(self._complete, kind)) for path, kind in _FORMATS.items()),
            web.get(f"{BASE}/models", self._models),
            web.route("*", BASE + "/{other:.*}", self._other),
        ]

    def base_url(self, episode: str) -> str:
        return self._address + BASE.format(episode=episode)

    @contextmanager
    def session(self, policy: Policy, form: Form) -> Iterator[AgentSession]:
        session = AgentSession(policy, form)
        self._sessions[session.name] = session
        try:
            yield session
        finally:
            del self._sessions[session.name]

    def _session(self, request: web.Request, kind: Format, model: str = "") -> AgentSession:
        name = request.match_info["episode"]
        key = request.headers.get("x-api-key") or request.headers.get("authorization", "").removeprefix("Bearer ")
        if name == BY_MODEL:
            key = model
            name = key.partition(".")[0]
        if not (session := self._sessions.get(name)):
            raise _refusal(web.HTTPNotFound, kind, "This episode has ended.")
        if not hmac.compare_digest(key.encode(errors="replace"), session.key.encode()):
            raise web.HTTPUnauthorized
        return session

    async def _complete(self, kind: Format, request: web.Request) -> web.Response:
        body = await request.read()
        try:
            is_by_model = request.match_info["episode"] == BY_MODEL
            session = self._session(request, kind, ChatRequest.model_validate_json(body).model if is_by_model else "")
            exchange = kind(body, session.conversations)
            answer = await session.complete(exchange.request)
        except ValidationError as error:
            first = error.errors()[0]
            # pydantic also lists the type that it tried, such as list[...], which is no part of the request.
            field = ".".join(part for part in map(str, first["loc"]) if "[" not in part)
            why = f"{field}: {first['msg'].removeprefix('Value error, ')}"
            raise _refusal(web.HTTPBadRequest, kind, why) from None
        except ScoringError as error:
            raise _refusal(web.HTTPBadRequest, kind, str(error)) from None
        if isinstance(answer, AtLimit):
            raise _refusal(web.HTTPBadRequest, kind, answer.why, "context_length_exceeded")
        if exchange.request.stream:
            return web.Response(text=exchange.stream(answer), content_type="text/event-stream")
        return web.json_response(exchange.whole(answer))

    async def _models(self, request: web.Request) -> web.Response:
        self._session(request, ChatFormat)
        model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "rljob"}
        return web.json_response({"object": "list", "data": [model]})

    async def _other(self, _: web.Request) -> web.Response:
        why = "An episode serves only /chat/completions, /responses, /v1/messages and /models."
        raise _refusal(web.HTTPNotFound, ChatFormat, why)


def _refusal(
    status: type[web.HTTPBadRequest | web.HTTPNotFound], kind: Format, why: str, code: str | None = None
) -> web.HTTPError:
    return status(text=json.dumps(kind.error(why, code)), content_type="application/json")


def _message_key(message: Json) -> str:
    """Returns a key that is equal for a reply and for the agent's copy of that reply.

    The agent may have trimmed the copy, reformatted the arguments of its tool calls, or given the calls new IDs.
    """
    calls = [[call["function"]["name"], call["function"]["arguments"]] for call in message.get("tool_calls", ())]
    content = message["content"].strip() if message["role"] == "assistant" else message["content"]
    return json.dumps([message["role"], content, calls], sort_keys=True)

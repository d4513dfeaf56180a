"""Defines the messages between the orchestrator and a worker, which use one WebSocket for each episode.

The worker runs the user's code and drives the episode: the worker asks for the model's replies, and says when the
episode has ended. The worker sends only chat messages that are new, and never sees a token. Every message is JSON and
is validated, because a worker is not trusted.
"""

import json
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from typing import Annotated, Any, Literal

import aiohttp
from aiohttp import web
from pydantic import AfterValidator, BaseModel, Field, TypeAdapter, ValidationError

from rljob_api.base import Json
from rljob_api.errors import InputError, JobError
from rljob_api.sandbox import TaskImage
from rljob_trainer.workers.errors import (
    MAX_SCORE,
    CompletionBug,
    ConnectionFailed,
    Outage,
    SandboxLost,
    ScoringError,
    UserCodeBug,
    brief,
)
from rljob_trainer.workers.variables import masked

ROUTE = "/episode"
MAX_MIB = 32  # One message may have at most this many MiB.
MAX_ERROR_TEXTS = 8  # An episode reports the text of at most this many failed tool calls, for warnings to quote.
_CLOSE_SECONDS = 0.5  # The other side has this long to agree to close the WebSocket.


class Disconnected(ScoringError):
    """The other side of the WebSocket has gone."""


class WorkerEnded(ScoringError):
    """The process that ran the user's code has crashed."""


class EpisodeTimeout(ScoringError):
    """The user's code has used up environment.timeoutSeconds, and may never return."""


def _is_a_message(message: Json) -> Json:
    if not isinstance(message.get("role"), str) or not isinstance(message.get("content"), str):
        raise ValueError("a message needs a role and text content")
    return message


ChatMessages = list[Annotated[Json, AfterValidator(_is_a_message)]]
_ERRORS = {
    kind.__name__: kind
    for kind in (
        InputError,
        UserCodeBug,
        CompletionBug,
        ConnectionFailed,
        Outage,
        SandboxLost,
        WorkerEnded,
        EpisodeTimeout,
    )
}


class Describe(BaseModel):
    """Asks the worker for a Description. The orchestrator sends this message instead of Start."""

    type: Literal["describe"] = "describe"


class Description(BaseModel):
    """Carries the worker's report on the code that it has loaded."""

    type: Literal["description"] = "description"
    code: str | None  # The digest in `code` changes when the user's code changes.
    gives_reward: bool  # True means that the environment may give a reward of its own.


class Start(BaseModel):
    """Tells the worker to run an episode for one row."""

    type: Literal["start"] = "start"
    row: Json
    prompt: ChatMessages
    tools: list[Json] | None = None  # The row itself may list the schemas of its tools.
    wants_attributes: bool = False  # True means that a reward may read the attributes of the user's object.


class Queued(BaseModel):
    """Tells the orchestrator that the episode has begun or ceased to wait for a free session at a server.

    The wait does not count against the episode's time limit.
    """

    type: Literal["queued"] = "queued"
    waits: bool


class Ask(BaseModel):
    """Asks the orchestrator for a reply from the model. A worker may have several such requests under way at once."""

    type: Literal["ask"] = "ask"
    number: int = 0
    follows: int | None = Field(None, ge=0)  # `messages` continue the conversation of the turn with this number.
    messages: ChatMessages
    tools: list[Json] | None = None
    finds_calls: bool = False  # If true, the reply is searched for tool calls.
    max_tokens: int | None = Field(None, ge=1)  # A request can only lower the job's own token limit.
    stop_strings: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field([], max_length=16)


class Reply(BaseModel):
    """Carries the model's reply to the Ask that has the same number."""

    type: Literal["reply"] = "reply"
    number: int
    turn: int
    message: Json
    malformed: str | None  # If the reply has a tool call that cannot be parsed, this text says why.
    truncated: bool
    prompt_tokens: int
    completion_tokens: int
    stop_string: str | None = None  # The worker sets this field if it cuts the reply at a stop string.


class AtLimit(BaseModel):
    """Tells the worker that the Ask with the same number gets no reply, because the episode is at a limit."""

    type: Literal["at limit"] = "at limit"
    number: int
    why: str


class WantSandbox(BaseModel):
    """Asks the orchestrator for the episode's sandbox. The wait does not count against the episode's time limit."""

    type: Literal["want sandbox"] = "want sandbox"
    task_image: TaskImage | None = None


class SandboxReady(BaseModel):
    """Tells the worker how to call the episode's sandbox."""

    type: Literal["sandbox ready"] = "sandbox ready"
    host: str
    port: int
    key: str
    instance: str | None


class End(BaseModel):
    """Tells the orchestrator that the episode is over."""

    type: Literal["end"] = "end"
    reward: float | None = Field(None, ge=-MAX_SCORE, le=MAX_SCORE)
    messages: ChatMessages = []  # Only the messages after the model's last reply are sent here.
    tool_errors: int = Field(0, ge=0)
    tool_error_texts: list[str] = Field([], max_length=MAX_ERROR_TEXTS)
    tools_that_worked: list[str] = []
    tools_that_raised: dict[str, list[str]] = {}  # Each tool's name maps to the errors that its calls raised.
    attributes: Json = {}
    results: dict[str, list[Any]] = {}  # Tool results that are lists are kept by the ID of their call.
    # If `solved` is set, it decides whether the episode is correct, and the reward does not.
    solved: bool | None = None
    gave_up: bool = False  # An agent has given up if it raised an error after it had reached a limit.


class Failure(BaseModel):
    """Reports an error of the worker, or of the pod that runs the worker."""

    type: Literal["failure"] = "failure"
    kind: str
    text: str

    @classmethod
    def of(cls, error: JobError) -> "Failure":
        return cls(kind=type(error).__name__, text=str(error))

    def error(self) -> JobError:
        return _ERRORS.get(self.kind, ScoringError)(brief(self.text))


class TimedOut(BaseModel):
    """Tells a pod that the orchestrator has given up the episode, and that the episode's worker may be stuck."""

    type: Literal["timed out"] = "timed out"


Message = (
    Describe
    | Description
    | Start
    | Queued
    | Ask
    | Reply
    | AtLimit
    | WantSandbox
    | SandboxReady
    | End
    | Failure
    | TimedOut
)
_MESSAGE: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="type")])


class Channel:
    """Sends and receives messages at one end of an episode's WebSocket."""

    def __init__(self, socket: web.WebSocketResponse | aiohttp.ClientWebSocketResponse) -> None:
        self._socket = socket
        self.secrets: Collection[str] = ()  # The values of these variables are masked in every message that is sent.

    async def send(self, message: Message) -> None:
        """Sends a message. A value that JSON cannot represent is sent as its text."""
        fields = masked(vars(message), self.secrets) if self.secrets else vars(message)
        data = json.dumps(fields, ensure_ascii=False, default=str).encode(errors="replace")
        if len(data) > MAX_MIB << 20:
            raise ScoringError(f"a message has {len(data) >> 20} MiB, and may have at most {MAX_MIB}")
        try:
            await self._socket.send_bytes(data)
        except (ConnectionError, aiohttp.ClientError):
            raise Disconnected("the connection was lost") from None

    async def receive(self) -> Message:
        frame = await self._socket.receive()
        if frame.type is not aiohttp.WSMsgType.BINARY:
            raise Disconnected("the connection was lost")
        try:
            return _MESSAGE.validate_json(frame.data)
        except ValidationError as error:
            raise UserCodeBug(f"a message cannot be read: {error.errors()[0]['msg']}") from None


@asynccontextmanager
async def connect(url: str, key: str, heartbeat: float | None = None) -> AsyncIterator[Channel]:
    """Opens a channel. With a `heartbeat`, a peer that is silent for about that many seconds counts as gone."""
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(sock_connect=5)) as session:
        try:
            socket = await session.ws_connect(
                url,
                headers={"authorization": f"Bearer {key}"},
                heartbeat=heartbeat,
                max_msg_size=(MAX_MIB + 1) << 20,
                timeout=aiohttp.ClientWSTimeout(ws_close=_CLOSE_SECONDS),
            )
        except (aiohttp.ClientError, OSError) as error:
            raise Disconnected(f"{type(error).__name__}: {error}") from None
        try:
            yield Channel(socket)
        finally:
            await socket.close()


async def accept(request: web.Request, heartbeat: float | None = None) -> tuple[web.WebSocketResponse, Channel]:
    """Accepts a WebSocket. Returns the response that the request's handler must return, and the channel."""
    socket = web.WebSocketResponse(heartbeat=heartbeat, max_msg_size=(MAX_MIB + 1) << 20, timeout=_CLOSE_SECONDS)
    await socket.prepare(request)
    return socket, Channel(socket)

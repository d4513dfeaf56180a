"""Defines the interface of an environment adapter, and the classes through which an adapter talks to the model."""

import asyncio
from collections.abc import Callable
from itertools import count
from typing import Protocol

from rljob_api.base import Json
from rljob_api.sandbox import SANDBOX
from rljob_trainer.workers.envs.adapters.content import as_content
from rljob_trainer.workers.envs.protocol import (
    MAX_ERROR_TEXTS,
    Ask,
    AtLimit,
    Channel,
    End,
    Queued,
    Reply,
    SandboxReady,
    Start,
    WantSandbox,
)
from rljob_trainer.workers.errors import brief
from rljob_trainer.workers.sandboxes.client import Connection, Sandbox, takes_sandbox

_ENDED = "This episode has ended."


class Policy:
    """Lets one episode ask the orchestrator for the model's replies, and for its sandbox."""

    def __init__(self, channel: Channel, *, has_sandbox: bool = False) -> None:
        self.has_sandbox = has_sandbox  # In a job without sandboxes, a parameter named sandbox is like any other.
        self._channel = channel
        self._sandbox: asyncio.Future[Connection] | None = None
        self._numbers = count()
        self._is_closed = False
        self._waiting: dict[int, asyncio.Future[Reply | AtLimit]] = {}

    async def ask(self, ask: Ask) -> Reply | AtLimit:
        number = next(self._numbers)
        if self._is_closed:
            return AtLimit(number=number, why=_ENDED)
        self._waiting[number] = answer = asyncio.Future[Reply | AtLimit]()
        await self._channel.send(ask.model_copy(update={"number": number}))
        return await answer

    async def sandbox(self, task_image: str | None = None) -> Connection:
        """Returns the episode's sandbox, which is made when it is first asked for."""
        if not self._sandbox:
            self._sandbox = asyncio.Future()
            await self._channel.send(WantSandbox(task_image=task_image))
        return await asyncio.shield(self._sandbox)

    async def sandbox_for(self, function: Callable[..., object]) -> dict[str, Sandbox]:
        """Returns the keyword that gives the sandbox to a function of the user's, if the function takes it."""
        return {SANDBOX: Sandbox(await self.sandbox())} if self.has_sandbox and takes_sandbox(function) else {}

    async def say_queued(self, waits: bool) -> None:
        await self._channel.send(Queued(waits=waits))

    async def listen(self) -> None:
        """Passes each answer to the request that waits for it, until the orchestrator closes the connection."""
        while isinstance(answer := await self._channel.receive(), Reply | AtLimit | SandboxReady):
            if isinstance(answer, SandboxReady):
                assert self._sandbox
                self._sandbox.set_result(Connection(answer.host, answer.port, answer.key, answer.instance))
            elif not (waiting := self._waiting.pop(answer.number)).done():
                waiting.set_result(answer)

    def close(self) -> None:
        """Answers every open request with AtLimit, since nothing else could end an agent's thread that is waiting."""
        self._is_closed = True
        for number, waiting in self._waiting.items():
            if not waiting.done():
                waiting.set_result(AtLimit(number=number, why=_ENDED))


class EnvAdapter(Protocol):
    """Runs the episodes of one kind of environment, many at a time.

    An error in an adapter's constructor is a failure to load the environment.
    """

    gives_reward: bool  # True means that the environment may give a reward of its own.

    async def play(self, start: Start, policy: Policy) -> End: ...


class Dialogue:
    """Runs an episode in which the model and the environment take turns."""

    def __init__(self, policy: Policy, start: Start, tools: list[Json] | None, *, finds_calls: bool = False) -> None:
        self._policy = policy
        self._tools = tools
        self._finds_calls = finds_calls
        self._last_turn: int | None = None
        self._unsent = [dict(message) for message in start.prompt]
        self._tool_errors: list[str] = []
        self.is_at_limit = False

    def add_to_prompt(self, content: object, separator: str = "") -> None:
        """Appends `content` to the last message of the prompt, unless `content` is None."""
        last = self._unsent[-1]
        if content is not None:
            last["content"] += (separator if last["content"] else "") + as_content(content)

    def tell(self, observation: object) -> None:
        self._unsent.append({"role": "user", "content": "" if observation is None else as_content(observation)})

    def tell_result(self, call: Json | None, result: object, *, failed: bool = False) -> None:
        """Adds a tool's result in TRL's format. A `call` of None stands for a call that was malformed."""
        whose = {"name": call["function"]["name"], "tool_call_id": call["id"]} if call else {}
        self._unsent.append({"role": "tool", **whose, "content": as_content({"error": result} if failed else result)})
        if failed:
            self._tool_errors.append(brief(f"{call['function']['name']}: {result}" if call else str(result)))

    async def reply(self) -> Reply | None:
        """Returns the model's next reply, or None if the episode is at a limit."""
        ask = Ask(follows=self._last_turn, messages=self._unsent, tools=self._tools, finds_calls=self._finds_calls)
        answer = await self._policy.ask(ask)
        if isinstance(answer, AtLimit):
            self.is_at_limit = True
            return None
        self._last_turn = answer.turn
        self._unsent = []
        return answer

    async def next_calls(self) -> list[Json]:
        """Returns the model's next tool calls, or an empty list when the episode is over.

        After a malformed call, the model is shown the error and is asked again.
        """
        while (reply := await self.reply()) and reply.malformed:
            self.tell_result(None, reply.malformed, failed=True)
        return list(reply.message.get("tool_calls", ())) if reply else []

    def end(self, reward: float | None, attributes: Json | None = None, solved: bool | None = None) -> End:
        unread = [message for message in self._unsent if message["content"]]
        return End(
            reward=reward,
            messages=unread,
            tool_errors=len(self._tool_errors),
            tool_error_texts=self._tool_errors[:MAX_ERROR_TEXTS],
            attributes=attributes or {},
            solved=solved,
        )

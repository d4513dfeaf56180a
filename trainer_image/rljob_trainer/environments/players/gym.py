"""`gym`: an environment that answers each reply with the next user message."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rljob_api import InputError
from rljob_trainer.environments.players.base import Conversation, Policy
from rljob_trainer.environments.players.calling import Caller, as_reward, attributes_of
from rljob_trainer.environments.protocol import End, Start
from rljob_trainer.rewards.errors import RewardBug


class GymPlayer:
    """Each episode has an instance of its own."""

    gives_reward = True

    def __init__(self, make: Callable[[], Any]) -> None:
        for method in ("reset", "step") if isinstance(make, type) else ():
            if not hasattr(make, method):
                raise InputError(f"{make.__name__} has no method {method}")
        self._make = make
        self._is_async = inspect.iscoroutinefunction(getattr(make, "step", None))

    async def play(self, start: Start, policy: Policy) -> End:
        caller = Caller()
        game = self._make() if self._is_async else await caller.call(self._make)  # the former may need the loop
        close = getattr(game, "close", lambda: None)
        try:
            end = await _play(game, caller, start, policy)
        except BaseException:
            with suppress(Exception):  # it would hide the first error
                await caller.call(close)
            raise
        await caller.call(close)
        return end


async def _play(game: Any, caller: Caller, start: Start, policy: Policy) -> End:
    conversation = Conversation(policy, start, start.tools)
    first = await caller.call_with_row(game.reset, start)
    conversation.add_to_prompt(first[0] if isinstance(first, tuple) else first)  # Gymnasium's comes with an info
    total = 0.0
    done = False
    while not done and (reply := await conversation.reply()):
        observation, reward, done = _unpacked(await caller.call(game.step, reply.message["content"]))
        conversation.tell(observation)
        total += as_reward(reward, "step()") or 0
    return conversation.end(total, await caller.call(attributes_of, game) if start.wants_attributes else None)


def _unpacked(result: object) -> tuple[object, object, bool]:
    match result:
        case (_, bool(), done) if type(done) in (int, float):
            raise RewardBug(f"step() returned {result!r:.100}, in which the reward and done seem to be swapped")
        case (observation, reward, done):
            return observation, reward, bool(done)
        case (observation, reward, terminated, truncated, _):
            return observation, reward, bool(terminated or truncated)
    raise RewardBug(f"step() returned {result!r:.100}. Return (observation, reward, done), or Gymnasium's five values")

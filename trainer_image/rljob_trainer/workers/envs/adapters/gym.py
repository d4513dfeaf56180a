"""Implements `environment.gym`, in which the environment answers each reply with the next user message."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rljob_api import InputError
from rljob_trainer.workers.envs.adapters.base import Dialogue, Policy
from rljob_trainer.workers.envs.adapters.calling import Caller, as_observation, as_reward, attributes_of
from rljob_trainer.workers.envs.adapters.success import is_solved
from rljob_trainer.workers.envs.protocol import End, Start
from rljob_trainer.workers.errors import UserCodeBug


class GymAdapter:
    """Runs each episode on a new instance of the user's class."""

    gives_reward = True

    def __init__(self, make: Callable[[], Any]) -> None:
        for method in ("reset", "step") if isinstance(make, type) else ():
            if not hasattr(make, method):
                raise InputError(f"{make.__name__} has no method {method}")
        self._make = make
        self._is_async = inspect.iscoroutinefunction(getattr(make, "step", None))

    async def play(self, start: Start, policy: Policy) -> End:
        caller = Caller()
        # The constructor of an async environment may need the event loop.
        game = self._make() if self._is_async else await caller.call(self._make)
        close = getattr(game, "close", lambda: None)
        try:
            end = await _play(game, caller, start, policy)
        except BaseException:
            with suppress(Exception):  # An error in close() would hide the first error.
                await caller.call(close)
            raise
        await caller.call(close)
        return end


async def _play(game: Any, caller: Caller, start: Start, policy: Policy) -> End:
    dialogue = Dialogue(policy, start, start.tools)
    first = await caller.call_with_row(game.reset, start, policy)
    observation = first[0] if isinstance(first, tuple) else first  # Gymnasium returns (observation, info).
    dialogue.add_to_prompt(as_observation(observation, "reset()"))
    rewards: list[float] = []
    done = is_cut = False
    info = None
    while not done and not is_cut and (reply := await dialogue.reply()):
        result = await caller.call(game.step, reply.message["content"], **await policy.sandbox_for(game.step))
        observation, reward, done, is_cut, info = _unpacked(result)
        dialogue.tell(as_observation(observation, "step()"))
        rewards.append(as_reward(reward, "step()") or 0)
    attributes = await caller.call(attributes_of, game) if start.wants_attributes else None
    return dialogue.end(sum(rewards, 0.0), attributes, is_solved(rewards, info, is_at_limit=not done))


def _unpacked(result: object) -> tuple[object, object, bool, bool, object]:
    """Converts the result of step() to Gymnasium's (observation, reward, terminated, truncated, info)."""
    match result:
        case (_, bool(), done) if type(done) in (int, float):
            raise UserCodeBug(f"step() returned {result!r:.100}, in which the reward and done seem to be swapped")
        case (observation, reward, done):
            return observation, reward, bool(done), False, None
        case (observation, reward, terminated, truncated, info):
            return observation, reward, bool(terminated), bool(truncated), info
    raise UserCodeBug(
        f"step() returned {result!r:.100}. Return (observation, reward, done), or Gymnasium's five values"
    )

"""Implements `environment.agent`, by giving the user's own loop an API for each episode."""

from collections.abc import Callable
from typing import Any

from rljob_api import InputError
from rljob_trainer.text.thinking import Form
from rljob_trainer.workers.envs.adapters.agent_api import AgentApi
from rljob_trainer.workers.envs.adapters.base import Policy
from rljob_trainer.workers.envs.adapters.calling import Caller, as_reward
from rljob_trainer.workers.envs.protocol import End, Start


class AgentAdapter:
    """Runs the user's agent for each episode."""

    gives_reward = True

    def __init__(self, run: Callable[..., Any], api: AgentApi, form: Form) -> None:
        if not callable(run):
            raise InputError("the agent is no function")
        self._run = run
        self._api = api
        self._form = form

    async def play(self, start: Start, policy: Policy) -> End:
        """Runs the agent on one row.

        An agent that raises an error after it has reached a limit has given up its task. Such an episode ends with a
        reward of 0, and is not retried.
        """
        with self._api.session(policy, self._form) as session:
            given = {"base_url": self._api.base_url(session.name), "api_key": session.key}
            try:
                reward = await Caller().call_with_row(self._run, start, policy, **given)
            except Exception:
                if not session.at_limit:
                    raise
                return session.end(0, gave_up=True)
        return session.end(as_reward(reward, "the agent"))

"""Tests the parameter named sandbox, in each place where users' code may have it."""

import asyncio

import psutil
import pytest

from rljob_trainer.workers.errors import Outage
from tests.trainer.workers.envs.stage import call, said

CODE = '''
def shell(command: str, sandbox) -> str:
    """Runs a command.

    Args:
        command: The command.
        sandbox: The episode's sandbox.
    """
    return sandbox.run(command, 5)

class Notes:
    def reset(self, word, sandbox):
        sandbox.write("word", word)

    async def append(self, text: str, sandbox):
        """Appends a text.

        Args:
            text: The text.
        """
        await sandbox.run("cat >> word", input=text)
        return await sandbox.read("word")

    def get_reward(self, sandbox):
        return len(sandbox.read("word"))

class Game:
    def reset(self, sandbox):
        self.sandbox = sandbox

    def step(self, reply):
        try:
            return self.sandbox.run(reply, 5).stdout, 1, True
        except Exception:
            return "", 0, True

async def agent(base_url, api_key, sandbox):
    import openai
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        response = await client.responses.create(model="any", input="Type.")
    return (await sandbox.run(response.output_text)).exit_code

def lines(completions, sandbox):
    return [int(each.run("cat log | wc -l").stdout) for each in sandbox]

def runs(solution_str, sandbox, **_):
    return sandbox.run(solution_str).exit_code
'''


def test_a_tool_gets_its_episodes_own_sandbox_and_the_model_neither_sees_nor_sets_it(stage):
    script = [call("shell", command="echo x >> log; cat log", sandbox="mine"), call("shell", command="cat log"), "."]
    episodes = stage.play(CODE, {"tools": ["mine:shell"]}, script, episodes=5, sandbox={"concurrency": 2})
    assert [said(episode, "tool") for episode in episodes] == [["x", "x"]] * 5
    assert "sandbox" not in stage.renderer.spell(stage.engine.requests[0].prompt)
    assert (stage.sandboxes.usage.in_use, sum(stage.sandboxes.usage.waits.counts)) == (0, 5)


def test_a_factory_and_an_agent_get_it_too(stage):
    script = [call("append", text="!"), "."]
    episodes = stage.play(CODE, {"factory": "mine:Notes"}, script, [{"word": "a"}, {"word": "bcd"}], sandbox={})
    assert [(said(each, "tool"), each.score.reward) for each in episodes] == [(["a!"], 2), (["bcd!"], 4)]
    (episode,) = stage.play(CODE, {"agent": "mine:agent"}, ["exit 7"], sandbox={})
    assert episode.score.reward == 7


def test_a_reward_looks_into_each_episodes_sandbox_and_groups_do_not_starve_each_other(stage):
    rewards = [{"python": {"function": "mine:lines", "configMap": "code"}}, {"code": {}}]
    script = [call("shell", command="seq 3 > log"), "x = 1"]
    rows = [{"tests": "assert x == 1"}] * 3
    episodes = stage.play(CODE, {"tools": ["mine:shell"]}, script, rows, 2, rewards=rewards, sandbox={"concurrency": 4})
    assert [episode.score.terms for episode in episodes] == [{"python": 3, "code": 1}] * 6


def test_without_sandboxes_the_parameter_is_an_error_that_says_how_to_get_one(stage):
    (episode,) = stage.play(CODE, {"gym": "mine:Game"}, ["true"])
    assert "set spec.sandbox" in str(episode.score.error)


@pytest.mark.parametrize("retries", [0, 1])
def test_a_lost_sandbox_is_an_outage_even_if_the_environment_hides_it_and_a_retry_gets_a_new_one(stage, retries):
    def script(_):
        for process in psutil.Process().children(recursive=True):
            if process.name() != "bwrap" and "/rljob/supervisor.py" in process.cmdline():
                process.kill()
                psutil.wait_procs([process], 0.5)
        return "echo hello"

    spec = stage.spec(CODE, {"gym": "mine:Game"}, sandbox={}, errorPolicy={"retries": retries})
    (episode,) = asyncio.run(stage.run(spec, script))
    assert episode.score.reward == 1 if retries else isinstance(episode.score.error, Outage)
    assert (len(stage.engine.requests), stage.sandboxes.usage.failures["lost"]) == (1, 1)

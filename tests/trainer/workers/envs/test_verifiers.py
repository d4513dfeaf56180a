"""Tests `environment.verifiers` against the real package, in worker processes that can reach only loopback."""

import asyncio
from functools import partial

import pytest

from rljob_trainer.workers.envs.local import LocalWorkers
from rljob_trainer.workers.variables import Access
from tests.trainer.workers.envs.stage import call, said
from tools.programs import TOOLS, program

pytestmark = pytest.mark.slow

TASKSET = """
import sys
import verifiers.v1 as vf

def only_loopback(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
        raise SystemExit(f"{arguments[0]} was looked up")

sys.addaudithook(only_loopback)

class Config(vf.TasksetConfig):
    factor: int = 1
    looks: bool = False

class Data(vf.TaskData):
    answer: str
    looks: bool

class Task(vf.Task[Data, vf.State, vf.TaskConfig]):
    @vf.reward(weight=2.0)
    async def right(self, trace, runtime) -> float:
        found = (await runtime.run(["sh", "-c", "cat answer; hostname"], {})).stdout if self.data.looks else None
        return float(found == f"{self.data.answer}\\nsandbox\\n" or trace.last_reply == self.data.answer)

class Products(vf.Taskset[Task, Config]):
    def load(self):
        for number in range(3):
            data = Data(prompt=f"Times {number}?", answer=str(number * self.config.factor), looks=self.config.looks)
            yield Task(data, self.config.task)

__all__ = ["Products"]
"""


@pytest.fixture
def play(stage, monkeypatch, tmp_path):
    program("verifiers-python")
    monkeypatch.setenv("HOME", str(tmp_path))
    packages = next((TOOLS / "verifiers").glob("lib/python*/site-packages"))
    monkeypatch.setenv("PYTHONPATH", str(packages), prepend=":")
    stage.workers = partial(LocalWorkers, access=Access())

    def played(script, seeds, kwargs, **changes):
        spec = stage.spec(TASKSET, {"verifiers": "unnamed", "kwargs": kwargs, "maxTurns": 2}, **changes)
        spec = spec.replace(environment=spec.environment.replace(verifiers=stage.name))
        return asyncio.run(stage.run(spec, script, [{"seed": seed} for seed in seeds]))

    return played


def test_a_taskset_gives_the_prompts_and_the_rewards(play, stage):
    wrong, right, beyond = play(["14"], [1, 2, 3], {"factor": 7})
    assert [(said(each, "user"), each.score.reward) for each in (wrong, right)] == [
        (["Times 1?"], 0),
        (["Times 2?"], 2),
    ]
    assert stage.text_of(right)[1] == "14<|im_end|>"
    assert "the taskset has 3 tasks" in str(beyond.score.error)


def test_the_models_shell_and_the_tasks_commands_run_in_the_sandbox_and_the_last_turn_is_scored(play, stage):
    (episode,) = play([call("bash", command="echo 2 > answer")], [2], {"looks": True}, sandbox={})
    assert (episode.score.error, episode.score.reward, len(episode.turns)) == (None, 2, 2)
    assert len(episode.to_samples(1)) == 1


def test_a_task_that_runs_commands_fails_without_a_sandbox(play):
    (episode,) = play(["2"], [2], {"looks": True})
    assert "Set spec.sandbox" in str(episode.score.error)

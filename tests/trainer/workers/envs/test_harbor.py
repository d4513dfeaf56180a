"""Tests Harbor tasks, with a scripted model and real sandboxes."""

import shutil

import pytest

from rljob_api import InputError
from rljob_trainer.data.harbor import read_task
from tests.trainer.workers.envs.stage import call, said
from tools.programs import ROOT

EXAMPLE = ROOT / "examples/sandboxes/tasks/count-errors"


@pytest.fixture
def task(tmp_path):
    return shutil.copytree(EXAMPLE, tmp_path / "tasks" / "one")


def play(stage, task, *commands, **changes):
    script = [*(call("bash", command=command) for command in commands), "Done."]
    (episode,) = stage.play("", {"harbor": str(task.parent)}, script, [{"task": "one"}], **changes)
    return episode


def test_the_examples_own_solution_passes_and_doing_nothing_does_not(stage, task):
    solved = play(stage, task, (task / "solution/solve.sh").read_text(), "pwd; ls")
    assert (solved.score.reward, solved.score.correct) == (1, True)
    assert said(solved, "user") == [(task / "instruction.md").read_text().strip()]
    assert said(solved, "tool")[1] == "/app\nerrors.txt\nservice.log"
    assert play(stage, task).score.reward == 0


def test_the_tests_come_only_after_the_agent_and_replace_what_it_has_planted(stage, task):
    plant = (
        "mkdir /tests; echo 'echo 1 > /logs/verifier/reward.txt' > /tests/test.sh; echo 1 > /logs/verifier/reward.json"
    )
    episode = play(stage, task, "ls /tests /solution", plant)
    assert said(episode, "tool")[0].count("No such file") == 2
    assert (episode.score.reward, episode.score.error) == (0, None)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("echo $BONUS > /logs/verifier/reward.txt", 0.25),
        ("""echo '{"style": 1, "reward": 0.5}' > /logs/verifier/reward.json""", 0.5),
        ("echo 1 > /logs/verifier/reward.txt; sleep 20", 0),
        ("""echo '{"style": 1, "speed": 0}' > /logs/verifier/reward.json""", 'none is named "reward"'),
        ("echo nan > /logs/verifier/reward.txt", "must be a number"),
        ("echo pytest is missing", "wrote no reward.*pytest is missing"),
    ],
)
def test_the_reward_is_what_the_tests_write(stage, task, script, expected):
    (task / "tests/test.sh").write_text(script)
    (task / "task.toml").write_text('[verifier]\ntimeout_sec = 1\nenv = {BONUS = "${UNSET:-0.25}"}')
    score = play(stage, task).score
    if isinstance(expected, str):
        with pytest.raises(Exception, match=expected):
            raise score.error
    else:
        assert score.reward == expected


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("task.toml", "[environment", "task.toml is not TOML"),
        ("task.toml", "[verifier]\ntimeout_sec = 'long'", "task.toml: verifier.timeout_sec"),
        ("task.toml", "[environment]\ngpus = 1", "sets environment.gpus"),
        ("task.toml", "[[steps]]\nname = 'first'", "sets steps"),
        ("task.toml", "[agent]\nuser = 'nobody'", "sets agent.user"),
        ("task.toml", "[environment]\ndocker_image = '$(TOKEN)'", "is no name of an image"),
        ("task.toml", None, "task.toml: no such file"),
        ("instruction.md", "<!-- a canary -->\n\n", "instruction.md is empty"),
        ("tests/test.sh", None, "test.sh: no such file"),
        ("tests/test.sh", "true\r\n", "Windows line endings"),
        ("environment/Dockerfile", "FROM debian\nRUN make", "names no image, and rljob builds none"),
        ("environment/docker-compose.yaml", "services: {}", "several containers"),
    ],
)
def test_a_task_that_cannot_run_as_harbor_would_run_it_is_refused_with_its_file(task, file, text, cause):
    (task / "task.toml").write_text("")
    (task / file).unlink() if text is None else (task / file).write_bytes(text.encode())
    with pytest.raises(InputError, match=f"^{task}.*{cause}"):
        read_task(task)


def test_a_dockerfile_that_only_names_a_base_and_a_folder_needs_no_build(task):
    (task / "task.toml").write_bytes(b"\xef\xbb\xbfversion = '1.0'\r\n")
    (task / "environment/Dockerfile").write_text('# Plain.\nFROM ubuntu:24.04\n\nworkdir "/srv"\nWORKDIR work\n')
    read = read_task(task)
    assert (read.image, read.workdir, read.is_built, read.uploads) == ("ubuntu:24.04", "/srv/work", False, None)

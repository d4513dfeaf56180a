"""Whole jobs with sandboxes, several environments and packages, on a tiny model."""

import json
import shutil
import zipfile

import pytest

from tests.helpers import COLOURS, assert_engine_agrees, code_map, game_job
from tools.programs import CHAT_TEMPLATES, ROOT
from tools.tiny import ANSWERS, policy_job

# The tiny model's words are no Python, so the reward puts a reply into a program itself.
RUNS_THE_REPLY = """
def typed(completions, answer, sandbox):
    printed = [each.run(["echo", text]).stdout.strip() for each, text in zip(sandbox, completions)]
    return [float(text == gold) for text, gold in zip(printed, answer)]
"""


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"uri": str(path), "configMap": None}


@pytest.mark.slow
def test_an_asynchronous_lora_job_runs_its_reward_in_sandboxes_and_resumes_on_two_ranks(runner, model):
    rewards = [{"python": {"function": "mine:typed", "configMap": "code"}, "correct": True}]
    grpo = {"promptsPerStep": 2, "generationsPerPrompt": 4, "maxStaleness": 1}
    job = policy_job(
        model, model={"lora": {"rank": 2}}, rewards=rewards, grpo=grpo, sandbox={"concurrency": 4}, maxSteps=1
    )
    assert runner(code_map(RUNS_THE_REPLY), job).status == 0
    job["spec"] |= {"maxSteps": 2, "trainer": {"gpus": 0, "replicas": 2}}
    run = runner(code_map(RUNS_THE_REPLY), job)
    assert [line["rollout"]["error_rate"] for line in run.lines[1:]] == [0, 0]
    job["spec"] |= {"trainer": {"gpus": 0}, "sandbox": {"concurrency": 3}}
    assert "Raise sandbox.concurrency by 1" in runner(code_map(RUNS_THE_REPLY), job, output="small").err


def test_a_row_whose_tests_cannot_be_read_is_refused_at_the_start(runner, model, tmp_path):
    rows = [{"prompt": f"say {word}", "tests": "assert x"} for word in ANSWERS] * 3
    rows[7] = {"prompt": "say it", "tests": "assert x ="}
    data = {"train": write_rows(tmp_path / "rows.jsonl", rows), "validation": None}
    run = runner(policy_job(model, data=data, rewards=[{"code": {}}]))
    assert run.status == 2
    assert 'rows.jsonl, line 8: the tests in column "tests" cannot be read' in run.err


def test_each_set_is_played_in_its_own_environment_or_gets_a_single_reply(runner, model):
    job = game_job(model, maxSteps=2, grpo={"promptsPerStep": 6, "generationsPerPrompt": 4})
    game = job["spec"].pop("environment")
    words = policy_job(model)["spec"]["data"]["train"]
    seeds = job["spec"]["data"]["train"]
    sets = [{"name": "long"} | seeds, {"name": "short"} | seeds, {"name": "words"} | words]
    job["spec"]["data"] = {"mixture": sets, "validation": [each | {"limit": 3} for each in sets]}
    job["spec"]["rewards"] = [{"exactMatch": {}, "datasets": ["words"]}]
    job["spec"]["environments"] = [
        game | {"name": "two-turns", "datasets": ["long"]},
        game | {"name": "one-turn", "datasets": ["short"], "maxTurns": 1},
    ]
    run = runner(COLOURS, job)
    assert run.status == 0, run.err
    assert_engine_agrees(run.lines)
    assert run.result["decidedBy"] == {"long": ["environment"], "short": ["environment"], "words": ["exactMatch"]}
    replies = {
        line["dataset"]: [each["role"] for each in line.get("messages", [])].count("assistant")
        for line in run.answers(2)
    }
    assert replies == {"long": 2, "short": 1, "words": 0}


@pytest.mark.parametrize("in_bucket", [False, True])
def test_a_folder_of_harbor_tasks_is_its_own_data(runner, tmp_path, request, in_bucket):
    tasks = tmp_path / "tasks"
    for name in ("train/a", "train/b", "held-out/c"):
        shutil.copytree(ROOT / "examples/sandboxes/tasks/count-errors", tasks / name)
    if in_bucket:
        import fsspec

        address = request.getfixturevalue("bucket").uri
        fsspec.filesystem("s3", skip_instance_cache=True).put(f"{tasks}/", f"{address}/", recursive=True)
    root = address if in_bucket else str(tasks)
    job = policy_job("HuggingFaceTB/SmolLM2-135M-Instruct", data=None, rewards=None, environment={"harbor": root})
    job["spec"]["model"]["chatTemplate"] = (CHAT_TEMPLATES / "qwen2_5.jinja").read_text()
    checked = runner.command("check", runner.write(job))
    assert "data.train: 3 rows" in checked.out
    assert "service.log" in checked.out
    assert "not those of the image" in checked.out
    if not in_bucket:
        (tasks / "train/a/task.toml").write_text('[environment]\nworkdir = "/usr/src/app"')
        assert "only a cluster's sandbox can write" in runner.command("check", runner.write(job)).err
    rows = write_rows(tmp_path / "rows.jsonl", [{"Task": "./held-out/c/"}, {"Task": "train/z"}])
    job["spec"]["data"] = {"train": {"uri": f"{root}/train"}, "validation": [{"name": "own", "uri": rows["uri"]}]}
    assert "line 2: environment.harbor has no task 'train/z'" in runner.command("check", runner.write(job)).err


@pytest.mark.slow
def test_packages_reach_users_code_and_not_the_trainer_and_are_installed_once(runner, model, tmp_path, monkeypatch):
    wheel = tmp_path / "made_up-1.0-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as files:
        files.writestr("made_up.py", "SCORE = 0.25")
        files.writestr(
            "made_up-1.0.dist-info/METADATA",
            "Metadata-Version: 2.1\nName: made-up\nVersion: 1.0\nRequires-Dist: pydantic",
        )
        files.writestr("made_up-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
        files.writestr("made_up-1.0.dist-info/RECORD", "")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HOME", str(tmp_path / "cache"))
    code = code_map("import made_up\ndef score(completions):\n    return [made_up.SCORE] * len(completions)")
    rewards = [{"python": {"function": "mine:score", "configMap": "code"}}]
    runs = [
        runner(code, policy_job(model, rewards=rewards, packages=[str(wheel)], maxSteps=0), output=name)
        for name in "ab"
    ]
    assert [run.result["validation"]["held-out"]["reward"] for run in runs] == [0.25, 0.25]
    assert ["Installing packages" in run.err for run in runs] == [True, False]
    with pytest.raises(ModuleNotFoundError):
        __import__("made_up")
    missing = runner(code, policy_job(model, rewards=rewards, packages=["no-such-package"]), output="c")
    assert (missing.status, "packages cannot be installed" in missing.err, "no-such-package" in missing.err) == (
        2,
        True,
        True,
    )

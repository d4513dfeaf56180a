import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

from rljob_api import Status
from rljob_api.manifest import parse_job, read_manifest
from rljob_api.status import Forecast, Validated
from rljob_cli.watch import describe
from tests.api.refusals import job
from tests.helpers import RLJOB, code_map, python_reward
from tools.programs import ROOT
from tools.tiny import data_map, policy_job

QUICKSTART = ROOT / "examples/quickstart.yaml"


def test_commands_that_need_no_torch_do_not_import_it(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "a", "completion": "b", "answer": "B."}\n')
    commands = [["validate", str(QUICKSTART)], ["render", str(QUICKSTART)], ["data", "a.jsonl"], ["init", "a.jsonl"]]
    commands += [["score", "--reward", "exactMatch", "a.jsonl"]]
    script = f"""
import sys, rljob_cli.nemo, rljob_cli.report.command, rljob_cli.watch
from rljob_cli.main import main
assert not any(map(main, {commands}))
assert not {{"torch", "transformers", "kopf"}} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "1.0"), done.stderr


def test_bad_input_exits_with_2_and_names_the_field(runner):
    run = runner.command("validate", QUICKSTART, "--set", "spec.grpo.topP=2")
    assert (run.status, run.out) == (2, "")
    assert "spec.grpo.topP: Input should be less than or equal to 1, not 2" in run.err


def test_no_validation_word_of_the_examples_is_trained_on():
    for example in (QUICKSTART, ROOT / "examples/rlhf.yaml"):
        (files,) = read_manifest(example).config_maps.values()
        train, held_out = (
            {line.split(b",")[0] for line in files[key].split()[1:]} for key in ("train.csv", "validation.csv")
        )
        assert len(held_out) > 20
        assert not train & held_out


@pytest.mark.parametrize(
    ("row", "kind"),
    [
        ({"q": "a", "answer": "#### 4"}, "math"),
        ({"q": "a", "answer": "yes"}, "exactMatch"),
        ({"q": "a"}, "python"),
        ({"q": "a", "chosen": "b", "rejected": "c"}, None),
    ],
)
@pytest.mark.parametrize("validated", [False, True])
def test_init_writes_a_valid_manifest_that_suits_the_data(runner, row, kind, validated):
    data = runner.folder / '1st: "odd" #name.jsonl'
    data.write_text(json.dumps(row))
    (runner.folder / "job.yaml").write_text(
        runner.command("init", data, "--column", "prompt=q", *["--validation", data] * validated).out
    )
    (made,) = read_manifest(runner.folder / "job.yaml").jobs
    assert [reward.kind for reward in made.spec.rewards] == [kind] * bool(kind)
    assert (made.spec.data.train.uri, made.spec.data.train.columns.prompt, bool(made.spec.stop)) == (
        str(data),
        "q",
        validated,
    )


@pytest.mark.parametrize(
    ("forecast", "ending"),
    [
        (
            Forecast(stepsLow=10, stepsHigh=40, gpuHoursLow=0.5, gpuHoursHigh=2),
            "forecast: 10 to 40 more steps, 10 min to 40 min, 0.50 to 2.00 GPU-hours",
        ),
        (None, "estimate: 1.5 h to maxSteps"),
    ],
)
def test_watch_shows_the_metric_its_threshold_the_last_step_and_what_is_left(forecast, ending):
    metrics = {"train": {"loss": 0, "entropy": 1.25}, "rollout": {"reward_mean": 0.5, "tool_error_rate": 0.125}}
    validation = Validated(step=10, metrics={}, value=0.4)
    status = Status(phase="Running", step=10, validation=validation, metrics=metrics, forecast=forecast)
    running = parse_job(job(stop={"metric": "accuracy", "threshold": 0.8}, maxSteps=101)).replace(status=status)
    assert describe(running, [(5, 0), (10, 300)]).endswith(
        f"accuracy 0.400 at step 10 (stops at >= 0.8)  reward 0.5  entropy 1.25  tool errors 12.5%  {ending}"
    )


@pytest.mark.slow
def test_run_shows_a_bar_on_a_terminal_and_finds_files_beside_the_manifest(runner, model):
    (runner.folder / "rows.jsonl").write_text(data_map()["data"]["train.jsonl"])
    file = runner.write(policy_job(model))
    ours, theirs = pty.openpty()
    command = [RLJOB, "run", file, "-o", runner.folder / "out", "--set", "spec.data.train={uri: rows.jsonl}"]
    variables = os.environ | {"TQDM_NCOLS": "90", "TQDM_NROWS": "20"}
    shown = b""
    with subprocess.Popen(command, stderr=theirs, stdout=subprocess.PIPE, env=variables, cwd="/") as process:
        os.close(theirs)
        # A read from a terminal fails with EIO once all output is read and the other end is closed.
        with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
            while block := terminal.read(65536):
                shown += block
        assert json.load(process.stdout)["step"] == 4
    assert b"4/4" in shown


@pytest.mark.parametrize(
    ("command", "output", "words"),
    [
        ("run", "hf://me/run", "Write s3://BUCKET/FOLDER"),
        ("eval", "s3:/bucket/run", "Write s3://BUCKET/FOLDER"),
        ("report", "s3://bucket/page.html", "must be on this machine"),
    ],
)
def test_an_address_that_cannot_be_the_output_is_refused(runner, model, monkeypatch, command, output, words):
    monkeypatch.chdir(runner.folder)
    run = runner.command(command, runner.write(policy_job(model)), "--output", output)
    assert (run.status, words in run.err) == (2, True)
    assert [path.name for path in runner.folder.iterdir()] == ["job.yaml"]


@pytest.mark.parametrize("reward", ["math", "exactMatch"])
def test_score_takes_any_of_a_list_of_answers(runner, reward):
    rows = ({"completion": text, "answer": ["Lisbon", "Lisboa"]} for text in ("Lisboa", "Porto"))
    (runner.folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert runner.command("score", "--reward", reward, runner.folder / "rows.jsonl").out == "1.0\n0.0\n"


def test_score_runs_a_manifests_own_rewards(runner):
    code = code_map("def f(completions, level):\n    return [n or 0 for n in level]\n")
    rewards = [{"exactMatch": {}}, python_reward("f") | {"weight": 0.5, "datasets": ["held-out"]}]
    validation = [{"name": "held-out", "uri": "unread.csv", "columns": {"answer": "intent"}}]
    manifest = runner.write(job(rewards=rewards, data={"validation": validation}), code)
    rows = [
        {"completion": "music", "intent": "music", "level": 4},
        {"completion": "food", "answer": "music"},
        {"completion": "music", "answer": "music", "level": 4, "dataset": "train"},
    ]
    (runner.folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command = ["score", "--manifest", manifest, runner.folder / "rows.jsonl"]
    assert runner.command(*command).out == "3.0\n0.0\n1.0\n"
    first = json.loads(runner.command(*command, "--json").out.splitlines()[0])
    assert first == {"reward": 3, "rewards": {"exactMatch": 1, "python": 4}, "correct": True}

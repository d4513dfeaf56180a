"""Tests copying a run folder, with a fake kubectl that runs the pod's program locally and breaks connections."""

import json
import shutil
import sys
from argparse import Namespace
from contextlib import nullcontext

import numpy as np
import pytest
from safetensors.numpy import save

from rljob_api import Status
from rljob_api.errors import JobError
from rljob_api.manifest import parse_job
from rljob_api.status import Best, Condition
from rljob_cli import fetch
from rljob_cli.kubectl import Kubectl
from rljob_cli.volume_run import VolumeRun
from rljob_cli.watch import describe
from tools.tiny import after, policy_job, sft_job

WEIGHTS = save({"ids": np.random.default_rng(0).integers(256, size=5000, dtype=np.uint8)})
FILES = {"empty": b"", "config.json": b'{"dtype": "bfloat16"}', "model.safetensors": WEIGHTS}


class Breaking(Kubectl):
    """A fake kubectl that breaks off each copy. Its only flag is the number of bytes after which a copy breaks."""

    def command(self, *arguments):
        program = [sys.executable, *arguments[arguments.index("-c") :]]
        return ["sh", "-c", f'"$@" | head -c {self.flags[0]}', "sh", *program] if "send" in arguments else program


@pytest.fixture
def run_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RLJOB_STORAGE", str(tmp_path / "volume"))
    return tmp_path / "volume" / "tiny-1234abcd"


@pytest.fixture
def fetch_with(run_folder, tmp_path, monkeypatch):
    def fetch_with(limit=10**9, output="model", *, job=None, step=None, whole=False):
        remote = VolumeRun(Breaking((limit,)), "pod", "tiny", job)
        monkeypatch.setattr(fetch, "open_run", lambda *_: nullcontext(remote))
        fetch.fetch(Namespace(name="tiny", output=tmp_path / output, all=whole, step=step))
        return contents(tmp_path / output)

    return fetch_with


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_copy_goes_on_after_broken_connections_and_appears_only_when_whole(fetch_with, run_folder, tmp_path, capsys):
    (run_folder / "checkpoints/step-2/model").mkdir(parents=True)
    (run_folder / "job.json").touch()
    for name, data in FILES.items():
        (run_folder / "checkpoints/step-2/model" / name).write_bytes(data)
    with pytest.raises(JobError, match="config.json cannot be copied"):
        fetch_with(0)
    assert not (tmp_path / "model").exists()
    assert fetch_with(1500) == FILES
    assert "the model has no card" in capsys.readouterr().err  # The run's job.json is empty.
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "volume"]
    with pytest.raises(JobError, match="model exists"):
        fetch_with(1500)
    assert fetch_with(output="run", whole=True) == contents(run_folder)


def test_fetch_gives_the_files_of_an_export_in_the_jobs_precision(fetch_with, run_folder, runner, model):
    second = sft_job(model, "tiny", model=after("tiny-sft") | {"lora": {"rank": 4}}, export={"uri": "exported"})
    run = runner(sft_job(model, maxSteps=2), second)
    assert run.status == 0, run.err
    shutil.copytree(run.folder / "tiny", run_folder)
    best = json.loads((run_folder / "result.json").read_text())["best"]["step"]
    exported = contents(runner.folder / "exported")
    del exported["rljob.json"]
    assert {"README.md", "adapter/adapter_model.safetensors"} < exported.keys()
    assert fetch_with() == exported

    second["spec"]["export"]["dtype"] = "float32"
    status = Status(best=Best(step=2, value=1, checkpoint="checkpoints/step-2"))
    earlier = fetch_with(output="earlier", job=parse_job(second).replace(status=status))
    assert earlier["model.safetensors"] == (run_folder / "checkpoints/step-2/model/model.safetensors").read_bytes()
    assert b"# tiny\n\nNo score is recorded for step 2." in earlier["README.md"]

    record = json.loads((run_folder / "job.json").read_text())
    record["spec"]["export"]["dtype"] = "float32"
    (run_folder / "job.json").write_text(json.dumps(record))
    assert fetch_with(output="after the job", step=2) == earlier

    (run_folder / "result.json").rename(run_folder / "ended.json")
    assert (
        fetch_with(output="cut short")["model.safetensors"] == fetch_with(output="best", step=best)["model.safetensors"]
    )
    (run_folder / "ended.json").rename(run_folder / "result.json")
    (run_folder / f"checkpoints/step-{best}/model/tokenizer.json").unlink()
    with pytest.raises(JobError, match="changed or damaged"):
        fetch_with(output="damaged")


def test_watch_shows_terminal_escapes_as_text():
    running = Condition(type="Running", status="False", reason="X", message="\x1b[2Ja\rb\x9b", last_transition_time="")
    job = parse_job(policy_job("a/b")).replace(status=Status(conditions=[running]))
    assert describe(job, []).endswith(r"X: \x1b[2Ja\x0db\x9b")

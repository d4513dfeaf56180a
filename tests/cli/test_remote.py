"""Copying a run folder, with a kubectl that runs the pod's program here and breaks its connections."""

import os
import sys
from argparse import Namespace
from contextlib import nullcontext

import pytest

from rljob_api import Status
from rljob_api.errors import JobError
from rljob_api.manifest import parse_job
from rljob_api.status import Condition
from rljob_cli import fetch
from rljob_cli.kubectl import Kubectl
from rljob_cli.remote_run import RemoteRun
from rljob_cli.watch import describe
from tools.tiny import policy_job

FILES = {"empty": b"", "config.json": b"{}", "model.safetensors": os.urandom(5000)}


class Breaking(Kubectl):
    """Its one flag is the bytes after which a copy breaks."""

    def command(self, *arguments):
        program = [sys.executable, *arguments[arguments.index("-c") :]]
        return ["sh", "-c", f'"$@" | head -c {self.flags[0]}', "sh", *program] if "send" in arguments else program


@pytest.fixture
def fetch_with(tmp_path, monkeypatch):
    run = tmp_path / "volume" / "tiny-1234abcd"
    (run / "checkpoints/step-2/model").mkdir(parents=True)
    (run / "job.json").touch()
    for name, data in FILES.items():
        (run / "checkpoints/step-2/model" / name).write_bytes(data)
    monkeypatch.setenv("RLJOB_STORAGE", str(run.parent))

    def fetch_with(limit):
        remote = RemoteRun(Breaking((limit,)), "pod", "tiny", None)
        monkeypatch.setattr(fetch, "open_run", lambda *_: nullcontext(remote))
        fetch.fetch(Namespace(name="tiny", output=tmp_path / "model", all=False, step=None))

    return fetch_with


def test_a_copy_goes_on_after_broken_connections_and_appears_only_when_whole(fetch_with, tmp_path):
    with pytest.raises(JobError, match="config.json cannot be copied"):
        fetch_with(0)
    assert not (tmp_path / "model").exists()
    fetch_with(1500)
    assert {path.name: path.read_bytes() for path in (tmp_path / "model").iterdir()} == FILES
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "volume"]
    with pytest.raises(JobError, match="model exists"):
        fetch_with(1500)


def test_watch_shows_terminal_escapes_as_text():
    running = Condition(type="Running", status="False", reason="X", message="\x1b[2Ja\rb\x9b", last_transition_time="")
    job = parse_job(policy_job("a/b")).replace(status=Status(conditions=[running]))
    assert describe(job, [], []).endswith(r"X: \x1b[2Ja\x0db\x9b")

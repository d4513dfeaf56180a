import json
import sys
from dataclasses import dataclass
from pathlib import Path

from rljob_api.manifest import to_yaml
from rljob_cli.main import main
from tools import tiny

RLJOB = str(Path(sys.executable).with_name("rljob"))


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_engine_agrees(lines):
    """After the weights have changed, the engine must still sample from what the trainer scores."""
    errors = [line["train"]["token_mult_prob_error"] for line in lines if line["step"] > 1]
    assert errors
    assert max(errors) < 1.001


def code_map(source):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "code"}, "data": {"mine.py": source}}


def python_reward(function, **options):
    return {"python": {"function": f"mine:{function}", "configMap": "code", **options}}


@dataclass
class Run:
    status: int
    out: str
    err: str
    folder: Path

    @property
    def result(self):
        assert self.status == 0, self.err
        return json.loads((self.folder / "result.json").read_text())

    @property
    def lines(self):
        return read_lines(self.folder / "metrics.jsonl")

    @property
    def saved(self):
        return sorted(int(path.name.removeprefix("step-")) for path in (self.folder / "checkpoints").iterdir())

    def weights(self):
        from safetensors.torch import load_file

        return load_file(self.folder / self.result["checkpoint"] / "model" / "model.safetensors")


class Runner:
    """Calls the command line in this process."""

    def __init__(self, folder, capture):
        self.folder, self._capture = folder, capture

    def write(self, *documents):
        path = self.folder / "job.yaml"
        path.write_text(to_yaml(tiny.data_map(), *documents))
        return path

    def command(self, *arguments, output="out"):
        self._capture.readouterr()
        status = main([str(each) for each in arguments])
        return Run(status, *self._capture.readouterr(), self.folder / output)

    def __call__(self, *documents, output="out", flags=()):
        return self.command("run", self.write(*documents), "--output", self.folder / output, *flags, output=output)

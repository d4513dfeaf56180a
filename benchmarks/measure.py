"""Runs rljob or TRL on one job in a process of its own, and reads back time and memory."""

import errno
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch

from rljob_api import RLJob, Spec
from rljob_api.base import Json
from rljob_api.inputs import Source
from rljob_api.manifest import to_yaml
from rljob_api.rewards import named
from rljob_trainer.data.order import row_for
from rljob_trainer.data.rows import read_with_columns, to_preferences, to_row
from rljob_trainer.learner.hardware import compute_dtype
from tools.programs import ROOT, TOOLS


class OutOfMemory(RuntimeError):
    """Signals that TRL has run out of GPU memory."""


@dataclass(frozen=True)
class Peer:
    """Holds the settings with which TRL runs."""

    micro_batch: int
    settings: Json = field(default_factory=dict)  # The config of TRL's trainer also gets these fields.


@dataclass(frozen=True)
class Measured:
    lines: list[Json]
    peak_bytes: int  # The peak is measured in device memory on a GPU, and otherwise in the process's memory.

    @property
    def accuracies(self) -> list[float]:
        """Returns the accuracy on the first validation set, at each validation."""
        return [next(iter(line["validation"].values()))["accuracy"] for line in self.lines if line["validation"]]

    @property
    def steady(self) -> list[Json]:
        """Returns the metrics of all steps but the first, which also warms up kernels and the allocator."""
        return [line for line in self.lines if line["step"] > 1]

    @property
    def step_seconds(self) -> float:
        return self.mean("timing", "total") - self.mean("timing", "validate")

    @property
    def total_seconds(self) -> float:
        return float(sum(line["timing"]["total"] for line in self.lines))

    def mean(self, section: str, name: str) -> float:
        return statistics.fmean(line[section].get(name) or 0 for line in self.steady or self.lines)


def _measure(name: str, command: list[str], output: Path, gpu: bool) -> Measured:
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [ROOT / "trainer_image", ROOT]))}
    start = time.perf_counter()
    with (output / "log").open("w") as log:
        process = subprocess.Popen(command, env=variables, stdout=log, stderr=log)
        most = 0
        before = torch.cuda.device_memory_used() if gpu else 0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            most = max(most, torch.cuda.device_memory_used() - before) if gpu else 0
            time.sleep(0.1)
    if ended[1]:
        kind = OutOfMemory if os.waitstatus_to_exitcode(ended[1]) == errno.ENOMEM else RuntimeError
        raise kind((output / "log").read_text()[-3000:])
    lines = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    run = Measured(lines, most or ended[2].ru_maxrss * 1024)
    busy = (ended[2].ru_utime + ended[2].ru_stime) / (time.perf_counter() - start)
    note = f"{run.step_seconds:.2f} s a step, {run.total_seconds:.0f} s in all, {busy:.1f} cores busy"
    print(f"{name}: {lines[-1]['step']} steps, {note}, accuracies {run.accuracies}", file=sys.stderr, flush=True)
    return run


def run_rljob(job: RLJob) -> Measured:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "job.yaml")).write_text(to_yaml(job.to_json()))
        command = [str(Path(sys.executable).with_name("rljob")), "run", str(file), "--output", folder]
        return _measure("rljob", command, Path(folder), bool(job.spec.trainer.gpus))


def _rows(spec: Spec, source: Source) -> list[Json]:
    if spec.grpo:
        rows = (to_row(record, spec.data, needs_answer=True) for record in read_with_columns(source, spec.data))
        return [{"prompt": row.prompt, "answer": row.answer} for row in rows]
    pairs = (pair for record in read_with_columns(source, spec.data) for pair in to_preferences(record, spec.data))
    return [{"prompt": pair.prompt, "chosen": pair.chosen, "rejected": pair.rejected} for pair in pairs]


def run_trl(job: RLJob, peer: Peer) -> Measured:
    """Runs the job with TRL, on the same rows in the same order as rljob would."""
    spec = job.spec
    (train,) = spec.data.training.values()
    rows = _rows(spec, train)
    size = spec.grpo.prompts_per_step if spec.grpo else 0
    size = spec.reward_model.pairs_per_step if spec.reward_model else size
    data = {
        "train": [rows[row_for(at, len(rows), spec.seed, spec.data.shuffle)] for at in range(size * spec.max_steps)],
        "validation": [row for source in spec.data.validation[:1] for row in _rows(spec, source)],
    }
    return run_trl_on(spec, peer, data)


def run_trl_on(spec: Spec, peer: Peer, data: Json) -> Measured:
    """Runs TRL on given data.

    `data` has the rows to train and validate on and, if TRL is not to generate, each step's rollouts.
    """
    device = torch.device("cuda" if spec.trainer.gpus else "cpu")
    bfloat16 = compute_dtype(spec.model.dtype, device) == torch.bfloat16
    judges = [index for index, name in enumerate(named(spec.rewards)) if name in spec.deciding(spec.watched_set)]
    settings = {"spec": spec.to_json(), "judges": judges, "bfloat16": bfloat16, **data, **vars(peer)}
    shape = spec.step_shape
    settings["batch"] = shape.sequences // shape.together * (spec.grpo.updates_per_step if spec.grpo else 1)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.json").write_text(json.dumps(settings))
        command = [str(TOOLS / "trl/bin/python"), "-P", str(ROOT / "benchmarks/trl_peer.py"), folder]
        return _measure("TRL", command, Path(folder), bool(spec.trainer.gpus))

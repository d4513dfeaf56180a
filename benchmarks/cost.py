"""Measures the sampled tokens and the time that rljob and TRL need to reach a threshold, validation included.

It also replays rljob's validations through the forecast. Each finished run is kept in the output folder, so a
benchmark that was interrupted goes on where it was.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import fmean, median

from benchmarks.measure import Measured, Peer, run_rljob, run_trl
from benchmarks.workloads import changed, load
from rljob_api import RLJob, Spec
from rljob_api.base import Json
from rljob_trainer.run.forecast import outlook_of
from tools.programs import ROOT, TOOLS


@dataclass(frozen=True)
class Task:
    manifest: Path
    settings: Json
    writer: Path | None = None  # This program writes the rows beside a copy of the manifest.
    training_rows: int | None = None  # Only the first rows of the manifest's CSV file are used, so they repeat sooner.
    hard_rows: int = 0  # The writer adds this many training rows that the model cannot solve.


TASKS = {
    "requests": Task(ROOT / "benchmarks/short-answers.yaml", {"model.dtype": "auto", "maxSteps": 60}),
    "words": Task(
        ROOT / "examples/quickstart.yaml",
        {"grpo.generationsPerPrompt": 4, "validation.everySteps": 4, "stop.threshold": 0.9},
        training_rows=48,
    ),
    "needles": Task(ROOT / "benchmarks/needles.yaml", {}, ROOT / "benchmarks/needle_rows.py"),
    "diluted": Task(
        ROOT / "benchmarks/needles.yaml",
        {"validation.everySteps": 8, "maxSteps": 240},
        ROOT / "benchmarks/needle_rows.py",
        hard_rows=192,
    ),
}
VARIANTS = {
    "uniform": {"grpo.promptSelection": "uniform", "validation.endEarly": False},
    "adaptive": {"grpo.promptSelection": "adaptive", "validation.endEarly": True},
    "trl": {},
}
TRL_MICRO_BATCH = 16  # On the task "words", TRL was faster with this size than with 8 or 32.
# TRL's bfloat16 passes round the weights to nearest, which acts like a learning rate that is three times lower.
TRL_RATE_FACTOR = 3


@dataclass(frozen=True)
class Outcome:
    """Holds the metrics of one run. A run that missed its threshold costs infinitely much."""

    spec: Spec
    run: Measured

    @property
    def validations(self) -> dict[int, Json]:
        return {line["step"]: line["validation"] for line in self.run.lines if line["validation"]}

    @property
    def step(self) -> float:
        assert self.spec.stop and self.spec.stop.threshold
        return self.run.lines[-1]["step"] if self.run.accuracies[-1] >= self.spec.stop.threshold else math.inf

    @property
    def validation_tokens(self) -> list[int]:
        """Returns the tokens of each validation. Every task has one validation set."""
        return [own["generated_tokens"] for sets in self.validations.values() for own in sets.values()]

    @property
    def tokens(self) -> float:
        trained = sum(line["rollout"]["generated_tokens"] for line in self.run.lines if line["rollout"])
        return trained + sum(self.validation_tokens) if math.isfinite(self.step) else math.inf

    @property
    def seconds(self) -> float:
        return self.run.total_seconds if math.isfinite(self.step) else math.inf

    @property
    def equal_share(self) -> float:
        """Returns the share of the groups whose rewards were all equal. TRL's runs do not record it."""
        steps = [line["rollout"] for line in self.run.lines if "groups" in line["rollout"]]
        groups = sum(step["groups"] + step["groups_dropped"] for step in steps)
        return sum(step["groups_with_equal_rewards"] for step in steps) / groups if groups else math.nan

    def forecasts(self) -> list[tuple[float, float]]:
        """Returns the two ends of each range that the job gave, as multiples of the steps that it still needed.

        If the run missed its threshold, each range that ended within the run is a miss, and has both ends at 0. The
        truth about the other ranges of that run is unknown.
        """
        ranges = []
        last = self.run.lines[-1]["step"]
        for now in (step for step in self.validations if step < last):
            outlook = outlook_of(self.spec, {step: own for step, own in self.validations.items() if step <= now})
            steps = outlook and outlook.step_range()
            if steps and (math.isfinite(self.step) or steps[1] <= last):
                ranges.append(((steps[0] - now) / (self.step - now), (steps[1] - now) / (self.step - now)))
        return ranges


def job_of(task: Task, variant: str, scratch: Path) -> RLJob:
    manifest = task.manifest
    if task.writer:
        manifest = Path(shutil.copy(manifest, scratch))
        python = TOOLS / "trl/bin/python"
        subprocess.run([python, "-W", "ignore", "-P", task.writer, scratch, str(task.hard_rows)], check=True)
    settings = [f"spec.{name}={json.dumps(value)}" for name, value in (task.settings | VARIANTS[variant]).items()]
    job = load("a", manifest, settings, scratch)
    if task.training_rows:
        (file,) = scratch.rglob("train.csv")
        file.write_text("".join(file.read_text().splitlines(keepends=True)[: 1 + task.training_rows]))
    # Only rljob validates the starting model, as it does by default, and those tokens count against it.
    return changed(job, validation=job.spec.validation.replace(at_start=True))


def outcome_of(output: Path, task: str, variant: str, seed: int) -> Outcome:
    """Returns the outcome of one run, and trains first unless `output` has that run."""
    file = output / f"{task}-{variant}-{seed}.json"
    if not file.exists():
        with tempfile.TemporaryDirectory() as scratch:
            job = changed(job_of(TASKS[task], variant, Path(scratch)), seed=seed)
            peer = Peer(TRL_MICRO_BATCH, {"learning_rate": TRL_RATE_FACTOR * job.spec.optimizer.learning_rate})
            run = run_trl(job, peer) if variant == "trl" else run_rljob(job)
        file.write_text(json.dumps({"spec": job.spec.to_json(), "run": vars(run)}))
    stored = json.loads(file.read_text())
    return Outcome(Spec.model_validate(stored["spec"]), Measured(**stored["run"]))


def summary(outcomes: Sequence[Outcome]) -> Json:
    validations = [line["timing"]["validate"] for each in outcomes for line in each.run.steady if line["validation"]]
    return {
        "steps": [each.step for each in outcomes],
        "tokens": median(each.tokens for each in outcomes),
        "validation_tokens": median(sum(each.validation_tokens) for each in outcomes),
        "seconds": round(median(each.seconds for each in outcomes), 0),
        "groups_with_equal_rewards": round(fmean(each.equal_share for each in outcomes), 2),
        "tokens_a_validation": round(fmean(tokens for each in outcomes for tokens in each.validation_tokens)),
        "seconds_a_validation": round(fmean(validations), 2),
    }


def coverage(outcomes: Sequence[Outcome]) -> Json:
    """Returns how often the forecast was right, and how wide it was."""
    ranges = [ends for each in outcomes for ends in each.forecasts()]
    return {
        "validations": sum(len(each.validations) - 1 for each in outcomes),
        "ranges": len(ranges),
        "held": sum(low <= 1 <= high for low, high in ranges),
        "median_ends": [round(median(ends), 2) for ends in zip(*ranges, strict=True)],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the folder that keeps the finished runs")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=["requests", "words", "needles"])
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3, 4, 5])
    parser.add_argument("--at-once", type=int, default=1, help="the number of runs that share the machine's cores")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    os.environ["OMP_NUM_THREADS"] = str(max(len(os.sched_getaffinity(0)) // options.at_once, 1))
    # The variants take turns, so a machine whose speed drifts treats them alike.
    runs = [(task, variant, seed) for seed, task, variant in product(options.seeds, options.tasks, options.variants)]
    with ThreadPoolExecutor(options.at_once) as threads:
        outcomes = dict(zip(runs, threads.map(lambda run: outcome_of(options.output, *run), runs), strict=True))
    for task, variant in product(options.tasks, options.variants):
        print(task, variant, json.dumps(summary([outcomes[task, variant, seed] for seed in options.seeds])))
    for variant in options.variants:
        print("forecast", variant, json.dumps(coverage([each for run, each in outcomes.items() if run[1] == variant])))


if __name__ == "__main__":
    main()

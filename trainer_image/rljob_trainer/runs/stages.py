"""A chain of jobs. A run keeps its own copy of each model that it has from another, with the stages that made it."""

import json
import shutil
from pathlib import Path

from rljob_api import pod
from rljob_api.base import Json
from rljob_api.errors import InputError
from rljob_trainer.runs.disk import link_or_copy, read_json, sync, write_json

FOLDER = "from-jobs"
_STAGES = "stages.json"


def copy_of(job: str, run: Path) -> Path:
    return run / FOLDER / job


def best_model(run: Path) -> tuple[Path, int]:
    """The folder and the step, of a run that has ended."""
    if not (run / "result.json").exists():
        raise InputError(f"{run} has no result.json, so it is not the folder of a run that has ended.")
    result = read_json(run / "result.json")
    best = result.get("best") or result
    folder = run / str(best["checkpoint"]) / "model"
    if not folder.is_dir():
        raise InputError(f"The best model of that run is gone: there is no {folder}.")
    return folder, best["step"]


def stages_of(run: Path) -> list[Json]:
    """From the first to this one, each with its name, spec, best step, and that step's validation."""
    job = read_json(run / pod.JOB_RECORD)
    _, step = best_model(run)
    validation: Json = {}
    if (run / "metrics.jsonl").exists():
        with (run / "metrics.jsonl").open(encoding="utf-8") as journal:
            validation = next((line["validation"] for line in map(json.loads, journal) if line["step"] == step), {})
    before = job["spec"]["model"].get("fromJob")
    earlier = read_json(copy_of(before, run) / _STAGES)["stages"] if before else []
    return [*earlier, {"name": job["name"], "spec": job["spec"], "step": step, "validation": validation}]


def take_over(job: str, other_run: Path, run: Path, *, has_trained: bool) -> None:
    """Copies the other's best model, unless the copy is up to date or has been trained from. It appears whole."""
    copy = copy_of(job, run)
    if has_trained and copy.exists():
        return
    stages = stages_of(other_run)
    if copy.exists() and read_json(copy / _STAGES)["stages"] == stages:
        return
    draft = copy.with_name(f".{job}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    shutil.copytree(best_model(other_run)[0], draft / "model", copy_function=link_or_copy)
    write_json(draft / _STAGES, {"stages": stages})
    for path in draft.rglob("*"):
        sync(path)
    shutil.rmtree(copy, ignore_errors=True)
    draft.rename(copy)

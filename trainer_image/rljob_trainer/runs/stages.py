"""A chain of jobs. A run keeps its own copy of each model that it has from another, with the stages that made it."""

import json
import shutil
from pathlib import Path

from rljob_api import Spec, pod
from rljob_api.base import Json
from rljob_api.errors import InputError
from rljob_trainer.runs.disk import checkpoint_name, copy_of, link_or_copy, read_json, saved_steps, sync, write_json
from rljob_trainer.runs.retention import best_first
from rljob_trainer.runs.saved_state import SavedState

_STAGES = "stages.json"


def best_model(run: Path) -> tuple[Path, int]:
    """The folder and the step. A run that the budget has cut short has no result.json, but its checkpoints say it."""
    if (run / "result.json").exists():
        result = read_json(run / "result.json")
        step = (result.get("best") or result)["step"]
    elif saved := saved_steps(run):
        spec = Spec.model_validate(read_json(run / pod.JOB_RECORD)["spec"])
        validations = SavedState.read(run / checkpoint_name(saved[-1])).validations
        step = next(iter(best_first(spec, saved, validations)), saved[-1])
    else:
        raise InputError(f"{run} has no checkpoint, so it is not the folder of a run that has trained.")
    folder = run / checkpoint_name(step) / "model"
    if not folder.is_dir():
        raise InputError(f"The best model of that run is gone: there is no {folder}.")
    return folder, step


def stages_of(run: Path) -> list[Json]:
    """From the first to this one, each with its name, spec, best step, and that step's validation and test."""
    job = read_json(run / pod.JOB_RECORD)
    _, step = best_model(run)
    validation: Json = {}
    if (run / "metrics.jsonl").exists():
        with (run / "metrics.jsonl").open(encoding="utf-8") as journal:
            validation = next((line["validation"] for line in map(json.loads, journal) if line["step"] == step), {})
    before = job["spec"]["model"].get("fromJob")
    earlier = read_json(copy_of(before, run) / _STAGES)["stages"] if before else []
    result = read_json(run / "result.json") if (run / "result.json").exists() else {}
    test = {"test": result["test"]} if "test" in result and result["step"] == step else {}
    return [*earlier, {"name": job["name"], "spec": job["spec"], "step": step, "validation": validation} | test]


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

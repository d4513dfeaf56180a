"""Passes models along a chain of jobs.

A run keeps its own copy of each model that it takes from another run, with a record of the stages that made the model.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rljob_api import Spec, pod
from rljob_api.base import Json
from rljob_api.errors import InputError
from rljob_api.stop_rule import goal_of
from rljob_trainer.base.disk import RESULT, copy_of, read_json, write_json
from rljob_trainer.run.migrations import shipped_test_scores
from rljob_trainer.run.optimizer_history import EARLIER_OPTIMIZERS, optimizers_up_to
from rljob_trainer.run.result import model_of, read_result, shipped_step, verify_model
from rljob_trainer.storage.files import save_all
from rljob_trainer.storage.store import Store

_STAGES = "stages.json"


def best_model(run: Path) -> tuple[Path, int]:
    """Returns the folder and the step of the model that a run ships."""
    step = shipped_step(read_result(run))
    if not (folder := model_of(run, step)).is_dir():
        raise InputError(f"The best model of that run is gone: there is no {folder}.")
    return folder, step


def stages_of(run: Path) -> list[Json]:
    """Returns the stages up to this run, in order, each with its name, spec, shipped step and that step's scores."""
    job = read_json(run / pod.JOB_RECORD)
    result = read_result(run)
    step = shipped_step(result)
    validation: Json = {}
    if (run / "metrics.jsonl").exists():
        with (run / "metrics.jsonl").open(encoding="utf-8") as journal:
            validation = next((line["validation"] for line in map(json.loads, journal) if line["step"] == step), {})
    before = job["spec"]["model"].get("fromJob")
    earlier = read_json(copy_of(before, run) / _STAGES)["stages"] if before else []
    *optimizers, last = optimizers_up_to(job, step)
    spec = job["spec"] | {"optimizer": last["optimizer"]} | ({"stop": result["stop"]} if result.get("stop") else {})
    goal = goal_of(Spec.model_validate(spec))
    best = result.get("best", {})
    scores = {
        "reason": result.get("reason"),
        "metric": goal.metric,
        "dataset": goal.dataset,
        "value": best.get("value"),
        "startValue": best.get("startValue"),
        "bound": goal.bound(validation),
        "test": shipped_test_scores(result, step),
        EARLIER_OPTIMIZERS: optimizers or None,
    }
    known = {key: value for key, value in scores.items() if value is not None}
    return [*earlier, {"name": job["name"], "spec": spec, "step": step, "validation": validation} | known]


def take_over(job: str, other: Store, store: Store, *, has_trained: bool) -> None:
    """Copies the model that the `other` run ships into `store`, unless the existing copy is up to date.

    If this run has already trained from its copy and the other run now ships another model, this function raises
    InputError.
    """
    copy = copy_of(job, store.path)
    if has_trained and copy.exists():
        digest = read_json(other.path / RESULT).get("digest") if (other.path / RESULT).exists() else None
        if digest and digest != store.model_digest(copy):
            raise InputError(
                f"{job} has another model now than the one that this run was trained from. To train from the new"
                f" model, move {store.path} away or use another folder."
            )
        return
    stages = stages_of(other.path)
    if copy.exists() and read_json(copy / _STAGES)["stages"] == stages:
        return
    with _drafting(store, copy) as draft:
        save_all(other.files(best_model(other.path)[0]), draft / "model")
        verify_model(other.path, draft / "model")
        write_json(draft / _STAGES, {"stages": stages})


def inherit(job: str, resumed: Store, store: Store) -> bool:
    """Takes over the resumed run's copy of a job's model, and returns whether that run has such a copy.

    The job that made the model then no longer has to exist.
    """
    if not copy_of(job, resumed.path).exists():
        return False
    if not copy_of(job, store.path).exists():
        with _drafting(store, copy_of(job, store.path)) as draft:
            save_all(resumed.files(copy_of(job, resumed.path)), draft)
    return True


@contextmanager
def _drafting(store: Store, copy: Path) -> Iterator[Path]:
    """Yields a folder to fill, which then takes the place of `copy`."""
    draft = store.draft_of(copy)
    shutil.rmtree(draft, ignore_errors=True)
    yield draft
    if copy.exists():
        store.remove([copy])
    store.commit(draft, copy, store.upload(draft, copy))

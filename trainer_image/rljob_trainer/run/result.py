"""Decides the result of a run: which model ships as its output, what it scored, and the digest of its files.

Only this module decides the result, which result.json records. The status, exports, later jobs and the report merely
read that record.
"""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from rljob_api import Report, Spec, pod
from rljob_api.base import Json
from rljob_api.confidence import OWN_ROWS, ROWS
from rljob_api.errors import InputError
from rljob_api.status import Best, Metrics
from rljob_api.stop_rule import ENDINGS, THRESHOLD_REACHED, Goal, goal_of, outcome
from rljob_trainer.base.disk import RESULT, Damaged, checkpoint_name, read_json, saved_steps, write_json
from rljob_trainer.run.answers import TEST_ANSWERS
from rljob_trainer.run.retention import best_first
from rljob_trainer.run.saved_state import SavedState
from rljob_trainer.storage.files import digest_of, files_in


def choose_best(
    goal: Goal, saved: Collection[int], validations: Mapping[int, Metrics], ending: str | None = None
) -> Best | None:
    """Returns the step that passed the threshold or, if no step has, the best saved step. Step 0 competes too.

    An earlier step may have scored higher than the step that passed, but the stop rule took that score for luck.
    """
    ranked = [max(validations)] if ending == THRESHOLD_REACHED else best_first(goal, saved, validations)
    if not ranked or ranked[0] not in saved:
        return None
    step = ranked[0]
    metrics = validations[step][goal.dataset]
    rows = metrics.get(goal.metric + OWN_ROWS, metrics.get(ROWS))
    return Best(
        step=step,
        value=metrics[goal.metric],
        checkpoint=checkpoint_name(step),
        start_value=goal.value(validations.get(0, {})),
        rows=None if rows is None else int(rows),
    )


def doubts_about(goal: Goal, best: Best, validations: Mapping[int, Metrics], ending: str) -> Iterator[str]:
    """Yields warnings if a run that has trained ships nothing better than its start, or has lost a better step."""
    yield from _no_gain(goal, best)
    if ending != THRESHOLD_REACHED:
        yield from _lost_step(goal, best, validations)


def _lost_step(goal: Goal, best: Best, validations: Mapping[int, Metrics]) -> Iterator[str]:
    top = goal.ranking(validations)[0]
    value = validations[top][goal.dataset][goal.metric]
    if top > 0 and goal.sign * value > goal.sign * best.value:  # A better step 0 has a warning of its own.
        yield (
            f"Step {top} was better than the result, but its checkpoint was not kept: {goal.metric} was {value:g}"
            f" there, and it is {best.value:g} at step {best.step}. A job keeps its checkpoint.keepBest best steps."
        )


def _no_gain(goal: Goal, best: Best) -> Iterator[str]:
    if best.start_value is None:
        return
    start = f"{goal.metric} was {best.start_value:g} at step 0"
    if not best.step:
        yield f"Training did not help: {start}, and no later step was as good. The result is the starting model."
    elif goal.sign * best.value < goal.sign * best.start_value:
        yield f"Training did not help: {start}, and it is {best.value:g} for the result, which is step {best.step}."


def write_result(run: Path, spec: Spec, reason: str, report: Report, details: Json) -> None:
    """Writes result.json from the report, and from `details`, which has the fields that the report lacks.

    The test scores of an earlier result are kept as long as they belong to the same model.
    """
    fields = report.to_json()
    result: Json = {
        "reason": outcome(spec, reason) if reason in ENDINGS else reason,
        "step": report.step,
        "checkpoint": report.checkpoint,
        **details,
        # The stop rule may have been edited, so its final form is recorded.
        "stop": spec.stop.to_json() if spec.stop else None,
        **{key: fields[key] for key in ("test", "best", "warnings", "decidedBy") if key in fields},
    }
    earlier = read_json(run / RESULT) if (run / RESULT).exists() else {}
    if "test" in earlier and spec.data.test and earlier.get("digest") == result.get("digest") is not None:
        result.setdefault("test", earlier["test"])
    if "test" not in result:
        (run / TEST_ANSWERS).unlink(missing_ok=True)
    write_json(run / RESULT, result)


def forget_result(run: Path) -> None:
    """Deletes the result of a run that had ended and now trains on. In all other cases a result is only replaced."""
    for name in (RESULT, TEST_ANSWERS):
        (run / name).unlink(missing_ok=True)


def read_result(run: Path) -> Json:
    """Returns result.json. A run that its budget has cut short has none, and its checkpoints then say what ships."""
    if (run / RESULT).exists():
        return read_json(run / RESULT)
    if not (saved := saved_steps(run)):
        raise InputError(f"{run} has no checkpoint, so it is not the folder of a run that has trained.")
    spec = Spec.model_validate(read_json(run / pod.JOB_RECORD)["spec"])
    best = choose_best(goal_of(spec), saved, SavedState.read(run / checkpoint_name(saved[-1])).validations)
    return {"step": saved[-1]} | ({"best": best.to_json()} if best else {})


def shipped_step(result: Json) -> int:
    """Returns the step that a result ships. A run without a validation has no best step, and ships its last step."""
    return int((result.get("best") or result)["step"])


def model_of(run: Path, step: int) -> Path:
    return run / checkpoint_name(step) / "model"


def verify_model(run: Path, copy: Path | None = None) -> None:
    """Raises Damaged if the shipped model, or a `copy` of it, does not have the digest in the run's result."""
    result = read_result(run)
    folder = model_of(run, shipped_step(result))
    if "digest" in result and digest_of(files_in(copy or folder)) != result["digest"]:
        raise Damaged(f"The files in {folder} are not those that were validated: they have been changed or damaged.")

"""Checks that a command which is repeated with other optimizer settings will really train with them."""

from pathlib import Path

from rljob_api import InputError, Spec, pod
from rljob_api.stop_rule import NO_IMPROVEMENT, NO_LEARNING_SIGNAL, THRESHOLD_REACHED
from rljob_trainer.base.disk import RESULT, read_json
from rljob_trainer.run.folder import other_settings


def check_optimizer_edit(folder: Path, spec: Spec) -> None:
    """Raises InputError if the folder's run has ended, and `spec` has another optimizer but no reason to train on.

    The command would otherwise print the old result, and export the old model, as those of the new settings.
    """
    if not ((folder / RESULT).exists() and (folder / pod.JOB_RECORD).exists()):
        return
    result = read_json(folder / RESULT)
    earlier = read_json(folder / pod.JOB_RECORD)
    changed = other_settings(earlier, spec, ["optimizer"])
    if not changed or not result.get("checkpoint"):
        return
    if result["reason"] == NO_LEARNING_SIGNAL:
        raise InputError(
            f"{folder} holds a run that had nothing left to learn from at step {result['step']}, so other settings"
            f" ({', '.join(changed)}) would change nothing. Use another folder."
        )
    has_same_rule = not other_settings(earlier, spec, ["stop"])
    stays_stopped = has_same_rule and result["reason"] in (THRESHOLD_REACHED, NO_IMPROVEMENT)
    if stays_stopped or spec.max_steps <= result["step"]:
        raise InputError(
            f"{folder} holds a run that has ended at step {result['step']}, so other settings ({', '.join(changed)})"
            " would change nothing. Use another folder, or let the run go on by changing maxSteps or stop."
        )

"""Builds the report's table of a sweep's trials, with their parameters and the winner."""

from dataclasses import dataclass
from pathlib import Path

from rljob_api.base import Json
from rljob_api.sweep import MAX_TRIALS, SweepStatus
from rljob_api.trials import folder_of, in_words
from rljob_trainer.base.disk import RESULT, STANDINGS, read_json


@dataclass(frozen=True)
class SweepTable:
    """Holds the report's table of one sweep. Each row has a trial's name, parameters, state, step and best score."""

    name: str
    ending: str
    rows: list[Json]


def trials_in(folder: Path) -> list[Path]:
    """Returns the run folder of each trial of a sweep that has started."""
    trials = (folder / folder_of(number) for number in range(MAX_TRIALS))
    return [trial for trial in trials if (trial / "metrics.jsonl").exists()]


def sweep_table(folder: Path) -> SweepTable | None:
    """Returns the table of trials for a sweep's folder, or None for any other folder."""
    if not (folder / STANDINGS).exists():
        return None
    status = SweepStatus.model_validate(read_json(folder / STANDINGS))
    ending = status.ending.message if status.ending else "It has not ended."
    # The sweep's status file leaves out failures that all trials share, so they are read from the result file.
    if not status.best and (folder / RESULT).exists():
        result = read_json(folder / RESULT)
        status, ending = SweepStatus.model_validate({"trials": result["trials"]}), result.get("message", "")
    winner = status.best.trial if status.best and status.ending else None
    rows = [
        {
            "name": trial.name,
            "parameters": in_words(trial.parameters),
            "state": "Winner" if trial.name == winner else trial.state,
            "step": trial.step,
            "best": "" if trial.best_value is None else f"{trial.best_value:.3f}",
        }
        for trial in status.trials or []
    ]
    return SweepTable(folder.resolve().name, ending, rows)

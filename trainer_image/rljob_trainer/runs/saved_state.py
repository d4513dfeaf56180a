"""A checkpoint's state.json."""

from dataclasses import dataclass
from pathlib import Path

from rljob_api.base import Json
from rljob_api.status import Metrics
from rljob_trainer.metrics.stats import Stats
from rljob_trainer.runs.disk import Damaged, read_json, write_json
from rljob_trainer.runs.migrations import migrate_state
from rljob_trainer.types import StepRecord


@dataclass(frozen=True)
class SavedState:
    """All of a checkpoint but its tensors. Seeds are derived from the step and the row, so none is kept."""

    record: StepRecord
    validations: dict[int, Metrics]  # every one so far, which is all that the stop rule remembers
    algorithm: Json | None  # what the algorithm's own `state` gave; stored as "task"

    def write(self, checkpoint: Path) -> None:
        record = self.record
        data = {
            "step": record.step,
            "train": record.train.to_json(),
            "rollout": record.rollout.to_json(),
            "timing": record.timing,
            "performance": record.performance,
            "validation": record.validation,
            "validations": self.validations,
            "task": self.algorithm,
        }
        write_json(checkpoint / "state.json", data)

    @classmethod
    def read(cls, checkpoint: Path) -> "SavedState":
        """In any format that a release has written."""
        path = checkpoint / "state.json"
        stored = read_json(path)
        try:
            data = migrate_state(stored)
            record = StepRecord(
                step=data["step"],
                train=Stats.from_json(data["train"]),
                rollout=Stats.from_json(data["rollout"]),
                timing=data["timing"],
                validation=data["validation"],
                performance=data["performance"],
            )
            return cls(record, {int(step): metrics for step, metrics in data["validations"].items()}, data["task"])
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise Damaged(f"{path} is damaged: {error!r}") from None

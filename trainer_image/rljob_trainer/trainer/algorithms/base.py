"""Defines the interface between the training loop and an algorithm."""

import pkgutil
from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

from rljob_api import Spec
from rljob_api.base import Json
from rljob_api.inputs import Split
from rljob_api.status import Metrics
from rljob_trainer.base.types import StepRecord
from rljob_trainer.data.datasets import DataSummary
from rljob_trainer.learner.setup import Models
from rljob_trainer.learner.world import Collective
from rljob_trainer.run.stopping.early_end import Bar
from rljob_trainer.trainer.context import Context

Settings = TypeVar("Settings")  # Settings stands for the type of the algorithm's own field in the spec.


class Algorithm(ABC, Generic[Settings]):
    """Computes the steps and validations of one algorithm. A collective method raises a JobError on all ranks."""

    models: Models

    @abstractmethod
    def __init__(self, context: Context, settings: Settings, data: DataSummary, state: Json | None) -> Collective[None]:
        """Loads the models.

        On resuming, the leader's `state` argument is what `Algorithm.state` returned for the checkpoint.
        """

    @abstractmethod
    def step(self, step: int, max_steps: int) -> Collective[StepRecord]:
        """Trains one step, which turns the weights of `step` - 1 into the weights of `step`."""

    @abstractmethod
    def measure(self, step: int, split: Split) -> Collective[Metrics]:
        """Measures the present weights on each validation set, or on each test set."""

    def validate(self, step: int, bar: Bar | None) -> Collective[Metrics]:
        """Measures the validation sets. An algorithm may end the validation early, once it cannot reach the `bar`."""
        return self.measure(step, "validation")

    def has_lost_signal(self) -> bool:
        """Returns, on the leader, whether the job has had nothing to learn from for so long that it should end."""
        return False

    def warnings_of_measuring(self) -> list[str]:
        """Returns the warnings from the latest validation or test."""
        return []

    def state(self) -> Json:
        """Returns what the leader needs, beside weights and optimizer, to resume after the last finished step."""
        return {}


def algorithm_of(spec: Spec) -> type[Algorithm[Any]]:
    kind: type[Algorithm[Any]] = pkgutil.resolve_name(spec.algorithm.implementation)
    return kind

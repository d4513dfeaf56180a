"""The RLSweep: trials of one RLJob, which race to its threshold."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic.alias_generators import to_camel

from rljob_api.base import Count, Json, Model, Observation, Rule
from rljob_api.job import Metadata, Spec
from rljob_api.spending import Budget
from rljob_api.status import Ending, Lifecycle

SWEEP_PLURAL = "rlsweeps"
SWEEP_LABEL = "rljob.dev/sweep"  # on a trial's RLJob, with the name of its sweep
SWEEP_EDITABLE = ("parallelism", "budget", "suspend", "template.export")
MAX_TRIALS = 128
_NAME = "^[a-z]([a-z0-9-]{0,28}[a-z0-9])?$"  # with -trial-127, it is the longest that an RLJob may have

TrialState = Literal["Waiting", "Running", "Paused", "Dropped", "Ended", "Failed"]


def _frozen_in_template(field: str) -> Rule:
    """Only the API server knows the object from before an edit, so this rule always holds in Python."""
    new, old = (f"{side}.template.{field}" for side in ("self", "oldSelf"))
    return Rule(
        f"template cannot be edited, except for its export, and this edit changes {field}",
        f"has({new}) == has({old}) && (!has({new}) || {new} == {old})",
        lambda _: True,
    )


class Halving(Model):
    """Successive halving. Unset, every trial runs to its own end."""

    first_step: Count | None = None
    """All trials are first compared at this step. By default the template's validation.everySteps."""
    keep: float = Field(0.5, ge=0.01, lt=1)
    """The share of trials that go on each time. They are compared again at that step divided by this."""


class SweepSpec(Model):
    """What to try, and how much to spend on it."""

    template: Spec
    """The spec of an RLJob. Its export is for the winner alone, and is the only field of it that may be edited."""
    parameters: dict[str, Annotated[list[Any], Field(min_length=1, max_length=64)]] = Field(min_length=1, max_length=8)
    """From a field's path in the template, such as optimizer.learningRate, to the values to try."""
    parallelism: int = Field(1, ge=1, le=MAX_TRIALS)
    """Trials that hold pods at the same time."""
    max_trials: int | None = Field(None, ge=1, le=MAX_TRIALS)
    """Of more combinations than this, so many are drawn, by the template's seed."""
    halving: Halving | None = None
    budget: Budget | None = None
    """For all trials together."""
    suspend: bool = False
    """Suspend every trial until this is false again."""

    rules = (
        Rule(
            "trials are compared on a validation set: add one to template.data.validation",
            "size(self.template.data.validation) > 0",
            lambda self: self.template.data.validation,
        ),
        Rule(
            "trials must train: template.maxSteps cannot be 0",
            "self.template.maxSteps > 0",
            lambda self: self.template.max_steps,
        ),
        Rule(
            "the sweep suspends and keeps its trials: template takes no suspend, suspendAtStep or"
            " ttlSecondsAfterFinished",
            "!self.template.suspend && !has(self.template.suspendAtStep)"
            " && !has(self.template.ttlSecondsAfterFinished)",
            lambda self: (
                not (self.template.suspend or self.template.suspend_at_step)
                and self.template.ttl_seconds_after_finished is None
            ),
        ),
        Rule(
            "set budget for the whole sweep, and not in template: the sweep shares it out among its trials",
            "!has(self.template.budget)",
            lambda self: not self.template.budget,
        ),
        Rule(
            "halving.firstStep must be below template.maxSteps, or no trial would ever be dropped",
            "!has(self.halving) || !has(self.halving.firstStep) || self.halving.firstStep < self.template.maxSteps",
            lambda self: not self.halving or (self.halving.first_step or 0) < self.template.max_steps,
        ),
        *(_frozen_in_template(to_camel(field)) for field in Spec.model_fields if field != "export"),
    )


class Trial(Observation):
    """One combination of the parameters."""

    name: str
    """Of its RLJob."""
    parameters: Json
    """Its values, by path."""
    state: TrialState = "Waiting"
    """Waiting, Running, Paused, Dropped by halving, Ended or Failed."""
    step: int = 0
    """Its last finished step."""
    paused_at: int = 0
    """The last step at which it has stopped to be compared."""
    value: float | None = None
    """The stop metric at its latest validation."""
    best_value: float | None = None
    """The stop metric of its best model."""
    reason: str | None = None
    """Why it has ended or failed, in one word."""
    message: str | None = None
    """The same, in a sentence."""
    gpu_seconds: int = 0
    """What it has cost."""
    idle_share: float = 0
    """The share of that which was idle."""

    @property
    def is_over(self) -> bool:
        return self.state in ("Ended", "Failed")


class BestTrial(Observation):
    """The trial that leads and, once the sweep has ended, its winner."""

    trial: str
    """Its name."""
    parameters: Json
    """Its values, by path."""
    value: float
    """The stop metric of its best model."""


class SweepStatus(Lifecycle):
    """How the race stands."""

    trials: list[Trial] | None = None
    """All trials, whether or not they have started."""
    compared_at_step: int | None = None
    """The step at which the remaining trials are compared next."""
    best: BestTrial | None = None
    ending: Ending | None = None
    """How the race ended. It becomes the condition Complete once no trial holds a GPU, and any export is done."""
    export_digest: str | None = None
    """A digest of the template's export that the winner has been given. An edit of the export changes it."""
    gpu_seconds: int | None = None
    """Of all trials."""
    gpu_hours: float | None = None
    """The same in hours."""
    idle_share: float | None = None
    """The share of that which was idle."""


class RLSweep(Model):
    """A search over the settings of an RLJob. The first trial to reach the threshold ends all."""

    api_version: Literal["rljob.dev/v1alpha1"]
    kind: Literal["RLSweep"]
    metadata: Metadata
    spec: SweepSpec
    status: SweepStatus = SweepStatus()

    rules = (
        Rule(
            "metadata.name also names the trials, so it must start with a letter and have at most 30 lower-case"
            " letters, digits and hyphens",
            f"self.metadata.name.matches('{_NAME}')",
            lambda self: re.fullmatch(_NAME, self.metadata.name),
        ),
    )

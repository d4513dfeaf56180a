"""What a trainer tells the operator, and what the operator tells the user."""

import json
from typing import Literal, Self

from pydantic import Field

from rljob_api.base import Json, Observation
from rljob_api.confidence import STDERR
from rljob_api.spending import Activity, GpuAccount, KnownBudget, Scaling

Metrics = dict[str, dict[str, float]]
Phase = Literal["Pending", "Starting", "Running", "Suspended", "Complete", "Failed"]
TERMINATION_MESSAGE_BYTES = 4096
# In a pod of more than three containers the kubelet keeps only the start of a termination message.
_MOST_IMPORTANT_FIRST = (
    "reason",
    "step",
    "checkpoint",
    "best",
    "message",
    "activity",
    "validation",
    "test",
    "plan",
    "warnings",
    "metrics",
)


class Validated(Observation):
    """The latest validation."""

    step: int
    """The step that was measured."""
    value: float | None = None
    """The value of the stop metric."""
    bound: float | None = None
    """With stop.confidence, the bound on it that must reach the threshold."""
    metrics: Metrics
    """Each validation set's metrics."""


class Best(Observation):
    """The model that ships: the step that passed the threshold, or else the best saved step. That may be step 0."""

    step: int
    """The step."""
    value: float
    """Its value."""
    checkpoint: str
    """Its folder, relative to the run folder."""
    start_value: float | None = None
    """The stop metric at step 0, if it was measured."""
    rows: int | None = Field(None, ge=0, lt=2**31)
    """The distinct rows that its value was measured on."""


class MemoryPlan(Observation):
    """How the trainer has sized itself for its model and GPUs, as `rljob plan` does."""

    peak_gib: float = Field(alias="peakGiB")
    """The most memory that a rank expects to use."""
    micro_batch_tokens: int
    """Tokens in a forward pass, at the start of the attempt."""
    activation_checkpointing: bool
    """Whether activations are recomputed, at the start of the attempt."""
    host_memory_gib: int = Field(alias="hostMemoryGiB", ge=0, le=2**20)
    """The host memory of a trainer pod. The pods of later attempts request it."""


class Progress(Observation):
    step: int | None = None
    """The last finished step."""
    validation: Validated | None = None
    test: Metrics | None = None
    """Each test set's metrics, for the model that ships."""
    best: Best | None = None
    checkpoint: str | None = None
    """The newest checkpoint, relative to the run folder."""
    metrics: Metrics | None = None
    """The last step's train, rollout and performance metrics, once an attempt has ended."""
    warnings: list[str] | None = None
    """What the trainer wants known, such as rows that it skipped."""
    plan: MemoryPlan | None = None
    decided_by: dict[str, list[str]] | None = None
    """For each validation set, the rewards that decide its accuracy."""
    activity: Activity | None = None


class Report(Progress):
    """Served by rank 0 while it runs, and left as its termination message."""

    reason: str | None = None
    message: str | None = None
    model_parameters: int | None = Field(None, ge=0, le=2**44)  # only in the report of the pod that counts them
    exported_to: str | None = None  # only in the report of an export's pod: where the model went, without any login

    def to_termination_message(self, watched: str | None = None) -> str:
        """The report as JSON that the kubelet will not cut, giving up the least important parts first.

        Of each set's metrics, the one that is `watched` goes last.
        """
        message = self.message or ""
        validation = self.validation and self.validation.replace(metrics=without_errors(self.validation.metrics))
        headline = self.validation and self.validation.replace(metrics={})
        short: Json = {"metrics": None, "warnings": None, "decided_by": None}
        plain: Json = {"validation": validation, "test": self.test and without_errors(self.test)}
        only_watched: Json = {
            "validation": self.validation and self.validation.replace(metrics=_only(watched, self.validation.metrics)),
            "test": self.test and _only(watched, self.test),
            "metrics": None,
            "decided_by": None,
        }
        for changes in (
            {},
            plain,
            {"metrics": None},
            plain | {"metrics": None, "decided_by": None},
            only_watched,
            short | only_watched | {"message": message[:1500]},
            short | {"message": message[:500], "validation": headline, "test": None},
        ):
            fields = self.replace(**changes).to_json()
            ordered = {name: fields[name] for name in _MOST_IMPORTANT_FIRST if name in fields}
            text = json.dumps(ordered | fields, separators=(",", ":"), ensure_ascii=False)
            encoded = text.encode(errors="replace")
            if len(encoded) <= TERMINATION_MESSAGE_BYTES:
                break
        return encoded.decode()


def _only(metric: str | None, metrics: Metrics) -> Metrics:
    return {group: {metric: values[metric]} for group, values in metrics.items() if metric and metric in values}


def without_errors(metrics: Metrics) -> Metrics:
    return {
        group: {name: value for name, value in values.items() if not name.endswith(STDERR)}
        for group, values in metrics.items()
    }


class Condition(Observation):
    """One fact about the job."""

    type: str
    """Running, Suspended, Complete, Failed, Stalled or SharedStorage."""
    status: Literal["True", "False"]
    """Whether it holds."""
    reason: str
    """The cause, in one word."""
    message: str = ""
    """The cause, in a sentence."""
    last_transition_time: str
    """When status last changed."""


class Location(Observation):
    """A folder on a volume."""

    claim_name: str
    """The volume's claim."""
    path: str
    """The folder, relative to the volume's root."""


class StartedWith(Observation):
    """What the newest attempt keeps, whatever is edited."""

    spec: Json
    """The fields whose edits count from the next attempt, where they are not at their defaults."""
    adopted: bool = False
    """An older operator started the attempt, so its trainer is sent no field that it may not know."""


class Reader(Observation):
    """For the small pod through which `rljob fetch`, `logs` and `report` read the volume."""

    image: str
    """Its image."""
    image_pull_secrets: list[str] = []
    """The Secrets to pull it with."""


class Ending(Observation):
    """How training ended. It is set when an export begins, and becomes the condition Complete once that is done."""

    reason: str
    """The cause, in one word."""
    message: str
    """The cause, in a sentence."""


class Delivery(Observation):
    """The newest Job that was made to export the model."""

    number: int
    """The number at the end of the Job's name."""
    settings: str
    """A digest of the export and of trainer.template, as they were when the Job was made."""
    is_repeat: bool = False
    """The Job before this one had the same settings, but its pod reported another place."""


class Lifecycle(Observation):
    """What the status of each of our kinds has."""

    phase: Phase | None = None
    """Pending, Starting, Running, Suspended, Complete or Failed."""
    conditions: list[Condition] | None = None
    """Standard conditions."""
    completion_time: str | None = None
    """When it became Complete or Failed."""
    observed_generation: int | None = None
    """The metadata.generation that this status answers."""

    @property
    def finished(self) -> bool:
        return self.phase in ("Complete", "Failed")

    def condition(self, kind: str) -> Condition | None:
        return next((condition for condition in self.conditions or [] if condition.type == kind), None)

    def holds(self, kind: str) -> bool:
        return any(condition.type == kind and condition.status == "True" for condition in self.conditions or [])

    def finished_at(self, time: str) -> Self:
        return self.replace(completion_time=time)


class Status(Lifecycle, Progress):
    """What the job is doing, and what it has reached."""

    attempts: int | None = None
    """How many times the job's pods have been started."""
    failures: int | None = None
    """The attempts that count against backoffLimit."""
    releases: int | None = None
    """The attempts since the last step that gave their pods back for lack of room. Each doubles the wait."""
    last_failure: str | None = None
    """Why the last attempt ended early."""
    retry_time: str | None = None
    """Set between attempts: the next one starts no earlier."""
    image: str | None = None
    """The image of this attempt. An upgrade of the operator leaves it alone."""
    model_parameters: int | None = None
    """The model's size, where the trainer's memory request depends on it. 0 if it could not be read."""
    started_with: StartedWith | None = None
    run_folder: Location | None = None
    claim_uid: str | None = None
    """Of the claim that holds the run folder. Another claim of the same name is not mistaken for it."""
    reader: Reader | None = None
    resumed_from: Location | None = None
    """The run folder of resumeFrom.job."""
    reward_models: dict[str, Location] | None = None
    """The model that each fromJob reward uses."""
    policy_runs: dict[str, Location] | None = None
    """The run folders of model.fromJob and of the teacher's fromJob."""
    ending: Ending | None = None
    delivery: Delivery | None = None
    exported_to: str | None = None
    """Where the model has been delivered, as the export's pod has reported it."""
    start_time: str | None = None
    """When the job started or was last resumed."""
    suspended_at_step: int | None = None
    """The step at which the last attempt ended for suspendAtStep."""
    gpu_seconds: int | None = None
    """Each pod's GPUs times the seconds from its placement on a node to its end, over all roles and attempts."""
    gpu_hours: float | None = None
    """The same in hours."""
    idle_share: float | None = None
    """The share of gpuSeconds in which a pod was starting, ending, or waiting for the others."""
    gpu_account: GpuAccount | None = None
    known_budget: KnownBudget | None = None
    generation_replicas: int | None = None
    """The vLLM pods that exist, for the scale subresource."""
    autoscale: Scaling | None = None

    def finished_at(self, time: str) -> Self:
        return self.replace(completion_time=time, retry_time=None, started_with=None, autoscale=None)

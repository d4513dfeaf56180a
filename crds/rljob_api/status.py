"""This module defines the report that a trainer gives the operator, and the status that the operator gives users."""

import json
from typing import Literal, Self

from pydantic import Field

from rljob_api.base import Json, Observation
from rljob_api.confidence import STDERR
from rljob_api.spending import Activity, GpuAccount, KnownBudget, Scaling

Metrics = dict[str, dict[str, float]]
Phase = Literal["Pending", "Starting", "Running", "Suspended", "Complete", "Failed"]
TERMINATION_MESSAGE_BYTES = 4096
# The status of a running job has these metrics of the last step.
HEADLINE_METRICS = {
    "rollout": ("reward_mean", "error_rate", "reply_error_rate", "tool_error_rate"),
    "train": ("loss", "entropy"),
}
# The report's most important fields come first, because in a pod of more than three containers the kubelet keeps only
# the start of a termination message.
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
    """This is the result of the latest validation."""

    step: int
    """The validation measured the model of this step."""
    value: float | None = None
    """The stop metric had this value."""
    bound: float | None = None
    """With stop.confidence, this confidence bound on the stop metric is what must reach the threshold."""
    metrics: Metrics
    """These are the metrics of each validation set."""


class Best(Observation):
    """This describes the model that ships, which is the one that is exported or fetched.

    It is from the step that passed the threshold, or else from the best saved step, which may be step 0.
    """

    step: int
    """The model is from this step."""
    value: float
    """The stop metric had this value for the model."""
    checkpoint: str
    """The model's checkpoint is in this folder, relative to the run folder."""
    start_value: float | None = None
    """The stop metric had this value at step 0, if it was measured then."""
    rows: int | None = Field(None, ge=0, lt=2**31)
    """The value was measured on this many distinct rows."""


class MemoryPlan(Observation):
    """This is the memory plan that the trainer made for its model and GPUs, in the same way as `rljob plan`."""

    peak_gib: float = Field(alias="peakGiB")
    """One rank expects to use at most this much memory."""
    micro_batch_tokens: int
    """A forward pass had at most this many tokens at the start of the attempt."""
    activation_checkpointing: bool
    """If true, activations were recomputed in the backward pass at the start of the attempt."""
    host_memory_gib: int = Field(alias="hostMemoryGiB", ge=0, le=2**20)
    """A trainer pod needs this much host memory. The pods of later attempts request it."""
    context_parallel: int = 1
    """This many ranks share the tokens of each micro-batch."""
    expert_parallel: int = 1
    """This many ranks share the experts of a mixture of experts."""


class Forecast(Observation):
    """This is a range for what is still needed to reach the threshold. It is absent while the curve says too little."""

    steps_low: int = Field(ge=0, le=2**53)
    """The job is likely to need at least this many more steps."""
    steps_high: int = Field(ge=0, le=2**53)
    """The job is likely to need at most this many more steps."""
    gpu_hours_low: float | None = Field(None, ge=0)
    """These are the GPU-hours of stepsLow, at the pace of the current attempt."""
    gpu_hours_high: float | None = Field(None, ge=0)
    """These are the GPU-hours of stepsHigh, at the pace of the current attempt."""


class Progress(Observation):
    step: int | None = None
    """This is the last training step that has finished."""
    validation: Validated | None = None
    test: Metrics | None = None
    """These are the metrics of each test set, for the model that ships."""
    best: Best | None = None
    checkpoint: str | None = None
    """The newest checkpoint is in this folder, relative to the run folder."""
    metrics: Metrics | None = None
    """These are the last step's train, rollout and performance metrics.

    While an attempt runs, they are only the few that `rljob watch` shows.
    """
    warnings: list[str] | None = None
    """These are the trainer's warnings, such as about rows that it skipped."""
    plan: MemoryPlan | None = None
    decided_by: dict[str, list[str]] | None = None
    """This lists, for each validation set, the rewards that decide its accuracy."""
    activity: Activity | None = None
    forecast: Forecast | None = None


class Report(Progress):
    """Rank 0 serves a Report while it runs, and leaves one as its termination message."""

    reason: str | None = None
    message: str | None = None
    # Only the sizing pod reports the model's number of parameters.
    model_parameters: int | None = Field(None, ge=0, le=2**44)
    # Only the export pod reports this field, which holds the model's destination without any login.
    exported_to: str | None = None

    def to_termination_message(self, watched: str | None = None) -> str:
        """Returns the report as JSON that fits in a termination message, dropping the least important parts first.

        Among each set's metrics, the metric named `watched` is dropped last.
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
    """A Condition states one fact about a job or a sweep."""

    type: str
    """The type is Running, Suspended, Complete, Failed, Reconciling, Stalled or SharedStorage."""
    status: Literal["True", "False"]
    """This says whether the condition holds."""
    reason: str
    """This gives the condition's cause in one word."""
    message: str = ""
    """This gives the condition's cause in a sentence."""
    last_transition_time: str
    """The condition's status last changed at this time."""


class Location(Observation):
    """A Location names a folder, on a volume or in a bucket."""

    claim_name: str | None = None
    """The folder is on this PersistentVolumeClaim."""
    uri: str | None = None
    """The folder is under this address in a bucket."""
    path: str
    """This is the folder's path, relative to the root of the volume or to uri."""

    @property
    def address(self) -> str | None:
        """Returns the whole address of a folder in a bucket, and None for a folder on a volume."""
        return self.uri and f"{self.uri.rstrip('/')}/{self.path}"


class StartedWith(Observation):
    """This records the settings that the newest attempt started with.

    The attempt keeps them even if the spec is edited.
    """

    spec: Json
    """These are the spec's fields whose edits take effect in the next attempt.

    Fields at their defaults are left out, but the section optimizer is always there.
    """
    adopted: bool = False
    """Only an earlier release of the operator sets this, for an attempt that it took over from the first release."""


class Reader(Observation):
    """This configures the small pod through which `rljob fetch`, `logs` and `report` read the volume."""

    image: str
    """The reader pod runs this image."""
    image_pull_secrets: list[str] = []
    """The image is pulled with these Secrets."""


class Ending(Observation):
    """This says how training ended.

    It is set when an export begins, and becomes the condition Complete when the export is done.
    """

    reason: str
    """This gives the cause of the ending in one word."""
    message: str
    """This gives the cause of the ending in a sentence."""


class Delivery(Observation):
    """This describes the newest Kubernetes Job that was created to export the model."""

    number: int
    """The Job's name ends in this number."""
    settings: str
    """This is a digest of spec.export and trainer.template, as they were when the Job was created."""
    is_repeat: bool = False
    """If true, the previous Job had the same settings, but its pod reported a different destination."""


class Lifecycle(Observation):
    """Lifecycle holds the status fields that RLJobs and RLSweeps have in common."""

    phase: Phase | None = None
    """The phase is Pending, Starting, Running, Suspended, Complete or Failed."""
    conditions: list[Condition] | None = None
    """These are standard Kubernetes conditions. The Running condition always gives the reason for the phase."""
    completion_time: str | None = None
    """The phase became Complete or Failed at this time."""
    observed_generation: int | None = None
    """This status reflects the spec of this metadata.generation."""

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
    """The status says what the job is doing, and what it has reached."""

    attempts: int | None = None
    """The job's pods have been started this many times. Each start is called an attempt."""
    failures: int | None = None
    """This many attempts have failed in a way that counts against backoffLimit."""
    releases: int | None = None
    """Since the last training step, this many attempts have released their pods because the cluster lacked room.

    Each release doubles the wait before the next attempt.
    """
    last_failure: str | None = None
    """This says why the last attempt ended early."""
    retry_time: str | None = None
    """The next attempt starts no earlier than this time. It is set only between attempts."""
    image: str | None = None
    """The current attempt runs this image. An upgrade of the operator does not change it."""
    model_parameters: int | None = None
    """The model has this many parameters.

    They are counted only if the trainer's memory request depends on them. 0 means that the count failed.
    """
    started_with: StartedWith | None = None
    workload: str | None = None
    """This Kueue Workload holds the job's quota, or its place in the queue."""
    admitted_time: str | None = None
    """Kueue admitted the current attempt at this time."""
    admitted_seconds: int | None = None
    """Earlier attempts were admitted for this many seconds, which count against Kueue's maximum execution time."""
    topology_level: str | None = None
    """Kueue is asked to keep the pods that share a ReadWriteOnce claim in one domain of this topology level."""
    run_folder: Location | None = None
    """The run folder holds the job's checkpoints, metrics and logs."""
    claim_uid: str | None = None
    """This is the uid of the PersistentVolumeClaim that holds the run folder.

    It tells that claim from a later one with the same name.
    """
    reader: Reader | None = None
    resumed_from: Location | None = None
    """This is the run folder of the job that resumeFrom.job names."""
    reward_models: dict[str, Location] | None = None
    """These folders hold the models of the rewards that have fromJob, by the name of that job."""
    policy_runs: dict[str, Location] | None = None
    """These are the run folders of the jobs that model.fromJob and the teacher's fromJob name."""
    ending: Ending | None = None
    delivery: Delivery | None = None
    exported_to: str | None = None
    """The model was exported to this destination, as the export's pod reported it."""
    start_time: str | None = None
    """The job started, or was last resumed, at this time."""
    suspended_at_step: int | None = None
    """The last attempt ended at this step because of suspendAtStep."""
    gpu_seconds: int | None = None
    """This is the job's cost over all pods and attempts.

    Each pod adds its GPUs times the seconds from its placement on a node to its end.
    """
    gpu_hours: float | None = None
    """This is gpuSeconds in hours."""
    idle_share: float | None = None
    """For this share of gpuSeconds, pods were starting, ending, or waiting for other pods."""
    gpu_account: GpuAccount | None = None
    known_budget: KnownBudget | None = None
    generation_replicas: int | None = None
    """This many vLLM pods exist. The scale subresource reports this number."""
    autoscale: Scaling | None = None

    def finished_at(self, time: str) -> Self:
        return self.replace(completion_time=time, retry_time=None, started_with=None, autoscale=None, forecast=None)

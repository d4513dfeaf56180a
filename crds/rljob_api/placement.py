"""Where a job runs: its pods and its volume."""

import re
from typing import Annotated, Literal

from pydantic import Field

from rljob_api.base import Count, FreeForm, Line, Model, ObjectName, Rule

_STORES = "^(s3://[^/ @]+(/.*)?|hf://[^/ @]+/[^/ @]+/?)$"


class Trainer(Model):
    """The trainer pods."""

    replicas: int = Field(1, ge=1, le=1000)
    """Pods."""
    gpus: int = Field(1, ge=0, le=72)
    """GPUs, and so ranks, in each pod. 0 is one rank on the CPU."""
    micro_batch_tokens: Count | None = None
    """Tokens in a forward pass: it sets memory, not results. By default the most that fits a GPU; 512 on the CPU."""
    activation_checkpointing: bool = False
    """Always recompute activations in the backward pass. When false, it comes on where memory needs it."""
    compile: Literal["auto", "always", "never"] = "auto"
    """Compile the layers and the output head with torch.compile. auto does so on GPUs."""
    step_timeout_seconds: Count = 3600
    """An attempt fails when a step, a validation, a checkpoint or a stage of the start takes longer."""
    template: FreeForm | None = None
    """A partial pod template, merged into the pod. The container is named trainer."""

    @property
    def ranks_per_pod(self) -> int:
        return max(self.gpus, 1)


class Autoscale(Model):
    """Add vLLM pods while the trainer waits for rollouts, and remove them while the buffer is full."""

    min_replicas: int = Field(1, ge=1, le=1000)
    """The fewest."""
    max_replicas: int = Field(ge=1, le=1000)
    """The most. Kueue is asked for the quota of this many."""

    rules = (
        Rule(
            "minReplicas cannot be above maxReplicas",
            "self.minReplicas <= self.maxReplicas",
            lambda self: self.min_replicas <= self.max_replicas,
        ),
    )


class Generation(Model):
    """The inference engine that samples the rollouts. A job without rewards or a teacher has no use for it."""

    engine: Literal["vllm", "transformers"] = "vllm"
    """vllm runs as servers of its own; transformers runs inside the trainer."""
    replicas: int = Field(1, ge=1, le=1000)
    """vLLM pods, or with autoscale those to start from. May be edited while the job runs, as by kubectl scale."""
    autoscale: Autoscale | None = None
    gpus: int = Field(1, ge=0, le=72)
    """GPUs of each vLLM server, used with tensor parallelism. 0 is the CPU, which needs an image with a CPU build."""
    colocate: bool = False
    """Run vLLM in the trainer's pods, on their GPUs, asleep while they train. replicas and template go unused."""
    weight_transfer: Literal["volume", "nccl"] = "volume"
    """How new weights reach vLLM pods: as files on the volume, or broadcast from GPU to GPU."""
    args: list[Line] = Field([], max_length=128)
    """More arguments for vllm serve."""
    template: FreeForm | None = None
    """A partial pod template, merged into the pod. The container is named generation."""


class Storage(Model):
    """The volume for checkpoints. It outlives the job, unless deleteWithJob is set."""

    claim_name: ObjectName | None = None
    """An existing claim. Unset, the operator makes one."""
    size: Annotated[str, Field(pattern=r"^[1-9][0-9]*(\.[0-9]+)?[MGTP]i?$", max_length=20)] | None = None
    """The size of a new claim. By default 200Gi."""
    storage_class_name: ObjectName | None = None
    """The class of a new claim."""
    access_mode: Literal["ReadWriteOnce", "ReadWriteMany"] | None = None
    """Of a new claim. ReadWriteOnce puts all pods on one node, and is the default for one pod of each kind."""
    delete_with_job: bool = False
    """A new claim is deleted with the RLJob, checkpoints and all."""

    rules = (
        Rule(
            "claimName names an existing claim, so it takes neither size nor storageClassName",
            "!has(self.claimName) || (!has(self.size) && !has(self.storageClassName))",
            lambda self: not (self.claim_name and (self.size or self.storage_class_name)),
        ),
        Rule(
            "claimName names an existing claim, so it takes neither accessMode nor deleteWithJob",
            "!has(self.claimName) || (!has(self.accessMode) && !self.deleteWithJob)",
            lambda self: not (self.claim_name and (self.access_mode or self.delete_with_job)),
        ),
    )


class Export(Model):
    """Where the best model goes, with a model card, before the job is Complete. No GPU is held meanwhile."""

    uri: Line
    """A folder, s3://BUCKET/FOLDER or hf://OWNER/NAME. In a cluster, a relative folder is on the job's claim."""
    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    """The precision of the shipped weights, for rljob fetch too. bfloat16 is rounded stochastically."""
    template: FreeForm | None = None
    """A partial pod template. The container is named export, and has the trainer's variables, volumes and account."""

    rules = (
        Rule(
            "uri must be a folder, s3://BUCKET/FOLDER or hf://OWNER/NAME",
            f"!self.uri.contains('://') || self.uri.matches('{_STORES}')",
            lambda self: "://" not in self.uri or re.match(_STORES, self.uri),
        ),
    )

    @property
    def gpus(self) -> int:
        return 0

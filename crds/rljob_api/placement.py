"""Where a job runs: its pods and its volume."""

from typing import Annotated, Literal

from pydantic import Field

from rljob_api.base import Count, Json, Line, Model, ObjectName, Rule


class Trainer(Model):
    """The trainer pods."""

    replicas: int = Field(1, ge=1, le=1000)
    """Pods."""
    gpus: int = Field(1, ge=0, le=72)
    """GPUs, and so ranks, in each pod. 0 is one rank on the CPU."""
    micro_batch_tokens: Count | None = None
    """Tokens in a forward pass: it sets memory, not results. By default 8192 on a GPU and 512 on the CPU."""
    activation_checkpointing: bool = False
    """Recompute activations in the backward pass: much less memory for a third more arithmetic."""
    step_timeout_seconds: Count = 3600
    """An attempt fails when a step or a validation takes longer."""
    template: Json | None = None
    """A partial pod template, merged into the pod. The container is named trainer."""

    @property
    def ranks_per_pod(self) -> int:
        return max(self.gpus, 1)


class Generation(Model):
    """What writes the answers. A reward-model job has no use for it."""

    engine: Literal["vllm", "transformers"] = "vllm"
    """vllm runs in its own pods; transformers runs inside the trainer."""
    replicas: int = Field(1, ge=1, le=1000)
    """vLLM pods. May be edited while the job runs."""
    gpus: int = Field(1, ge=0, le=72)
    """GPUs in each pod, used with tensor parallelism. 0 is the CPU."""
    weight_transfer: Literal["volume", "nccl"] = "volume"
    """How new weights reach vLLM."""
    args: list[Line] = Field([], max_length=128)
    """More arguments for vllm serve."""
    template: Json | None = None
    """A partial pod template, merged into the pod. The container is named generation."""


class Storage(Model):
    """The volume for checkpoints. It outlives the job."""

    claim_name: ObjectName | None = None
    """An existing claim. Unset, the operator makes one."""
    size: Annotated[str, Field(pattern=r"^[1-9][0-9]*(\.[0-9]+)?[MGTP]i?$", max_length=20)] | None = None
    """The size of a new claim. By default 200Gi."""
    storage_class_name: ObjectName | None = None
    """The class of a new claim."""

    rules = (
        Rule(
            "claimName names an existing claim, so it takes neither size nor storageClassName",
            "!has(self.claimName) || (!has(self.size) && !has(self.storageClassName))",
            lambda self: not (self.claim_name and (self.size or self.storage_class_name)),
        ),
    )

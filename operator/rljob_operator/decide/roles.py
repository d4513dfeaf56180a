"""This module holds the table of roles. A role is one kind of pod that a job may have."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, Protocol

from rljob_api import RLJob, Spec, pod
from rljob_api.base import Json
from rljob_api.environment import ENVIRONMENT
from rljob_api.placement import Trainer
from rljob_api.resources import SMALL_NEEDS, HostNeeds, trainer_needs, vllm_needs
from rljob_api.sandbox import SANDBOX
from rljob_operator.decide import names
from rljob_operator.decide.observed import EXPORT, GENERATION, ROLE, SIZING, TEACHER, TRAINER
from rljob_operator.decide.pod_parts import environment_part, export_part, sizing_part, trainer_part, vllm_part


class Placement(Protocol):
    """A Placement is the section of the spec that configures a role's pods."""

    @property
    def gpus(self) -> int: ...

    @property
    def template(self) -> Json | None: ...


@dataclass(frozen=True)
class Role:
    """A Role describes one kind of pod.

    A role's name is also the name of its container, of its field in the spec (or in grpo), and of its program,
    rljob-NAME.
    """

    name: str
    kind: Literal["Job", "StatefulSet", "Pod"]  # An object of this kind runs the role's pods.
    port: int  # The role's pods serve /health and /metrics on this port. The port is 0 if they serve nothing.
    # This function returns the number of pods, which is 0 for a job that does not use the role.
    replicas: Callable[[Spec], int]
    # This function returns the role's section of the spec. It may be called only for a job that has the role.
    placement: Callable[[Spec], Placement]
    needs: Callable[[RLJob], HostNeeds]
    own_part: Callable[[RLJob], Json]  # This function builds the role-specific part of the pod template.
    trusted: bool = True  # Trusted pods have the volume, the token and metrics, and may reach the job's other pods.

    @property
    def runs_once(self) -> bool:
        """Returns whether the role's pods work together, are never restarted, and leave a report.

        The pods of other roles are interchangeable servers.
        """
        return self.kind == "Job"

    def controller_name(self, job: RLJob) -> str:
        """Returns the name of the role's Job or StatefulSet. Each attempt has a Job of its own."""
        service = names.service(job, self.name)
        return f"{service}-{job.status.attempts}" if self.runs_once else service


def _trainer_needs(job: RLJob) -> HostNeeds:
    """Returns what a trainer pod requests.

    An earlier attempt's memory plan wins, since it has seen the real devices.
    """
    value_bytes = 4 if job.spec.model.dtype == "float32" else 2
    needs = trainer_needs(job.spec, value_bytes * (job.status.model_parameters or 0))
    return replace(needs, memory_gib=job.status.plan.host_memory_gib) if job.status.plan else needs


def _present(placement: Placement | None) -> Placement:
    assert placement
    return placement


EXPORTER = Role(
    name=EXPORT,
    kind="Job",
    port=0,
    replicas=lambda spec: 0,  # The export is not part of an attempt. It follows the last attempt.
    placement=lambda spec: _present(spec.export),
    needs=lambda job: SMALL_NEEDS,
    own_part=export_part,
)
SIZER = Role(
    name=SIZING,
    kind="Job",
    port=0,
    replicas=lambda spec: 0,  # Sizing is not part of an attempt. It precedes the first attempt.
    placement=lambda spec: Trainer(gpus=0),
    needs=lambda job: SMALL_NEEDS,
    own_part=sizing_part,
    trusted=False,
)
# The operator itself makes the sandbox pods that the trainer asks for. This role only stands for them in a Workload.
SANDBOXES = Role(
    name=SANDBOX,
    kind="Pod",
    port=pod.SANDBOX_PORT,
    replicas=lambda spec: spec.sandboxes.concurrency if spec.sandboxes else 0,
    placement=lambda spec: Trainer(gpus=0),
    needs=lambda job: SMALL_NEEDS,
    own_part=lambda job: {},
    trusted=False,
)
ROLES = (
    Role(
        name=TRAINER,
        kind="Job",
        port=pod.TRAINER_PORT,
        replicas=lambda spec: spec.trainer.replicas,
        placement=lambda spec: spec.trainer,
        needs=_trainer_needs,
        own_part=trainer_part,
    ),
    Role(
        name=GENERATION,
        kind="StatefulSet",
        port=pod.GENERATION_PORT,
        replicas=lambda spec: spec.vllm_replicas,
        placement=lambda spec: spec.generation,
        needs=lambda job: vllm_needs(job.spec.generation.gpus),
        own_part=partial(vllm_part, GENERATION),
    ),
    Role(
        name=ENVIRONMENT,
        kind="StatefulSet",
        port=pod.ENVIRONMENT_PORT,
        replicas=lambda spec: max((each.replicas for each in spec.environments_in_pods.values()), default=0),
        placement=lambda spec: max(spec.environments_in_pods.values(), key=lambda each: bool(each.template)),
        needs=lambda job: SMALL_NEEDS,
        own_part=environment_part,
        trusted=False,
    ),
    Role(
        name=TEACHER,
        kind="StatefulSet",
        port=pod.GENERATION_PORT,
        replicas=lambda spec: spec.teacher_replicas,
        placement=lambda spec: _present(spec.teacher),
        needs=lambda job: vllm_needs(_present(job.spec.teacher).gpus),
        own_part=partial(vllm_part, TEACHER),
    ),
    EXPORTER,
    SIZER,
)
CONTROLLER_KINDS = frozenset(role.kind for role in ROLES)


def pod_counts(job: RLJob) -> dict[Role, int]:
    """Returns the number of pods of each role that the job uses."""
    return {role: count for role in ROLES if (count := role.replicas(job.spec))}


def trusted_counts(job: RLJob) -> dict[Role, int]:
    """Returns the number of pods of each role that mounts the job's volume."""
    return {role: count for role, count in pod_counts(job).items() if role.trusted}


def trusted_selector(job: RLJob) -> Json:
    """Returns the label selector for the job's trusted pods, which are those that have its volume and its token."""
    others = [role.name for role in (*ROLES, SANDBOXES) if role.replicas(job.spec) and not role.trusted]
    without = {"matchExpressions": [{"key": ROLE, "operator": "NotIn", "values": others}]} if others else {}
    return {"matchLabels": names.labels(job)} | without


def runs_once(name: str) -> bool:
    """Returns whether a Kubernetes Job runs the named role's pods. The name comes from a label, and may be unknown."""
    return any(role.runs_once for role in ROLES if role.name == name)

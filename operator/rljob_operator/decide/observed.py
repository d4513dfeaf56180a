"""This module defines the facts about a job's Kubernetes objects on which the operator bases its decisions."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from pydantic import Field

from rljob_api import Report, RLJob
from rljob_api.base import Json, Model
from rljob_api.sandbox import Demand, OfferedPod

# The next four constants are label keys. JOB has no prefix, so that Prometheus's usual pod discovery turns it into the
# label `rljob`.
JOB = "rljob"
UID = "rljob.dev/uid"
ROLE = "rljob.dev/role"
ATTEMPT = "rljob.dev/attempt"
# This annotation of the first trainer pod names the last spec edit and budget deadline that the pod's kubelet was told
# about.
CONFIG_VERSION = "rljob.dev/generation"
# This annotation of a StatefulSet counts the pods of earlier attempts that still hold the names of the StatefulSet's
# pods.
LEFTOVERS = "rljob.dev/leftover-pods"
# This annotation of a pod counts the GPUs that the pod gets through a ResourceClaim, which its limits do not show.
CLAIMED_GPUS = "rljob.dev/claimed-gpus"
# This annotation of a Workload is a digest of what the operator asked Kueue for.
REQUEST = "rljob.dev/request"
SANDBOX_NUMBER = "rljob.dev/sandbox"  # This label of a sandbox pod holds the number that the trainer has given it.
TRAINER = "trainer"
GENERATION = "generation"
TEACHER = "teacher"
EXPORT = "export"
SIZING = "sizing"


class LeaseName(Model):
    """A LeaseName identifies the Lease that decides which of several operators acts."""

    namespace: str
    name: str


class Settings(Model):
    """Settings is the operator's configuration, which comes from the chart's values."""

    image: str
    image_pull_policy: str = "IfNotPresent"
    image_pull_secrets: list[Json] = []
    fs_group: int | None = None
    request_resources: bool = True
    namespaces: list[str] = []
    metrics_peers: list[Json] = []
    operator_peers: list[Json] = []  # These NetworkPolicy peers select the operator's own pods.
    stall_timeout_seconds: int = Field(300, ge=1)
    max_backoff_seconds: int = Field(300, ge=1)
    poll_seconds: float = Field(5, gt=0)
    resync_seconds: float = Field(120, gt=0)
    kueue: bool = False
    default_queue: str = ""  # With `kueue`, a job without a queue label joins this LocalQueue.
    unqueued_namespaces: list[str] = []  # In these namespaces, a job without a queue label joins no queue.
    reader_image: str | None = None
    lease: LeaseName | None = None  # Without a Lease, the operator assumes that no other is running.


@dataclass(frozen=True, slots=True)
class Reason:
    """A Reason gives a cause as conditions and Events do: in one word, and in a sentence."""

    reason: str
    message: str


@dataclass(frozen=True, slots=True)
class Exit:
    """An Exit says how a container ended, and holds the report that the container left."""

    code: int
    reason: str
    report: Report | None


@dataclass(frozen=True, slots=True)
class Pod:
    """A Pod summarizes one of a job's pods."""

    name: str
    role: str
    attempt: int
    index: int = 0
    uid: str = ""
    gpus: int = 0
    ip: str | None = None
    scheduled_at: float | None = None
    started: bool = False
    ready: bool = False
    deleting: bool = False
    deletion_at: float | None = None  # The grace period of a pod that is being deleted ends at this time.
    ended: bool = False  # If true, no container runs or ever will, so the pod holds no GPU.
    ended_at: float | None = None
    disrupted: bool = False  # If true, the pod was evicted or preempted.
    # This field says how the main container of a Job's pod ended, even if sidecars are still running.
    exit: Exit | None = None
    problem: Reason | None = None
    patient_until: float = 0  # Until this time, the pod's `problem` counts as a normal part of starting.
    # If a signal killed the pod's container, the operator waits until this time before it counts a failure, because the
    # kubelet may still report that the pod was evicted.
    unexplained_until: float = 0
    config_version: str = ""  # This field holds the value of the pod's annotation CONFIG_VERSION.


@dataclass(frozen=True, slots=True)
class SandboxPod:
    """A SandboxPod summarizes one of a job's sandbox pods. Unlike a Pod, it never stalls or fails the job."""

    name: str
    uid: str
    attempt: int
    deleting: bool
    state: OfferedPod


@dataclass(frozen=True, slots=True)
class Place:
    """A Place says where Kueue's topology-aware scheduling has put the pods of one role."""

    level: str  # This node label is the finest level of the topology.
    domain: str | None  # This text identifies the pods' domain at that level. It is None if they are in several.


@dataclass(frozen=True, slots=True)
class Admission:
    """An Admission holds what Kueue has said about a Workload."""

    admitted: bool = False
    admitted_at: float | None = None
    reserved: bool = False  # If true, the Workload holds quota, so its pod sets cannot be changed.
    inadmissible: bool = False  # If true, no amount of waiting helps, such as because the queue does not exist.
    evicted: bool = False  # If true, the Workload was evicted, and has not given its quota back yet.
    ran_out: bool = False  # If true, the Workload was deactivated at its maximum execution time.
    timed_out: bool = False  # If true, the Workload was evicted because its pods were not ready in time.
    active: bool = True
    pods_ready: bool = False
    message: str = ""
    counts: Mapping[str, int] = field(default_factory=dict)
    flavors: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # Kueue's admission checks ask for these changes to the pod template of each role.
    updates: Mapping[str, Sequence[Json]] = field(default_factory=dict)
    places: Mapping[str, Place] = field(default_factory=dict)  # Only roles on a flavor with a topology have a place.
    queue: str = ""
    request: str = ""  # This field holds the value of the Workload's annotation REQUEST.
    resource_version: str = ""


@dataclass(frozen=True, slots=True)
class PriorityClass:
    """A PriorityClass summarizes a PriorityClass of Kubernetes, or a WorkloadPriorityClass of Kueue."""

    kind: str
    name: str
    value: int
    is_default: bool = False


@dataclass(frozen=True, slots=True)
class Child:
    """A Child summarizes an object that the job owns."""

    kind: str
    name: str
    uid: str = ""
    revision: str = ""  # The revision changes when someone edits the object, but not when its status changes.
    deleting: bool = False
    outcome: str | None = None  # A Job's outcome is Succeeded, Disrupted or Failed.
    admission: Admission | None = None
    queued: bool = False  # If true, Kueue has queued the object separately from the job's Workload.
    suspended: bool = False


@dataclass(frozen=True, slots=True)
class Claim:
    """A Claim summarizes a PersistentVolumeClaim: its access modes, and the job that the operator created it for."""

    modes: Sequence[str]
    made_for: str | None = None
    uid: str = ""
    owner: str | None = None  # The claim will be deleted together with the job that has this uid.
    deleting: bool = False


@dataclass(frozen=True)
class Observed:
    """Observed holds all that `decide` may know of the cluster, at the time `now`."""

    now: float
    pods: Sequence[Pod] = ()
    children: Sequence[Child] = ()
    claim: Claim | None = None
    sandboxes: Sequence[SandboxPod] = ()
    demand: Demand | None = None  # The current attempt's trainer has asked for these sandbox pods.
    # This mapping holds, by name, all the jobs that this job waits for, directly or through other jobs.
    upstream: Mapping[str, RLJob | None] = field(default_factory=dict)
    # These PersistentVolumeClaims, which belong to jobs that this job starts from, are gone or are being deleted.
    deleted_claims: Collection[str] = ()
    is_awaited: bool = False  # If true, another job may still need this job.
    progress: Report | None = None  # This report was polled from the leader, which is trainer pod 0.
    warning: Reason | None = None  # This warning comes from the Kubernetes Events about the job's objects and pods.
    lacks_pod_since: float | None = None  # Since this time, one of the attempt's Jobs or StatefulSets lacks a pod.
    refusal: Reason | None = None  # This field says why the API server refused the last write, if it did.
    flavors: Mapping[str, Json] = field(default_factory=dict)
    priority_classes: Sequence[PriorityClass] = ()

    def child(self, kind: str, name: str) -> Child | None:
        return next((child for child in self.children if (child.kind, child.name) == (kind, name)), None)

    @property
    def live_pods(self) -> list[Pod]:
        return [pod for pod in self.pods if not pod.ended]


def to_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def to_seconds(time: str) -> float:
    return datetime.fromisoformat(time).timestamp()

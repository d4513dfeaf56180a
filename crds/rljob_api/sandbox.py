"""This module defines spec.sandbox, and the messages with which a trainer asks the operator for sandbox pods."""

import hashlib
import re
from typing import Annotated, Literal

from pydantic import Field

from rljob_api.base import FreeForm, Model, Natural, Observation

SANDBOX = "sandbox"  # The role of the sandbox pods, and the parameter through which users' code gets a sandbox.
MAX_CONCURRENCY = 1024
IMAGE = r"^[A-Za-z0-9][A-Za-z0-9_.:/@-]*$"
Image = Annotated[str, Field(pattern=IMAGE, max_length=512)]
# A Harbor task's sandbox runs the task's own image or, if this text is empty, the job's. Its files can all be changed.
TaskImage = Image | Literal[""]


class Sandbox(Model):
    """A sandbox is where the model's code runs. On a cluster it is a pod, and elsewhere a bubblewrap process."""

    image: Image | None = None
    """Sandbox pods run this image. The default is the operator's image, which has Python and a shell."""
    template: FreeForm | None = None
    """This partial pod template is merged into the sandbox pods. The container is named sandbox."""
    cpus: float = Field(1, ge=0.1, le=1024)
    """A sandbox may use this many CPU cores."""
    memory: Annotated[str, Field(pattern=r"^[1-9][0-9]{0,5}(\.[0-9]+)?[MG]i?$", max_length=20)] = "1Gi"
    """A sandbox's processes are killed if together they use more memory than this."""
    network: Literal["none", "open"] = "none"
    """With none, a sandbox can reach nothing but itself."""
    concurrency: int = Field(32, ge=1, le=MAX_CONCURRENCY)
    """At most this many sandboxes exist at the same time. On a cluster, those that are not in use are kept warm."""

    @property
    def memory_bytes(self) -> int:
        number, prefix, binary = re.split("([MG])", self.memory)
        return int(float(number) * (1024 if binary else 1000) ** {"M": 2, "G": 3}[prefix])


class WantedPod(Observation):
    """Asks for one sandbox pod. A trainer never uses a number twice in an attempt."""

    number: Natural
    task_image: TaskImage | None = None


class Demand(Observation):
    """Lists all the sandbox pods that should exist. The operator deletes the others."""

    pods: list[WantedPod] = Field([], max_length=MAX_CONCURRENCY)


class OfferedPod(Observation):
    """Tells the trainer how far one sandbox pod has come."""

    number: int
    ip: str | None = None  # The address is given only while the pod's container runs.
    has_ended: bool = False
    is_exhausted: bool = False  # If true, the pod was ended because it had used too much memory or disk.
    has_bad_image: bool = False
    problem: str | None = None


class Offer(Observation):
    """Lists the sandbox pods that exist. The operator sends an Offer, and the trainer answers with its Demand."""

    pods: list[OfferedPod] = []
    refusal: str | None = None  # This text says why the API server refused the last pod, if it did.
    is_final: bool = False  # If true, no wait will end the refusal, as a wait for room in a quota might.


def key_of(job_uid: str, attempt: int, number: int) -> str:
    """Returns the key that a sandbox pod asks of its callers. One pod's key tells nothing about another's."""
    return hashlib.sha256(f"{job_uid}/{attempt}/{number}".encode()).hexdigest()

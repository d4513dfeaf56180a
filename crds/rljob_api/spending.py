"""What a job may spend, and what it has spent."""

from pydantic import Field

from rljob_api.base import Model, Observation

SECONDS_AN_HOUR = 3600
_MOST = 1e15


class Budget(Model):
    """The most that may be spent. May be edited while the job runs."""

    gpu_hours: float = Field(gt=0, le=1e9)
    """Over all roles and attempts. The job saves and ends within it, with BudgetExhausted."""

    @property
    def gpu_seconds(self) -> float:
        return self.gpu_hours * SECONDS_AN_HOUR


class KnownBudget(Observation):
    """The budget as the operator last saw it. The operator tells from this that the budget has been raised."""

    gpu_hours: float | None = None
    """The value of budget.gpuHours. It is unset once the budget has been removed."""
    raised_time: str | None = None
    """When the budget was last raised or removed. It is set while the trainer may still go by the lower budget."""


class Allowance(Observation):
    """What a trainer is told of its budget: the time by which it must have saved and ended."""

    seconds: int | None = None  # from its own start, while no pod of the attempt has a node
    until: int | None = None  # or in seconds since 1970


class Activity(Observation):
    """How the attempt has spent its time since it began to train. Each figure only grows."""

    steps: int = Field(0, ge=0, le=2**31 - 1)
    """Steps that it has made."""
    tokens: float = Field(0, ge=0, le=_MOST)
    """Tokens that it has trained on."""
    seconds: float = Field(0, ge=0, le=_MOST)
    """All of its time."""
    validating_seconds: float = Field(0, ge=0, le=_MOST)
    """The time of its validations."""
    waiting_seconds: float = Field(0, ge=0, le=_MOST)
    """The time that the trainer waited for rollouts."""
    generating_seconds: float = Field(0, ge=0, le=_MOST)
    """The time that some rollout was under way. For the rest, the buffer was full."""

    def plus(self, other: "Activity", sign: int = 1) -> "Activity":
        return self.replace(**{name: value + sign * getattr(other, name) for name, value in self})

    def since(self, earlier: "Activity") -> "Activity":
        return self.plus(earlier, sign=-1)


class CountedPod(Observation):
    """A pod whose GPUs are in gpuSeconds."""

    name: str
    """Its name."""
    uid: str
    """Its uid."""
    gpus: int
    """The GPUs that it holds: 0 once it has ended."""
    deletion_time: str | None = None
    """Once it is being deleted, the end of its grace period."""


class GpuAccount(Observation):
    """How far gpuSeconds has been counted, so that any operator can go on from there."""

    time: str
    """Up to this time."""
    pods: list[CountedPod] = []
    """Those that existed then."""
    busy_seconds: float = 0
    """The part of gpuSeconds that was not idle."""

    @property
    def gpus(self) -> int:
        return sum(pod.gpus for pod in self.pods)


class Growth(Observation):
    """Where the replicas stood before they began to be added."""

    replicas: int
    """How many there were."""
    tokens_per_second: float
    """What they gave."""


class Scaling(Observation):
    """What generation.autoscale has decided, and what it remembers."""

    replicas: int
    """The vLLM pods that the job is to have."""
    asked_for: int
    """The generation.replicas that it started from. An edit of that starts it anew."""
    window_start: Activity | None = None
    is_settled: bool = False
    """All replicas were ready at the start of this window."""
    spare_windows: int = 0
    """Windows in a row in which fewer replicas would have done."""
    enough: int = 0
    """The replicas that would have done in all of those."""
    growth: Growth | None = None
    futile_at_tokens: float | None = None
    """More replicas did not help when a step had this many tokens."""

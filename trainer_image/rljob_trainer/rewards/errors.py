"""How a reward call fails."""

from rljob_api.errors import JobError

MAX_MESSAGE_CHARACTERS = 1000


class RewardError(JobError):
    """A call gave no score. The message continues "the reward failed: "."""


class RewardBug(RewardError):
    """The function itself looks wrong, rather than something that it calls."""


class RewardTimeout(RewardError):
    """A call ran out of time."""

    @classmethod
    def after(cls, seconds: float) -> "RewardTimeout":
        return cls(f"it did not return within timeoutSeconds ({seconds:g})")

"""Defines the errors with which a call of a reward, or an episode of an environment, can fail."""

from rljob_api.errors import JobError
from rljob_api.sandbox import SANDBOX

MAX_MESSAGE_CHARACTERS = 1000
ROUNDING = 1e-9  # Parts that should add up to 1, such as 0.7 + 0.2 + 0.1, may fall short by this much.
MAX_SCORE = 1e30  # With scores of a greater magnitude, the sums and squares of a group's rewards could overflow.


class ScoringError(JobError):
    """Signals that a reward or an environment gave no score.

    The message is worded to follow a prefix such as "the reward failed: ".
    """


class UserCodeBug(ScoringError):
    """The user's code itself looks wrong, as opposed to a service that the code calls."""


class WrongCount(UserCodeBug):
    """The function returned more or fewer scores than it was given completions."""


class Outage(ScoringError):
    """A pod or a server was lost. The reply that was being scored is never blamed for the loss."""


class SandboxLost(Outage):
    """A sandbox no longer answers."""


class SandboxExhausted(ScoringError):
    """Kubernetes has ended a sandbox pod, because the programs in it used too much memory or disk."""


class ConnectionFailed(ScoringError):
    """The user's code could not reach a server.

    The reply is blamed for the failure only if other replies of the same group were scored.
    """


class RewardCrash(ScoringError):
    """The process that served a reward call has ended."""


class RewardTimeout(ScoringError):
    """A reward call ran out of time."""

    @classmethod
    def after(cls, seconds: float) -> "RewardTimeout":
        return cls(f"it did not return within timeoutSeconds ({seconds:g})")


class CompletionBug(UserCodeBug):
    """The user's code hit a bug that other completions may not trigger, such as a failure to parse one completion."""


class Unscored(ScoringError):
    """Every reward term returned None. Nothing has failed, so the sample does not count against errorPolicy.maxRate."""


def sandbox_advice(parameter: str) -> str:
    """Returns a hint to append to an error about a parameter that nothing can be passed to."""
    return ". To get a sandbox, set spec.sandbox, if only to {}" if parameter == SANDBOX else ""


def brief(text: str) -> str:
    """Returns text from the user's code or server, made valid UTF-8 and short enough for an error message."""
    whole = text.encode(errors="replace").decode()
    return whole if len(whole) <= MAX_MESSAGE_CHARACTERS else f"{whole[:MAX_MESSAGE_CHARACTERS]}…"

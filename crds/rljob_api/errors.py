"""Failures that reach the user as one sentence."""


class JobError(Exception):
    """A failure with a known cause. `reason` is what the job's status shows."""

    reason = "Error"
    exit_status = 1


class InputError(JobError):
    """The manifest, the data or the user's code is at fault."""

    reason = "InvalidInput"
    exit_status = 2


class Diverged(JobError):
    """The loss or the gradient is no longer finite."""

    reason = "Diverged"


class NoLearningSignal(JobError):
    """No group has ever had rewards that differ."""

    reason = "NoLearningSignal"


class OutOfMemory(JobError):
    """A step does not fit, even at its smallest."""

    reason = "OutOfMemory"


class EngineMismatch(JobError):
    """The engine samples from another distribution than the trainer scores."""

    reason = "EngineMismatch"


class EngineLost(JobError):
    """The engine has gone while the trainer was between two updates, so its work can still be saved."""


class Interrupted(JobError):
    """The process was asked to stop, and can be resumed."""

    reason = "Interrupted"


# Another attempt would end the same way, so it would only burn GPU time.
FINAL_REASONS = (InputError.reason, Diverged.reason, NoLearningSignal.reason, EngineMismatch.reason)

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


class TooManyErrors(JobError):
    """More samples have failed than errorPolicy.maxRate allows. The cause may pass, so the attempt is retried."""

    reason = "TooManyErrors"


class NoProgress(JobError):
    """A stage took longer than trainer.stepTimeoutSeconds."""

    reason = "NoProgress"


class ThresholdMissed(JobError):
    """A job with stop.required has got to maxSteps. Its last step is saved."""

    reason = "ThresholdMissed"
    exit_status = 3


class Interrupted(JobError):
    """The process was asked to stop, and can be resumed."""

    reason = "Interrupted"


# Another attempt would end the same way, so it would only burn GPU time.
FINAL_REASONS = (InputError.reason, Diverged.reason, NoLearningSignal.reason, EngineMismatch.reason)


def causes_of(error: BaseException) -> list[BaseException]:
    """The error, and then each that led to it."""
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    return causes

"""When a job's budget runs out. The trainer is told, and ends in time. If it does not, the operator ends it."""

import math

from rljob_api import RLJob, pod
from rljob_api.spending import Allowance
from rljob_operator.decide.observed import to_seconds

LEAST_MARGIN_SECONDS = 5
MARGIN_SHARE = 0.02


def seconds_left(job: RLJob) -> float:
    """From the time of its account until its pods are told to save. They have a margin for that."""
    account = job.status.gpu_account
    if not job.spec.budget:
        return math.inf
    left = job.spec.budget.gpu_seconds - (job.status.gpu_seconds or 0)
    gpus = max(job.spec.gpus, account.gpus if account else 0)
    if not gpus:
        return math.inf if left >= 1 else 0
    whole = job.spec.budget.gpu_seconds / gpus
    margin = min(max(MARGIN_SHARE * whole, LEAST_MARGIN_SECONDS), whole / 4, pod.GRACE_SECONDS)
    return left / gpus - margin


def runs_out_at(job: RLJob) -> float:
    account = job.status.gpu_account
    return to_seconds(account.time) + seconds_left(job) if account and account.gpus else math.inf


def allowance(job: RLJob) -> Allowance | None:
    """It stays the same for as long as the pods do."""
    if runs_out_at(job) < math.inf:
        return Allowance(until=round(runs_out_at(job)))
    return Allowance(seconds=round(seconds_left(job))) if seconds_left(job) < math.inf else None

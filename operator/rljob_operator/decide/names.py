"""This module gives the names of a job's Kubernetes objects."""

from rljob_api import RLJob
from rljob_api.status import Location
from rljob_operator.decide.observed import JOB, UID


def service(job: RLJob, role: str) -> str:
    return f"{job.metadata.name}-{role}"


def host(job: RLJob, role: str) -> str:
    return f"{service(job, role)}.{job.metadata.namespace}.svc"


def trainer_job(job: RLJob) -> str:
    return f"{job.metadata.name}-trainer-{job.status.attempts}"


def workload(job: RLJob) -> str:
    """Returns the name of a Workload that the current attempt creates."""
    return f"rljob-{job.metadata.name}-{job.status.attempts}"


def side_workload(job: RLJob, purpose: str) -> str:
    """Returns the name of a sizing or export pod's Workload. No job's name has a dot, so the name cannot clash."""
    return f"rljob-{job.metadata.name}.{purpose}"


def config(job: RLJob) -> str:
    return f"{job.metadata.name}-rljob"


def sandbox_policy(job: RLJob) -> str:
    return f"{config(job)}-sandbox"


def instance(job: RLJob) -> str:
    """Returns the name of a job's run folder and of its token's Secret. A recreated job gets a different name."""
    return f"{job.metadata.name}-{job.metadata.uid[:8]}"


def claim(job: RLJob) -> str:
    return job.spec.storage.claim_name or f"{job.metadata.name}-runs"


def run_folder(job: RLJob) -> Location:
    uri = job.spec.storage.uri
    return Location(claim_name=None if uri else claim(job), uri=uri, path=instance(job))


def labels(job: RLJob) -> dict[str, str]:
    return {JOB: job.metadata.name, UID: job.metadata.uid}

"""`rljob clean`: the claims that were made for jobs which are gone."""

import sys
from argparse import Namespace

from rljob_api.base import Json
from rljob_cli.kubectl import JOBS, Kubectl
from rljob_cli.reader_pod import LABEL
from rljob_operator.decide.observed import JOB


def clean(arguments: Namespace) -> None:
    kubectl = Kubectl.of(arguments)
    claims = kubectl.items("persistentvolumeclaims", JOB)  # first, so that a job made meanwhile is seen with its claim
    unused = unused_claims(claims, kubectl.items(JOBS), kubectl.items("pods"))
    for claim in unused:
        name = claim["metadata"]["name"]
        if arguments.yes:
            kubectl.run("delete", "persistentvolumeclaim", "--wait=false", "--", name)
        print(f"{name}  {claim['spec']['resources']['requests']['storage']}  {claim['metadata']['creationTimestamp']}")
    if not unused:
        print("No claim is left of a job that is gone.", file=sys.stderr)
    elif arguments.yes:
        print("These were deleted.", file=sys.stderr)
    else:
        print("Add --yes to delete these, with their checkpoints. `rljob fetch` still reads them.", file=sys.stderr)


def unused_claims(claims: list[Json], jobs: list[Json], pods: list[Json]) -> list[Json]:
    """Those that the operator made, and that no job or pod names. Jobs are plain JSON, so an unreadable one counts."""
    used = {name for job in jobs for name in _claims_of_job(job)}
    for pod in pods:
        is_leaving_reader = LABEL in pod["metadata"].get("labels", {}) and "deletionTimestamp" in pod["metadata"]
        used |= set() if is_leaving_reader else _values_of("claimName", pod["spec"])
    return [
        claim
        for claim in claims
        if claim["metadata"]["name"] == f"{claim['metadata']['labels'][JOB]}-runs"
        and claim["metadata"]["name"] not in used
        and "deletionTimestamp" not in claim["metadata"]
    ]


def _claims_of_job(job: Json) -> set[str]:
    """Its own, those of its templates, and those of the jobs that it starts from."""
    names = {
        job["metadata"]["name"],
        *_values_of("fromJob", job["spec"]),
        *_values_of("job", job["spec"].get("resumeFrom")),
    }
    return {f"{name}-runs" for name in names} | _values_of("claimName", [job["spec"], job.get("status")])


def _values_of(key: str, document: object) -> set[str]:
    """At any depth."""
    found = set()
    pending = [document]
    while pending:
        node = pending.pop()
        if isinstance(node, dict):
            found |= {node[key]} if isinstance(node.get(key), str) else set()
            pending += node.values()
        elif isinstance(node, list):
            pending += node
    return found

"""What no watch tells: a trainer's progress, and why a pod does not appear or start."""

import http.client
from contextlib import closing

from pydantic import ValidationError

from rljob_api import Report, RLJob, pod
from rljob_operator.api import Api
from rljob_operator.decide.observed import Observed, Reason
from rljob_operator.decide.roles import pod_counts
from rljob_operator.observe import classify

MAX_REPORT_BYTES = 2**16
_TELLING = ("FailedCreate", "FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox")


def read_progress(ip: str) -> Report | None:
    try:
        with closing(http.client.HTTPConnection(ip, pod.TRAINER_PORT, timeout=2)) as connection:
            connection.request("GET", "/progress")
            return Report.model_validate_json(connection.getresponse().read(MAX_REPORT_BYTES))
    except (OSError, http.client.HTTPException, ValidationError):
        return None


def suspects(job: RLJob, observed: Observed) -> list[str]:
    """The uids of children that lack pods, and of pods that have a node but no container."""
    found = []
    for role, count in pod_counts(job).items():
        keeper = observed.child(role.kind, role.keeper_name(job))
        if keeper and sum(job_pod.role == role.name for job_pod in observed.pods) < count:
            found.append(keeper.uid)
    placed = (job_pod for job_pod in observed.live_pods if job_pod.scheduled_at)
    return found + [job_pod.uid for job_pod in placed if not (job_pod.started or job_pod.ip or job_pod.problem)]


def read_warnings(api: Api, namespace: str) -> dict[str, Reason]:
    """The newest telling warning about each object, by uid.

    Any list of Events makes the API server read all of a namespace's, so one list serves all its jobs.
    """
    events = [event for page in api.pages("Event", namespace, fieldSelector="type=Warning") for event in page["items"]]
    return {
        event["involvedObject"].get("uid", ""): classify(
            f"{event['involvedObject'].get('name')}: {event.get('message')}", event["reason"]
        )
        for event in sorted(events, key=lambda event: int(event["metadata"]["resourceVersion"]))
        if event.get("reason") in _TELLING
    }

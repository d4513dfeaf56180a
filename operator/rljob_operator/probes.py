"""What no watch tells: a trainer's progress, and why a pod does not appear or start."""

import http.client
from contextlib import closing

from pydantic import ValidationError

from rljob_api import Report, RLJob, pod
from rljob_api.base import Json
from rljob_operator.api import Api
from rljob_operator.decide import children
from rljob_operator.decide.observed import GENERATION, TRAINER, Observed, Problem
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
    """Field selectors for the Events of children that lack pods, and of pods that have a node but no container."""
    counts, found = children.roles(job), []
    for child in observed.children:
        role = {"Job": TRAINER, "StatefulSet": GENERATION}.get(child.kind, "")
        if sum(each.role == role for each in observed.pods) < counts.get(role, 0):
            found.append(f"involvedObject.uid={child.uid}")
    stuck = [each for each in observed.live_pods if each.scheduled_at and not (each.started or each.ip or each.problem)]
    return found + [f"involvedObject.kind=Pod,involvedObject.name={each.name}" for each in stuck[:2]]


def read_warning(api: Api, namespace: str, selectors: list[str]) -> Problem | None:
    """Only the newest Event counts: a failure to mount that is followed by a pull is over."""
    for selector in selectors:
        events = api.call("GET", "Event", namespace, fieldSelector=selector)["items"]
        newest: Json = max(events, key=lambda event: int(event["metadata"]["resourceVersion"]), default={})
        if newest.get("reason") in _TELLING:
            return classify(f"{newest['involvedObject']['name']}: {newest['message']}", newest["reason"])
    return None

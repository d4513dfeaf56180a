"""This module reduces the API server's objects to the facts that decisions need."""

import json
import re

from rljob_api import Report
from rljob_api.base import Json
from rljob_api.redact import error_lines
from rljob_api.sandbox import SANDBOX, OfferedPod
from rljob_api.status import TERMINATION_MESSAGE_BYTES
from rljob_operator.decide.kueue import QUEUE_LABEL
from rljob_operator.decide.observed import (
    ATTEMPT,
    CLAIMED_GPUS,
    CONFIG_VERSION,
    JOB,
    REQUEST,
    ROLE,
    SANDBOX_NUMBER,
    Admission,
    Child,
    Claim,
    Exit,
    Place,
    Pod,
    Reason,
    SandboxPod,
    to_seconds,
)
from rljob_operator.decide.roles import runs_once
from rljob_operator.decide.templates import is_gpu
from rljob_operator.reports import brief, read_termination_message

# A new pod's problems with these reasons are a normal part of starting, for this many seconds.
PATIENCE_SECONDS = {"ClaimUnbound": 15, "NotScheduled": 60}
# A kubelet sets the condition DisruptionTarget only with the pod's final phase, which may come this long after the
# container's exit.
PHASE_SECONDS = 15
_BAD_IMAGE = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_CANNOT_START = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
_OWN_DISK_USE = "exceeds the total limit of containers|exceeded its local ephemeral storage limit|EmptyDir volume"
_CAUSES = (
    ("OverQuota", "exceeded quota|failed quota"),
    ("PodSecurity", "violates PodSecurity"),
    ("MissingSecret", 'secrets? "[^"]*" not found|in Secret '),
    ("MissingConfigMap", 'configmaps? "[^"]*" not found'),
    ("ClaimUnbound", "(?i)persistentvolumeclaim"),
)


def classify(message: str, otherwise: str) -> Reason:
    """Pairs a Kubernetes message with a reason that names its cause, or with `otherwise` if the cause is unknown.

    Only the text gives the cause. Kubernetes reports a quota and Pod Security alike as Forbidden or FailedCreate, and
    a missing Secret or ConfigMap alike as CreateContainerConfigError or FailedMount.
    """
    message = brief(message)
    return Reason(next((reason for reason, sign in _CAUSES if re.search(sign, message)), otherwise), message)


def read_pod(body: Json) -> Pod:
    metadata = body["metadata"]
    status = body.get("status", {})
    conditions = _conditions(body)
    labels = metadata["labels"]
    annotations = metadata.get("annotations", {})
    role = labels.get(ROLE, "")
    containers = status.get("containerStatuses", [])
    main: Json = next((container for container in containers if container["name"] == role), {})
    state = main.get("state", {})
    scheduled = None
    if body["spec"].get("nodeName"):
        scheduled = to_seconds(
            conditions.get("PodScheduled", {}).get("lastTransitionTime") or metadata["creationTimestamp"]
        )
    ended = (
        runs_once(role)
        and bool(containers)
        and all("terminated" in container.get("state", {}) for container in containers)
    )
    limits = [container.get("resources", {}).get("limits", {}) for container in body["spec"]["containers"]]
    gpus = [amount for limit in limits for name, amount in limit.items() if is_gpu(name)]
    problem = _problem(metadata["name"], status, conditions) or _not_scheduled(body)
    patience = PATIENCE_SECONDS.get(problem.reason) if problem else None
    is_final = status.get("phase") in ("Succeeded", "Failed")
    terminated = state.get("terminated") if runs_once(role) else None
    return Pod(
        name=metadata["name"],
        uid=metadata.get("uid", ""),
        role=role,
        attempt=_number(labels.get(ATTEMPT)),
        index=_number(annotations.get("batch.kubernetes.io/job-completion-index")),
        gpus=sum(map(_number, [*gpus, annotations.get(CLAIMED_GPUS)])),
        ip=status.get("podIP"),
        scheduled_at=scheduled,
        started="running" in state,
        ready=bool(main.get("ready")),
        deleting="deletionTimestamp" in metadata,
        deletion_at=to_seconds(deletion) if (deletion := metadata.get("deletionTimestamp")) else None,
        ended=ended or is_final,
        ended_at=_last_end(containers) if ended or is_final else None,
        disrupted=_holds(conditions, "DisruptionTarget") or status.get("reason") in ("Evicted", "Preempting"),
        exit=_exit(terminated) if terminated else None,
        problem=problem,
        patient_until=to_seconds(metadata["creationTimestamp"]) + patience if patience else 0,
        unexplained_until=_unexplained_until(terminated) if terminated and not is_final else 0,
        config_version=annotations.get(CONFIG_VERSION, "")[:40],
    )


def read_sandbox(body: Json) -> SandboxPod:
    metadata = body["metadata"]
    status = body.get("status", {})
    containers = [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]
    main: Json = next((each.get("state", {}) for each in containers if each["name"] == SANDBOX), {})
    endings = [ending for each in containers if (ending := each.get("state", {}).get("terminated", {})).get("exitCode")]
    problem = _problem(metadata["name"], status, _conditions(body))
    is_deleting = "deletionTimestamp" in metadata
    is_out_of_memory = any(ending.get("reason") == "OOMKilled" for ending in endings)
    # A kubelet evicts a pod in the same way for its own use of the disk as for a shortage on the node.
    is_out_of_disk = status.get("reason") == "Evicted" and bool(re.search(_OWN_DISK_USE, status.get("message", "")))
    causes = [
        f"Pod {metadata['name']} has ended ({each.get('reason')}). {each.get('message', '')[-500:]}" for each in endings
    ]
    state = OfferedPod(
        number=_number(metadata["labels"].get(SANDBOX_NUMBER)),
        ip=status.get("podIP") if "running" in main else None,
        has_ended=is_deleting or "terminated" in main or status.get("phase") in ("Succeeded", "Failed"),
        is_exhausted=is_out_of_memory or is_out_of_disk,
        has_bad_image=bool(problem and problem.reason == "BadImage"),
        problem=problem.message if problem else brief(causes[0].strip()) if causes else None,
    )
    return SandboxPod(metadata["name"], metadata["uid"], _number(metadata["labels"].get(ATTEMPT)), is_deleting, state)


def read_child(kind: str, body: Json) -> Child:
    metadata = body["metadata"]
    conditions = _conditions(body)
    outcome = "Succeeded" if _holds(conditions, "Complete") else None
    for failed in ("FailureTarget", "Failed"):
        if _holds(conditions, failed):
            outcome = "Disrupted" if conditions[failed].get("reason") == "PodFailurePolicy" else "Failed"
    return Child(
        kind,
        metadata["name"],
        metadata["uid"],
        revision=f"{metadata['uid']}/{metadata.get('generation') or metadata['resourceVersion']}",
        deleting="deletionTimestamp" in metadata,
        outcome=outcome,
        admission=_admission(body, conditions) if kind == "Workload" else None,
        queued=QUEUE_LABEL in metadata.get("labels", {}),
        suspended=bool(body.get("spec", {}).get("suspend")),
    )


def read_claim(body: Json) -> Claim:
    metadata = body["metadata"]
    owners = [owner["uid"] for owner in metadata.get("ownerReferences", []) if owner.get("kind") == "RLJob"]
    return Claim(
        modes=body["spec"].get("accessModes", []),
        made_for=metadata.get("labels", {}).get(JOB),
        uid=metadata["uid"],
        owner=next(iter(owners), None),
        deleting="deletionTimestamp" in metadata,
    )


def _number(text: object) -> int:
    """Parses a label or annotation as a small whole number, or else returns 0. A user's template may set any text."""
    return int(str(text)) if re.fullmatch("[0-9]{1,9}", str(text)) else 0


def _conditions(body: Json) -> dict[str, Json]:
    return {condition["type"]: condition for condition in body.get("status", {}).get("conditions") or []}


def _holds(conditions: dict[str, Json], kind: str) -> bool:
    return bool(conditions.get(kind, {}).get("status") == "True")


def _last_end(containers: list[Json]) -> float | None:
    times = (container.get("state", {}).get("terminated", {}).get("finishedAt") for container in containers)
    return max(map(to_seconds, filter(None, times)), default=None)


def _exit(terminated: Json) -> Exit:
    report = read_termination_message(terminated.get("message", ""))
    if not report and (line := _error_line(terminated)):
        report = Report(message=line)
    return Exit(terminated["exitCode"], terminated.get("reason", ""), report)


def _unexplained_until(terminated: Json) -> float:
    is_signalled = terminated["exitCode"] in (137, 143) and terminated.get("reason") != "OOMKilled"
    return to_seconds(terminated["finishedAt"]) + PHASE_SECONDS if is_signalled and terminated.get("finishedAt") else 0


def _error_line(terminated: Json) -> str:
    """Returns the line of the container's log tail that names the error, or an empty string."""
    if terminated["exitCode"] > 128:  # A signal ended the container, so its last log lines do not give the cause.
        return ""
    return next(reversed(error_lines(terminated.get("message", "")[-TERMINATION_MESSAGE_BYTES:])), "")


def _problem(name: str, status: Json, conditions: dict[str, Json]) -> Reason | None:
    scheduled = conditions.get("PodScheduled", {})
    if scheduled.get("reason") == "Unschedulable" and scheduled["status"] == "False":
        return classify(f"Pod {name}: {scheduled.get('message', '')}", "Unschedulable")
    for container in (*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])):
        waiting = container.get("state", {}).get("waiting", {})
        last = container.get("lastState", {}).get("terminated")
        if waiting.get("reason") in _BAD_IMAGE:
            detail = f"{container['image']}: {waiting['reason']}: {waiting.get('message', '')}"
            return Reason("BadImage", brief(f"Pod {name} cannot pull {detail}"))
        if waiting.get("reason") in _CANNOT_START:
            return classify(f"Pod {name}: {waiting.get('message', '')}", "ContainerCannotStart")
        looping = waiting.get("reason") == "CrashLoopBackOff" or container.get("restartCount", 0) >= 2
        if last and not container.get("ready"):
            if last.get("reason") == "OOMKilled":
                return Reason("OutOfMemory", f"Pod {name} ran out of memory (OOMKilled). Raise its memory limit.")
            if looping:
                cause = f"exit status {last['exitCode']}. {_error_line(last)}".strip()
                return Reason("CrashLoop", f"Container {container['name']} of pod {name} keeps crashing, with {cause}")
    return Reason(status["reason"][:100], brief(status.get("message", ""))) if status.get("reason") else None


def _not_scheduled(body: Json) -> Reason | None:
    """Returns why a pod has no node, for a pod that no scheduler has found unschedulable."""
    spec = body["spec"]
    if spec.get("nodeName") or body.get("status", {}).get("phase") != "Pending":
        return None
    gates = ", ".join(gate["name"] for gate in spec.get("schedulingGates", []))
    cause = (
        f"is held by the scheduling gate {gates}" if gates else f"waits for the scheduler {spec.get('schedulerName')}"
    )
    return Reason("NotScheduled", brief(f"Pod {body['metadata']['name']} {cause}."))


def _admission(body: Json, conditions: dict[str, Json]) -> Admission:
    status = body.get("status", {})
    assignments = status.get("admission", {}).get("podSetAssignments", [])
    updates = [update for check in status.get("admissionChecks", []) for update in check.get("podSetUpdates", [])]
    evicted = _holds(conditions, "Evicted") and "admission" in status
    active = body["spec"].get("active", True)
    # Kueue notes why it deactivates a Workload first in DeactivationTarget, and a moment later in Evicted.
    causes = [kind for kind in ("DeactivationTarget", "Evicted") if _holds(conditions, kind)]
    telling = "QuotaReserved" if active and not evicted else next(iter(causes), "")
    return Admission(
        admitted=_holds(conditions, "Admitted") and not evicted,
        admitted_at=to_seconds(conditions["Admitted"]["lastTransitionTime"])
        if _holds(conditions, "Admitted")
        else None,
        reserved="admission" in status,
        inadmissible=conditions.get("QuotaReserved", {}).get("reason") in ("Inadmissible", "Misconfigured"),
        evicted=evicted,
        ran_out=evicted and conditions["Evicted"].get("reason") == "DeactivatedDueToMaximumExecutionTimeExceeded",
        timed_out=evicted and conditions["Evicted"].get("reason") == "PodsReadyTimeout",
        active=active,
        pods_ready=_holds(conditions, "PodsReady"),
        message=brief(conditions.get(telling, {}).get("message", "")),
        counts={pod_set["name"]: pod_set["count"] for pod_set in body["spec"]["podSets"]},
        flavors={assignment["name"]: sorted(set(assignment.get("flavors", {}).values())) for assignment in assignments},
        updates={
            assignment["name"]: [u for u in updates if u["name"] == assignment["name"]] for assignment in assignments
        },
        places={
            each["name"]: _place(each["topologyAssignment"]) for each in assignments if "topologyAssignment" in each
        },
        queue=body["spec"].get("queueName", ""),
        request=body["metadata"].get("annotations", {}).get(REQUEST, ""),
        resource_version=body["metadata"].get("resourceVersion", ""),
    )


def _place(assignment: Json) -> Place:
    slices = assignment["slices"]
    is_one_domain = sum(each["domainCount"] for each in slices) == 1
    return Place(assignment["levels"][-1], json.dumps(slices[0]["valuesPerLevel"]) if is_one_domain else None)

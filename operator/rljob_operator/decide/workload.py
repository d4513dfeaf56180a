"""This module builds a job's Kueue Workload, and applies Kueue's answer to the job's pod templates."""

import hashlib
import json
from dataclasses import dataclass

from rljob_api import RLJob
from rljob_api.base import Json
from rljob_operator.decide import kueue, priority, sandboxes, storage, topology
from rljob_operator.decide.autoscale import at_its_largest
from rljob_operator.decide.children import owned
from rljob_operator.decide.merge import merge
from rljob_operator.decide.observed import ATTEMPT, REQUEST, Observed, Settings, to_time
from rljob_operator.decide.roles import SANDBOXES, Role, pod_counts
from rljob_operator.decide.templates import pod_template

# After an eviction for one of these reasons, Kueue itself decides when the Workload is queued again.
_REQUEUED_BY_KUEUE = ("PodsReadyTimeout", "AdmissionCheck", "ClusterQueueStopped", "LocalQueueStopped")


@dataclass(frozen=True)
class Gang:
    """A Gang holds the pods that Kueue admits together."""

    templates: dict[Role, Json]
    counts: dict[Role, int]
    seconds: int | None = None  # The pods may run for this long.


def attempt_gang(job: RLJob, observed: Observed, settings: Settings) -> Gang:
    counts = pod_counts(at_its_largest(job))
    one_node = storage.on_one_node(job, observed)
    templates = {role: pod_template(job, role, settings, one_node=one_node) for role in counts}
    templates = topology.together(job, templates) if one_node else templates
    if job.spec.sandboxes:
        templates[SANDBOXES] = sandboxes.template(job, settings)
        counts[SANDBOXES] = SANDBOXES.replicas(job.spec)
    return Gang(templates, counts, kueue.seconds_left(job))


def wanted(job: RLJob, gang: Gang, observed: Observed, settings: Settings) -> list[Json]:
    """Returns the job's Workload, or nothing while it cannot be made. An earlier Workload must have gone first."""
    name = job.status.workload
    has_other = any(child.kind == "Workload" and child.name != name for child in observed.children)
    is_possible = settings.kueue and kueue.queue_of(job, settings) and not priority.obstacle(job, observed)
    if not name or has_other or not is_possible:
        return []
    spec = _request(job, gang, settings) | priority.workload_fields(job, observed)
    body = owned(job, kueue.API_VERSION, "Workload", name, spec=spec)
    body["metadata"]["annotations"] = {REQUEST: _digest(job, gang, settings)}
    return [body]


def is_outdated(job: RLJob, gang: Gang, observed: Observed, settings: Settings) -> bool:
    """Returns whether the Workload holds quota for something other than `gang`. One without quota is simply updated."""
    admission = kueue.admission_of(job, observed)
    return bool(admission and admission.reserved and admission.request not in ("", _digest(job, gang, settings)))


def admitted(job: RLJob, gang: Gang, observed: Observed) -> Gang:
    """Returns the pods that Kueue has admitted, with templates that send them to the nodes whose quota they got.

    Kueue makes the same changes to the templates of its built-in kinds.
    """
    admission = kueue.admission_of(job, observed)
    if not admission:
        return gang

    def placed(template: Json, role: str) -> Json:
        flavors = (observed.flavors[name] for name in admission.flavors.get(role, ()))
        of_flavors = (flavor | {"nodeSelector": flavor.get("nodeLabels")} for flavor in flavors)
        membership = {
            "annotations": {"kueue.x-k8s.io/workload": job.status.workload},
            "labels": {"kueue.x-k8s.io/podset": role},
        }
        for update in (*of_flavors, membership, *admission.updates.get(role, ())):
            for section, keys in (("spec", ("nodeSelector", "tolerations")), ("metadata", ("labels", "annotations"))):
                template = merge(template, {section: {key: update[key] for key in keys if update.get(key)}})
        return topology.gated(template) if role in admission.places else template

    return Gang(
        {role: placed(template, role.name) for role, template in gang.templates.items()},
        {role: admission.counts.get(role.name, count) for role, count in gang.counts.items()},
    )


def requeued_status(status: Json, now: float) -> Json:
    """Returns the merge patch by which an evicted Workload gives its quota back, as Kueue's own kinds do."""
    conditions = {condition["type"]: condition for condition in status["conditions"]}
    eviction = conditions["Evicted"]
    for kind, holds, reason, message in (
        ("QuotaReserved", False, "Pending", eviction["message"]),
        ("Admitted", False, "NoReservation", "The workload has no reservation"),
        ("PodsReady", False, "WaitForStart", "The job has no pods."),
        ("Requeued", eviction["reason"] not in _REQUEUED_BY_KUEUE, eviction["reason"], eviction["message"]),
    ):
        condition = {"type": kind, "status": str(holds), "reason": reason, "message": message}
        conditions[kind] = condition | {"lastTransitionTime": to_time(now)}
    return {"admission": None, "conditions": list(conditions.values())}


def _request(job: RLJob, gang: Gang, settings: Settings) -> Json:
    pod_sets = []
    for role, template in gang.templates.items():
        pod_set = {"name": role.name, "count": gang.counts[role], "template": _for_any_attempt(template)}
        request = topology.request_of(template, role)
        pod_sets.append(pod_set | ({"topologyRequest": request} if request else {}))
    limit = {"maximumExecutionTimeSeconds": gang.seconds} if gang.seconds else {}
    return {"queueName": kueue.queue_of(job, settings), "podSets": pod_sets} | limit


def _for_any_attempt(template: Json) -> Json:
    """Returns a pod template without the label and the variables that name an attempt. Kueue needs neither."""
    labels = {key: value for key, value in template["metadata"]["labels"].items() if key != ATTEMPT}
    containers = template["spec"].get("containers")
    if isinstance(containers, list) and containers and isinstance(containers[0], dict):
        containers = [{key: value for key, value in containers[0].items() if key != "env"}, *containers[1:]]
    return {
        "metadata": template["metadata"] | {"labels": labels},
        "spec": template["spec"] | {"containers": containers},
    }


def _digest(job: RLJob, gang: Gang, settings: Settings) -> str:
    text = json.dumps([_request(job, gang, settings), priority.named_class(job)], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]

"""This module builds the Kubernetes objects that make up a job, which are called its children."""

import json

from rljob_api import RLJob, RLSweep, pod
from rljob_api.base import Json
from rljob_api.environment import ENVIRONMENT
from rljob_api.job import API_VERSION
from rljob_api.sandbox import SANDBOX
from rljob_api.sweep import SWEEP_LABEL
from rljob_operator.decide import budget, names, sandboxes
from rljob_operator.decide.autoscale import at_its_largest
from rljob_operator.decide.observed import ATTEMPT, JOB, LEFTOVERS, ROLE, TEACHER, Observed, Settings
from rljob_operator.decide.pod_parts import ENVIRONMENT_KEY, JOB_KEY
from rljob_operator.decide.roles import ROLES, Role, pod_counts, trusted_counts, trusted_selector

DEFAULT_SIZE = "200Gi"


def owned(job: RLJob, api_version: str, kind: str, name: str, **body: object) -> Json:
    metadata = {"name": name, "namespace": job.metadata.namespace, "labels": names.labels(job)}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata | ownership(job), **body}


def ownership(owner: RLJob | RLSweep) -> Json:
    """Returns the metadata that makes Kubernetes delete a child object together with its owner."""
    reference = {"apiVersion": API_VERSION, "kind": owner.kind, "name": owner.metadata.name, "uid": owner.metadata.uid}
    return {"ownerReferences": [reference | {"controller": True}]}


def access_mode(job: RLJob) -> str:
    by_default = "ReadWriteOnce" if max(trusted_counts(at_its_largest(job)).values()) == 1 else "ReadWriteMany"
    return job.spec.storage.access_mode or by_default


def claim(job: RLJob) -> Json:
    """Returns the job's PersistentVolumeClaim.

    The claim has an owner only with storage.deleteWithJob, so that by default checkpoints outlive the job.
    """
    storage = job.spec.storage
    spec: Json = {
        "accessModes": [access_mode(job)],
        "resources": {"requests": {"storage": storage.size or DEFAULT_SIZE}},
    }
    if storage.storage_class_name:
        spec["storageClassName"] = storage.storage_class_name
    metadata = {"name": names.claim(job), "namespace": job.metadata.namespace, "labels": {JOB: job.metadata.name}}
    if storage.delete_with_job:
        metadata |= ownership(job)
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}


def token(job: RLJob) -> Json:
    """Returns the Secret for the job's token, without the value, which is generated when the Secret is created."""
    return owned(job, "v1", "Secret", names.instance(job), immutable=True)


def shared_objects(job: RLJob, settings: Settings) -> list[Json]:
    """Returns the objects that all attempts share and that hold no GPU: the ConfigMap, Services, NetworkPolicies."""
    return [config(job), *(_service(job, role) for role in pod_counts(job)), *_network_policies(job, settings)]


def pod_controller(job: RLJob, role: Role, template: Json, admitted: int, observed: Observed) -> Json:
    """Returns the Job or StatefulSet that runs a role's pods. A StatefulSet gets at most `admitted` replicas."""
    replicas = role.replicas(job.spec)
    if role.runs_once:
        return _job(job, role, template, replicas)
    stateful_set = _stateful_set(job, role, template, min(replicas, admitted))
    # The StatefulSet controller waits up to 1,000 s after it finds a pod's name taken, and does not notice when that
    # pod is deleted. Any change to the StatefulSet ends the wait.
    if leftovers := sum(each.role == role.name and each.attempt != job.status.attempts for each in observed.pods):
        stateful_set["metadata"]["annotations"] = {LEFTOVERS: str(leftovers)}
    return stateful_set


def _job(job: RLJob, role: Role, template: Json, replicas: int) -> Json:
    spec = {
        "completionMode": "Indexed",
        "completions": replicas,
        "parallelism": replicas,
        "suspend": False,
        "backoffLimit": 0,  # A rank cannot restart alone, so the operator starts a new attempt instead.
        # This policy records an eviction on the Job, which outlasts the pod.
        "podFailurePolicy": {
            "rules": [{"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}]
        },
        "template": template,
    }
    return owned(job, "batch/v1", "Job", role.controller_name(job), spec=spec)


def _stateful_set(job: RLJob, role: Role, template: Json, replicas: int) -> Json:
    spec = {
        "replicas": replicas,
        "serviceName": names.service(job, role.name),
        "podManagementPolicy": "Parallel",
        # Running pods must not restart when a newer operator changes the pod template.
        "updateStrategy": {"type": "OnDelete"},
        "selector": {"matchLabels": names.labels(job) | {ROLE: role.name, ATTEMPT: str(job.status.attempts)}},
        "template": template,
    }
    return owned(job, "apps/v1", "StatefulSet", role.controller_name(job), spec=spec)


def config(job: RLJob) -> Json:
    # Defaults are left out, so that the new fields of an upgraded operator do not reach a trainer that is running.
    left_out: Json = {role.name: {"template"} for role in ROLES} | {"grpo": {TEACHER: {"template"}}}
    left_out |= {SANDBOX: {"template"}, "environments": {"__all__": {"template"}}}
    spec = job.spec.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude=left_out)
    # An export is marked with this name, namespace and sweep label, which identify the export's owner.
    metadata: Json = {"name": job.metadata.name, "namespace": job.metadata.namespace}
    if sweep := job.metadata.labels.get(SWEEP_LABEL):
        metadata["labels"] = {SWEEP_LABEL: sweep}
    document = {"apiVersion": API_VERSION, "kind": "RLJob", "metadata": metadata, "spec": spec}
    data = {JOB_KEY: json.dumps(document)}
    if job.spec.named_environments:
        data[ENVIRONMENT_KEY] = json.dumps(_for_environment_pods(job, spec))
    if deadline := budget.trainer_deadline(job):
        data[pod.BUDGET_DEADLINE_FILE] = json.dumps(deadline.to_json())
    return owned(job, "v1", "ConfigMap", names.config(job), data=data)


def _for_environment_pods(job: RLJob, spec: Json) -> Json:
    """Returns the settings of the environment pods. If they need no more than `environment`, that is all they get."""
    if job.spec.environment and not job.spec.packages and not job.spec.sandboxes:
        return dict(spec[ENVIRONMENT])
    listed = spec.get("environments") or [spec[ENVIRONMENT]]
    hosted = {each.get("name", ENVIRONMENT): each for each in listed if each.get("replicas")}
    return {"environments": hosted, "packages": job.spec.packages, "hasSandbox": bool(job.spec.sandboxes)}


def _service(job: RLJob, role: Role) -> Json:
    spec = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,  # The ranks must find each other before any of them is ready.
        "selector": names.labels(job) | {ROLE: role.name},
        "ports": [{"name": "http", "port": role.port}],
    }
    return owned(job, "v1", "Service", names.service(job, role.name), spec=spec)


def _network_policies(job: RLJob, settings: Settings) -> list[Json]:
    """Returns the policies that admit the job's trusted pods to all of its pods, and its observers to the trusted ones.

    Policies only add to each other, so no rule may be wider than it needs to be. A rule without peers admits everyone.
    """

    def policy(name: str, pods: Json, ingress: list[Json]) -> Json:
        spec = {"podSelector": pods, "policyTypes": ["Ingress"], "ingress": ingress}
        return owned(job, "networking.k8s.io/v1", "NetworkPolicy", name, spec=spec)

    trusted = trusted_selector(job)
    metrics_ports = sorted({role.port for role in trusted_counts(job)})
    operator_ports = [pod.TRAINER_PORT, *[pod.DEMAND_PORT] * bool(job.spec.sandboxes)]
    observers = [
        {"from": peers, "ports": [{"port": port} for port in ports]}
        for peers, ports in ((settings.operator_peers, operator_ports), (settings.metrics_peers, metrics_ports))
        if peers
    ]
    isolation = sandboxes.policy_spec(job) if job.spec.sandboxes else None
    return [
        *(
            [owned(job, "networking.k8s.io/v1", "NetworkPolicy", names.sandbox_policy(job), spec=isolation)]
            if isolation
            else []
        ),
        policy(names.config(job), {"matchLabels": names.labels(job)}, [{"from": [{"podSelector": trusted}]}]),
        *([policy(f"{names.config(job)}-metrics", trusted, observers)] if observers else []),
    ]

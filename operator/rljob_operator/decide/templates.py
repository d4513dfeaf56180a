"""The pod templates of a job."""

from typing import Any

from rljob_api import RLJob, pod
from rljob_api.base import Json
from rljob_api.resources import generation_needs, trainer_needs
from rljob_operator.decide import names
from rljob_operator.decide.merge import merge
from rljob_operator.decide.observed import ATTEMPT, GENERATION, ROLE, TRAINER, Settings

NVIDIA_GPU = "nvidia.com/gpu"
VISIBLE_GPUS = "NVIDIA_VISIBLE_DEVICES"
STORAGE = "/rljob/storage"
CONFIG = "/rljob/job"
CONFIG_MAPS = "/rljob/maps"
REWARD_MODELS = "/rljob/rewards"
JOB_KEY = "job.json"
TOKEN_KEY = "token"


def is_gpu(resource: str) -> bool:
    return "/" in resource and any(word in resource for word in ("gpu", "/mig-")) and "mem" not in resource


def pod_template(job: RLJob, role: str, settings: Settings, *, one_node: bool) -> Json:
    """No text of the user's goes into a command or a variable, where the kubelet would expand $(NAME) in it."""
    part = job.spec.trainer if role == TRAINER else job.spec.generation
    template = _common(job, role, settings, one_node)
    template = merge(template, _trainer(job) if role == TRAINER else _generation())
    template = merge(template, part.template or {})
    template = merge(template, _gpus(template, role, part.gpus))
    if settings.request_resources:
        template = merge(template, _host_requests(template, job, role))
    labels = names.labels(job) | {ROLE: role, ATTEMPT: str(job.status.attempts)}
    fixed = {"restartPolicy": "Never", "subdomain": names.service(job, role)} if role == TRAINER else {}
    return dict(merge(template, {"metadata": {"labels": labels}, "spec": fixed}))


def _gpus(template: Json, role: str, count: int) -> Json:
    """Another GPU resource in the user's template takes the place of NVIDIA's."""
    if any(is_gpu(str(name)) for name in _main(template, "resources", "limits")):
        return {}
    if count:
        return _container(role, resources={"limits": {NVIDIA_GPU: str(count)}})
    variables = [variable.get("name") for variable in _main(template, "env") if isinstance(variable, dict)]
    if VISIBLE_GPUS in variables or _main(template, "resources", "claims"):
        return {}
    # Under NVIDIA's runtime, a container of a CUDA image that asks for no GPU sees all of its node's.
    return _container(role, env=_env({VISIBLE_GPUS: "void"}))


def _host_requests(template: Json, job: RLJob, role: str) -> Json:
    """For each resource that the user's template says nothing of. A limit there is also its request."""
    needs = trainer_needs(job.spec) if role == TRAINER else generation_needs(job.spec)
    memory_gib = job.status.plan.host_memory_gib if role == TRAINER and job.status.plan else needs.memory_gib
    requests = {"cpu": str(needs.cpus), "memory": f"{memory_gib}Gi"}
    chosen = [*_main(template, "resources", "limits"), *_main(template, "resources", "requests")]
    missing = {name: amount for name, amount in requests.items() if name not in chosen}
    return _container(role, resources={"requests": missing}) if missing else {}


def _main(template: Json, *path: str) -> list[Any]:
    """The keys or entries at `path` in the role's own container."""
    try:
        found = template["spec"]["containers"][0]
        for key in path:
            found = found[key]
    except (KeyError, TypeError):  # a malformed template is the API server's to explain
        return []
    return list(found) if isinstance(found, dict | list) else []


def _container(role: str, **fields: Any) -> Json:
    return {"spec": {"containers": [{"name": role, **fields}]}}


def _env(values: dict[str, str | Json]) -> list[Json]:
    return [{"name": name, "value" if isinstance(v, str) else "valueFrom": v} for name, v in values.items()]


def _field(path: str) -> Json:
    return {"fieldRef": {"fieldPath": path}}


def _common(job: RLJob, role: str, settings: Settings, one_node: bool) -> Json:
    port = pod.TRAINER_PORT if role == TRAINER else pod.GENERATION_PORT
    volumes: dict[str, tuple[str, Json]] = {
        "rljob-job": (CONFIG, {"configMap": {"name": names.config(job)}}),
        "rljob-storage": (STORAGE, {"persistentVolumeClaim": {"claimName": names.claim(job)}}),
        "rljob-shm": ("/dev/shm", {"emptyDir": {"medium": "Memory"}}),
        "rljob-tmp": ("/tmp", {"emptyDir": {}}),
    }
    variables: dict[str, str | Json] = {
        pod.JOB_FILE: f"{CONFIG}/{JOB_KEY}",
        pod.TOKEN: {"secretKeyRef": {"name": names.instance(job), "key": TOKEN_KEY}},
        pod.ADDRESS: _field("status.podIP"),
        pod.WORKER: _field("metadata.name"),
        pod.PORT: str(port),
        "HF_HOME": f"{STORAGE}/huggingface",  # so that a new attempt downloads nothing
        # Any user id must work, also one with no home and no entry in /etc/passwd.
        "HOME": "/tmp",
        "USER": "rljob",
    }
    spec: Json = {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,  # a Service named vllm would set VLLM_PORT
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "volumes": [{"name": name, **source} for name, (_, source) in volumes.items()],
        "containers": [
            {
                "name": role,
                "image": job.status.image or settings.image,
                "imagePullPolicy": settings.image_pull_policy,
                "command": [f"rljob-{role}"],
                "env": _env(variables),
                "ports": [{"name": "metrics", "containerPort": port}],
                "readinessProbe": {
                    "httpGet": {"path": "/health", "port": port},
                    "periodSeconds": 2,
                    "timeoutSeconds": 10,
                },
                "volumeMounts": [{"name": name, "mountPath": path} for name, (path, _) in volumes.items()],
                "terminationMessagePolicy": "FallbackToLogsOnError",
                "securityContext": {
                    "allowPrivilegeEscalation": False,
                    "readOnlyRootFilesystem": True,
                    "capabilities": {"drop": ["ALL"]},
                },
            }
        ],
    }
    if settings.fs_group is not None:
        spec["securityContext"] |= {"fsGroup": settings.fs_group, "fsGroupChangePolicy": "OnRootMismatch"}
    if settings.image_pull_secrets:
        spec["imagePullSecrets"] = settings.image_pull_secrets
    if one_node:
        together = {"labelSelector": {"matchLabels": names.labels(job)}, "topologyKey": "kubernetes.io/hostname"}
        spec["affinity"] = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [together]}}
    return {
        "metadata": {"annotations": {"prometheus.io/scrape": "true", "prometheus.io/port": str(port)}},
        "spec": spec,
    }


def _trainer(job: RLJob) -> Json:
    volumes: list[Json] = []
    mounts: list[Json] = []
    for at, name in enumerate(job.spec.config_maps):
        volumes.append({"name": f"rljob-map-{at}", "configMap": {"name": name}})
        mounts.append({"name": f"rljob-map-{at}", "mountPath": f"{CONFIG_MAPS}/{name}", "readOnly": True})
    by_claim = {names.claim(job): "rljob-storage"}  # a claim under two volume names never mounts
    for at, (name, model) in enumerate(sorted((job.status.reward_models or {}).items())):
        if model.claim_name not in by_claim:
            by_claim[model.claim_name] = f"rljob-reward-{at}"
            volumes.append({"name": f"rljob-reward-{at}", "persistentVolumeClaim": {"claimName": model.claim_name}})
        mount = {"mountPath": f"{REWARD_MODELS}/{name}", "subPath": model.path, "readOnly": True}
        mounts.append({"name": by_claim[model.claim_name], **mount})
    variables: dict[str, str | Json] = {
        pod.OUTPUT: f"{STORAGE}/{names.instance(job)}",
        pod.CONFIG_MAPS: CONFIG_MAPS,
        pod.REWARD_MODELS: REWARD_MODELS,
        pod.REPORT_FILE: "/dev/termination-log",
        pod.MEMORY_LIMIT: {"resourceFieldRef": {"resource": "limits.memory"}},
        pod.POD_INDEX: _field("metadata.annotations['batch.kubernetes.io/job-completion-index']"),
        pod.LEADER: f"{names.trainer_job(job)}-0.{names.host(job, TRAINER)}:{pod.RENDEZVOUS_PORT}",
        pod.GENERATION: f"{names.host(job, GENERATION)}:{pod.GENERATION_PORT}",
    }
    template = _container(TRAINER, env=_env(variables), volumeMounts=mounts)
    template["spec"] |= {"volumes": volumes, "terminationGracePeriodSeconds": pod.GRACE_SECONDS}
    return template


def _generation() -> Json:
    health = {"httpGet": {"path": "/health", "port": pod.GENERATION_PORT}, "timeoutSeconds": 10}
    template = _container(
        GENERATION,
        startupProbe=health | {"periodSeconds": 5, "failureThreshold": 2**20},  # loading may take any time
        livenessProbe=health | {"periodSeconds": 30, "failureThreshold": 10},
    )
    template["spec"]["terminationGracePeriodSeconds"] = 5  # it has nothing to save
    return template

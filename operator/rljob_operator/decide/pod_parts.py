"""The parts of a pod template that belong to one role, and the pieces that templates are made of."""

from rljob_api import RLJob, pod
from rljob_api.base import Json
from rljob_operator.decide import names
from rljob_operator.decide.observed import GENERATION, TRAINER

STORAGE = "/rljob/storage"
CONFIG_MAPS = "/rljob/maps"
REWARD_MODELS = "/rljob/rewards"
RESUMED = "/rljob/resumed"


def container(role: str, **fields: object) -> Json:
    return {"spec": {"containers": [{"name": role, **fields}]}}


def env(values: dict[str, str | Json]) -> list[Json]:
    return [{"name": name, "value" if isinstance(v, str) else "valueFrom": v} for name, v in values.items()]


def pod_field(path: str) -> Json:
    return {"fieldRef": {"fieldPath": path}}


def trainer_part(job: RLJob) -> Json:
    """It mounts the users' ConfigMaps and other jobs' folders, and says where the other pods are."""
    volumes: list[Json] = []
    mounts: list[Json] = []
    for at, name in enumerate(job.spec.config_maps):
        volumes.append({"name": f"rljob-map-{at}", "configMap": {"name": name}})
        mounts.append({"name": f"rljob-map-{at}", "mountPath": f"{CONFIG_MAPS}/{name}", "readOnly": True})
    folders = {f"{REWARD_MODELS}/{name}": model for name, model in sorted((job.status.reward_models or {}).items())}
    resumed: dict[str, str | Json] = {}
    if (origin := job.status.resumed_from) and not job.status.checkpoint:  # after that, its claim may be deleted
        if origin.claim_name == names.claim(job):  # within one mount, files are linked and not copied
            resumed = {pod.RESUME_FROM: f"{STORAGE}/{origin.path}"}
        else:
            resumed = {pod.RESUME_FROM: RESUMED}
            folders[RESUMED] = origin
    by_claim = {names.claim(job): "rljob-storage"}  # a claim under two volume names never mounts
    for at, (path, folder) in enumerate(folders.items()):
        if folder.claim_name not in by_claim:
            by_claim[folder.claim_name] = f"rljob-other-{at}"
            volumes.append({"name": f"rljob-other-{at}", "persistentVolumeClaim": {"claimName": folder.claim_name}})
        mounts.append(
            {"name": by_claim[folder.claim_name], "mountPath": path, "subPath": folder.path, "readOnly": True}
        )
    variables: dict[str, str | Json] = {
        pod.OUTPUT: f"{STORAGE}/{names.instance(job)}",
        pod.CONFIG_MAPS: CONFIG_MAPS,
        pod.REWARD_MODELS: REWARD_MODELS,
        pod.REPORT_FILE: "/dev/termination-log",
        pod.MEMORY_LIMIT: {"resourceFieldRef": {"resource": "limits.memory"}},
        pod.POD_INDEX: pod_field("metadata.annotations['batch.kubernetes.io/job-completion-index']"),
        pod.LEADER: f"{names.trainer_job(job)}-0.{names.host(job, TRAINER)}:{pod.RENDEZVOUS_PORT}",
        pod.GENERATION: f"{names.host(job, GENERATION)}:{pod.GENERATION_PORT}",
    }
    template = container(TRAINER, env=env(variables | resumed), volumeMounts=mounts)
    template["spec"] |= {"volumes": volumes, "terminationGracePeriodSeconds": pod.GRACE_SECONDS}
    return template


def generation_part(job: RLJob) -> Json:
    """A server that stops answering is restarted in its pod."""
    health = {"httpGet": {"path": "/health", "port": pod.GENERATION_PORT}, "timeoutSeconds": 10}
    template = container(
        GENERATION,
        env=env({pod.CHECKED: f"{STORAGE}/{names.instance(job)}/{pod.JOB_RECORD}"}),
        startupProbe=health | {"periodSeconds": 5, "failureThreshold": 2**20},  # loading may take any time
        livenessProbe=health | {"periodSeconds": 30, "failureThreshold": 10},
    )
    template["spec"]["terminationGracePeriodSeconds"] = 5  # it has nothing to save
    return template

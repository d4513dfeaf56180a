"""The parts of a pod template that belong to one role, and the pieces that templates are made of."""

from rljob_api import RLJob, pod
from rljob_api.base import Json
from rljob_api.environment import ENVIRONMENT
from rljob_operator.decide import names
from rljob_operator.decide.observed import GENERATION, TRAINER

CONFIG = "/rljob/job"
JOB_KEY = "job.json"
ENVIRONMENT_KEY = "environment.json"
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


def _config_maps(maps: list[str]) -> tuple[list[Json], list[Json]]:
    """Their volumes, and the mounts of those."""
    by_volume = {f"rljob-map-{at}": name for at, name in enumerate(maps)}
    return (
        [{"name": volume, "configMap": {"name": name}} for volume, name in by_volume.items()],
        [
            {"name": volume, "mountPath": f"{CONFIG_MAPS}/{name}", "readOnly": True}
            for volume, name in by_volume.items()
        ],
    )


def trainer_part(job: RLJob) -> Json:
    """It mounts the users' ConfigMaps and other jobs' folders, and says where the other pods are."""
    volumes, mounts = _config_maps(job.spec.config_maps)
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
    if job.spec.environment and job.spec.environment.replicas:
        variables[pod.ENVIRONMENT] = f"{names.host(job, ENVIRONMENT)}:{pod.ENVIRONMENT_PORT}"
        variables[pod.JOB_ID] = job.metadata.uid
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


def environment_part(job: RLJob) -> Json:
    """It mounts its own code, and of the job only spec.environment: the rest may have addresses with secrets."""
    assert job.spec.environment
    code = job.spec.environment.config_map
    volumes, mounts = _config_maps([code] if code else [])
    settings = {"name": names.config(job), "items": [{"key": ENVIRONMENT_KEY, "path": ENVIRONMENT_KEY}]}
    variables: dict[str, str | Json] = {
        pod.ENVIRONMENT_FILE: f"{CONFIG}/{ENVIRONMENT_KEY}",
        pod.CONFIG_MAPS: CONFIG_MAPS,
        pod.JOB_ID: job.metadata.uid,
    }
    template = container(ENVIRONMENT, env=env(variables), volumeMounts=mounts)
    template["spec"] |= {
        "volumes": [{"name": "rljob-job", "configMap": settings}, *volumes],
        "terminationGracePeriodSeconds": 1,  # its episodes are played again elsewhere
    }
    return template

"""This module builds the parts of a pod template that are specific to one role."""

import json
import posixpath
import re
from pathlib import Path

from rljob_api import RLJob, pod
from rljob_api.base import Json
from rljob_api.buckets import BUCKET_FOLDER, is_address, working_copy
from rljob_api.environment import ENVIRONMENT
from rljob_api.status import Location
from rljob_operator.decide import names
from rljob_operator.decide.merge import merge
from rljob_operator.decide.observed import ATTEMPT, EXPORT, GENERATION, SIZING, TEACHER, TRAINER

CONFIG = "/rljob/job"
JOB_KEY = "job.json"
ENVIRONMENT_KEY = "environment.json"
STORAGE = "/rljob/storage"
CONFIG_MAPS = "/rljob/maps"
REWARD_MODELS = "/rljob/rewards"
POLICY_RUNS = "/rljob/policies"
RESUMED = "/rljob/resumed"
WORKING_COPIES = "/tmp"
# Export and sizing pods inherit these fields of the trainer's template. The fields may carry credentials or a
# destination, or admit a pod to the nodes that can mount a volume. None of them asks for a GPU or a GPU node.
_INHERITED_BY_POD = (
    "serviceAccountName",
    "automountServiceAccountToken",
    "imagePullSecrets",
    "securityContext",
    "volumes",
    "tolerations",
)
# They also inherit labels and annotations, except those with these prefixes, which place the ranks or give them a fast
# network.
_ONLY_FOR_RANKS = ("kueue.x-k8s.io/", "k8s.v1.cni.cncf.io/", "networking.gke.io/", "devices.gke.io/")
_INHERITED_BY_CONTAINER = ("image", "env", "envFrom", "volumeMounts", "securityContext")
# To reach a bucket, vLLM pods inherit the trainer's variables with these prefixes, and its volumes of these kinds.
_BUCKET_VARIABLES = ("AWS_", "GOOGLE_", "FSSPEC_")
_CREDENTIAL_VOLUMES = {"secret", "configMap", "projected"}


def container(role: str, **fields: object) -> Json:
    return {"spec": {"containers": [{"name": role, **fields}]}}


def env(values: dict[str, str | Json]) -> list[Json]:
    return [{"name": name, "value" if isinstance(v, str) else "valueFrom": v} for name, v in values.items()]


def pod_field(path: str) -> Json:
    return {"fieldRef": {"fieldPath": path}}


def storage_root(job: RLJob) -> str:
    """Returns the folder that holds the run folder: the root of the volume, or the working copy of storage.uri."""
    return str(working_copy(Path(STORAGE), job.spec.storage.uri)) if job.spec.storage.uri else STORAGE


def _run_folder(job: RLJob) -> str:
    return f"{storage_root(job)}/{names.instance(job)}"


def _in_buckets(folders: dict[str, Location]) -> dict[str, str | Json]:
    """Returns the variables that give a pod those of other jobs' folders that are in buckets, and need no mount."""
    addresses = {name: folder.address for name, folder in sorted(folders.items()) if folder.address}
    listed = {pod.JOBS_IN_BUCKETS: json.dumps(addresses)} if addresses else {}
    return {pod.WORKING_COPIES: WORKING_COPIES, **listed}


def _config_maps(maps: list[str]) -> tuple[list[Json], list[Json]]:
    """Returns a volume for each ConfigMap named in `maps`, and the mounts of those volumes."""
    by_volume = {f"rljob-map-{at}": name for at, name in enumerate(maps)}
    return (
        [{"name": volume, "configMap": {"name": name}} for volume, name in by_volume.items()],
        [
            {"name": volume, "mountPath": f"{CONFIG_MAPS}/{name}", "readOnly": True}
            for volume, name in by_volume.items()
        ],
    )


def trainer_part(job: RLJob) -> Json:
    """Returns the part of a pod template that is specific to the trainer.

    That part mounts ConfigMaps and other jobs' folders, and gives the addresses of the job's other pods.
    """
    volumes, mounts = _config_maps(job.spec.config_maps)
    own_claim = names.run_folder(job).claim_name
    by_job = dict(job.status.reward_models or {})
    folders = {f"{REWARD_MODELS}/{name}": model for name, model in sorted(by_job.items())}
    origins: dict[str, str | Json] = {}
    # The resumed run is mounted only until this job has a checkpoint, so that the other job's claim may then be
    # deleted.
    if (origin := job.status.resumed_from) and not job.status.checkpoint:
        if origin.address:
            origins[pod.RESUME_FROM] = origin.address
        elif origin.claim_name == own_claim:  # Within one mount, files can be linked instead of copied.
            origins[pod.RESUME_FROM] = f"{STORAGE}/{origin.path}"
        else:
            origins[pod.RESUME_FROM] = RESUMED
            folders[RESUMED] = origin
    # A run with a checkpoint has its own copies of the other jobs' models, as does the run that resumeFrom names.
    if job.status.policy_runs and not job.status.checkpoint and not job.spec.resume_from:
        origins[pod.POLICY_RUNS] = POLICY_RUNS
        by_job |= job.status.policy_runs
        folders |= {f"{POLICY_RUNS}/{name}": run for name, run in sorted(job.status.policy_runs.items())}
    origins |= _in_buckets(by_job)
    if not own_claim:
        origins[pod.ATTEMPT] = pod_field(f"metadata.labels['{ATTEMPT}']")
    if job.status.checkpoint and not own_claim:
        origins[pod.HAS_SAVED] = "1"
    by_claim = {own_claim: "rljob-storage"}  # A pod that has one claim under two volume names never starts.
    for at, (path, folder) in enumerate(folders.items()):
        if folder.address:
            continue
        if folder.claim_name not in by_claim:
            by_claim[folder.claim_name] = f"rljob-other-{at}"
            volumes.append({"name": f"rljob-other-{at}", "persistentVolumeClaim": {"claimName": folder.claim_name}})
        mounts.append(
            {"name": by_claim[folder.claim_name], "mountPath": path, "subPath": folder.path, "readOnly": True}
        )
    variables: dict[str, str | Json] = {
        pod.OUTPUT: _run_folder(job),
        pod.CONFIG_MAPS: CONFIG_MAPS,
        pod.REWARD_MODELS: REWARD_MODELS,
        pod.REPORT_FILE: "/dev/termination-log",
        pod.MEMORY_LIMIT: {"resourceFieldRef": {"resource": "limits.memory"}},
        pod.POD_INDEX: pod_field("metadata.annotations['batch.kubernetes.io/job-completion-index']"),
        pod.LEADER: f"{names.trainer_job(job)}-0.{names.host(job, TRAINER)}:{pod.RENDEZVOUS_PORT}",
        pod.GENERATION: f"{names.host(job, GENERATION)}:{pod.GENERATION_PORT}",
    }
    if job.spec.teacher_replicas:
        variables[pod.TEACHER] = f"{names.host(job, TEACHER)}:{pod.GENERATION_PORT}"
    if job.spec.sandboxes:
        variables[pod.SANDBOXES] = pod_field(f"metadata.labels['{ATTEMPT}']")
        variables[pod.JOB_ID] = job.metadata.uid
    if job.spec.environments_in_pods:
        variables[pod.ENVIRONMENT] = f"{names.host(job, ENVIRONMENT)}:{pod.ENVIRONMENT_PORT}"
        variables[pod.JOB_ID] = job.metadata.uid
    template = container(TRAINER, env=env(variables | origins), volumeMounts=mounts)
    template["spec"] |= {"volumes": volumes, "terminationGracePeriodSeconds": pod.GRACE_SECONDS}
    return template


def vllm_part(role: str, job: RLJob) -> Json:
    """Returns the part of a pod template that is specific to vLLM.

    Its liveness probe restarts a server that stops answering.
    """
    health = {"httpGet": {"path": "/health", "port": pod.GENERATION_PORT}, "timeoutSeconds": 10}
    address = names.run_folder(job).address
    template = container(
        role,
        env=env({pod.OUTPUT: _run_folder(job), pod.CHECKED: f"{address or _run_folder(job)}/{pod.JOB_RECORD}"}),
        # Loading a model may take any length of time.
        startupProbe=health | {"periodSeconds": 5, "failureThreshold": 2**20},
        livenessProbe=health | {"periodSeconds": 30, "failureThreshold": 10},
    )
    template["spec"]["terminationGracePeriodSeconds"] = 5  # A vLLM server has nothing to save before it stops.
    return dict(merge(_bucket_credentials(job, role), template)) if address else template


def _bucket_credentials(job: RLJob, role: str) -> Json:
    """Returns the parts of the trainer's pod template with which a vLLM pod can read the job's bucket."""
    trainers = _inherited(job, role)["spec"]
    main = trainers["containers"][0]
    volumes = [volume for volume in _objects(trainers.get("volumes")) if volume.keys() & _CREDENTIAL_VOLUMES]
    mounted = [volume.get("name") for volume in volumes]
    template = container(
        role,
        env=[each for each in _objects(main.get("env")) if str(each.get("name")).startswith(_BUCKET_VARIABLES)],
        envFrom=_objects(main.get("envFrom")),
        volumeMounts=[mount for mount in _objects(main.get("volumeMounts")) if mount.get("name") in mounted],
    )
    template["spec"] |= _only(trainers, ("serviceAccountName", "automountServiceAccountToken")) | {"volumes": volumes}
    return template


def environment_part(job: RLJob) -> Json:
    """Returns the part of a pod template that is specific to environment pods: their code and their settings.

    The rest of the spec is withheld, because it may contain addresses with secrets.
    """
    code = {each.config_map for each in job.spec.environments_in_pods.values() if each.config_map}
    volumes, mounts = _config_maps(sorted(code))
    settings = {"name": names.config(job), "items": [{"key": ENVIRONMENT_KEY, "path": ENVIRONMENT_KEY}]}
    variables: dict[str, str | Json] = {
        pod.ENVIRONMENT_FILE: f"{CONFIG}/{ENVIRONMENT_KEY}",
        pod.CONFIG_MAPS: CONFIG_MAPS,
        pod.JOB_ID: job.metadata.uid,
    }
    template = container(ENVIRONMENT, env=env(variables), volumeMounts=mounts)
    template["spec"] |= {
        "volumes": [{"name": "rljob-job", "configMap": settings}, *volumes],
        "terminationGracePeriodSeconds": 1,  # The trainer replays a lost pod's episodes on another pod.
    }
    return template


def export_part(job: RLJob) -> Json:
    """Returns the part of a pod template that is specific to the export pod.

    The pod inherits the trainer's credentials, so that users give them only once.
    """
    variables: dict[str, str | Json] = {
        pod.OUTPUT: _run_folder(job),
        pod.REPORT_FILE: "/dev/termination-log",
        pod.TOKEN: "",  # The export needs no token, so it can run after the Secret was deleted.
    }
    return dict(merge(_inherited(job, EXPORT), container(EXPORT, env=env(variables))))


def sizing_part(job: RLJob) -> Json:
    """Returns the part of a pod template that is specific to the sizing pod, which counts the model's parameters.

    The pod reaches the model as the trainer would, and may run on the same nodes. It mounts a PersistentVolumeClaim
    only if the model is on that claim. A new claim would be bound to this pod's zone, which may have no GPU.
    """
    model = job.spec.model
    variables: dict[str, str | Json] = {pod.JOB_FILE: f"{CONFIG}/{JOB_KEY}", pod.REPORT_FILE: "/dev/termination-log"}
    volumes: list[Json] = []
    mounts: list[Json] = []

    def mount(claim: str, **place: str) -> None:
        volumes.append({"name": "rljob-model", "persistentVolumeClaim": {"claimName": claim}})
        mounts.append({"name": "rljob-model", "readOnly": True, **place})

    if model.from_job and (run := _run_with_model(job, model.from_job)):
        variables[pod.POLICY_RUNS] = POLICY_RUNS
        variables |= _in_buckets({model.from_job: run})
        if run.claim_name:
            mount(run.claim_name, mountPath=f"{POLICY_RUNS}/{model.from_job}", subPath=run.path)
    elif job.spec.storage.claim_name and model.name.startswith(f"{STORAGE}/"):
        mount(job.spec.storage.claim_name, mountPath=STORAGE)
    own = container(SIZING, env=env(variables), volumeMounts=mounts)
    own["spec"]["volumes"] = volumes
    return dict(merge(_inherited(job, SIZING), own))


def _run_with_model(job: RLJob, from_job: str) -> Location | None:
    """Returns a run folder whose model has the same shape as this job's model, or None.

    The folder is that of the run which this job resumes, or else that of the job `from_job`.
    """
    resume_from = job.spec.resume_from
    if resume_from and resume_from.path:
        path = re.sub(r"/checkpoints/step-\d+/?$", "", resume_from.path)
        if is_address(path) or job.spec.storage.uri:
            address = path if is_address(path) else posixpath.join(job.spec.storage.uri or "", posixpath.normpath(path))
            uri, _, name = address.rstrip("/").rpartition("/")
            return Location(uri=uri, path=name) if re.fullmatch(BUCKET_FOLDER, address) else None
        run = posixpath.normpath(posixpath.join(STORAGE, path))
        is_on_claim = run.startswith(f"{STORAGE}/")
        return Location(claim_name=names.claim(job), path=posixpath.relpath(run, STORAGE)) if is_on_claim else None
    return job.status.resumed_from or (job.status.policy_runs or {}).get(from_job)


def _inherited(job: RLJob, role: str) -> Json:
    """Returns the parts of the trainer's pod template that a pod without GPUs inherits."""
    trainers = (job.spec.trainer.template or {}).get("spec")
    listed = _only(trainers, ("containers",)).get("containers")
    named = (
        each for each in (listed if isinstance(listed, list) else ()) if _only(each, ("name",)) == {"name": TRAINER}
    )
    inherited = container(role, **_only(next(named, None), _INHERITED_BY_CONTAINER))
    inherited["spec"] |= _only(trainers, _INHERITED_BY_POD)
    metadata = _only((job.spec.trainer.template or {}).get("metadata"), ("labels", "annotations"))
    inherited["metadata"] = {
        field: {key: value for key, value in entries.items() if not key.startswith(_ONLY_FOR_RANKS)}
        for field, entries in metadata.items()
        if isinstance(entries, dict)
    }
    return inherited


def _objects(value: object) -> list[Json]:
    return [entry for entry in value if isinstance(entry, dict)] if isinstance(value, list) else []


def _only(value: object, keys: tuple[str, ...]) -> Json:
    """Returns the entries of the mapping `value` whose keys are in `keys`.

    A `value` that is not a mapping is ignored, since the API server explains a malformed template.
    """
    return {key: value[key] for key in keys if key in value} if isinstance(value, dict) else {}

"""This module builds the sandbox pods that a trainer asks for, and the policies that cut them off from the network."""

from collections.abc import Sequence

from rljob_api import InputError, RLJob, pod
from rljob_api.base import Json
from rljob_api.environment import ENVIRONMENT
from rljob_api.sandbox import SANDBOX, Offer, Sandbox, WantedPod, key_of
from rljob_operator.decide import names
from rljob_operator.decide.merge import merge
from rljob_operator.decide.observed import ATTEMPT, ROLE, SANDBOX_NUMBER, Child, Observed, Reason, Settings
from rljob_operator.decide.pod_parts import container, env, pod_field

RUNTIME = "/rljob/sandbox"  # In another image than the operator's, this folder has the supervisor and its Python.
USER = 65532
DISK = "8Gi"
# The supervisor kills the programs at sandbox.memory. The container's limit is this much higher, so that the kernel,
# which would end the whole pod, seldom comes first.
HEADROOM_BYTES = 128 * 2**20
# A sandbox mostly waits for the model, so it requests this share of the cores that it may use.
REQUESTED_SHARE = 0.25
MOST_AT_ONCE = 16  # A reconcile creates at most this many pods, so that it soon attends to the rest of the job again.
# Clouds serve their nodes' credentials at these addresses.
_METADATA_SERVERS = {
    "0.0.0.0/0": ["169.254.169.254/32", "169.254.170.0/24", "100.100.100.200/32"],
    "::/0": ["fd00:ec2::/32", "fd20:ce::/32"],
}


def template(job: RLJob, settings: Settings, task_image: str | None = None) -> Json:
    """Returns the template of a sandbox pod. A Harbor task runs as its image's own user, and may change any file."""
    sandbox = job.spec.sandboxes
    assert sandbox
    own_image = settings.reader_image or settings.image
    image = task_image or sandbox.image or own_image
    restricted = {
        "runAsNonRoot": True,
        "runAsUser": USER,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
    }
    arguments = [str(sandbox.memory_bytes), f"$({pod.ADDRESS})", str(pod.SANDBOX_PORT)]
    built = container(
        SANDBOX,
        image=image,
        command=["rljob-sandbox", *arguments],
        env=env({pod.ADDRESS: pod_field("status.podIP"), "NVIDIA_VISIBLE_DEVICES": "void"}),
        resources=_resources(sandbox),
        terminationMessagePolicy="FallbackToLogsOnError",
        securityContext={"allowPrivilegeEscalation": False},
    )
    built["spec"] |= {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
        **({"imagePullSecrets": settings.image_pull_secrets} if settings.image_pull_secrets else {}),
    }
    if task_image is None:
        mounts = [{"name": "rljob-tmp", "mountPath": "/tmp"}]
        confined = container(
            SANDBOX, securityContext=restricted, workingDir="/tmp", env=env({"HOME": "/tmp"}), volumeMounts=mounts
        )
        built = merge(merge(built, confined), {"spec": {"volumes": [{"name": "rljob-tmp", "emptyDir": {}}]}})
    elif image == own_image:
        built = merge(built, container(SANDBOX, securityContext={"runAsUser": 0}))
    built = merge(built, sandbox.template or {})
    if task_image:
        built = merge(built, container(SANDBOX, image=task_image))
    own = _container_of(built)
    if own.get("image") == own_image:
        built = merge(built, container(SANDBOX, imagePullPolicy=settings.image_pull_policy))
    else:
        built = merge(built, _with_runtime(own_image, settings, arguments, restricted, own.get("resources", {})))
    labels = names.labels(job) | {ROLE: SANDBOX, ATTEMPT: str(job.status.attempts or 0)}
    fixed = {"restartPolicy": "Never", "terminationGracePeriodSeconds": 1}
    return dict(merge(built, {"metadata": {"labels": labels}, "spec": fixed}))


def _container_of(built: Json) -> Json:
    try:
        return dict(built["spec"]["containers"][0])
    except (LookupError, TypeError, ValueError):  # The API server will explain a malformed template.
        return {}


def _resources(sandbox: Sandbox) -> Json:
    memory = str(sandbox.memory_bytes + HEADROOM_BYTES)
    return {
        "requests": {
            "cpu": f"{round(1000 * REQUESTED_SHARE * sandbox.cpus)}m",
            "memory": memory,
            "ephemeral-storage": "64Mi",
        },
        "limits": {"cpu": f"{round(1000 * sandbox.cpus)}m", "memory": memory, "ephemeral-storage": DISK},
    }


def _with_runtime(own_image: str, settings: Settings, arguments: list[str], restricted: Json, resources: Json) -> Json:
    """Returns the patch by which an init container brings the supervisor, so that the image needs no Python."""
    mount = {"name": "rljob-runtime", "mountPath": RUNTIME}
    python = [f"{RUNTIME}/loader", "--library-path", f"{RUNTIME}/lib", f"{RUNTIME}/bin/python3", "-I", "-S"]
    patch = container(
        SANDBOX, command=[*python, f"{RUNTIME}/supervisor.py", *arguments], volumeMounts=[mount | {"readOnly": True}]
    )
    installer = {
        "name": "rljob-runtime",
        "image": own_image,
        "imagePullPolicy": settings.image_pull_policy,
        "command": ["rljob-sandbox", "install", RUNTIME],
        "volumeMounts": [mount],
        "resources": resources,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": restricted | {"allowPrivilegeEscalation": False},
    }
    patch["spec"] |= {"initContainers": [installer], "volumes": [{"name": "rljob-runtime", "emptyDir": {}}]}
    return patch


def policy_spec(job: RLJob) -> Json:
    """Returns the NetworkPolicy that lets environment pods call the sandboxes, and says what a sandbox may call."""
    assert job.spec.sandboxes
    callers = {"podSelector": {"matchLabels": names.labels(job) | {ROLE: ENVIRONMENT}}}
    anywhere = [{"ipBlock": {"cidr": cidr, "except": servers}} for cidr, servers in _METADATA_SERVERS.items()]
    # Some network plugins match an ipBlock only against addresses outside the cluster.
    egress = [{"to": [*anywhere, {"namespaceSelector": {}}]}]
    return {
        "podSelector": {"matchLabels": names.labels(job) | {ROLE: SANDBOX}},
        "policyTypes": ["Ingress", "Egress"],
        "ingress": [{"from": [callers], "ports": [{"port": pod.SANDBOX_PORT}]}],
        **({"egress": egress} if job.spec.sandboxes.network == "open" else {}),
    }


def demanded(job: RLJob, observed: Observed) -> Sequence[WantedPod]:
    """Returns the pods that the trainer has asked for, as far as the job's spec allows them."""
    if not (sandbox := job.spec.sandboxes) or not observed.demand:
        return []
    allowed = (each for each in observed.demand.pods if each.task_image is None or job.spec.has_harbor)
    return list({each.number: each for each in allowed}.values())[: sandbox.concurrency]


def missing(job: RLJob, observed: Observed) -> Sequence[WantedPod]:
    """Returns the pods to create now. Together with those that have not ended, they stay within sandbox.concurrency."""
    existing = {each.state.number for each in observed.sandboxes if each.attempt == job.status.attempts}
    room = (
        job.spec.sandboxes.concurrency - sum(not each.state.has_ended for each in observed.sandboxes)
        if job.spec.sandboxes
        else 0
    )
    return [each for each in demanded(job, observed) if each.number not in existing][: max(min(room, MOST_AT_ONCE), 0)]


def pod_body(job: RLJob, wanted: WantedPod, placed: Json, ownership: Json) -> Json:
    attempt = job.status.attempts or 0
    key = container(SANDBOX, env=env({pod.SANDBOX_KEY: key_of(job.metadata.uid, attempt, wanted.number)}))
    # The uid keeps the name from clashing with a pod of another job, whose name may end like this suffix.
    name = f"{job.metadata.name}-sandbox-{job.metadata.uid[:4]}-{attempt}-{wanted.number}"
    metadata = {"name": name, "namespace": job.metadata.namespace, "labels": {SANDBOX_NUMBER: str(wanted.number)}}
    return {"apiVersion": "v1", "kind": "Pod", **merge(merge(placed, key), {"metadata": metadata | ownership})}


def unwanted(job: RLJob, observed: Observed, *, in_attempt: bool) -> list[Child]:
    """Returns the pods to delete. While the trainer's demand is unknown, its attempt keeps the pods that it has."""
    numbers = {each.number for each in demanded(job, observed)}
    return [
        Child("Pod", each.name, each.uid)
        for each in observed.sandboxes
        if not each.deleting
        and not (
            in_attempt and each.attempt == job.status.attempts and (not observed.demand or each.state.number in numbers)
        )
    ]


def offer(job: RLJob, observed: Observed, refusal: Reason | None) -> Offer:
    return Offer(
        pods=[each.state for each in observed.sandboxes if each.attempt == job.status.attempts],
        refusal=refusal.message if refusal else None,
        is_final=bool(refusal and refusal.reason in ("PodSecurity", InputError.reason)),
    )

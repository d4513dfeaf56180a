"""These tests run our images under a real kubelet. The processor is emulated, so a trainer takes minutes to start."""

import json
import shutil
import time

from transformers import AutoModelForCausalLM

from tests.cluster import harbor
from tests.cluster.space import (
    check_a_cut_report_completes_its_job,
    condition,
    lose_a_trainer_and_a_server,
    replace_a_pod_without_its_token,
    wait_for_tokens,
)
from tests.helpers import OFTEN_EARNED, assert_engine_agrees, read_lines
from tools.cluster.cluster import SYSTEM
from tools.cluster.process import wait_until
from tools.node.cluster import HOST
from tools.tiny import after, bucket_secret, in_bucket, policy_job, sft_job

MODEL = "/models/tiny"
# numpy's AVX2 argsort crashes under QEMU 7.2's emulation, and only there.
EMULATED = {"OMP_NUM_THREADS": "1", "NPY_DISABLE_CPU_FEATURES": "AVX2"}
EMULATED["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # Each further process of vLLM's would import for many minutes.
ENDLESS = {"maxSteps": 100000, "checkpoint": {"everySteps": 100000, "keepBest": 0}}


def with_model(role, **container):
    mounts = [{"name": "model", "mountPath": MODEL}]
    variables = [{"name": name, "value": value} for name, value in EMULATED.items()]
    spec = {
        "volumes": [{"name": "model", "configMap": {"name": "model"}}],
        "containers": [{"name": role, "volumeMounts": mounts, "env": variables, **container}],
    }
    return {"template": {"spec": spec}}


def job(trainer=None, **changes):
    return policy_job(MODEL, trainer=with_model("trainer") | (trainer or {}), **changes)


def from_guest(bucket):
    return bucket.variables | {"AWS_ENDPOINT_URL": bucket.proxy.url.replace("127.0.0.1", HOST)}


def fetched_lines(space, folder):
    fetched = space.rljob("fetch", "tiny", "--all", "-o", folder)
    assert fetched.returncode == 0, fetched.stderr
    lines = read_lines(folder / "metrics.jsonl")
    assert [line["step"] for line in lines] == list(range(len(lines)))
    return lines


def test_a_job_completes_on_a_volume_that_root_owns_and_its_results_are_read_without_its_pods(guest, space, tmp_path):
    space.apply(job(stop={"metric": "accuracy", "threshold": 0.5}, maxSteps=150))
    done = space.until_reason("ThresholdReached", seconds=400)  # This wait includes the image's first pull.
    assert (done["status"]["attempts"], space.until_pods(0)) == (1, {})
    assert space.rljob("fetch", "tiny", "-o", tmp_path / "model").returncode == 0
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "model").config.model_type == "llama"
    assert "ThresholdReached" in space.rljob("logs", "tiny").stdout
    assert space.rljob("report", "tiny", "-o", tmp_path / "report.html").returncode == 0
    (operator,) = guest.get(SYSTEM, "pods")["items"]
    assert operator["status"]["containerStatuses"][0]["restartCount"] == 0


def test_two_trainer_pods_meet_by_dns_and_survive_an_eviction_and_a_suspension_and_take_an_edit(space, tmp_path):
    space.apply(job({"replicas": 2}, backoffLimit=0, validation={"everySteps": 1}, **ENDLESS))
    step = space.until_step(2)["status"]["step"]
    space.evict(min(space.pods()))
    status = space.until(lambda job: job["status"]["attempts"] == 2 and job["status"]["phase"] == "Running")["status"]
    assert (status["failures"], int(status["checkpoint"].rpartition("-")[2]) >= step) == (0, True)

    space.edit(suspend=True)
    status = space.until_reason("Suspended")["status"]
    assert (space.until_pods(0), status["checkpoint"]) == ({}, f"checkpoints/step-{status['step']}")
    space.edit(suspend=False)
    space.until_step(status["step"] + 1)

    edited = time.monotonic()
    space.edit(stop={"metric": "accuracy", "threshold": 0})
    status = space.until_reason("ThresholdReached")["status"]
    print(f"From the edit to Complete: {time.monotonic() - edited:.0f} s")
    assert (status["attempts"], len(fetched_lines(space, tmp_path / "run"))) == (3, status["step"] + 1)


def test_a_stage_starts_from_the_claim_of_the_one_before_and_a_pod_exports_its_model(space, tmp_path):
    first = sft_job(MODEL, trainer=with_model("trainer"), maxSteps=2)
    space.apply(first, job(model=after("tiny-sft"), maxSteps=2, export={"uri": "delivered"}, backoffLimit=0))
    done = space.until_reason("MaxStepsReached", seconds=400)
    assert "delivered" in condition(done, "Complete")["message"]
    assert (done["status"]["attempts"], space.until_pods(0)) == (1, {})
    assert len(fetched_lines(space, tmp_path / "run")) == 3


def test_an_out_of_memory_kill_is_named(space):
    space.apply(job(with_model("trainer", resources={"limits": {"memory": "100Mi"}}), backoffLimit=0))
    assert "ran out of memory (OOMKilled)" in condition(space.until_reason("BackoffLimitExceeded"), "Failed")["message"]


def test_a_missing_image_shows_in_kubectl_get_and_gives_its_pods_back(space):
    space.apply(job(with_model("trainer", image="typo:1"), backoffLimit=0))
    wait_until(lambda: "BadImage" in space.kubectl("get", "rlj"), "the reason", 600)
    assert "typo:1" in condition(space.until_reason("BackoffLimitExceeded"), "Failed")["message"]
    assert space.until_pods(0) == {}


def test_a_volume_of_roots_that_ignores_fs_group_is_explained(space):
    """A kubelet leaves a hostPath volume as it is, as it does an NFS share."""
    request = {"accessModes": ["ReadWriteMany"], "storageClassName": "share"}
    path = {"path": f"/volumes/{space.name}", "type": "DirectoryOrCreate"}
    volume = request | {"capacity": {"storage": "1Gi"}, "hostPath": path}
    claim = request | {"resources": {"requests": {"storage": "1Gi"}}}
    space.apply(
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": space.name}, "spec": volume},
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "share"}, "spec": claim},
        job(storage={"claimName": "share"}),
    )
    message = condition(space.until_reason("InvalidInput"), "Failed")["message"]
    assert "runs as user 65532, and the volume belongs to 0:0 with mode 755" in message


def test_a_cut_report_completes_its_job(guest, space):
    check_a_cut_report_completes_its_job(space, f"rljob-operator:{guest.tags['rljob-operator']}")


def test_a_pod_that_is_replaced_after_its_token_was_deleted_gets_the_nodes_copy(space):
    """A kubelet keeps an immutable Secret for as long as one of its pods uses it."""
    before = replace_a_pod_without_its_token(space)
    assert wait_for_tokens(space) == {before}
    assert space.get("rlj", "token")["status"]["attempts"] == 1


ASK = """
import json, os, sys, urllib.error, urllib.request
def status(route, **headers):
    try:
        return urllib.request.urlopen(urllib.request.Request(sys.argv[1] + route, headers=headers)).status
    except urllib.error.HTTPError as error:
        return error.code
token = "Bearer " + os.environ["RLJOB_TOKEN"]
print(json.dumps([status("/health"), status("/v1/models"), status("/v1/models", authorization=token)]))
"""


def test_a_vllm_pod_passes_its_probes_takes_only_its_token_and_samples_from_new_weights(space, tmp_path):
    generation = with_model("generation") | {"engine": "vllm"}
    space.apply(job(generation=generation, rewards=OFTEN_EARNED, backoffLimit=0, **ENDLESS))
    space.until_step(3, seconds=300)
    pods = space.pods()
    server = pods.pop("tiny-generation-0")["status"]["containerStatuses"][0]
    assert (server["started"], server["ready"], server["restartCount"]) == (True, True, 0)
    address = f"http://tiny-generation.{space.name}.svc:8000"
    assert json.loads(space.kubectl("exec", *pods, "--", "python3", "-c", ASK, address)) == [200, 401, 200]
    space.edit(stop={"metric": "accuracy", "threshold": 0})
    space.until_reason("ThresholdReached")
    assert space.until_pods(0) == {}
    assert_engine_agrees(fetched_lines(space, tmp_path / "run"))


def test_two_trainers_and_two_servers_complete_on_a_bucket_through_the_loss_of_one_of_each(
    guest, space, bucket, tmp_path, monkeypatch
):
    generation = with_model("generation") | {"engine": "vllm", "replicas": 2}
    both = job({"replicas": 2}, generation=generation, rewards=OFTEN_EARNED, backoffLimit=0, **ENDLESS)
    both["spec"]["trainer"]["stepTimeoutSeconds"] = 7200  # Two emulated servers can take an hour to start.
    space.apply(bucket_secret(from_guest(bucket)), in_bucket(both, bucket.uri))
    lose_a_trainer_and_a_server(space)
    monkeypatch.setattr(guest, "env", guest.env | bucket.variables)
    assert_engine_agrees(fetched_lines(space, tmp_path / "run"))


def apply_harbor_job(space, bucket, folder, task=harbor.TASK, **sandbox):
    # The guest's kubelet cannot measure its disks, so the node offers no ephemeral storage.
    container = {"name": "sandbox", "resources": {"requests": {"ephemeral-storage": "0"}}}
    sandbox |= {"concurrency": 2, "template": {"spec": {"containers": [container]}}}
    solver = harbor.make_solver(folder / "solver")
    harbor.apply_job(space, bucket, from_guest(bucket), solver, task, sandbox=sandbox, trainer=with_model("trainer"))


def test_a_harbor_task_is_solved_in_a_pod_of_its_own_image(guest, space, bucket, tmp_path, monkeypatch):
    """The guest's network plugin enforces no NetworkPolicy, so the task has to allow an open network."""
    task = shutil.copytree(harbor.TASK, tmp_path / "task")
    (task / "task.toml").write_text((task / "task.toml").read_text().replace("no-network", "public"))
    apply_harbor_job(space, bucket, tmp_path, task, network="open")
    space.until_reason("MaxStepsReached", seconds=400)
    assert space.until_pods(0) == {}
    monkeypatch.setattr(guest, "env", guest.env | bucket.variables)
    assert [line["validation"]["same"]["accuracy"] for line in fetched_lines(space, tmp_path / "run")] == [1, 1]


def test_no_code_runs_in_a_sandbox_whose_network_policy_is_not_enforced(space, bucket, tmp_path):
    apply_harbor_job(space, bucket, tmp_path)
    failed = space.until_reason("InvalidInput", seconds=400)
    assert "this cluster does not enforce NetworkPolicies" in condition(failed, "Failed")["message"]
    assert "sandbox" not in " ".join(space.until_pods(1))

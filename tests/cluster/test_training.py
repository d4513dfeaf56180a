"""Real trainers and vLLM servers on tiny models, through faults and edits."""

import base64
import json

import pytest
import requests
import torch
from transformers import AutoModelForCausalLM

from benchmarks.faults import run_faults
from tests.cluster.space import SETTINGS, condition, running
from tests.helpers import code_map, python_reward, read_lines
from tools.cluster.cluster import SYSTEM
from tools.cluster.process import wait_until
from tools.tiny import policy_job, reward_model_job

PACED = code_map("import time\ndef pace(completions):\n    time.sleep(0.03)\n    return [0] * len(completions)\n")
ENDLESS = {
    "maxSteps": 100000,
    "rewards": [{"exactMatch": {}}, python_reward("pace")],
    "checkpoint": {"everySteps": 100000, "keepBest": 0},
}
pytestmark = pytest.mark.usefixtures("local")


def test_bad_input_fails_with_the_trainers_sentence_and_is_not_retried(space, model):
    generation = {"engine": "vllm", "template": running("generation", "sleep", "999")}
    space.apply(policy_job(model, data={"train": {"columns": {"answer": "gold"}}}, generation=generation))
    job = space.until_reason("InvalidInput")
    assert 'train.jsonl, line 1: there is no column "gold"' in condition(job, "Failed")["message"]
    (kept,) = space.until_pods(1).values()
    assert (job["status"]["attempts"], kept["status"]["phase"]) == (1, "Failed")
    assert "gold" in next(space.cluster.run_folder(job).glob("logs/*.log")).read_text()


def test_two_trainer_pods_survive_an_eviction_and_a_suspension_and_take_an_edit(local, space, model):
    text = "$(HOME) {{ x }}\n{prompt}"
    space.apply(
        PACED,
        policy_job(
            model,
            trainer={"replicas": 2},
            data={"promptTemplate": text},
            logging={"samples": 1},
            backoffLimit=0,
            **ENDLESS,
        ),
    )
    step = space.until_step(2)["status"]["step"]
    (leader,) = local.node.find(space.name, "tiny-trainer-1-0")
    local.run("promtool", "check", "metrics", stdin=requests.get(f"http://{leader.ip}:9400/metrics", timeout=30).text)

    victim = leader.body["metadata"]["name"]
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": victim}}
    local.plane.call("POST", f"/api/v1/namespaces/{space.name}/pods/{victim}/eviction", eviction)
    job = space.until(lambda job: job["status"]["attempts"] == 2 and job["status"]["phase"] == "Running")
    assert job["status"]["failures"] == 0
    assert int(job["status"]["checkpoint"].rpartition("-")[2]) >= step

    space.edit(suspend=True)
    space.kubectl("wait", "--for=condition=Suspended", "rlj/tiny", "--timeout=120s")
    status = space.get("rlj", "tiny")["status"]
    assert (space.until_pods(0), status["checkpoint"]) == ({}, f"checkpoints/step-{status['step']}")
    space.edit(suspend=False)
    space.until_step(status["step"] + 1)

    space.edit(stop={"metric": "accuracy", "threshold": 0})
    job = space.until_reason("ThresholdReached")
    assert (job["status"]["attempts"], len(space.lines(job)) > status["step"]) == (3, True)
    assert read_lines(local.run_folder(job) / "samples.jsonl")[0]["prompt"].startswith("$(HOME) {{ x }}\n")
    space.edit(stop={"threshold": 1})
    assert (
        space.until(lambda job: job["status"]["observedGeneration"] == job["metadata"]["generation"])["status"]["phase"]
        == "Complete"
    )


HELD = code_map("""
import os, time
def hold(completions):
    while os.path.exists(os.path.join(os.environ["RLJOB_OUTPUT"], "hold")):
        time.sleep(0.1)
    return [0] * len(completions)
""")


def test_a_vllm_server_that_is_lost_comes_back_with_the_weights_of_the_other(local, space, model):
    """The reward holds the asynchronous job still, so that the servers can be compared."""
    settings = ENDLESS | {"rewards": [{"exactMatch": {}}, python_reward("hold", timeoutSeconds=900)]}
    space.apply(
        HELD, policy_job(model, generation={"engine": "vllm", "replicas": 2}, grpo={"maxStaleness": 2}, **settings)
    )
    folder = local.run_folder(space.until_step(3, seconds=400))
    token = base64.b64decode(space.get("secret", folder.name)["data"]["token"]).decode()
    prompt = [1, 5, 16, 8, 3, 6]

    def server(index):
        return local.node.find(space.name, f"tiny-generation-{index}")[0]

    def post(index, route, body, **headers):
        return requests.post(f"http://{server(index).ip}:8000/{route}", json=body, headers=headers, timeout=30)

    def best_logprob(index):
        body = {"model": "policy", "prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 0}
        reply = post(index, "v1/completions", body, authorization=f"Bearer {token}").json()
        return reply["choices"][0]["logprobs"]["token_logprobs"][0]

    def whole_lines():
        return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().split("\n")[:-1]]

    def has_two_workers(line):
        return len(line["rollout"]["tokens_by_worker"]) == 2

    def until_both_generate():
        start = len(whole_lines()) + 3  # past the groups that are already in the buffer
        wait_until(lambda: any(map(has_two_workers, whole_lines()[start:])), "both servers to generate", 200)

    until_both_generate()
    for route in ("collective_rpc", "pause", "v1/completions"):
        assert post(1, route, {}).status_code == 401
    (folder / "hold").touch()
    server(1).kill()
    wait_until(lambda: best_logprob(1) == pytest.approx(best_logprob(0), abs=1e-5), "equal weights", 300)
    untrained = AutoModelForCausalLM.from_pretrained(model)(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).max()
    assert best_logprob(1) != pytest.approx(untrained.item(), abs=1e-3)

    (folder / "hold").unlink()
    until_both_generate()
    space.edit(stop={"metric": "accuracy", "threshold": 0})
    job = space.until_reason("ThresholdReached")
    assert job["status"]["attempts"] == 1
    assert max(line["rollout"]["staleness_max"] for line in space.lines(job)[1:]) <= 2
    assert space.until_pods(0) == {}


def test_a_policy_trains_against_the_reward_model_of_another_job(space, model):
    policy = policy_job(model, rewards=[{"model": {"fromJob": "tiny-rm"}}], maxSteps=10)
    space.apply(policy, reward_model_job(model, stop={"metric": "loss", "threshold": 0.2}, maxSteps=100))
    space.until_reason("WaitingForRewardModel")
    assert space.pods() == {}
    space.until_reason("ThresholdReached", "tiny-rm")
    lines = space.lines(space.until_reason("MaxStepsReached"))
    assert lines[-1]["validation"]["held-out"]["reward"] > lines[0]["validation"]["held-out"]["reward"] + 0.5


def test_a_job_that_crosses_its_threshold_while_the_operator_is_down_completes_later(local, space, model):
    sidecar = {
        "spec": {
            "containers": [
                {
                    "name": "side",
                    "image": "rljob-trainer:0.1.0",
                    "command": ["sleep", "999"],
                    "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
                }
            ]
        }
    }
    space.apply(
        policy_job(model, stop={"metric": "accuracy", "threshold": 0.5}, maxSteps=150, trainer={"template": sidecar})
    )
    space.until_pods(1)
    try:
        local.kubectl("scale", "-n", SYSTEM, "deployment/rljob-operator", "--replicas=0")
        wait_until(
            lambda: "terminated" in next(iter(space.pods().values()))["status"]["containerStatuses"][0]["state"],
            "the trainer",
        )
        assert space.get("rlj", "tiny")["status"]["phase"] != "Complete"
    finally:
        local.kubectl("scale", "-n", SYSTEM, "deployment/rljob-operator", "--replicas=1")
    space.until_reason("ThresholdReached")
    assert space.until_pods(0) == {}


def test_a_short_run_of_random_faults(local, space, model):
    report = run_faults(local, space.name, model, engines=["transformers"], faults=4, seed=0, pause=3)
    assert set(report.faults) == {"trainer", "operator", "API server"}
    assert report.problems == []


def test_helm_test_runs_the_selftest_in_a_restricted_pod(local):
    local.install(*SETTINGS, "operator.pollSeconds=1", "selftest.gpus=0")
    local.run("helm", "test", "rljob", "-n", SYSTEM, "--timeout=850s")
    log = next(local.folder.glob(f"pods/{SYSTEM}.rljob-selftest.*/selftest.log")).read_text()
    report = json.loads(log[log.index("{") :])
    checks = report["checks"]
    assert report["passed"]
    assert {name: check["status"] for name, check in checks.items()} == dict.fromkeys(
        ["gradients", "compilation", "collectives", "weight_sync", "vllm", "speed"], "passed"
    )
    assert min(checks["speed"][name] for name in ("tokens_per_second", "peak_memory_bytes", "planned_peak_bytes")) > 0

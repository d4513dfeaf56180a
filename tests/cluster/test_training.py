"""Real trainers and vLLM servers on tiny models, through faults and edits."""

import json
from statistics import fmean

import pytest
import requests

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


def test_an_asynchronous_job_on_two_vllm_servers_survives_the_loss_of_one(local, space, model):
    # It learns slowly: once a policy is all but perfect, a rare gradient can throw it far from its stale answers.
    settings = {"grpo": {"maxStaleness": 2, "maxNewTokens": 1}, "optimizer": {"learningRate": 0.0003}}
    space.apply(PACED, policy_job(model, generation={"engine": "vllm", "replicas": 2}, **settings, **ENDLESS))
    folder = local.run_folder(space.until_step(1, seconds=600))

    def whole_lines():
        return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().split("\n")[:-1]]

    def until_both_generate(steps):
        start = len(whole_lines()) + 3  # past the groups that are already in the buffer

        def shared_steps():
            shared = [line for line in whole_lines()[start:] if len(line["rollout"]["tokens_by_worker"]) == 2]
            return shared[:steps] if len(shared) >= steps else None

        return wait_until(shared_steps, "both servers to generate", 600)

    until_both_generate(steps=1)
    (server,) = local.node.find(space.name, "tiny-generation-1")
    for route in ("collective_rpc", "pause", "v1/completions"):
        assert requests.post(f"http://{server.ip}:8000/{route}", json={}, timeout=30).status_code == 401
    server.kill()
    # With its starting weights, it would be far from the trainer, and its half of the answers would earn nothing.
    after = until_both_generate(steps=9)
    before = whole_lines()[1 : after[0]["step"]][-9:]
    earned_before, earned_after = (fmean(line["rollout"]["reward_mean"] for line in part) for part in (before, after))
    assert max(line["train"]["token_mult_prob_error"] for line in after) < 2
    assert earned_after > 0.75 * earned_before > 0.15
    space.edit(stop={"metric": "accuracy", "threshold": 0.7})
    job = space.until_reason("ThresholdReached")
    lines = space.lines(job)[1:]
    assert (job["status"]["attempts"], max(line["rollout"]["staleness_max"] for line in lines)) == (1, 2)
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

"""These tests run real trainers and vLLM servers on tiny models, through faults and edits."""

import base64
import json
from collections import Counter

import pytest
import requests
import torch
from transformers import AutoModelForCausalLM

from benchmarks.faults import run_faults
from rljob_trainer.export.shipment import model_files
from tests.cluster.space import SETTINGS, condition, sidecar
from tests.helpers import COLOURS, OFTEN_EARNED, assert_engine_agrees, code_map, game_job, python_reward, read_lines
from tools.cluster.cluster import SYSTEM
from tools.cluster.process import wait_until
from tools.tiny import pacing, policy_job, reward_model_job

PACED = code_map(pacing(0.03))
ENDLESS = {
    "maxSteps": 100000,
    "rewards": [{"exactMatch": {}}, python_reward("pace")],
    "checkpoint": {"everySteps": 100000, "keepBest": 0},
}
pytestmark = pytest.mark.usefixtures("local")


def test_bad_input_fails_with_the_trainers_sentence_and_is_not_retried(space, model):
    space.apply(policy_job(model, data={"train": {"columns": {"answer": "gold"}}}, generation={"engine": "vllm"}))
    job = space.until_reason("InvalidInput")
    assert 'train.jsonl, line 1: there is no column "gold"' in condition(job, "Failed")["message"]
    (kept,) = space.until_pods(1).values()
    assert (job["status"]["attempts"], kept["status"]["phase"]) == (1, "Failed")
    assert "gold" in next(space.cluster.run_folder(job).glob("logs/*.log")).read_text()
    (log,) = space.cluster.folder.glob(f"pods/{space.name}.tiny-generation-0.*/generation.log")
    assert log.read_text() == "Waiting for the trainer to check the data and the rewards.\n"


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
    space.edit(logging={"samples": 2})
    assert "step 1:" in space.rljob("logs", "tiny", "--follow").stdout
    (leader,) = local.node.find(space.name, "tiny-trainer-1-0")
    local.run("promtool", "check", "metrics", stdin=requests.get(f"http://{leader.ip}:9400/metrics", timeout=30).text)

    space.evict(leader.body["metadata"]["name"])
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
    samples = read_lines(local.run_folder(job) / "samples.jsonl")
    assert samples[0]["prompt"].startswith("$(HOME) {{ x }}\n")
    per_step = Counter(sample["step"] for sample in samples)
    assert (per_step[1], per_step[job["status"]["step"]]) == (1, 2)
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


@pytest.mark.long
def test_a_lost_vllm_server_comes_back_with_the_others_weights_and_losing_all_costs_no_attempt(local, space, model):
    """The reward holds the asynchronous job still, so that the servers can be compared."""
    settings = ENDLESS | {"rewards": [{"exactMatch": {}}, python_reward("hold", timeoutSeconds=900)]}
    generation = {"engine": "vllm", "replicas": 2, "weightTransfer": "delta"}
    space.apply(HELD, policy_job(model, generation=generation, grpo={"maxStaleness": 2}, **settings))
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
        start = len(whole_lines()) + 5  # This skips the groups that are already in the buffer, and the step under way.
        wait_until(lambda: any(map(has_two_workers, whole_lines()[start:])), "both servers to generate", 300)

    until_both_generate()
    for route in ("collective_rpc", "pause", "rljob/download", "v1/completions"):
        assert post(1, route, {}).status_code == 401
    (folder / "hold").touch()
    server(1).kill()
    wait_until(lambda: best_logprob(1) == pytest.approx(best_logprob(0), abs=1e-5), "equal weights", 300)
    untrained = AutoModelForCausalLM.from_pretrained(model)(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).max()
    assert best_logprob(1) != pytest.approx(untrained.item(), abs=1e-3)

    (folder / "hold").unlink()
    until_both_generate()
    pods = {space.get("pod", f"tiny-generation-{index}")["metadata"]["uid"] for index in (0, 1)}
    for index in (0, 1):
        space.evict(f"tiny-generation-{index}")
    wait_until(lambda: not pods & {pod["metadata"]["uid"] for pod in space.pods().values()}, "both pods to be gone")
    until_both_generate()
    assert not (folder / "weights").exists()
    space.edit(stop={"metric": "accuracy", "threshold": 0})
    job = space.until_reason("ThresholdReached")
    assert job["status"]["attempts"] == 1
    assert max(line["rollout"]["staleness_max"] for line in space.lines(job)[1:]) <= 2
    assert not any(line["rollout"]["error_rate"] for line in space.lines(job)[1:])
    assert space.until_pods(0) == {}


@pytest.mark.long
def test_two_pods_with_a_colocated_vllm_each_take_their_weights_from_both_pods(local, space, model):
    generation = {"engine": "vllm", "colocate": True, "weightTransfer": "delta"}
    settings = {"rewards": OFTEN_EARNED, "optimizer": {"learningRate": 0.0005}, "maxSteps": 4}
    space.apply(policy_job(model, generation=generation, trainer={"replicas": 2}, **settings))
    job = space.until_reason("MaxStepsReached", seconds=600)
    lines = space.lines(job)
    assert_engine_agrees(lines)
    assert all(len(line["rollout"]["tokens_by_worker"]) == 2 for line in lines[1:])
    assert job["status"]["attempts"] == 1


def test_an_environment_runs_in_its_own_pods_and_losing_them_costs_no_episode(local, space, model):
    guarded = "import os\nassert 'environment' in os.environ['RLJOB_WORKER'] and 'RLJOB_TOKEN' not in os.environ\n"
    settings = {"environment": {"replicas": 2}, "grpo": {"maxStaleness": 1}, "maxSteps": 100000}
    space.apply(code_map(guarded + COLOURS["data"]["mine.py"]), game_job(model, **settings))
    step = space.until_step(1)["status"]["step"]
    local.node.find(space.name, "tiny-environment-0")[0].kill()
    space.kubectl("delete", "pod", "tiny-environment-1")
    space.until_step(space.get("rlj", "tiny")["status"]["step"] + 4)
    space.edit(maxSteps=step)
    job = space.until_reason("MaxStepsReached")
    assert job["status"]["attempts"] == 1
    assert {(line["rollout"]["error_rate"], line["rollout"]["turns_mean"]) for line in space.lines(job)[1:]} == {(0, 2)}
    assert job["status"]["metrics"]["rollout"]["turns_mean"] == 2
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
    template = {"spec": {"containers": [sidecar("side")]}}
    space.apply(
        policy_job(model, stop={"metric": "accuracy", "threshold": 0.5}, maxSteps=150, trainer={"template": template})
    )
    space.until_pods(1)
    with local.without_operator():
        wait_until(
            lambda: "terminated" in next(iter(space.pods().values()))["status"]["containerStatuses"][0]["state"],
            "the trainer",
        )
        assert space.get("rlj", "tiny")["status"]["phase"] != "Complete"
    space.until_reason("ThresholdReached")
    assert space.until_pods(0) == {}


def test_a_missed_threshold_is_resumed_by_another_job_and_all_is_read_and_cleaned_without_pods(space, model, tmp_path):
    unreachable = {"metric": "reward", "threshold": 2}
    space.apply(
        policy_job(model, "second", resumeFrom={"job": "tiny"}, stop=unreachable, maxSteps=6),
        policy_job(model, stop=unreachable | {"required": True}),
    )
    space.until_reason("WaitingForJob", "second")
    missed = space.until_reason("ThresholdMissed")
    assert (missed["status"]["phase"], space.rljob("watch", "tiny").returncode) == ("Failed", 3)
    resumed = space.until_reason("MaxStepsReached", "second")
    assert "The threshold of 2 was not reached" in condition(resumed, "Complete")["message"]
    assert space.lines(resumed)[:5] == space.lines(missed)
    assert "Resumed at step 4." in space.rljob("logs", "second").stdout

    def fetched(job, output, *flags):
        done = space.rljob("fetch", job["metadata"]["name"], "-o", tmp_path / output, *flags)
        assert (done.returncode, done.stdout) == (0, f"{tmp_path / output}\n"), done.stderr
        return contents(tmp_path / output)

    best = fetched(missed, "best")
    shipped = model_files(
        space.cluster.run_folder(missed) / missed["status"]["best"]["checkpoint"] / "model", "bfloat16"
    )
    assert best == {name: b"".join(file.blocks()) for name, file in shipped.items()} | {"README.md": best["README.md"]}
    assert b"The threshold of 2 was **not** met." in best["README.md"]
    whole = fetched(resumed, "run", "--all")
    stored = contents(space.cluster.run_folder(resumed))
    assert whole == {path: data for path, data in stored.items() if "data-cache" not in path}
    assert "These have: " in space.rljob("fetch", "tiny", "--step=3", "-o", tmp_path / "none").stderr
    assert space.rljob("report", "second", tmp_path / "run", "-o", tmp_path / "report.html").returncode == 0
    assert "second" in (tmp_path / "report.html").read_text()
    assert "It resumed from step 4." in (tmp_path / "report.html").read_text()

    space.kubectl("delete", "rlj", "tiny")
    assert fetched(missed, "after the job", "--image=rljob-operator:0.1.0") == best
    wait_until(lambda: not space.get("pods")["items"], "every pod to go")
    assert space.rljob("clean", "--yes").stdout == ""
    space.kubectl("delete", "rlj", "second")
    assert [line.split()[0] for line in space.rljob("clean").stdout.splitlines()] == ["second-runs", "tiny-runs"]
    assert len(space.get("pvc")["items"]) == 2
    space.rljob("clean", "--yes")
    wait_until(lambda: not space.get("pvc")["items"], "the claims to go")
    assert "There is no RLJob tiny, and no claim tiny-runs" in space.rljob("logs", "tiny").stderr


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.long
def test_a_short_run_of_random_faults(local, space, model):
    report = run_faults(local, space.name, model, engines=["transformers"], faults=4, seed=0, pause=1)
    assert set(report.faults) == {"trainer", "operator", "API server"}
    assert report.problems == []


@pytest.mark.long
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

"""These tests cover budgets, scaling and sweeps, with pods that are charged for a GPU but train on the CPU."""

import json
import re
import subprocess
import time
from contextlib import contextmanager

import pytest

from rljob_operator.decide.observed import to_seconds
from tests.cluster.dashboards import check_dashboards
from tests.cluster.space import condition, idle_job
from tests.helpers import code_map, python_reward
from tools.cluster.cluster import CommandFailed
from tools.cluster.process import wait_until
from tools.programs import program
from tools.tiny import pacing, policy_job, sft_job, sweep_of

pytestmark = pytest.mark.usefixtures("local")
CHARGED = {"template": {"spec": {"containers": [{"name": "trainer", "resources": {"limits": {"nvidia.com/gpu": 1}}}]}}}


@contextmanager
def watching_pods(space, path):
    """Yields a function that sums the GPU-seconds of all trainer pods so far, from the pods' own timestamps."""
    command = [program("kubectl"), "get", "pods", "-n", space.name, "-lrljob.dev/role=trainer", "--watch", "-o=json"]

    def gpu_seconds():
        versions = json.loads("[" + path.read_text().replace("\n}\n{", "\n},\n{") + "]")
        total = 0
        for pod in {each["metadata"]["uid"]: each["status"] for each in versions}.values():
            placed = next(each for each in pod["conditions"] if each["type"] == "PodScheduled")["lastTransitionTime"]
            total += to_seconds(pod["containerStatuses"][0]["state"]["terminated"]["finishedAt"]) - to_seconds(placed)
        return total

    with path.open("w") as file, subprocess.Popen(command, env=space.cluster.env, stdout=file) as watch:
        try:
            yield gpu_seconds
        finally:
            watch.kill()


def wide(space, kind):
    header, row = space.kubectl("get", kind, "tiny", "-o=wide").splitlines()
    return {title[0]: row[title.start() :].partition(" ")[0] for title in re.finditer(r"\S+", header)}


def test_a_sweep_completes_through_a_kill_of_the_operator_at_the_cost_of_its_pods(local, space, model, tmp_path):
    job = sft_job(
        model, "tiny", stop={"metric": "loss", "threshold": 0.5}, maxSteps=100, trainer=CHARGED, export={"uri": "model"}
    )
    job["spec"]["data"]["test"] = job["spec"]["data"]["validation"]
    rates = {"optimizer.learningRate": [1e-5, 0.005]}
    start = time.time()
    with watching_pods(space, tmp_path / "pods.json") as gpu_seconds:
        space.apply(sweep_of(job, rates, halving={"firstStep": 3}, parallelism=2, budget={"gpuHours": 1}))
        wait_until(lambda: len(local.node.find(space.name, "tiny-trial")) == 2, "both trials to start")
        with local.without_operator(kill=True):
            wait_until(lambda: not local.node.find(space.name, "tiny-trial"), "both to get to step 3", 300)
            time.sleep(2)
        watched = space.rljob("watch", "tiny")
        status = space.get("rlsweep", "tiny")["status"]
        assert 0 < status["gpuSeconds"] == pytest.approx(gpu_seconds(), rel=0.02)
    assert (watched.returncode, "Dropped   tiny-trial-0  step 3" in watched.stdout) == (0, True), watched
    assert condition({"status": status}, "Complete")["reason"] == "ThresholdReached"
    assert status["best"]["parameters"] == {"optimizer.learningRate": 0.005}
    assert wide(space, "rlsweep")["GPU-SECONDS"] == str(status["gpuSeconds"])

    dropped, winner = space.get("rlj")["items"]
    assert (winner["status"]["attempts"], winner["status"]["test"]["held-out"]["loss"]) == (2, status["best"]["value"])
    assert len(space.lines(winner)) > len(space.lines(dropped)) == 4
    assert [(local.run_folder(each).parent / "model").exists() for each in (dropped, winner)] == [False, True]
    assert "ThresholdReached" in space.events()
    check_dashboards(local, space, start, lambda title: "tiny", board="RLSweep")
    space.kubectl("delete", "rlsweep", "tiny")
    wait_until(lambda: not space.get("rlj")["items"], "the trials to go")


def test_a_trainer_validates_saves_and_ends_by_itself_within_a_budget_that_is_lowered(local, space, model):
    """The trainer reserves far more time for its test sets than they take, so it ends long before the budget does.

    The trainer estimates that time from its validation, where a reward makes a single row take at least 2 seconds.
    The 56 test rows then seem to need more than the 100 seconds that the lowered budget leaves.
    """
    slow = code_map(
        "import asyncio\nasync def slow(completions):\n    await asyncio.sleep(2)\n    return [0] * len(completions)\n"
        + pacing(0)
    )
    never = {"everySteps": 10**6}
    settings = {"validation": never, "checkpoint": never, "maxSteps": 10**6, "budget": {"gpuHours": 100}}
    rewards = [{"exactMatch": {}}, python_reward("slow") | {"datasets": ["held-out"]}, python_reward("pace")]
    document = policy_job(model, trainer=CHARGED, rewards=rewards, **settings)
    data = document["spec"]["data"]
    (held_out,) = data["validation"]
    data |= {"validation": [held_out | {"limit": 1}], "test": [held_out | {"name": f"test-{at}"} for at in range(8)]}
    space.apply(slow, document)
    seconds = space.until_step(1)["status"]["gpuSeconds"] + 100
    space.edit(budget={"gpuHours": seconds / 3600})
    job = space.until_reason("BudgetExhausted")
    status = job["status"]
    assert (status["phase"], status["attempts"], "Saving" in space.events()) == ("Complete", 1, False)
    assert status["validation"]["step"] == status["step"] == len(space.lines(job)) - 1
    assert (status["checkpoint"], len(status["test"])) == (f"checkpoints/step-{status['step']}", 8)
    assert 0 < status["gpuSeconds"] <= seconds
    assert 0 < float(wide(space, "rlj")["IDLE"]) == status["idleShare"] < 1


def test_kubectl_scale_sets_the_vllm_replicas_and_a_budget_ends_pods_that_never_train(space):
    space.apply(idle_job(generation={"gpus": 1}))
    space.until_pods(2)
    space.kubectl("scale", "rlj/tiny", "--replicas=3")
    space.until(lambda job: job["status"]["generationReplicas"] == 3)
    assert json.loads(space.kubectl("get", "rlj/tiny", "--subresource=scale", "-o=json"))["status"]["replicas"] == 3
    with pytest.raises(CommandFailed, match="replicas"):
        space.kubectl("scale", "rlj/tiny", "--replicas=0")
    space.edit(budget={"gpuHours": 0.001})
    status = space.until_reason("BudgetExhausted")["status"]
    assert (status["phase"], status["attempts"], space.until_pods(0)) == ("Failed", 1, {})


def test_a_sweep_with_a_wrong_path_starts_no_trial_and_only_some_of_its_fields_can_be_edited(space):
    space.apply(sweep_of(idle_job(), {"optimizer.learningRat": [0.1], "model.lora": [None]}))
    watched = space.rljob("watch", "tiny")
    assert (watched.returncode, "did you mean learningRate?" in watched.stdout, space.get("rlj")["items"]) == (
        1,
        True,
        [],
    )
    space.kubectl("patch", "rlsweep", "tiny", "--type=merge", '-p={"spec": {"parallelism": 2, "suspend": true}}')
    patch = ("patch", "rlsweep", "tiny", "--type=merge")
    space.kubectl(*patch, '-p={"spec": {"template": {"export": {"uri": "out"}}}}')
    with pytest.raises(CommandFailed, match="template cannot be edited, except for its export"):
        space.kubectl(*patch, '-p={"spec": {"template": {"seed": 2}}}')


@pytest.mark.long
def test_a_vllm_replica_is_added_for_a_trainer_that_waits_and_removed_when_it_does_not_help(local, space, model):
    """The trainer waits for a slow reward, which more replicas cannot speed up."""
    slow = code_map(
        "import asyncio\nasync def slow(completions):\n    await asyncio.sleep(4)\n    return [0] * len(completions)\n"
    )
    settings = {"grpo": {"maxStaleness": 1}, "validation": {"everySteps": 10**6}, "maxSteps": 10**6}
    generation = {"engine": "vllm", "autoscale": {"maxReplicas": 2}}
    rewards = [{"exactMatch": {}}, python_reward("slow")]
    space.apply(slow, policy_job(model, generation=generation, rewards=rewards, **settings))
    space.until(lambda job: job["status"]["generationReplicas"] == 2, seconds=400)
    step = space.until(lambda job: job["status"]["generationReplicas"] == 1, seconds=400)["status"]["step"]
    space.edit(maxSteps=step + 4)
    job = space.until_reason("MaxStepsReached")
    rollouts = [line["rollout"] for line in space.lines(job)[1:]]
    assert (job["status"]["attempts"], {(each["groups"], each["error_rate"]) for each in rollouts}) == (1, {(8, 0)})
    assert max(len(each["tokens_by_worker"]) for each in rollouts) == 2

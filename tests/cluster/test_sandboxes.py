"""Tests sandbox pods with the real operator and control plane. The local node runs each one under bubblewrap."""

import time

import pytest

from tests.cluster import harbor
from tests.cluster.dashboards import OF_SANDBOXES, check_dashboards
from tests.helpers import code_map
from tools.cluster.process import wait_until
from tools.tiny import policy_job

pytestmark = pytest.mark.usefixtures("local")

GAME = """
class Game:
    def reset(self, sandbox):
        assert sandbox.run("test -e reply").exit_code == 1, "another episode has left something"
        return "say red"

    def step(self, reply, sandbox):
        sandbox.write("reply", reply)
        return "", float(sandbox.run("grep -c one reply").exit_code == 0), True
"""


def sandboxed_job(model, **changes):
    environment = {"gym": "mine:Game", "configMap": "code", "replicas": 1}
    held_out = [{"name": "held-out", "seeds": {"first": 99, "count": 2}}]
    settings = {"data": {"train": {"seeds": {"count": 99}, "configMap": None}, "validation": held_out}, "rewards": None}
    settings |= {"grpo": {"promptsPerStep": 1, "generationsPerPrompt": 4}, "sandbox": {"concurrency": 4}}
    return policy_job(model, **settings | {"environment": environment} | changes)


def sandbox_pods(space):
    return space.get("pods", "-lrljob.dev/role=sandbox")["items"]


def test_episodes_in_environment_pods_get_fresh_pods_through_losses_and_none_outlives_the_job(local, space, model):
    start = time.time()
    space.apply(code_map(GAME), sandboxed_job(model, maxSteps=100000))
    step = space.until_step(2)["status"]["step"]
    pod = wait_until(lambda: sandbox_pods(space), "a sandbox pod")[0]
    assert pod["metadata"]["ownerReferences"][0]["kind"] == "RLJob"
    assert [list(volume) for volume in pod["spec"]["volumes"]] == [["emptyDir", "name"]]
    assert pod["spec"]["automountServiceAccountToken"] is False
    space.kubectl("delete", "pods", "-lrljob.dev/role=sandbox", "--wait=false")
    with local.without_operator():
        pass
    step = space.until_step(space.get("rlj", "tiny")["status"]["step"] + 3)["status"]["step"]
    check_dashboards(local, space, start, lambda title: "tiny" if title in OF_SANDBOXES else None)
    space.edit(maxSteps=step)
    job = space.until_reason("MaxStepsReached")
    assert job["status"]["attempts"] == 1
    assert {line["rollout"]["error_rate"] for line in space.lines(job)[1:]} == {0}
    assert space.until_pods(0) == {}


def test_a_pod_that_the_api_server_refuses_for_good_fails_the_job_with_the_cause(space, model):
    template = {"spec": {"containers": [{"name": "sandbox", "securityContext": {"allowPrivilegeEscalation": True}}]}}
    space.apply(code_map(GAME), sandboxed_job(model, sandbox={"template": template}))
    job = space.until(lambda job: job["status"]["phase"] == "Failed")
    assert any("violates PodSecurity" in each["message"] for each in job["status"]["conditions"])


@pytest.mark.long
def test_a_harbor_task_from_a_bucket_is_solved_in_a_pod_of_its_own_image(local, space, bucket, tmp_path, monkeypatch):
    monkeypatch.setitem(local.images, "debian:12-slim", tmp_path)
    harbor.apply_job(space, bucket, bucket.variables, harbor.make_solver(tmp_path / "solver"))
    lines = space.lines(space.until_reason("MaxStepsReached"))
    assert [line["validation"]["same"]["accuracy"] for line in lines] == [1, 1]
    assert space.until_pods(0) == {}

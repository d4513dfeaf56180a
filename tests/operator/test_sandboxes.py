"""Tests the operator's decisions about sandbox pods."""

import pytest

from rljob_api import Status
from rljob_api.manifest import parse_job
from rljob_api.sandbox import Demand, OfferedPod, WantedPod
from rljob_operator.decide import children, sandboxes, workload
from rljob_operator.decide.observed import ROLE, Observed, SandboxPod, Settings
from rljob_operator.observe import read_sandbox
from tools.tiny import policy_job

SETTINGS = Settings(image="trainer:1", reader_image="operator:1")


def job_of(**changes):
    job = parse_job(policy_job("some/model", **{"sandbox": {"concurrency": 3}} | changes))
    return job.replace(metadata=job.metadata.replace(uid="abcdefgh"), status=Status(attempts=2))


def seen(*numbers, attempt=2, wanted=None):
    pods = [SandboxPod(f"pod-{each}", f"uid-{each}", attempt, False, OfferedPod(number=each)) for each in numbers]
    demand = None if wanted is None else Demand(pods=[WantedPod(number=each) for each in wanted])
    return Observed(now=0, sandboxes=pods, demand=demand)


def test_the_pods_follow_the_demand_and_never_exceed_the_concurrency():
    job = job_of()
    assert [each.number for each in sandboxes.missing(job, seen(1, wanted=range(1, 99)))] == [2, 3]
    assert [each.number for each in sandboxes.missing(job, seen(1, 2, wanted=[2, 3, 4]))] == [3]
    assert [each.name for each in sandboxes.unwanted(job, seen(1, 2, wanted=[2]), in_attempt=True)] == ["pod-1"]


def test_a_restarted_operator_keeps_the_attempts_pods_and_no_others():
    job = job_of()
    assert sandboxes.unwanted(job, seen(1), in_attempt=True) == []
    assert sandboxes.unwanted(job, seen(1, attempt=1, wanted=[1]), in_attempt=True)
    assert sandboxes.unwanted(job, seen(1, wanted=[1]), in_attempt=False)


def test_only_a_harbor_job_may_choose_an_image_and_its_tasks_image_beats_the_templates():
    asked = Observed(now=0, demand=Demand(pods=[WantedPod(number=1, task_image="task:1")]))
    assert not sandboxes.missing(job_of(), asked)
    template = {"spec": {"runtimeClassName": "gvisor", "containers": [{"name": "sandbox", "image": "own:1"}]}}
    job = job_of(environment={"harbor": "/tasks"}, sandbox={"template": template})
    assert sandboxes.missing(job, asked)
    spec = sandboxes.template(job, SETTINGS, "task:1")["spec"]
    assert (spec["runtimeClassName"], spec["containers"][0]["image"]) == ("gvisor", "task:1")
    assert spec["initContainers"][0]["image"] == "operator:1"
    assert "initContainers" not in sandboxes.template(job_of(), SETTINGS)["spec"]


@pytest.mark.parametrize("network", ["none", "open"])
def test_no_policy_trusts_a_sandbox_and_only_an_open_one_may_call_out(network):
    objects = children.shared_objects(job_of(sandbox={"network": network}), SETTINGS)
    own, shared = (each["spec"] for each in objects if each["kind"] == "NetworkPolicy")
    assert ("Egress" in own["policyTypes"], "egress" in own) == (True, network == "open")
    (callers,) = shared["ingress"][0]["from"]
    assert callers["podSelector"]["matchExpressions"] == [{"key": ROLE, "operator": "NotIn", "values": ["sandbox"]}]


def test_a_workload_reserves_quota_for_every_sandbox():
    gang = workload.attempt_gang(job_of(), Observed(now=0), SETTINGS)
    assert {role.name: count for role, count in gang.counts.items()} == {"trainer": 1, "sandbox": 3}


@pytest.mark.parametrize(
    ("status", "is_exhausted"),
    [
        (
            {
                "containerStatuses": [
                    {"name": "sandbox", "state": {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}}
                ]
            },
            True,
        ),
        (
            {
                "reason": "Evicted",
                "message": "Pod ephemeral local storage usage exceeds the total limit of containers 8Gi.",
            },
            True,
        ),
        ({"reason": "Evicted", "message": "The node was low on resource: ephemeral-storage."}, False),
        ({"reason": "Terminated", "message": "Pod was terminated in response to imminent node shutdown."}, False),
    ],
)
def test_only_a_pods_own_use_of_memory_or_disk_is_the_replys_failure(status, is_exhausted):
    body = {"metadata": {"name": "pod", "uid": "uid", "labels": {}}, "status": status | {"phase": "Failed"}}
    state = read_sandbox(body).state
    assert (state.has_ended, state.is_exhausted) == (True, is_exhausted)

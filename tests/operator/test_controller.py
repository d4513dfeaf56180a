from concurrent.futures import wait

import pytest

from rljob_api import Report
from rljob_operator import probes
from rljob_operator.api import ApiError
from rljob_operator.cache import Cache
from rljob_operator.controller import Controller, Memory
from rljob_operator.decide.observed import ATTEMPT, JOB, ROLE, UID, Reason, Settings
from rljob_operator.main import watches
from rljob_operator.workqueue import WorkQueue
from tools.cluster.process import wait_until
from tools.tiny import policy_job

ADDRESS = ("RLJob", "default", "tiny")


def body(version, name="tiny", **changes):
    document = policy_job("a/b", name, **changes)
    document["metadata"] |= {"namespace": "default", "uid": name, "resourceVersion": str(version)}
    return document


def test_the_cache_never_goes_back_in_time_and_forgets_what_a_list_lacks():
    cache = Cache(lambda *_: None)
    cache.put("RLJob", body(5, maxSteps=5))
    cache.put("RLJob", body(4, maxSteps=4))
    cache.prune("RLJob", "", set(), version=4)
    assert cache.get(ADDRESS).spec.max_steps == 5
    cache.prune("RLJob", "", set(), version=6)
    assert cache.get(ADDRESS) is None
    cache.remove(ADDRESS, "tiny")
    cache.put("RLJob", body(5))
    assert cache.get(ADDRESS) is None


def test_urgent_jobs_go_first_and_no_job_is_with_two_workers():
    queue = WorkQueue()
    for key, urgent in (("a", False), ("b", False), ("b", True)):
        queue.add(key, urgent=urgent)
    with queue.take() as first:
        queue.add("b", urgent=True)
        with queue.take() as second:
            assert (first, second) == ("b", "a")


class FlakyApi:
    """Lists two suspended jobs and an unreadable one, and refuses each first status of `tiny`."""

    def __init__(self, status):
        self.refusals, self.statuses = [status] * 2, {}
        self.jobs = {
            "broken": body(1, "broken", maxSteps=-1),
            "tiny": body(2, suspend=True),
            "other": body(3, "other", suspend=True),
        }

    def pages(self, kind, namespace, **query):
        yield {"metadata": {"resourceVersion": "3"}, "items": list(self.jobs.values()) if kind == "RLJob" else []}

    def call(self, method, kind, namespace, name="", body=None, *_):
        name = name.removesuffix("/status")
        if name == "tiny" and self.refusals:
            raise ApiError(self.refusals.pop(), "not now")
        if kind != "RLJob":
            return {}
        self.statuses[name] = body[1]["value"]
        return self.jobs[name] | {
            "status": body[1]["value"],
            "metadata": self.jobs[name]["metadata"] | {"resourceVersion": "9"},
        }


@pytest.mark.parametrize("status", [409, 429, 503])
def test_a_refused_write_is_tried_again_and_a_broken_job_holds_up_no_other(status):
    api = FlakyApi(status)
    Controller(api, Settings(image="a")).start()
    wait_until(lambda: len(api.statuses) == 3, "three statuses", 60)
    assert {name: each["phase"] for name, each in api.statuses.items()} == {
        "broken": "Failed",
        "tiny": "Suspended",
        "other": "Suspended",
    }


@pytest.mark.parametrize("error", [ApiError(429, "not now"), TimeoutError()])
def test_a_failed_list_of_events_loses_no_warning_and_no_jobs_progress(monkeypatch, error):
    """Each job's leader runs and its second trainer pod is missing."""
    lists, quota = [], Reason("OverQuota", "exceeded quota")

    def read_warnings(api, namespace):
        lists.append(namespace)
        if len(lists) > 1:
            raise error
        return {"first-job": quota}

    monkeypatch.setattr(probes, "read_warnings", read_warnings)
    monkeypatch.setattr(probes, "read_progress", lambda ip: Report(step=len(lists)))
    controller = Controller(None, Settings(image="a"))
    memories = controller._memories
    for name in ("first", "second"):
        metadata = body(1, name)["metadata"] | {
            "uid": f"{name}-job",
            "labels": {JOB: name, UID: name, ROLE: "trainer", ATTEMPT: "1"},
            "ownerReferences": [{"uid": name, "controller": True}],
        }
        status = {"podIP": "127.0.0.1", "containerStatuses": [{"name": "trainer", "ready": True}]}
        controller.cache.put("RLJob", body(1, name, trainer={"replicas": 2}) | {"status": {"attempts": 1}})
        controller.cache.put("Job", {"metadata": metadata})
        controller.cache.put("Pod", {"metadata": metadata, "spec": {"containers": []}, "status": status})
        memories["default", name] = Memory(name)
    for poll in (1, 2):
        controller._poll()
        wait([memory.polling for memory in memories.values()])
        assert [each.polled for each in memories.values()] == [(1, Report(step=poll), w) for w in (quota, None)]
    assert lists == ["default"] * 2


def test_watches_time_out_on_both_sides():
    watching = watches(None, Settings(image="a"))[1].watching
    assert 0 < watching.server_timeout < watching.client_timeout

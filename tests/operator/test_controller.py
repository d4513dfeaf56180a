import asyncio
import math
import threading
from concurrent.futures import wait

import pytest
from aiohttp.test_utils import TestClient, TestServer

from rljob_api import Report, RLJob
from rljob_operator import kinds, probes, repeater
from rljob_operator.api import ApiError
from rljob_operator.cache import Address, Cache, Parent, Reading
from rljob_operator.controller import Controller
from rljob_operator.decide.observed import ATTEMPT, JOB, ROLE, UID, Reason, Settings
from rljob_operator.jobs import JobReconciler, Memory, Polled
from rljob_operator.main import routes
from rljob_operator.manager import Manager
from rljob_operator.metrics import Meters
from rljob_operator.workqueue import WorkQueue
from tools.cluster.process import wait_until
from tools.tiny import policy_job

ADDRESS = Address("RLJob", "default", "tiny")


def body(version, name="tiny", **changes):
    document = policy_job("a/b", name, **changes)
    document["metadata"] |= {"namespace": "default", "uid": name, "resourceVersion": str(version)}
    return document


def test_the_cache_never_goes_back_in_time_and_forgets_what_a_list_lacks():
    cache = Cache(kinds.read)
    cache.put("RLJob", body(5, maxSteps=5))
    cache.put("RLJob", body(4, maxSteps=4))
    cache.prune("RLJob", "", set(), version=4)
    assert cache.get(ADDRESS, RLJob).spec.max_steps == 5
    cache.prune("RLJob", "", set(), version=6)
    assert cache.get(ADDRESS, RLJob) is None
    cache.remove(ADDRESS, "tiny")
    cache.put("RLJob", body(5))
    assert cache.get(ADDRESS, RLJob) is None


def test_urgent_jobs_go_first_and_no_job_is_with_two_workers():
    queue = WorkQueue()
    for key, urgent in (("a", False), ("b", False), ("b", True)):
        queue.add(key, urgent=urgent)
    with queue.take(1) as first:
        queue.add("b", urgent=True)
        with queue.take(1) as second:
            assert [first, second] == ["b", "a"]
        with queue.take(0) as third:
            assert third is None


def test_a_controller_serves_any_kind_and_is_woken_by_children_and_by_what_it_follows():
    def read(kind, body):
        parent = Parent(Address("Flock", "default", "geese"), "geese") if kind == "Bird" else None
        return Reading(body["metadata"]["name"], parent)

    class Counter:
        kind = "Flock"

        def reconcile(self, address):
            cache.follow(address, [pond])
            seen.append([*cache.members(Parent(address, "geese"), str), cache.get(pond, str)])
            return math.inf

        def is_urgent(self, cause):
            return False

    seen = []
    pond = Address("Pond", "default", "pond")
    cache = Cache(read)
    threads = Controller(Counter(), cache, Meters(cache)).repeaters
    cache.ready.set()
    for thread in threads:
        thread.start()
    try:
        for looks, (kind, name) in enumerate([("Flock", "geese"), ("Bird", "gander"), ("Pond", "pond")], start=1):
            cache.put(kind, body(looks, name))
            wait_until(lambda looks=looks: len(seen) == looks, "a look", 10)
    finally:
        for thread in threads:
            thread.stop()
    assert seen == [[None], ["gander", None], ["gander", "pond"]]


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
    before = set(threading.enumerate())
    with Manager(api, Settings(image="a")):
        wait_until(lambda: len(api.statuses) == 3, "three statuses", 60)
    assert set(threading.enumerate()) <= before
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
    cache = Cache(kinds.read)
    reconciler = JobReconciler(None, cache, Settings(image="a"))
    memories = reconciler._memories
    for name in ("first", "second"):
        metadata = body(1, name)["metadata"] | {
            "uid": f"{name}-job",
            "labels": {JOB: name, UID: name, ROLE: "trainer", ATTEMPT: "1"},
            "ownerReferences": [{"uid": name, "controller": True}],
        }
        status = {"podIP": "127.0.0.1", "containerStatuses": [{"name": "trainer", "ready": True}]}
        cache.put("RLJob", body(1, name, trainer={"replicas": 2}) | {"status": {"attempts": 1}})
        cache.put("Job", {"metadata": metadata | {"name": f"{name}-trainer-1"}})
        cache.put("Pod", {"metadata": metadata, "spec": {"containers": []}, "status": status})
        memories[Address("RLJob", "default", name)] = Memory(name)
    for poll in (1, 2):
        reconciler.poll()
        wait([memory.polling for memory in memories.values()])
        assert [each.polled for each in memories.values()] == [Polled(1, Report(step=poll), w) for w in (quota, None)]
    reconciler.close()
    assert lists == ["default"] * 2


def test_healthz_fails_while_a_worker_hangs_and_names_it(monkeypatch):
    api = FlakyApi(503)
    released = threading.Event()
    call = api.call

    def hanging(method, kind, namespace, name="", *rest, **options):
        if name == "other/status":
            released.wait()
        return call(method, kind, namespace, name, *rest, **options)

    async def healthz():
        async with TestClient(TestServer(routes(manager), host="127.0.0.1")) as client:
            reply = await client.get("/healthz")
            return f"{reply.status} {await reply.text()}"

    monkeypatch.setattr(api, "call", hanging)
    monkeypatch.setattr(repeater, "STUCK_SECONDS", 1)
    with Manager(api, Settings(image="a")) as manager:
        try:
            wait_until(lambda: asyncio.run(healthz()).startswith("503 Stuck: RLJob worker"), "a failed check", 30)
        finally:
            released.set()
        wait_until(lambda: asyncio.run(healthz()) == "200 ", "a passed check", 30)

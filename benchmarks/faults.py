"""Kills trainers, generation pods, the operator and the API server at random, then checks that nothing was lost.

With --bucket the runs are kept in MinIO, behind a proxy that spoils some requests all the time, and that has outages.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

from rljob_api.base import Json
from rljob_api.buckets import address_of, working_copy
from rljob_trainer.storage.bucket import PATIENCE_SECONDS
from tools import tiny
from tools.cluster.cluster import SYSTEM, LocalCluster
from tools.cluster.pod import LocalPod
from tools.cluster.process import wait_until
from tools.faulty_proxy import PASSING, FaultyProxy, at_random
from tools.minio import minio

FRESH_STEPS = 10  # Each job must train this many more steps after the last fault.
# Each target gets this many of every twenty faults. vLLM takes a minute to start, so it is hit seldom enough to do some
# work in between.
SHARES = {"trainer": 9, "operator": 5, "API server": 5, "generation": 1}
BUCKET_SHARE = 5  # Outages of the bucket come on top of those twenty faults.
SPOILED_REQUESTS = 0.01  # The proxy spoils this share of the requests between outages.
# The first outage and every LONG_OUTAGE_EVERY after it last so long that they end the jobs' attempts.
LONG_OUTAGE_EVERY = 25
STEPPING = "a step"
SAVING = "a checkpoint"
STARTING = "a start"


@dataclass
class Outcome:
    faults: Counter[str] = field(default_factory=Counter)
    # Faults are counted by what the victim's job was doing. A victim that has no job is counted under a random job.
    during: Counter[str] = field(default_factory=Counter)
    jobs: dict[str, dict[str, int]] = field(default_factory=dict)
    spoiled_requests: dict[str, int] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class FaultyBucket:
    uri: str
    proxy: FaultyProxy
    variables: dict[str, str]  # With these environment variables, a client reaches the bucket through the proxy.


class Striker:
    """Injects faults. Each fault waits for a randomly drawn kind of moment, such as a step or a checkpoint."""

    def __init__(
        self,
        cluster: LocalCluster,
        namespace: str,
        folders: dict[str, Path],
        draw: random.Random,
        bucket: FaultyBucket | None,
    ) -> None:
        self._cluster = cluster
        self._namespace = namespace
        self._folders = folders
        self._draw = draw
        self._bucket = bucket
        self._outages = 0

    def strike(self, target: str) -> str:
        """Injects one fault, and returns what the job was doing.

        Three faults in four wait for a step or a checkpoint.
        """
        wanted = self._draw.choice([STEPPING, STEPPING, SAVING, None])
        role = "generation" if target == "generation" else "trainer"
        pod, doing = self._wait_for(role, wanted)
        if target == "API server":
            self._cluster.plane.kill("kube-apiserver")
            time.sleep(self._draw.uniform(0, 2))
            self._cluster.plane.start("kube-apiserver")
        elif target == "operator":
            wait_until(lambda: self._cluster.node.find(SYSTEM, ""), "the operator")[0].kill()
        elif target == "bucket":
            self._take_bucket_down()
        else:
            self._end(pod)
        return doing

    def _take_bucket_down(self) -> None:
        assert self._bucket
        proxy = self._bucket.proxy
        is_long = self._outages % LONG_OUTAGE_EVERY == 0
        fault = "drop" if is_long else self._draw.choice([*PASSING, "deny"])
        self._outages += 1
        usual, proxy.choose = proxy.choose, lambda method, path: fault
        time.sleep(PATIENCE_SECONDS + 20 if is_long else self._draw.uniform(0, 5))
        proxy.choose = usual

    def _end(self, pod: LocalPod) -> None:
        name = pod.body["metadata"]["name"]
        path = f"/api/v1/namespaces/{self._namespace}/pods/{name}"
        way = self._draw.random()
        if way < 0.15:
            self._cluster.plane.request("DELETE", path)
        elif way < 0.3:
            eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
            self._cluster.plane.request("POST", f"{path}/eviction", eviction)
        else:
            pod.kill()

    def _wait_for(self, role: str, wanted: str | None) -> tuple[LocalPod, str]:
        deadline = time.monotonic() + 900
        while time.monotonic() < deadline:
            pods = [pod for pod in self._live_pods(role) if wanted in (None, self._doing(pod))]
            if pods:
                pod = self._draw.choice(pods)
                return pod, self._doing(pod)
            time.sleep(0.01)
        raise TimeoutError(f"No job with a {role} pod got to {wanted}.")

    def _live_pods(self, role: str, job: str = "") -> list[LocalPod]:
        pods = sorted(self._cluster.node.find(self._namespace, job), key=lambda pod: pod.body["metadata"]["name"])
        staying = (pod for pod in pods if "deletionTimestamp" not in pod.body["metadata"])
        return [pod for pod in staying if pod.containers[0].status["name"] == role]

    def _doing(self, pod: LocalPod) -> str:
        """Returns what the pod's job is doing.

        The job counts as starting unless its trainer is ready and has logged a step within the last two seconds.
        """
        job = pod.body["metadata"]["labels"]["rljob"]
        ready = [each for each in self._live_pods("trainer", f"{job}-") if each.containers[0].status["ready"]]
        if not ready:
            return STARTING
        folder = self._folders[job]
        if address := address_of(folder):
            folder = working_copy(ready[0].folder / "volumes/rljob-storage", address)
        if not (folder / "metrics.jsonl").exists() or time.time() - (folder / "metrics.jsonl").stat().st_mtime > 2:
            return STARTING
        return SAVING if any(folder.glob("checkpoints/.step-*.partial")) else STEPPING


def run_faults(
    cluster: LocalCluster,
    namespace: str,
    model: Path,
    *,
    engines: list[str],
    faults: int,
    seed: int,
    pause: float,
    bucket: FaultyBucket | None = None,
) -> Outcome:
    """Runs one job for each of `engines`, injects faults, and checks that the jobs lost nothing.

    `pause` is the mean number of seconds between faults, before a fault waits for its moment.
    """
    draw = random.Random(seed)
    outcome = Outcome()
    code = {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": "pace"},
        "data": {"slow.py": tiny.pacing(0.1)},
    }
    rewards = [{"exactMatch": {}}, {"python": {"function": "slow:pace", "configMap": "pace", "concurrency": 1}}]
    settings = {"rewards": rewards, "maxSteps": 10**6, "backoffLimit": 1000, "checkpoint": {"everySteps": 3}}
    names = [f"{engine}{index}" for index, engine in enumerate(engines)]
    jobs = [
        tiny.policy_job(model, name, generation={"engine": engine}, grpo={"maxStaleness": 1}, **settings)
        for name, engine in zip(names, engines, strict=True)
    ]
    if bucket:
        bucket.proxy.choose = at_random(SPOILED_REQUESTS, seed)
        jobs = [tiny.bucket_secret(bucket.variables), *(tiny.in_bucket(job, bucket.uri) for job in jobs)]
    cluster.apply(namespace, tiny.data_map(), code, *jobs)

    def status(name: str) -> Json:
        return cluster.get(namespace, "rlj", name)["status"]  # type: ignore[no-any-return]

    wait_until(lambda: all(status(name)["step"] > 3 for name in names), "the jobs to train", 900)
    folders = {name: cluster.run_folder(cluster.get(namespace, "rlj", name)) for name in names}
    striker = Striker(cluster, namespace, folders, draw, bucket)
    shares = Counter({target: share for target, share in SHARES.items() if target != "generation" or "vllm" in engines})
    shares += Counter(bucket=BUCKET_SHARE if bucket else 0)
    # Every target comes once at the start, so a short run hits them all.
    targets = draw.sample(list(shares), len(shares))
    while len(targets) < faults:
        targets += draw.sample(list(shares.elements()), shares.total())
    for target in targets[:faults]:
        time.sleep(draw.expovariate(1 / pause))
        outcome.during[striker.strike(target)] += 1
        outcome.faults[target] += 1
        print(f"{outcome.faults.total()} of {faults} faults", end="\r", file=sys.stderr)
    for name in names:
        patch = json.dumps({"spec": {"maxSteps": status(name)["step"] + FRESH_STEPS}})
        cluster.kubectl("patch", "-n", namespace, "rlj", name, "--type=merge", "-p", patch)
    for name in names:
        wait_until(lambda name=name: status(name)["phase"] in ("Complete", "Failed"), f"{name} to end", 1800)  # type: ignore[misc]
        job = cluster.get(namespace, "rlj", name)
        outcome.jobs[name] = {key: job["status"].get(key) for key in ("step", "attempts", "failures")}
        folder = cluster.run_folder(job)
        steps = [line["step"] for line in _lines(folder / "metrics.jsonl")]
        outcome.problems += [f"{name} {loss}" for loss in _losses(_lines(folder / "events.jsonl"))]
        if job["status"]["phase"] != "Complete":
            outcome.problems.append(f"{name} failed: {job['status']['conditions']}")
        if steps != list(range(job["status"]["step"] + 1)):
            outcome.problems.append(f"{name} has a gap or a repeat in metrics.jsonl")
    wait_until(lambda: not cluster.get(namespace, "pods")["items"], "every pod to go", 300)
    outcome.spoiled_requests = {str(fault): count for fault, count in bucket.proxy.faults.items()} if bucket else {}
    return outcome


def _lines(path: Path) -> list[Json]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def _losses(events: list[Json]) -> Iterator[str]:
    """Yields each sign, in a run's events, that a committed checkpoint was lost."""
    starts = [event["step"] for event in events if event["event"] in ("start", "resume")]
    if starts != sorted(starts):
        yield f"has resumed from an older step than before: {starts}"
    yield from (event["message"] for event in events if "is damaged" in event.get("message", ""))


def _start_bucket(folder: Path, exits: ExitStack) -> FaultyBucket:
    folder.mkdir()
    _, variables = exits.enter_context(minio(folder, "bucket"))
    os.environ.update(variables)  # This process reads the results without the proxy.
    proxy = exits.enter_context(closing(FaultyProxy(variables["AWS_ENDPOINT_URL"], stall_seconds=20)))
    return FaultyBucket("s3://bucket/runs", proxy, variables | {"AWS_ENDPOINT_URL": proxy.url})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pause", type=float, default=1)
    parser.add_argument("--bucket", action="store_true")
    options = vars(parser.parse_args())
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder, ExitStack() as exits:
        options["bucket"] = _start_bucket(Path(folder, "minio"), exits) if options["bucket"] else None
        cluster = exits.enter_context(closing(LocalCluster(Path(folder))))
        cluster.start("operator.resyncSeconds=20", "maxBackoffSeconds=1")
        model = tiny.make_model(Path(folder, "model"))
        outcome = run_faults(cluster, "default", model, engines=["transformers", "transformers", "vllm"], **options)
    print(json.dumps(vars(outcome), indent=1))
    return int(bool(outcome.problems))


if __name__ == "__main__":
    sys.exit(main())

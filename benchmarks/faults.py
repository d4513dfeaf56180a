"""Kills trainers, generation pods, the operator and the API server at random, then checks that nothing was lost."""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from rljob_api.base import Json
from tools import tiny
from tools.cluster.cluster import SYSTEM, LocalCluster
from tools.cluster.pod import LocalPod
from tools.cluster.process import wait_until

FRESH_STEPS = 20  # that each job must add after the last fault
_PACE = "import time\ndef pace(completions):\n    time.sleep(0.05)\n    return [0] * len(completions)\n"


@dataclass
class Outcome:
    faults: Counter[str] = field(default_factory=Counter)
    jobs: dict[str, dict[str, int]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


def _strike(cluster: LocalCluster, namespace: str, target: str, draw: random.Random) -> None:
    if target == "API server":
        cluster.plane.kill("kube-apiserver")
        time.sleep(draw.uniform(0, 3))
        cluster.plane.start("kube-apiserver")
        return

    def victims() -> list[LocalPod]:
        pods = cluster.node.find(SYSTEM if target == "operator" else namespace, "")
        return sorted(
            (p for p in pods if f"-{target}-" in p.body["metadata"]["name"]), key=lambda p: p.body["metadata"]["name"]
        )

    pod = draw.choice(wait_until(victims, f"a running {target}", 900))
    if target != "operator" and draw.random() < 0.3:
        cluster.plane.request("DELETE", f"/api/v1/namespaces/{namespace}/pods/{pod.body['metadata']['name']}")
    else:
        pod.kill()


def run_faults(
    cluster: LocalCluster, namespace: str, model: Path, *, engines: list[str], faults: int, seed: int, pause: float
) -> Outcome:
    """One job an engine. `pause` is the mean of the seconds between faults."""
    draw = random.Random(seed)
    outcome = Outcome()
    code = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "pace"}, "data": {"slow.py": _PACE}}
    rewards = [{"exactMatch": {}}, {"python": {"function": "slow:pace", "configMap": "pace"}}]
    settings = {"rewards": rewards, "maxSteps": 10**6, "backoffLimit": 1000, "checkpoint": {"everySteps": 3}}
    jobs = [
        tiny.policy_job(model, engine, generation={"engine": engine}, grpo={"maxStaleness": 1}, **settings)
        for engine in engines
    ]
    cluster.apply(namespace, tiny.data_map(), code, *jobs)

    def status(name: str) -> Json:
        return cluster.get(namespace, "rlj", name)["status"]  # type: ignore[no-any-return]

    wait_until(lambda: all(status(name)["step"] > 3 for name in engines), "the jobs to train", 900)
    targets = ["trainer", "operator", "API server", *(["generation"] if "vllm" in engines else [])]
    while outcome.faults.total() < faults:
        for target in draw.sample(targets, len(targets))[: faults - outcome.faults.total()]:
            time.sleep(draw.expovariate(1 / pause))
            _strike(cluster, namespace, target, draw)
            outcome.faults[target] += 1
    for name in engines:
        patch = json.dumps({"spec": {"maxSteps": status(name)["step"] + FRESH_STEPS}})
        cluster.kubectl("patch", "-n", namespace, "rlj", name, "--type=merge", "-p", patch)
    for name in engines:
        wait_until(lambda name=name: status(name)["phase"] in ("Complete", "Failed"), f"{name} to end", 1800)  # type: ignore[misc]
        job = cluster.get(namespace, "rlj", name)
        outcome.jobs[name] = {key: job["status"].get(key) for key in ("step", "attempts", "failures")}
        steps = [
            json.loads(line)["step"] for line in (cluster.run_folder(job) / "metrics.jsonl").read_text().splitlines()
        ]
        if job["status"]["phase"] != "Complete":
            outcome.problems.append(f"{name} failed: {job['status']['conditions']}")
        if steps != list(range(job["status"]["step"] + 1)):
            outcome.problems.append(f"{name} has a gap or a repeat in metrics.jsonl")
    wait_until(lambda: not cluster.get(namespace, "pods")["items"], "every pod to go", 300)
    return outcome


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=52)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pause", type=float, default=10)
    options = vars(parser.parse_args())
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder, closing(LocalCluster(Path(folder))) as cluster:
        cluster.start("operator.resyncSeconds=20", "maxBackoffSeconds=5")
        model = tiny.make_model(Path(folder, "model"))
        outcome = run_faults(cluster, "default", model, engines=["transformers", "vllm"], **options)
    print(json.dumps(vars(outcome), indent=1))
    return int(bool(outcome.problems))


if __name__ == "__main__":
    sys.exit(main())

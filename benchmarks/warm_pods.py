"""Measures how long 1,000 episodes wait for their sandbox pods on the local cluster, and counts the pods that are left.

An episode holds its pod for a second, as if it waited for a larger model. A step needs only some of the pods.
"""

import argparse
import json
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import requests
from prometheus_client.parser import text_string_to_metric_families

from rljob_api import pod
from tools.cluster.cluster import LocalCluster
from tools.cluster.process import wait_until
from tools.programs import install
from tools.tiny import make_model, policy_job

GAME = """
class Game:
    def reset(self, sandbox):
        return sandbox.run("sleep 1; echo say red").stdout

    def step(self, reply):
        return "", float("one" in reply), True
"""


def waits_at(address: str) -> dict[str, float]:
    """Returns how many waits have taken at most each number of seconds."""
    text = requests.get(f"http://{address}:{pod.TRAINER_PORT}/metrics", timeout=10).text
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {each.labels["le"]: each.value for each in samples if each.name == "rljob_sandbox_wait_seconds_bucket"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--per-step", type=int, default=8)
    options = parser.parse_args()
    install(["cluster"])
    with tempfile.TemporaryDirectory() as folder, closing(LocalCluster(Path(folder))) as cluster:
        job = policy_job(
            make_model(Path(folder, "model")),
            data={"train": {"seeds": {"count": 9999}, "configMap": None}, "validation": None},
            rewards=None,
            environment={"gym": "game:Game", "configMap": "game"},
            sandbox={},
            grpo={"promptsPerStep": 1, "generationsPerPrompt": options.per_step},
            maxSteps=10**6,
        )
        code = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "game"}, "data": {"game.py": GAME}}
        cluster.start()
        cluster.apply("default", code, job)
        (trainer,) = wait_until(lambda: cluster.node.find("default", "tiny-trainer"), "the trainer")

        def enough() -> dict[str, float] | None:
            waits = waits_at(trainer.ip)
            return waits if waits["+Inf"] >= options.episodes else None

        waits = wait_until(enough, "the episodes", 3600)
        cluster.kubectl("patch", "rlj", "tiny", "--type=merge", "-p", json.dumps({"spec": {"maxSteps": 1}}))
        wait_until(lambda: cluster.get("default", "rlj", "tiny")["status"]["phase"] == "Complete", "the job to end")
        wait_until(lambda: not cluster.get("default", "pods")["items"], "every pod to go", 30)
    shares = {bound: round(count / waits["+Inf"], 4) for bound, count in waits.items()}
    print(json.dumps({"episodes": waits["+Inf"], "share_within_seconds": shares, "pods_left": 0}))
    return int(shares["1.0"] < 0.99)


if __name__ == "__main__":
    sys.exit(main())

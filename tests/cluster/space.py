import json

from tests.helpers import read_lines
from tools.cluster.process import wait_until
from tools.tiny import data_map, policy_job

SETTINGS = ("stallTimeoutSeconds=20", "operator.resyncSeconds=20")


def running(role, *command, **container):
    return {"spec": {"containers": [{"name": role, "command": list(command), **container}]}}


def idle_job(name="tiny", trainer=None, generation=None, **changes):
    """Its pods only sleep, which is all that a test of the operator needs."""
    trainer = {"template": running("trainer", "sleep", "999")} | (trainer or {})
    generation = {"engine": "vllm", "template": running("generation", "sleep", "999")} | (generation or {})
    return policy_job("some/model", name, trainer=trainer, generation=generation, **changes)


def condition(job, kind):
    return next((each for each in job.get("status", {}).get("conditions", []) if each["type"] == kind), {})


class Space:
    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name
        cluster.add_namespace(name)
        self.apply(data_map())

    def apply(self, *documents, flags=()):
        return self.cluster.apply(self.name, *documents, flags=flags)

    def kubectl(self, *arguments):
        return self.cluster.kubectl("-n", self.name, *arguments)

    def get(self, *what):
        return self.cluster.get(self.name, *what)

    def edit(self, name="tiny", **spec):
        self.kubectl("patch", "rlj", name, "--type=merge", "-p", json.dumps({"spec": spec}))

    def pods(self, name="tiny"):
        return {pod["metadata"]["name"]: pod for pod in self.get("pods", f"-lrljob={name}")["items"]}

    def until(self, holds, name="tiny", seconds=180):
        def check():
            job = self.get("rlj", name)
            if "status" in job and holds(job):
                return job
            assert job.get("status", {}).get("phase") not in ("Complete", "Failed"), job["status"]
            return None

        return wait_until(check, f"{name} to get there", seconds)

    def until_reason(self, reason, name="tiny", seconds=180):
        return self.until(lambda job: condition(job, "Running")["reason"] == reason, name, seconds)

    def until_step(self, step, name="tiny", seconds=180):
        return self.until(
            lambda job: job["status"]["phase"] == "Running" and job["status"]["step"] >= step, name, seconds
        )

    def until_pods(self, count, name="tiny"):
        wait_until(lambda: len(self.pods(name)) == count, f"{count} pods")
        return self.pods(name)

    def events(self, name="tiny"):
        return [each["reason"] for each in self.get("events", f"--field-selector=involvedObject.name={name}")["items"]]

    def lines(self, job):
        lines = read_lines(self.cluster.run_folder(job) / "metrics.jsonl")
        assert [line["step"] for line in lines] == list(range(job["status"]["step"] + 1))
        return lines

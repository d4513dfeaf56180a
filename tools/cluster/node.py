"""Stands in for a Node: runs its pods as local processes, and also acts as DNS and as a volume provisioner."""

import json
import os
import random
import re
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

from rljob_api.base import Json
from tools.cluster.control_plane import ControlPlane
from tools.cluster.kubelet_api import KubeletApi
from tools.cluster.pod import Container, LocalPod
from tools.programs import extend_path

NAME = "local"
OWN_IMAGES = ("rljob-operator:", "rljob-trainer:")  # Both of these images run the code of this checkout.
# A pod inherits only these variables from the host. They let the pod reach the Hugging Face Hub, and share the host's
# cores and caches.
INHERITED_VARIABLES = re.compile(
    r"HF_HUB_\w+|HF_ENDPOINT|SSL_CERT_\w+|\w+_CA_BUNDLE|(?i:\w+_proxy)"
    r"|OMP_NUM_THREADS|VLLM_ENABLE_V1_MULTIPROCESSING|VLLM_CACHE_ROOT|TORCHINDUCTOR_CACHE_DIR"
)


def register(plane: ControlPlane, name: str, gpus: int, pods: int = 110, port: int = 0) -> None:
    room = {"cpu": "1000", "memory": "1Ti", "pods": str(pods), "nvidia.com/gpu": str(gpus), "amd.com/gpu": "1"}
    room["ephemeral-storage"] = "1Ti"
    status = {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
    kubelet = {
        "addresses": [{"type": "Hostname", "address": "127.0.0.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": port}},
    }
    plane.call(
        "POST",
        "/api/v1/nodes",
        {
            "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name}},
            "status": status | (kubelet if port else {}),
        },
    )


def provision(plane: ControlPlane, claim: Json) -> None:
    metadata = claim["metadata"]
    spec = claim["spec"]
    volume = {
        "accessModes": spec["accessModes"],
        "capacity": spec["resources"]["requests"],
        "claimRef": {key: metadata[key] for key in ("namespace", "name", "uid")},
        "hostPath": {"path": "/unused"},
    }
    plane.request("POST", "/api/v1/persistentvolumes", {"metadata": {"name": metadata["uid"]}, "spec": volume})


class Node(threading.Thread):
    def __init__(self, plane: ControlPlane, gpus: int, images: Mapping[str, Path]) -> None:
        super().__init__(daemon=True)
        self._plane = plane
        self._stopping = threading.Event()
        self._hosts = plane.folder / "hosts.json"
        self.pods: dict[str, LocalPod] = {}
        network = random.SystemRandom().randrange(16, 250)  # A random network lets two clusters run side by side.
        self._addresses = (f"127.{network}.{number // 250}.{number % 250 + 1}" for number in count())
        hub = (
            os.environ.get("HF_HUB_CACHE")
            or Path(os.environ.get("HF_HOME", "~/.cache/huggingface"), "hub").expanduser()
        )
        extend_path()
        self._inherited = {k: v for k, v in os.environ.items() if INHERITED_VARIABLES.fullmatch(k)} | {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "PYTHONPATH": str(Path(__file__).with_name("site")),
            "LOCAL_CLUSTER_HOSTS": str(self._hosts),
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_CACHE": str(hub),
        }
        self._hosts.write_text("{}")
        self._images = images
        self._api = KubeletApi(plane.kubelet_certificate, self._container)
        register(plane, NAME, gpus, port=self._api.port)

    def run(self) -> None:
        while not self._stopping.wait(0.25):
            with suppress(OSError):  # The API server may be down.
                self._sync()

    def freeze(self) -> None:
        """Stops the node from looking for changes. The pods that it has started keep running."""
        self._stopping.set()
        self.join()

    def stop(self) -> None:
        self.freeze()
        for pod in self.pods.values():
            pod.vanished.set()
        for pod in self.pods.values():
            pod.join()
        self._api.close()

    def find(self, namespace: str, prefix: str) -> list[LocalPod]:
        """Returns the pods that have a running process and whose names start with `prefix`."""
        running = (pod for pod in list(self.pods.values()) if pod.containers[0].process)
        return [
            p
            for p in running
            if p.body["metadata"]["namespace"] == namespace and p.body["metadata"]["name"].startswith(prefix)
        ]

    def _container(self, namespace: str, name: str, container: str) -> Container:
        pods = {
            (pod.body["metadata"]["namespace"], pod.body["metadata"]["name"]): pod for pod in list(self.pods.values())
        }
        return {each.status["name"]: each for each in pods[namespace, name].containers}[container]

    def _variables(self, image: str) -> dict[str, str] | None:
        """Returns the variables that a container of this image inherits, or None if the image cannot be pulled."""
        if programs := self._images.get(image):
            return self._inherited | {"PATH": f"{programs}{os.pathsep}{self._inherited['PATH']}"}
        return self._inherited if image.startswith(OWN_IMAGES) else None

    def _sync(self) -> None:
        plane = self._plane
        listed = plane.call("GET", "/api/v1/pods", fieldSelector=f"spec.nodeName={NAME}")["items"]
        bodies = {body["metadata"]["uid"]: body for body in listed}
        for uid in self.pods.keys() - bodies.keys():
            self.pods[uid].vanished.set()
            self.pods.pop(uid).join()
        for uid, body in bodies.items():
            if uid not in self.pods:
                self.pods[uid] = LocalPod(plane, body, next(self._addresses), self._variables)
                self.pods[uid].start()
            self.pods[uid].body = body
        for claim in plane.call("GET", "/api/v1/persistentvolumeclaims")["items"]:
            if claim["status"]["phase"] == "Pending" and not claim["spec"].get("storageClassName"):
                provision(plane, claim)
        draft = self._hosts.with_suffix(".next")
        draft.write_text(json.dumps(self._records(plane.call("GET", "/api/v1/services")["items"])))
        draft.replace(self._hosts)

    def _records(self, services: list[Json]) -> dict[str, list[str]]:
        records: dict[str, list[str]] = {}
        for service in (found for found in services if found["spec"].get("selector")):
            name = service["metadata"]["name"]
            namespace = service["metadata"]["namespace"]
            spec = service["spec"]
            for pod in self.pods.values():
                metadata = pod.body["metadata"]
                main = pod.containers[0]
                chosen = metadata["namespace"] == namespace and spec["selector"].items() <= metadata["labels"].items()
                if chosen and not main.ended and (main.status["ready"] or spec.get("publishNotReadyAddresses")):
                    records.setdefault(f"{name}.{namespace}.svc", []).append(pod.ip)
                    if pod.body["spec"].get("subdomain") == name:
                        records[f"{pod.body['spec'].get('hostname')}.{name}.{namespace}.svc"] = [pod.ip]
        return records

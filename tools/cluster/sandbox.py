"""Prepares a container's files and variables.

Mounts become symbolic links under a local folder, and the paths in the container's variables are rewritten to point
there.
"""

import base64
import math
import re
from pathlib import Path
from typing import Any

import psutil
from kubernetes.utils import parse_quantity

from rljob_api.base import Json
from tools.cluster.control_plane import ControlPlane


class Missing(Exception):
    pass


class Sandbox:
    def __init__(self, plane: ControlPlane, pod: Json, ip: str) -> None:
        self._plane = plane
        self._pod = pod
        self._ip = ip
        metadata = pod["metadata"]
        self._api = f"/api/v1/namespaces/{metadata['namespace']}"
        self.folder = plane.folder / "pods" / f"{metadata['namespace']}.{metadata['name']}.{metadata['uid'][:8]}"
        self.folder.mkdir(parents=True, exist_ok=True)
        containers = len(pod["spec"]["containers"]) + len(pod["spec"].get("initContainers", []))
        self.message_bytes = 12 * 1024 // containers  # A kubelet keeps only the start of each termination message.

    def mount(self) -> None:
        """Writes the pod's volumes to disk. A later call brings the files of ConfigMaps and Secrets up to date."""
        for volume in self._pod["spec"].get("volumes", []):
            path = self._volume(volume["name"])
            path.mkdir(parents=True, exist_ok=True)
            if "configMap" in volume:
                files = self._fetch("configmap", volume["configMap"]["name"])
                if items := volume["configMap"].get("items"):
                    files = {item["path"]: files[item["key"]] for item in items}
            elif "secret" in volume:
                files = self._fetch("secret", volume["secret"]["secretName"])
            else:
                continue
            for name, content in files.items():
                if not (path / name).exists() or (path / name).read_bytes() != content:
                    (path / ".next").write_bytes(content)
                    (path / ".next").replace(path / name)

    def prepare(self, container: Json) -> tuple[list[str], dict[str, str], Path]:
        """Links a container's mounts, and returns its command, its variables and its termination message's file."""
        root = self.folder / container["name"]
        message = container["terminationMessagePath"]
        mounts = container.get("volumeMounts", [])
        for path in (*(mount["mountPath"] for mount in mounts), message):
            (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
            (root / path[1:]).unlink(missing_ok=True)
        for mount in mounts:
            (root / mount["mountPath"][1:]).symlink_to(self._volume(mount["name"]) / mount.get("subPath", ""))
        (root / message[1:]).touch()
        variables: dict[str, str] = {}

        def resolve(text: str) -> str:
            text = re.sub(r"\$\$|\$\((\w+)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", text)
            mounted = text == "/tmp" or text == message or text.startswith("/rljob/")
            return f"{root}{text}" if mounted else text

        for entry in container.get("envFrom", []):
            variables |= {
                key: value.decode() for key, value in self._fetch("secret", entry["secretRef"]["name"]).items()
            }
        for entry in container.get("env", []):
            source = entry.get("valueFrom")
            variables[entry["name"]] = self._value(source, container) if source else resolve(entry.get("value", ""))
        if any(mount["name"].startswith("kube-api-access") for mount in mounts):
            account = f"{self._api}/serviceaccounts/{self._pod['spec']['serviceAccountName']}/token"
            token = self._plane.call("POST", account, {"spec": {"expirationSeconds": 86400}})["status"]["token"]
            variables["KUBECONFIG"] = str(self._plane.write_kubeconfig(root / "kubeconfig", token))
        return (
            [resolve(word) for word in (*container["command"], *container.get("args", []))],
            variables,
            root / message[1:],
        )

    def has_egress(self) -> bool:
        """Returns False if a NetworkPolicy selects the pod by its labels, and allows it no outgoing connection."""
        metadata = self._pod["metadata"]
        path = f"/apis/networking.k8s.io/v1/namespaces/{metadata['namespace']}/networkpolicies"
        return not any(
            "Egress" in spec["policyTypes"]
            and not spec.get("egress")
            and spec["podSelector"].get("matchLabels", {}).items() <= metadata["labels"].items()
            for spec in (policy["spec"] for policy in self._plane.call("GET", path)["items"])
        )

    def _volume(self, name: str) -> Path:
        volume = next(entry for entry in self._pod["spec"]["volumes"] if entry["name"] == name)
        if claim := volume.get("persistentVolumeClaim"):
            return volume_path(self._plane, self._pod["metadata"]["namespace"], claim["claimName"])
        return self.folder / "volumes" / name

    def _fetch(self, kind: str, name: str) -> dict[str, bytes]:
        try:
            body = self._plane.call("GET", f"{self._api}/{kind}s/{name}")
        except LookupError:
            raise Missing(f'{kind} "{name}" not found') from None
        text, encoded = (
            ({}, body.get("data", {})) if kind == "secret" else (body.get("data", {}), body.get("binaryData", {}))
        )
        return {k: v.encode() for k, v in text.items()} | {k: base64.b64decode(v) for k, v in encoded.items()}

    def _value(self, source: Json, container: Json) -> str:
        if key := source.get("secretKeyRef"):
            return self._fetch("secret", key["name"])[key["key"]].decode()
        if source.get("resourceFieldRef", {}).get("resource") == "requests.cpu":
            return str(math.ceil(parse_quantity(container.get("resources", {}).get("requests", {}).get("cpu", 0))))
        # No memory limit is enforced here, so a container's limit is all of the node's memory.
        if "resourceFieldRef" in source:
            return str(psutil.virtual_memory().total)
        value: Any = self._pod | {"status": {"podIP": self._ip}}
        for quoted, plain in re.findall(r"\['([^']*)'\]|(\w+)", source["fieldRef"]["fieldPath"]):
            value = value[quoted or plain]
        return str(value)


def volume_path(plane: ControlPlane, namespace: str, claim: str) -> Path:
    return plane.folder / "volumes" / namespace / claim

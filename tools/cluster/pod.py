"""Runs one pod's containers as local processes, and reports on them as a kubelet would."""

import http.client
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from pathlib import Path

from rljob_api.base import Json
from rljob_api.pod import SANDBOX_KEY
from rljob_api.sandbox import SANDBOX
from rljob_operator.decide.observed import to_time
from rljob_trainer.workers.sandboxes import bubblewrap
from tools.cluster.control_plane import ControlPlane
from tools.cluster.process import Process
from tools.cluster.sandbox import Missing, Sandbox

# A pull returns an image's environment variables, or None if the node has no such image.
Pull = Callable[[str], Mapping[str, str] | None]


class Container:
    def __init__(self, spec: Json, sandbox: Sandbox, ip: str, pull: Pull, restarts: bool) -> None:
        self._spec = spec
        self._sandbox = sandbox
        self._ip = ip
        self._pull = pull
        self.variables: dict[str, str] = {}
        self.log = sandbox.folder / f"{spec['name']}.log"
        self._restarts = restarts
        self.process: Process | None = None
        self.status: Json = {"name": spec["name"], "image": spec["image"], "imageID": "", "restartCount": 0}
        self._wait("ContainerCreating")
        self._not_before = 0.0
        self._probed = 0.0
        self._message = Path()

    @property
    def ended(self) -> bool:
        return "terminated" in self.status["state"]

    def tick(self, *, stopping: bool) -> None:
        if self.process and (code := self.process.status()) is not None:
            self._exited(self.process, code, stopping)
        elif self.process:
            self._probe()
        elif stopping and not self.ended:
            self.status["state"] = {"terminated": {"exitCode": 137, "reason": "ContainerStatusUnknown"}}
        elif not self.ended and time.monotonic() >= self._not_before:
            self._start()

    def _wait(self, reason: str, message: str = "") -> None:
        self.status |= {"ready": False, "state": {"waiting": {"reason": reason, "message": message}}}

    def _start(self) -> None:
        if (inherited := self._pull(self._spec["image"])) is None:
            return self._wait("ErrImagePull", "this node has no such image")
        try:
            command, variables, self._message = self._sandbox.prepare(self._spec)
        except Missing as error:
            return self._wait("CreateContainerConfigError", str(error))
        self.variables = {**inherited, **variables}
        is_confined = self._spec["name"] == SANDBOX
        self.process = self._confined(command) if is_confined else Process(command, self.log, self.variables)
        self.status["restartCount"] += "lastState" in self.status
        self.status["state"] = {"running": {"startedAt": to_time(time.time())}}
        return None

    def _confined(self, command: list[str]) -> Process:
        """Starts a sandbox pod's supervisor under bubblewrap, in place of a container and a NetworkPolicy."""
        memory_bytes, address, port = command[-3:]
        with socket.create_server((address, int(port))) as listener:
            words = bubblewrap.command(listener.fileno(), int(memory_bytes), has_network=self._sandbox.has_egress())
            return Process(words, self.log, bubblewrap.variables(self.variables[SANDBOX_KEY]), [listener.fileno()])

    def _exited(self, process: Process, code: int, stopping: bool) -> None:
        message = self._message.read_bytes()[-4096:]
        if code and not message and self._spec["terminationMessagePolicy"] == "FallbackToLogsOnError":
            message = process.log.read_bytes()[-2048:]
        ending = {
            "exitCode": code,
            "reason": "Error" if code else "Completed",
            "message": message[: self._sandbox.message_bytes].decode(errors="replace"),
            "finishedAt": to_time(time.time()),
        }
        self.process = None
        self.status |= {"ready": False, "state": {"terminated": ending}}
        if self._restarts and not stopping:  # The first restart comes at once, as it does under a kubelet.
            self._not_before = time.monotonic() + min(10, self.status["restartCount"])
            self.status["lastState"] = self.status["state"]
            self._wait("CrashLoopBackOff" if self.status["restartCount"] else "ContainerCreating")

    def _probe(self) -> None:
        probe = self._spec.get("readinessProbe")
        if not probe:
            self.status["ready"] = True
        elif time.monotonic() > self._probed + (probe["periodSeconds"] if self.status["ready"] else 0.5):
            self._probed = time.monotonic()
            self.status["ready"] = False
            connection = http.client.HTTPConnection(self._ip, probe["httpGet"]["port"], timeout=probe["timeoutSeconds"])
            with suppress(OSError, http.client.HTTPException), closing(connection):
                connection.request("GET", probe["httpGet"]["path"])
                self.status["ready"] = connection.getresponse().status < 400


class LocalPod(threading.Thread):
    def __init__(self, plane: ControlPlane, body: Json, ip: str, pull: Pull) -> None:
        super().__init__(daemon=True)
        self.body = body
        self.ip = ip
        self._plane = plane
        metadata = body["metadata"]
        self._path = f"/api/v1/namespaces/{metadata['namespace']}/pods/{metadata['name']}"
        self._sandbox = Sandbox(plane, body, ip)
        self.folder = self._sandbox.folder
        restarts = body["spec"]["restartPolicy"] == "Always"
        self.containers = [
            Container(container, self._sandbox, ip, pull, restarts) for container in body["spec"]["containers"]
        ]
        self.vanished = threading.Event()
        self._kill_at: float | None = None
        self._is_mounted = False
        self._synced: Json | None = None  # The pod had these annotations when its volumes were last mounted.
        self._reported = dict[str, object]()
        self._complained = False

    def run(self) -> None:
        try:
            while not self.vanished.wait(0.1):
                with suppress(OSError, LookupError):  # The API server may be down.
                    self._tick()
        finally:
            self.kill()

    def kill(self) -> None:
        for container in self.containers:
            if process := container.process:
                process.kill()

    def _tick(self) -> None:
        metadata = self.body["metadata"]
        now = time.monotonic()
        stopping = "deletionTimestamp" in metadata
        if stopping and self._kill_at is None:
            self._kill_at = now + metadata["deletionGracePeriodSeconds"]
            for process in filter(None, (container.process for container in self.containers)):
                process.terminate()
        if self._kill_at and now > self._kill_at:
            self.kill()
        # A kubelet updates mounted ConfigMaps when the pod changes, and otherwise every minute or so. This stand-in
        # updates them only when the pod's annotations change.
        is_due = not self._is_mounted or metadata.get("annotations") != self._synced
        if not stopping and is_due and not all(container.ended for container in self.containers):
            self._mount()
            self._synced = metadata.get("annotations")
        for container in self.containers if self._is_mounted or stopping else []:
            container.tick(stopping=stopping)
        if (status := self._status()) != self._reported:
            body = {"metadata": {"uid": metadata["uid"]}, "status": status}
            self._plane.call("PATCH", f"{self._path}/status", body, "strategic-merge-patch+json")
            self._reported = status
        if (
            stopping
            and metadata["deletionGracePeriodSeconds"]
            and all(container.ended for container in self.containers)
        ):
            self._plane.call("DELETE", self._path, {"gracePeriodSeconds": 0, "preconditions": {"uid": metadata["uid"]}})

    def _mount(self) -> None:
        try:
            self._sandbox.mount()
            self._is_mounted = True
        except Missing as error:
            if not self._is_mounted and not self._complained:
                subject = {"kind": "Pod", **{key: self.body["metadata"][key] for key in ("namespace", "name", "uid")}}
                event = {"metadata": {"generateName": "mount."}, "involvedObject": subject, "type": "Warning"}
                event |= {"reason": "FailedMount", "message": f"MountVolume.SetUp failed: {error}"}
                self._complained = bool(self._plane.call("POST", f"{self._path.partition('/pods/')[0]}/events", event))

    def _status(self) -> Json:
        statuses = [dict(container.status) for container in self.containers]
        phase = (
            "Running"
            if any("waiting" not in status["state"] or "lastState" in status for status in statuses)
            else "Pending"
        )
        if all(container.ended for container in self.containers):
            phase = "Failed" if any(status["state"]["terminated"]["exitCode"] for status in statuses) else "Succeeded"
        ready = {"type": "Ready", "status": str(all(status["ready"] for status in statuses))}
        address = {"podIP": self.ip, "podIPs": [{"ip": self.ip}]} if self._is_mounted else {}
        return {"phase": phase, "conditions": [ready], "containerStatuses": statuses, **address}

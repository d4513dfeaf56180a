"""Which of several operators acts."""

import logging
import math
import time
from contextlib import suppress
from datetime import UTC, datetime

from rljob_api.base import Json
from rljob_operator.api import Api, ApiError
from rljob_operator.decide.observed import LeaseName

log = logging.getLogger(__name__)
RENEW_SECONDS = 2
HOLD_SECONDS = 10  # after its last renewal, the holder stops acting
TAKE_OVER_SECONDS = 15  # and only then may another begin


class Lease:
    """`renew` is to be called every RENEW_SECONDS, from one thread. No two machines' clocks are compared."""

    def __init__(self, api: Api, name: LeaseName, identity: str) -> None:
        """A process with the holder's `identity` takes over at once, so no two that run may share one."""
        self._api = api
        self._name = name
        self._identity = identity
        self._held_until = -math.inf
        self._version = ""  # the last that was seen
        self._changed_at = 0.0

    def is_held(self) -> bool:
        return time.monotonic() < self._held_until

    def renew(self) -> None:
        """Or takes the lease, if it is free or its holder has been silent for too long."""
        began = time.monotonic()
        found = self._read()
        holder = found["spec"].get("holderIdentity") if found else None
        if holder not in (None, "", self._identity) and time.monotonic() < self._changed_at + TAKE_OVER_SECONDS:
            self._held_until = -math.inf
            return
        try:
            self._write(found, self._identity)
        except ApiError as error:
            if error.status == 409:  # another was quicker
                return
            raise
        if not self.is_held():
            log.info("This operator holds the Lease, and acts.")
        self._held_until = began + HOLD_SECONDS

    def release(self) -> None:
        """Once nothing acts any more, so that another need not wait."""
        self._held_until = -math.inf
        with suppress(Exception):  # it then runs out by itself
            found = self._read()
            if found and found["spec"].get("holderIdentity") == self._identity:
                self._write(found, "")

    def _read(self) -> Json | None:
        try:
            found = self._api.call("GET", "Lease", self._name.namespace, self._name.name)
        except ApiError as error:
            if error.status == 404:
                return None
            raise
        if found["metadata"]["resourceVersion"] != self._version:
            self._version = found["metadata"]["resourceVersion"]
            self._changed_at = time.monotonic()
        return found

    def _write(self, found: Json | None, holder: str) -> None:
        """Only onto the version that was found."""
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": holder, "leaseDurationSeconds": TAKE_OVER_SECONDS, "renewTime": now}
        if found:
            self._api.call("PUT", "Lease", self._name.namespace, self._name.name, found | {"spec": spec})
        else:
            self._api.call(
                "POST", "Lease", self._name.namespace, body={"metadata": {"name": self._name.name}, "spec": spec}
            )

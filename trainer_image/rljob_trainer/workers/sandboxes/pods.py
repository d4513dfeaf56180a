"""Gets sandbox pods from the operator, which calls the orchestrator several times a second.

The operator says which pods exist, and the orchestrator answers with the pods that should exist. So no pod of the job
needs credentials for Kubernetes.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count

from aiohttp import web
from pydantic import ValidationError

from rljob_api import InputError, pod
from rljob_api.sandbox import Demand, Offer, OfferedPod, Sandbox, WantedPod, key_of
from rljob_trainer.workers.errors import Outage, SandboxExhausted, SandboxLost, ScoringError
from rljob_trainer.workers.keys import check_key
from rljob_trainer.workers.sandboxes.client import Connection

log = logging.getLogger(__name__)
WARN_SECONDS = 60
START_SECONDS = 1800  # A caller gives up after this long without a pod. Pulling an image can take many minutes.
PULL_SECONDS = 120  # An image that cannot be pulled is tried for this long.
MAX_FAILED_STARTS = 5  # A caller gives up once this many pods in a row have ended before they answered.
VERDICT_SECONDS = 15  # The operator has this long to say why a pod no longer answers.
POLICY_SECONDS = 30  # A network plugin has this long to apply the NetworkPolicy to a new pod.
DIAL_SECONDS = 0.05


@dataclass(eq=False)
class _Pod:
    """Tracks one pod from the moment that it is asked for."""

    number: int
    task_image: str | None
    offered: OfferedPod | None = None
    is_gone: bool = False
    bad_image_since: float | None = None
    dialing: asyncio.Task[None] | None = None
    connection: Connection | None = None  # The pod is warm once it has a connection.
    is_taken: bool = False


@dataclass
class _Trouble:
    """Records why the pods of one image do not start."""

    ended: int = 0
    problem: str | None = None
    error: Exception | None = None


class SandboxPods:
    """Keeps `sandbox.concurrency` pods in being. A pod that has been used is replaced by a new one."""

    def __init__(self, settings: Sandbox, address: str, job_uid: str, attempt: int, *, keeps_warm: bool) -> None:
        self._settings = settings
        self._address = address
        self._job_uid = job_uid
        self._attempt = attempt
        self._keeps_warm = keeps_warm
        self._numbers = count()
        self._pods: dict[int, _Pod] = {}
        self._waiting: Counter[str | None] = Counter()
        self._trouble: dict[str | None, _Trouble] = {}
        self._refusal: str | None = "the operator has not called yet"
        self._changed = asyncio.Event()
        self._serving: asyncio.Task[web.AppRunner] | None = None
        self._warned_at = time.monotonic()

    async def start(self) -> None:
        self._serving = self._serving or asyncio.create_task(self._serve())
        await asyncio.shield(self._serving)

    async def open(self, task_image: str | None) -> Connection:
        await self.start()
        self._waiting[task_image] += 1
        try:
            self._rebalance()
            taken = await self._take(task_image)
        finally:
            self._waiting -= Counter([task_image])
            self._rebalance()
        assert taken.connection
        return taken.connection

    def discard(self, connection: Connection) -> None:
        if found := self._pod_of(connection):
            self._drop(found)
            self._rebalance()

    async def why_lost(self, connection: Connection) -> ScoringError:
        found = self._pod_of(connection)
        assert found
        with suppress(TimeoutError):
            async with asyncio.timeout(VERDICT_SECONDS):
                await self._until(lambda: found.is_gone)
        if found.offered and found.offered.is_exhausted:
            return SandboxExhausted(f"its sandbox has used too much: {found.offered.problem}")
        return SandboxLost("its sandbox pod was lost")

    async def close(self) -> None:
        for each in list(self._pods.values()):
            self._drop(each)
        if self._serving:
            await (await self._serving).cleanup()

    async def _serve(self) -> web.AppRunner:
        app = web.Application()
        app.add_routes([web.post(pod.DEMAND_ROUTE, self._exchange)])
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, self._address, pod.DEMAND_PORT).start()
        self._rebalance()
        return runner

    async def _exchange(self, request: web.Request) -> web.Response:
        check_key(request, self._job_uid)
        try:
            offer = Offer.model_validate_json(await request.read())
        except ValidationError:
            raise web.HTTPBadRequest from None
        self._refusal = offer.refusal
        for image in self._waiting if offer.is_final else ():
            self._trouble.setdefault(image, _Trouble()).error = InputError(str(offer.refusal))
        offered = {each.number: each for each in offer.pods}
        for each in list(self._pods.values()):
            self._update(each, offered.get(each.number))
        self._rebalance()
        self._announce()
        wanted = [
            WantedPod(number=each.number, task_image=each.task_image)
            for each in self._pods.values()
            if not each.is_gone
        ]
        return web.json_response(Demand(pods=wanted).to_json())

    def _update(self, own: _Pod, offered: OfferedPod | None) -> None:
        trouble = self._trouble.setdefault(own.task_image, _Trouble())
        if own.is_gone or not (offered or own.offered):
            return
        own.is_gone = not offered or offered.has_ended
        own.offered = offered
        if offered and not own.connection:
            trouble.problem = offered.problem or trouble.problem
            trouble.ended += offered.has_ended
            own.bad_image_since = (
                (own.bad_image_since or time.monotonic()) if offered.has_bad_image else own.bad_image_since
            )
            is_unpullable = offered.has_bad_image and time.monotonic() - (own.bad_image_since or 0) > PULL_SECONDS
            if is_unpullable or trouble.ended >= MAX_FAILED_STARTS:
                kind = InputError if own.task_image is None else Outage  # One task's image must not end the job.
                trouble.error = kind(f"sandbox pods do not start: {trouble.problem}")
        if own.is_gone and not own.is_taken:
            self._drop(own)
        elif offered and offered.ip and not own.dialing:
            key = key_of(self._job_uid, self._attempt, own.number)
            own.dialing = asyncio.create_task(self._dial(own, Connection(offered.ip, pod.SANDBOX_PORT, key)))

    async def _dial(self, own: _Pod, connection: Connection) -> None:
        """Waits until a pod's supervisor answers. A readiness probe would notice that only a second later."""
        pause = DIAL_SECONDS
        while True:
            with suppress(SandboxLost):
                connection = replace(connection, instance=await connection.greet())
                break
            await asyncio.sleep(pause := min(1.2 * pause, 2))
        if self._settings.network == "none":
            try:
                await self._require_isolation(connection)
            except InputError as error:
                self._trouble.setdefault(own.task_image, _Trouble()).error = error
                return self._announce()
        own.connection = connection
        self._trouble[own.task_image] = _Trouble()
        return self._announce()

    async def _require_isolation(self, connection: Connection) -> None:
        """Raises an InputError if the sandbox can call this pod. Some network plugins ignore a NetworkPolicy."""
        deadline = time.monotonic() + POLICY_SECONDS
        with suppress(SandboxLost):
            while await connection.reaches(self._address, pod.DEMAND_PORT):
                if time.monotonic() > deadline:
                    raise InputError(
                        "sandbox.network is none, but this cluster does not enforce NetworkPolicies, so a sandbox can"
                        " reach the trainer. Use a network plugin that enforces them, or set sandbox.network to open"
                    )
                await asyncio.sleep(0.5)

    async def _take(self, task_image: str | None) -> _Pod:
        def warm() -> _Pod | None:
            return next((each for each in self._free(task_image) if each.connection), None)

        def error() -> Exception | None:
            return self._trouble.get(task_image, _Trouble()).error

        deadline = time.monotonic() + START_SECONDS
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(WARN_SECONDS):
                    await self._until(lambda: warm() or error())
            cause = self._refusal or self._trouble.get(task_image, _Trouble()).problem or "they are still starting"
            if found := warm():
                found.is_taken = True
                if await self._answers(found):
                    return found
            elif failure := error():
                if self._waiting[task_image] == 1:  # The next caller gets a new try.
                    del self._trouble[task_image]
                raise failure
            elif time.monotonic() > deadline:
                raise Outage(f"no sandbox pod has started in {START_SECONDS} s: {cause}")
            elif time.monotonic() - self._warned_at >= WARN_SECONDS:
                log.warning("Waiting for sandbox pods: %s", cause)
                self._warned_at = time.monotonic()

    async def _answers(self, taken: _Pod) -> bool:
        """Returns whether a warm pod is still there. If not, or if the caller gives up, the pod is dropped."""
        assert taken.connection
        try:
            await taken.connection.greet()
        except BaseException as error:
            self._drop(taken)
            self._rebalance()
            if isinstance(error, SandboxLost):
                return False
            raise
        return True

    def _rebalance(self) -> None:
        """Asks for a pod for each waiting caller, and fills the room that is left with warm pods of the job's image."""
        room = self._settings.concurrency - sum(each.is_taken for each in self._pods.values())
        wanted = self._waiting.copy()
        del wanted[None]
        wanted[None] = max(room - wanted.total(), 0) if self._keeps_warm else self._waiting[None]
        for image in {*wanted, *(each.task_image for each in self._pods.values())}:
            free = sorted(self._free(image), key=lambda each: (not each.connection, each.number))
            for spare in free[wanted[image] :]:
                self._drop(spare)
        for image, number in wanted.items():
            for _ in range(min(number - len(self._free(image)), self._settings.concurrency - len(self._pods))):
                new = _Pod(next(self._numbers), image)
                self._pods[new.number] = new

    def _free(self, task_image: str | None) -> list[_Pod]:
        return [each for each in self._pods.values() if each.task_image == task_image and not each.is_taken]

    def _pod_of(self, connection: Connection) -> _Pod | None:
        return next((each for each in self._pods.values() if each.connection == connection), None)

    def _drop(self, own: _Pod) -> None:
        self._pods.pop(own.number, None)
        if own.dialing:
            own.dialing.cancel()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _until(self, holds: Callable[[], object]) -> None:
        while not holds():
            await self._changed.wait()

"""Lends sandboxes, each to one episode or one program, within `sandbox.concurrency`."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Protocol

from rljob_api import InputError
from rljob_trainer.base.sandbox_usage import SandboxUsage
from rljob_trainer.workers.errors import Outage, SandboxLost, ScoringError
from rljob_trainer.workers.sandboxes.client import Connection


class Provider(Protocol):
    """Makes sandboxes that nothing has used before."""

    async def open(self, task_image: str | None) -> Connection:
        """Returns a sandbox that answers. An InputError means that none can ever be made."""

    def discard(self, connection: Connection) -> None: ...

    async def why_lost(self, connection: Connection) -> ScoringError:
        """Returns the error for a sandbox that no longer answers. It is an Outage unless its programs are to blame."""

    async def close(self) -> None: ...


class Lease:
    """Is the right to one sandbox, which is made when it is first asked for."""

    def __init__(self, pool: "SandboxPool") -> None:
        self.connection: Connection | None = None
        self._pool = pool
        self._opening = asyncio.Lock()
        self._loss: ScoringError | None = None

    async def get(self, task_image: str | None = None) -> Connection:
        async with self._opening:
            self.connection = self.connection or await self._pool.open(task_image)
        return self.connection

    async def loss(self) -> ScoringError | None:
        """Returns the right error if the sandbox has been lost. Users' code may have hidden the loss, or misread it."""
        if self.connection and not self._loss:
            try:
                await self.connection.greet()
            except SandboxLost:
                self._loss = await self._pool.why_lost(self.connection)
        return self._loss

    async def verify(self) -> None:
        if loss := await self.loss():
            raise loss from None

    def end(self) -> None:
        """Ends the sandbox, if there is one. The lease may then be used for a new one."""
        if self.connection:
            self._pool.discard(self.connection)
        self.connection = self._loss = None


async def all_of(leases: list[Lease]) -> list[Connection]:
    """Returns each lease's sandbox. If one cannot be made, the others are given up."""
    try:
        async with asyncio.TaskGroup() as tasks:
            opening = [tasks.create_task(lease.get()) for lease in leases]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in opening]


class SandboxPool:
    """Shares out the sandboxes in the order in which they are asked for."""

    def __init__(self, provider: Provider, concurrency: int, spare: int = 0) -> None:
        """`spare` sandboxes are never held for whole groups, because a group's rewards may need them to finish."""
        self.usage = SandboxUsage()
        self._provider = provider
        self._slots = asyncio.Semaphore(concurrency)
        self._for_groups = concurrency - spare
        self._places = asyncio.Semaphore(self._for_groups)
        self._one_group_at_a_time = asyncio.Lock()

    @asynccontextmanager
    async def borrow(self) -> AsyncIterator[Connection]:
        """Lends a sandbox for a `with` block."""
        lease = Lease(self)
        try:
            yield await lease.get()
        except SandboxLost:
            await lease.verify()
            raise
        finally:
            lease.end()

    @asynccontextmanager
    async def leases(self, count: int) -> AsyncIterator[list[Lease]]:
        """Yields leases for a group that needs all its sandboxes at once.

        The group first waits until there is room for all of them. Otherwise several groups could each hold some, and
        wait for the rest for ever.
        """
        self.check_room(count)
        leases: list[Lease] = []
        try:
            async with self._one_group_at_a_time:
                for _ in range(count):
                    await self._places.acquire()
                    leases.append(Lease(self))
            yield leases
        finally:
            for lease in leases:
                lease.end()
                self._places.release()

    def check_room(self, count: int) -> None:
        if count > self._for_groups:
            raise InputError(
                f"it takes a sandbox for each of a group's {count} completions at once. Raise sandbox.concurrency by"
                f" {count - self._for_groups} or more"
            )

    async def open(self, task_image: str | None) -> Connection:
        with self.usage.wait():
            await self._slots.acquire()
            try:
                connection = await self._provider.open(task_image)
            except BaseException as error:
                self._slots.release()
                self.usage.failures["start"] += isinstance(error, ScoringError)
                raise
        self.usage.in_use += 1
        return connection

    def discard(self, connection: Connection) -> None:
        self._provider.discard(connection)
        self.usage.in_use -= 1
        self._slots.release()

    async def why_lost(self, connection: Connection) -> ScoringError:
        error = await self._provider.why_lost(connection)
        self.usage.failures["lost" if isinstance(error, Outage) else "exhausted"] += 1
        return error

    async def close(self) -> None:
        await self._provider.close()


@contextmanager
def lease_from(pool: SandboxPool | None) -> Iterator[Lease | None]:
    """Yields a lease for one episode, or None in a job without sandboxes."""
    lease = Lease(pool) if pool else None
    try:
        yield lease
    finally:
        if lease:
            lease.end()

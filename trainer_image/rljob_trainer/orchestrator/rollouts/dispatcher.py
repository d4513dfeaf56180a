"""Keeps as many groups under way as maxStaleness allows, whether or not the trainer is waiting for them."""

import asyncio
import math
import time
from bisect import insort
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass

from rljob_api import Grpo
from rljob_trainer.base.types import Group
from rljob_trainer.orchestrator.rollouts.buffer import BufferState, select

# A RollOut function takes a prompt index and the version of the newest weights.
RollOut = Callable[[int, int], Coroutine[None, None, Group]]


@dataclass(frozen=True)
class Selection:
    """Holds the groups of rollouts that one step trains on."""

    groups: list[Group]
    # Dynamic sampling has dropped these groups since the previous step. Their rollouts are not kept.
    dropped: Sequence[Group] = ()
    waiting: int = 0  # The buffer keeps this many finished groups for later steps.
    given_up: Sequence[Group] = ()  # These spare groups were finished, but got no slot. Their rollouts are not kept.


@dataclass(frozen=True, eq=False)
class _Rollout:
    """Tracks a group of rollouts that has been started."""

    prompt_index: int
    version: int
    task: asyncio.Task[Group]


class Dispatcher:
    """Starts groups of rollouts.

    Each step has promptsPerStep slots, and the slots of the next maxStaleness steps are filled early.

    When dynamic sampling drops a group, a new group takes its slot at once. A slot may need many tries in a row, so
    while the next step is short of groups, the dispatcher starts as many spare groups as are likely to be needed.
    Spares get slots in the order in which they started, never by speed or reward. The prompt of a spare that gets no
    slot is sampled again later.
    """

    def __init__(self, config: Grpo, roll_out: RollOut, state: BufferState) -> None:
        self._config = config
        self._roll_out = roll_out
        self._next_index = state.next_index
        self._again = sorted(state.unfinished)
        self._ready = list(state.ready)
        self._running: list[_Rollout] = []
        self._spares: list[_Rollout] = []
        self._version = -1
        self._dropped: list[Group] = []
        self._working: set[str] = set()  # The named reward terms have scored a reply that no earlier step took.
        self._drops_per_group = 0.0  # The number of drops per group is a running mean over recent steps.
        self._failure: BaseException | None = None
        self._changed = asyncio.Event()
        self._under_way = 0  # The count of running groups includes the spare groups.
        self._generating_seconds = 0.0
        self._counted_at = time.monotonic()

    async def take(self, version: int) -> Selection:
        """Removes and returns the groups to train weights `version` on. The engine must have been sent that version."""
        size = self._config.prompts_per_step
        self._version = version
        given_up = self._give_up_spares()
        while len(self._running) + len(self._ready) < size * (self._config.max_staleness + 1):
            self._fill_slot(oldest=version)
        self._advance()
        groups = await self.preview(version)
        self._ready = [group for group in self._ready if group not in groups]
        selection = Selection(groups, self._dropped, len(self._ready), given_up)
        self._drops_per_group = (self._drops_per_group + len(self._dropped) / size) / 2
        self._dropped = []
        self._working = {name for group in self._ready for name in group.worked}
        self._advance()
        return selection

    async def preview(self, version: int) -> list[Group]:
        """Waits for the groups that `take` would return, and leaves those groups in the buffer."""
        config = self._config
        while not self._failure:
            in_flight = [rollout.version for rollout in self._running]
            if groups := select(self._ready, in_flight, version, config.prompts_per_step, config.max_staleness):
                return groups
            self._changed.clear()
            await self._changed.wait()
        raise self._failure

    def state(self) -> BufferState:
        """Returns the buffer's state for a checkpoint.

        A group that lost rollouts counts as unfinished, because its reward may work later.
        """
        unfinished = [rollout.prompt_index for rollout in (*self._running, *self._spares)]
        unfinished += [group.prompt_index for group in self._ready if group.error]
        whole = [group for group in self._ready if not group.error]
        return BufferState(self._next_index, sorted([*self._again, *unfinished]), whole)

    def generating_seconds(self) -> float:
        """Returns the number of seconds since the last call during which any group was under way."""
        self._count(0)
        seconds = self._generating_seconds
        self._generating_seconds = 0
        return seconds

    def close(self) -> None:
        self._failure = asyncio.CancelledError()
        for rollout in (*self._running, *self._spares):
            rollout.task.cancel()

    def _count(self, started: int) -> None:
        now = time.monotonic()
        self._generating_seconds += now - self._counted_at if self._under_way else 0
        self._counted_at = now
        self._under_way += started

    def _on_done(self, task: asyncio.Task[Group]) -> None:
        self._count(-1)
        if not task.cancelled():
            self._failure = self._failure or task.exception()
            self._advance()

    def _advance(self) -> None:
        while not self._failure and (finished := self._finished()):
            self._working.update(*(rollout.task.result().worked for rollout in finished))
            self._ready = [group.given(self._working) for group in self._ready]
            for rollout in finished:
                self._running.remove(rollout)
                self._accept(rollout)
        while not self._failure and len(self._spares) < self._spares_wanted():
            self._spares.append(self._start())
        self._changed.set()

    def _finished(self) -> list[_Rollout]:
        """Returns the finished rollouts. A synchronous job waits for all, so its batches do not depend on timing."""
        done = [rollout for rollout in self._running if rollout.task.done() and not rollout.task.exception()]
        return done if self._config.max_staleness or len(done) == len(self._running) else []

    def _accept(self, rollout: _Rollout) -> None:
        group = rollout.task.result().given(self._working)
        if group.zero_variance and not group.error and self._drops_left():
            self._dropped.append(group.without_rollouts())
            self._fill_slot(oldest=rollout.version)
        else:
            self._ready.append(group)

    def _drops_left(self) -> int:
        dynamic = self._config.dynamic_sampling
        return self._config.prompts_per_step * (dynamic.max_rounds - 1) - len(self._dropped) if dynamic else 0

    def _spares_wanted(self) -> int:
        if not self._config.max_staleness:
            return 0
        missing = self._config.prompts_per_step - len(self._ready)
        return min(math.ceil(missing * self._drops_per_group), self._drops_left())

    def _fill_slot(self, oldest: int) -> None:
        """Fills a step's free slot with a spare group of version `oldest` or newer, or else with a new group."""
        spare = next((spare for spare in self._spares if spare.version >= oldest), None)
        if spare:
            self._spares.remove(spare)
        self._running.append(spare or self._start())

    def _give_up_spares(self) -> list[Group]:
        """Cancels the spare groups that are too old for any slot, and queues their prompts again.

        Returns those that had already finished.
        """
        finished = []
        oldest = min((rollout.version for rollout in self._running), default=self._version)
        for spare in [spare for spare in self._spares if spare.version < oldest]:
            self._spares.remove(spare)
            if not spare.task.cancel() and not spare.task.exception():
                finished.append(spare.task.result().without_rollouts())
            insort(self._again, spare.prompt_index)
        return finished

    def _start(self) -> _Rollout:
        if self._again:
            prompt_index = self._again.pop(0)
        else:
            prompt_index = self._next_index
            self._next_index += 1
        task = asyncio.create_task(self._roll_out(prompt_index, self._version))
        self._count(1)
        task.add_done_callback(self._on_done)
        return _Rollout(prompt_index, self._version, task)

"""The one training loop."""

from dataclasses import dataclass, replace
from typing import Any

from rljob_api import Spec
from rljob_api.errors import EngineLost, Interrupted
from rljob_api.stop_rule import judge, validates
from rljob_trainer.run.board import Board
from rljob_trainer.run.checkpoints import Checkpoints, State
from rljob_trainer.run.retention import saves
from rljob_trainer.sinks.sink import Sink
from rljob_trainer.tasks.task import Context, Task
from rljob_trainer.types import StepRecord
from rljob_trainer.watchdog import Watchdog


@dataclass
class Loop:
    context: Context
    task: Task
    checkpoints: Checkpoints
    board: Board
    sinks: list[Sink]
    watchdog: Watchdog

    def run(self, record: StepRecord) -> str:
        """Trains until there is a reason to stop, and returns it.

        It starts at the end of `record`'s step, so a resumed job first does whatever that step left undone.
        """
        task, board = self.task, self.board
        try:
            while True:
                board.record, place = record, task.state()
                spec = board.spec = self._current_spec()
                if validates(spec, record.step) and not record.validation:
                    self._go_on(f"the validation of step {record.step}")
                    record = replace(record, validation=task.validate(record.step))
                    board.validations = board.validations | {record.step: record.validation}
                record = self._emit(record)
                reason = judge(spec, record.step, board.validations)
                if reason or saves(spec, record.step, board.validations):
                    self._save(record, place(), last=reason is not None)
                if reason:
                    return reason
                self._go_on(f"step {record.step + 1}")
                record = task.step(record.step + 1, spec.max_steps)
        except (Interrupted, EngineLost) as error:
            # Nothing is interrupted halfway through an update, so the weights are still those of `record`.
            if record.step:
                self._save(record if record.timing else self._emit(record), place(), last=True)
            if isinstance(error, EngineLost):
                raise
            raise Interrupted(f"The trainer was asked to stop, and can resume from step {record.step}.") from None

    def _current_spec(self) -> Spec:
        def read() -> Spec:
            self.checkpoints.raise_if_failed()
            edited = self.context.environment.job().spec
            return self.context.spec.but(stop=edited.stop, max_steps=edited.max_steps)

        return self.context.world.lead(read)

    def _go_on(self, what: str) -> None:
        if any(self.context.world.gather(self.context.stopping.is_set())):
            raise Interrupted
        self.watchdog.expect(what)

    def _emit(self, record: StepRecord) -> StepRecord:
        timing = self.context.clock.lap()
        record = self.board.record = replace(record, timing=record.timing or timing)
        if record.step or record.validation:
            for sink in self.sinks:
                sink.emit(record)
        return record

    def _save(self, record: StepRecord, place: dict[str, Any], *, last: bool) -> None:
        self.watchdog.expect(f"the checkpoint of step {record.step}")
        with self.context.clock("checkpoint"):
            state = State(record, self.board.validations, place)
            self.checkpoints.save(state, self.task.models.learner, self.board.keep, last=last)
            if last:
                self.checkpoints.wait()

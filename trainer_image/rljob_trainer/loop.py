"""The one training loop."""

from dataclasses import dataclass, replace
from typing import Any

from rljob_api import Spec
from rljob_api.errors import EngineLost, Interrupted
from rljob_api.stop_rule import judge, validates
from rljob_trainer.algorithms.task import Context, Task
from rljob_trainer.metrics.sinks.sink import Sink
from rljob_trainer.runs.checkpoints import Checkpoints, State
from rljob_trainer.runs.retention import saves
from rljob_trainer.runs.state import RunState
from rljob_trainer.runtime.watchdog import Watchdog
from rljob_trainer.types import StepRecord


@dataclass
class Loop:
    context: Context
    task: Task
    checkpoints: Checkpoints
    run_state: RunState
    sinks: list[Sink]
    watchdog: Watchdog

    def run(self, record: StepRecord) -> str:
        """Trains until there is a reason to stop, and returns it.

        It starts at the end of `record`'s step, so a resumed job first does whatever that step left undone.
        """
        task = self.task
        run_state = self.run_state
        try:
            while True:
                run_state.record = record
                place = task.state()
                spec = run_state.spec = self._current_spec()
                if validates(spec, record.step) and not record.validation:
                    self._begin_stage(f"the validation of step {record.step}")
                    record = replace(record, validation=task.validate(record.step))
                    run_state.validations = run_state.validations | {record.step: record.validation}
                record = self._emit(record)
                reason = judge(spec, record.step, run_state.validations)
                if reason or saves(spec, record.step, run_state.validations):
                    self._save(record, place(), last=reason is not None)
                if reason:
                    return reason
                self._begin_stage(f"step {record.step + 1}")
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
            edited = self.context.pod_context.job().spec
            return self.context.spec.replace(stop=edited.stop, max_steps=edited.max_steps)

        return self.context.world.on_leader(read)

    def _begin_stage(self, what: str) -> None:
        if any(self.context.world.gather(self.context.stopping.is_set())):
            raise Interrupted
        self.watchdog.expect(what)

    def _emit(self, record: StepRecord) -> StepRecord:
        timing = self.context.clock.lap()
        record = self.run_state.record = replace(record, timing=record.timing or timing)
        if record.step or record.validation:
            for sink in self.sinks:
                sink.emit(record)
        return record

    def _save(self, record: StepRecord, place: dict[str, Any], *, last: bool) -> None:
        self.watchdog.expect(f"the checkpoint of step {record.step}")
        with self.context.clock("checkpoint"):
            state = State(record, self.run_state.validations, place)
            self.checkpoints.save(state, self.task.models.learner, self.run_state.keep, last=last)
            if last:
                self.checkpoints.wait()

"""Ends a run after its last step, by recording the result and then testing the model to be delivered."""

import logging
from typing import Any

from rljob_api.base import Json
from rljob_api.errors import JobError
from rljob_api.stop_rule import ENDINGS
from rljob_trainer.base.disk import checkpoint_name
from rljob_trainer.learner.world import Collective
from rljob_trainer.run.result import write_result
from rljob_trainer.run.sinks.console import in_a_line
from rljob_trainer.run.stopping.looks import without_unused_skews
from rljob_trainer.trainer.algorithms.base import Algorithm
from rljob_trainer.trainer.context import Context
from rljob_trainer.trainer.recorder import Recorder

log = logging.getLogger(__name__)


class Conclusion:
    """Records a run's result, and then tests the model. The result comes first, so a failed test cannot undo it."""

    def __init__(self, context: Context, algorithm: Algorithm[Any], recorder: Recorder) -> None:
        self._context = context
        self._algorithm = algorithm
        self._recorder = recorder
        self._run_state = recorder.run_state
        self._last_step = 0
        self._shipped_step = 0
        self._digest: Json = {}

    def record(self, reason: str) -> Collective[None]:
        """Records that the loop ended for `reason`. The last step must be saved, unless the job only validates."""
        self._context.watchdog.expect("recording the result")
        self._run_state.ending = reason
        self._last_step, self._shipped_step = self._context.world.on_leader(self._record)

    def test(self) -> Collective[None]:
        if self._run_state.ending not in ENDINGS or not self._run_state.spec.data.test:
            return
        self._context.begin_stage("the test")
        version = self._last_step
        if self._shipped_step != self._last_step:
            self._recorder.load_weights(self._shipped_step)
            version += 1  # An engine accepts only a version that is newer than the version it holds.
        self._run_state.test = without_unused_skews(self._run_state.spec, self._algorithm.measure(version, "test"))
        for name, metrics in self._run_state.test.items():
            log.info("step %d, test set %s: %s", self._shipped_step, name, in_a_line(metrics))
        self._context.world.on_leader(self._write)

    def give_up_test(self, cause: str) -> None:
        """Adds a warning about a failed test to the result. This is not collective, since other ranks may have gone."""
        self._warn(f"The test sets could not be measured, and the result stands without them. {cause}")
        if self._context.world.is_leader:
            try:
                self._write()
            except (OSError, JobError) as error:  # The result that was recorded before the test is still there.
                log.error("The warning could not be added to the result: %s", error)

    def _record(self) -> tuple[int, int]:
        """Writes the run's result, and returns the last step and the step whose model is delivered."""
        report = self._run_state.report()
        last = report.step or 0
        shipped = report.best.step if report.best else last
        if self._run_state.ending in ENDINGS:
            for doubt in self._run_state.doubts_about_result(report):
                self._warn(doubt)
            if report.checkpoint:
                store = self._context.store
                self._digest = {"digest": store.model_digest(store.path / checkpoint_name(shipped))}
        self._write()
        return last, shipped

    def _warn(self, message: str) -> None:
        log.warning(message)
        self._run_state.warnings = [message, *self._run_state.warnings]
        self._run_state.events.warn(self._run_state.report().step or 0, message)

    def _write(self) -> None:
        state = self._run_state
        store = self._context.store
        write_result(store.path, state.spec, str(state.ending), state.report(), state.details() | self._digest)
        store.push()

"""The one training loop."""

from dataclasses import replace
from typing import Any

from rljob_api import Spec
from rljob_api.stop_rule import judge, validates
from rljob_trainer.algorithms.base import Algorithm
from rljob_trainer.runs.recorder import Recorder
from rljob_trainer.runs.retention import saves
from rljob_trainer.runtime.context import Context
from rljob_trainer.types import StepRecord


def train(context: Context, algorithm: Algorithm[Any], recorder: Recorder, record: StepRecord) -> str:
    """Trains until there is a reason to stop, and returns it.

    It starts at the end of `record`'s step, so a resumed job first does whatever that step left undone.
    """
    run_state = recorder.run_state
    while True:
        step = record.step
        with recorder.saving_on_failure(record):
            spec = run_state.spec = context.world.on_leader(lambda: _edited_spec(context))
            if (validates(spec, step) or record.changed) and spec.data.validation and not record.validation:
                context.begin_stage(f"the validation of step {step}")
                record = replace(record, validation=algorithm.validate(step))
            recorder.emit(record)
            reason = judge(spec, step, run_state.validations)
            if (reason and (step or spec.max_steps)) or saves(spec, step, run_state.validations):
                recorder.save(last=reason is not None)
            if reason:
                return reason
            context.begin_stage(f"step {step + 1}")
            record = algorithm.step(step + 1, spec.max_steps)


def _edited_spec(context: Context) -> Spec:
    """With the present values of the fields that may be edited while the job runs.

    An attempt that began with maxSteps: 0 has read no training data, and so stays at that.
    """
    edited = context.pod_context.job().spec
    return context.spec.replace(stop=edited.stop, max_steps=context.spec.max_steps and edited.max_steps)

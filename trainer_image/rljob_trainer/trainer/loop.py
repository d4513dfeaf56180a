"""Runs the training loop, which all algorithms share."""

from dataclasses import replace
from functools import partial
from typing import Any

from rljob_api import Spec
from rljob_api.stop_rule import judge, validates
from rljob_trainer.base.types import StepRecord
from rljob_trainer.learner.world import Collective
from rljob_trainer.run.result import forget_result
from rljob_trainer.run.retention import saves
from rljob_trainer.run.state import RunState
from rljob_trainer.run.stopping.early_end import bar_for, is_settled
from rljob_trainer.run.stopping.looks import without_unused_skews
from rljob_trainer.trainer.algorithms.base import Algorithm
from rljob_trainer.trainer.budget import BudgetTimer
from rljob_trainer.trainer.context import Context
from rljob_trainer.trainer.recorder import Recorder


def train(
    context: Context, algorithm: Algorithm[Any], recorder: Recorder, budget: BudgetTimer, record: StepRecord
) -> Collective[str]:
    """Trains until there is a reason to stop, and returns that reason.

    The loop starts at the end of `record`'s step, so a resumed job first does whatever that step left undone.
    """
    run_state = recorder.run_state
    first_step = record.step
    lacks_best = context.world.on_leader(lambda: _has_inherited_no_best(run_state))
    while True:
        step = record.step
        with recorder.saving_on_failure(record):
            spec, is_spent, has_lost_signal = context.world.on_leader(
                partial(_orders, context, algorithm, budget, record)
            )
            run_state.spec = spec
            # A changed reward, or a job that continues another, gets one step in which to find a signal again.
            if step == first_step and (record.changed or spec.resume_from):
                has_lost_signal = False
            is_forced = record.changed or is_spent or has_lost_signal or (step == first_step and lacks_best)
            bar = None if is_forced else bar_for(spec, step, run_state.validations)
            is_wanted = is_forced or validates(spec, step)
            if is_wanted and spec.data.validation and not is_settled(spec, bar, record.validation):
                context.begin_stage(f"the validation of step {step}")
                with budget.timing("validation"):
                    measured = algorithm.validate(step, bar)
                budget.note_validation(measured)
                record = replace(record, validation=without_unused_skews(spec, measured))
                recorder.count_look(step)
                recorder.note_measuring(step, algorithm.warnings_of_measuring())
            recorder.emit(record)
            reason = judge(spec, step, run_state.validations, is_spent=is_spent, has_lost_signal=has_lost_signal)
            is_due = context.world.on_leader(lambda: recorder.timer.is_due(budget.step_seconds()))
            if (reason and (step or spec.max_steps)) or saves(spec, step, run_state.validations) or is_due:
                recorder.save(last=reason is not None)
            if reason:
                return reason
            context.begin_stage(f"step {step + 1}")
            if step == first_step:
                context.world.on_leader(lambda: forget_result(context.pod_context.output))
            with budget.timing("step"):
                record = algorithm.step(step + 1, spec.max_steps)


def _has_inherited_no_best(run_state: RunState) -> bool:
    """Returns whether resumeFrom has brought no validated checkpoint, so that any later step would be the best."""
    spec = run_state.spec
    return bool(spec.resume_from and spec.checkpoint.keep_best) and not run_state.report().best


def _orders(
    context: Context, algorithm: Algorithm[Any], budget: BudgetTimer, record: StepRecord
) -> tuple[Spec, bool, bool]:
    """Returns the spec as it has been edited, whether the budget is spent, and whether the learning signal is lost.

    An attempt that began with maxSteps: 0 has read no training data, so its maxSteps stays 0.
    """
    edited = context.pod_context.job().spec
    spec = context.spec.replace(
        stop=edited.stop,
        suspend_at_step=edited.suspend_at_step,
        max_steps=context.spec.max_steps and edited.max_steps,
        generation=context.spec.generation.replace(replicas=edited.generation.replicas),
    )
    is_spent = budget.is_spent(validates_first=validates(spec, record.step) and not record.validation)
    return spec, is_spent, algorithm.has_lost_signal()

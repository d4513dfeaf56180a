"""Starts the engine and the teacher of a job that samples, and runs the validations that sample answers."""

from contextlib import closing
from functools import partial

from rljob_api.inputs import Split
from rljob_api.status import Metrics
from rljob_api.stop_rule import goal_of
from rljob_trainer.learner.model.weights import Weights
from rljob_trainer.learner.setup import Models
from rljob_trainer.learner.world import Collective
from rljob_trainer.run.stopping.early_end import Bar
from rljob_trainer.trainer.context import Context
from rljob_trainer.trainer.drivers.base import Driver
from rljob_trainer.trainer.drivers.embedded import EmbeddedDriver, load_teacher
from rljob_trainer.trainer.drivers.vllm import ColocatedDriver, VllmDriver


class Inference:
    """Holds the driver of a job's engine, and measures the model by sampling answers."""

    def __init__(self, context: Context, models: Models) -> Collective[None]:
        spec = context.spec
        self._context = context
        self.warnings: list[str] = []  # The warnings are about the sets that have been measured.
        context.begin_stage("starting the engine")
        self.driver = context.exits.enter_context(closing(_start_driver(context, models)))
        if spec.teacher and not spec.teacher_replicas:
            load = partial(load_teacher, spec, context.world.device, models.plan, context.renderer.banned_ids)
            context.orchestrator.start_embedded_teacher(load)

    def measure(self, step: int, split: Split, bar: Bar | None = None) -> Collective[Metrics]:
        context = self._context
        self.driver.publish(step)
        with context.stopwatch("validate"):
            edited_stop = context.world.on_leader(lambda: context.pod_context.job().spec.stop)
            goal = goal_of(context.spec.replace(stop=edited_stop))
            evaluation = context.orchestrator.evaluate(step, split, goal, bar, self.driver.serve)
        self.warnings = evaluation.warnings
        return evaluation.metrics


def _start_driver(context: Context, models: Models) -> Collective[Driver]:
    network = models.learner.network
    if not context.spec.uses_vllm:
        return EmbeddedDriver(context, network, models.plan)
    if context.spec.colocated:
        return ColocatedDriver(context, Weights(network), models.plan)
    return VllmDriver(context, Weights(network))

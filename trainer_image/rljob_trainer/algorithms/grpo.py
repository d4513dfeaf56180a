"""GRPO, synchronous or not."""

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from rljob_api.status import Metrics
from rljob_trainer.algorithms.policy_update import PolicyUpdate, split
from rljob_trainer.algorithms.task import Context
from rljob_trainer.data.datasets import load_prompts
from rljob_trainer.generation.driver import start_generation
from rljob_trainer.metrics.stats import Stats, Total
from rljob_trainer.model.head import Distribution
from rljob_trainer.model.setup import load_models
from rljob_trainer.rewards.scorer import RewardScorer
from rljob_trainer.rollout.agreement import AgreementMonitor, error_limit
from rljob_trainer.rollout.background import Background
from rljob_trainer.rollout.dispatcher import BufferState, Dispatcher
from rljob_trainer.rollout.zero_advantage import ZeroAdvantageMonitor
from rljob_trainer.types import StepRecord

log = logging.getLogger(__name__)


class PolicyTask:
    def __init__(self, context: Context) -> None:
        assert context.spec.grpo
        self._context = context
        self._spec = context.spec
        self._grpo = context.spec.grpo
        self._world = context.world
        self._exits = ExitStack()
        self._background = self._exits.enter_context(closing(Background(context.stopping)))
        self._signal = ZeroAdvantageMonitor()
        self._agreement = AgreementMonitor()
        self._signal_warning: str | None = None
        self._published = -1

    def check_inputs(self) -> int:
        context = self._context
        self._data = load_prompts(self._spec, context.renderer)
        context.warnings.extend(self._data.notes)
        self._scorer = RewardScorer(self._spec, context.pod_context.config_maps, self._world.device)
        self._exits.callback(lambda: self._background.call(self._scorer.close()))
        self._background.call(self._scorer.start())
        return self._data.checksum

    def start(self, state: dict[str, Any] | None) -> None:
        context = self._context
        grpo = self._grpo
        longest = self._world.on_leader(lambda: self._data.longest + grpo.max_new_tokens)
        self.models = load_models(self._spec, self._world, longest, Distribution(grpo.temperature, grpo.top_p))
        driver = start_generation(context, self.models.learner.network, self.models.plan, self._background)
        self._driver = self._exits.enter_context(closing(driver))
        if self._world.is_leader:
            self._pipeline = Dispatcher(self._spec, context.renderer, self._data, driver.engine, self._scorer)
            if state:
                self._pipeline.restore(BufferState.from_json(state["buffer"]))
                self._signal = ZeroAdvantageMonitor(**state["signal"])
                self._agreement = AgreementMonitor(**state["agreement"])

    def step(self, step: int, max_steps: int) -> StepRecord:
        clock = self._context.clock
        learner = self.models.learner
        self._publish(step - 1)
        with clock("generate"):
            batch = self._driver.wait_for(lambda: self._pipeline.next_batch(step - 1))
            self._driver.before_training()
        with clock("train"):
            learner.meter.start()
            updates = [
                PolicyUpdate(learner, self.models.reference, samples, self._grpo.effective_loss, first=at == 0)
                for at, samples in enumerate(split(batch.samples, self._grpo.updates_per_step))
            ]
            train = Stats({"tokens": Total(0), "sequences": Total(0)})
            for update in updates:
                train += learner.apply(update.accumulate(), step, max_steps)
            performance = learner.performance(train)
        learnable = any(sample.advantages.any() for sample in batch.samples)
        self._world.on_leader(lambda: self._watch(learnable, train + batch.stats))
        samples = self._pipeline.samples(self._spec.logging.samples) if self._world.is_leader else []
        return StepRecord(step, train, batch.stats, samples=samples, performance=performance)

    def validate(self, step: int) -> Metrics:
        self._publish(step)
        with self._context.clock("validate"):
            return {
                name: self._driver.wait_for(partial(self._validate, name, step)) for name in self._spec.validation_names
            }

    def state(self) -> Callable[[], dict[str, Any]]:
        if not self._world.is_leader:
            return dict
        place = self._background.call(self._pipeline.place())
        watched = {"signal": vars(self._signal), "agreement": vars(self._agreement)}
        return lambda: {"buffer": place.to_json(), **watched}

    def close(self) -> None:
        self._background.silence()
        self._exits.close()

    async def _validate(self, name: str, step: int) -> dict[str, float]:
        return await self._pipeline.validate(name, step)

    def _publish(self, version: int) -> None:
        if version != self._published:
            with self._context.clock("publish"):
                self._driver.publish(version)
            self._published = version

    def _watch(self, learnable: bool, stats: Stats) -> None:
        """Warns of a job that is spending GPU time in vain, and ends it if that goes on."""
        self._signal = self._signal.after(learnable)
        warning = self._signal.check(self._grpo, stats.summary().get("reward_mean", math.nan))
        self._signal_warning = None if learnable else warning or self._signal_warning
        mismatch = None
        if not self._grpo.max_staleness:
            limit = error_limit(self.models.learner.network.dtype.itemsize, self._grpo.temperature)
            self._agreement = self._agreement.after(stats, limit)
            mismatch = self._agreement.check(stats, limit)
        shown = self._context.warnings
        current = list(filter(None, [mismatch, self._signal_warning]))
        for new in (each for each in current if each not in shown):
            log.warning(new)
        shown[:] = [*current, *self._data.notes]

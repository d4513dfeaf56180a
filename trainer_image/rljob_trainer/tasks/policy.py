"""GRPO, synchronous or not."""

import logging
import math
from collections.abc import Callable
from typing import Any

from rljob_api import pod
from rljob_api.status import Metrics
from rljob_trainer.data.datasets import load_prompts
from rljob_trainer.generation.embedded import EmbeddedEngine
from rljob_trainer.generation.engine import Engine
from rljob_trainer.generation.fleet import VllmEngine
from rljob_trainer.generation.nccl import NcclTransfer
from rljob_trainer.generation.transfer import AdapterTransfer, VolumeTransfer
from rljob_trainer.model.learner import Learner
from rljob_trainer.model.network import Network, load_network
from rljob_trainer.model.packing import token_budget
from rljob_trainer.model.weights import Weights
from rljob_trainer.rewards.scorer import Scorer
from rljob_trainer.rollout.background import Background
from rljob_trainer.rollout.pipeline import Pipeline, Place
from rljob_trainer.stats import Stats, Total
from rljob_trainer.tasks.policy_update import PolicyUpdate, split
from rljob_trainer.tasks.signal import Signal
from rljob_trainer.tasks.task import Context
from rljob_trainer.types import StepRecord
from rljob_trainer.world import World

log = logging.getLogger(__name__)


class PolicyTask:
    def __init__(self, context: Context) -> None:
        spec = context.spec
        assert spec.grpo
        self._context, self._spec, self._grpo, self._world = context, spec, spec.grpo, context.world
        self._background = Background(context.stopping, runs_ahead=spec.grpo.max_staleness > 0)
        self._closers = list[Any]()
        self._signal, self._published, self._longest = Signal(), -1, 0
        # One rank that never generates while it trains can sample from the very model that it trains.
        self._shares_model = not spec.vllm_replicas and self._world.size == 1 and not spec.grpo.max_staleness

    def check_inputs(self) -> int:
        context = self._context
        self._data = load_prompts(self._spec, context.chat)
        context.warnings.extend(self._data.notes)
        self._longest = self._data.longest + self._grpo.max_new_tokens
        self._scorer = Scorer(self._spec, context.environment.config_maps, self._world.device, self._background.worker)
        self._closers.append(self._scorer.close)
        self._background.wait_for(self._scorer.start())
        return self._data.checksum

    def start(self, state: dict[str, Any] | None) -> None:
        spec, grpo, world = self._spec, self._grpo, self._world
        self._longest = world.lead(lambda: self._longest)
        network = self._load(world, trained=True, recompute=spec.trainer.activation_checkpointing)
        self.learner = Learner(network, world, spec.optimizer, token_budget(spec.trainer), grpo.temperature, grpo.top_p)
        self._reference = self._load(world, trained=False) if grpo.loss.kl_coefficient and not spec.model.lora else None
        if world.leads:
            self._engine = self._make_engine()
            self._closers.insert(0, self._engine.close)
            self._pipeline = Pipeline(spec, self._context.chat, self._data, self._engine, self._scorer)
            if state:
                self._pipeline.restore(Place.from_json(state["buffer"]))
                self._signal = Signal(**state["signal"])

    def step(self, step: int, max_steps: int) -> StepRecord:
        clock, world, grpo = self._context.clock, self._world, self._grpo
        self._publish(step - 1)
        with clock("generate"):
            batch = world.lead(lambda: self._background.wait_for(self._pipeline.next_batch(step - 1)))
        with clock("train"):
            updates = [
                PolicyUpdate(self.learner, self._reference, samples, grpo.effective_loss, first=at == 0)
                for at, samples in enumerate(split(batch.samples, grpo.updates_per_step))
            ]
            train = Stats({"tokens": Total(0), "sequences": Total(0)})
            for update in updates:
                train += self.learner.apply(update.accumulate(), step, max_steps)
        world.lead(lambda: self._watch_signal(any(sample.advantage for sample in batch.samples), batch.stats))
        samples = self._pipeline.samples(self._spec.logging.samples) if world.leads else []
        return StepRecord(step, train, batch.stats, samples=samples)

    def validate(self, step: int) -> Metrics:
        self._publish(step)
        with self._context.clock("validate"):
            return {
                name: self._world.lead(lambda name=name: self._background.wait_for(self._pipeline.validate(name, step)))  # type: ignore[misc]
                for name in self._spec.validation_names
            }

    def state(self) -> Callable[[], dict[str, Any]]:
        if not self._world.leads:
            return dict
        place, signal = self._background.call(self._pipeline.place()), self._signal
        return lambda: {"buffer": place.to_json(), "signal": vars(signal)}

    def close(self) -> None:
        self._background.close(*(close() for close in self._closers))

    def _load(self, world: World, *, trained: bool, recompute: bool = False) -> Network:
        chat, longest = self._context.chat, self._longest
        return load_network(chat, world, scorer=False, trained=trained, recompute=recompute, longest=longest)

    def _make_engine(self) -> Engine:
        spec, environment, stop_ids = self._spec, self._context.environment, self._context.chat.stop_ids
        if not spec.vllm_replicas:
            alone = World(device=self._world.device)
            network = self.learner.network if self._shares_model else self._load(alone, trained=False)
            return EmbeddedEngine(network, stop_ids, self._background.worker(), self._context.stopping)
        folder = environment.output / "weights"
        transfer: VolumeTransfer
        if spec.generation.weight_transfer == "nccl":
            transfer = NcclTransfer(folder, self._world, environment.address, spec.generation.gpus)
        else:
            transfer = AdapterTransfer(folder) if spec.model.lora else VolumeTransfer(folder)
        return VllmEngine(environment[pod.GENERATION].split(","), environment[pod.TOKEN], transfer, stop_ids)

    def _publish(self, version: int) -> None:
        if version == self._published:
            return
        with self._context.clock("publish"):
            adapter_only = bool(self._spec.model.lora and self._spec.vllm_replicas)
            network, world = self.learner.network, self._world
            weights = None if self._shares_model else Weights.of(network, world, adapter_only=adapter_only)
            world.lead(lambda: self._background.wait_for(self._engine.publish(weights, version)))
        self._published = version

    def _watch_signal(self, learnable: bool, stats: Stats) -> None:
        self._signal, warnings = self._signal.after(learnable), self._context.warnings
        if learnable:
            warnings[:] = self._data.notes
        elif warning := self._signal.check(self._grpo, stats.summary().get("reward_mean", math.nan)):
            log.warning(warning)
            warnings.append(warning)

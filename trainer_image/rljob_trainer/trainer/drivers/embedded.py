"""Drives the embedded engine, and loads an embedded teacher."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from rljob_api import Spec
from rljob_api.inputs import Pretrained
from rljob_api.resources import shares_model
from rljob_trainer.base.actors import Handle
from rljob_trainer.inference.embedded.engine import EmbeddedEngine, EmbeddedTeacher
from rljob_trainer.inference.engine import stops_of
from rljob_trainer.learner.memory_plan.plan import TrainingPlan
from rljob_trainer.learner.mesh import Mesh
from rljob_trainer.learner.model.head import Distribution
from rljob_trainer.learner.model.loading import load_network
from rljob_trainer.learner.model.network import Network
from rljob_trainer.learner.model.weights import Weights, joined
from rljob_trainer.learner.world import Collective, World
from rljob_trainer.trainer.context import Context
from rljob_trainer.trainer.drivers.base import Driver


class EmbeddedDriver(Driver):
    """Lets the leader sample from the model that it trains or, where that is impossible, from a whole copy."""

    def __init__(self, context: Context, network: Network, plan: TrainingPlan) -> Collective[None]:
        super().__init__(context)
        spec = context.spec
        world = context.world
        self._engine: Handle[EmbeddedEngine] = context.orchestrator.engine
        self._weights = None if shares_model(spec, world.size) else Weights(network)
        if self._weights and world.is_leader:
            network = _load_whole(spec, spec.model, world.device, network.distribution, plan)
        stops = stops_of(context.renderer, spec.grpo)
        context.orchestrator.start_embedded_engine(
            lambda: EmbeddedEngine(network, stops, plan.cache_bytes, ThreadPoolExecutor(1), context.stopping)
        )

    def _send(self, version: int) -> Collective[None]:
        """Copies the weights to the leader's host memory, where they wait until the engine is between two batches."""
        copy: dict[str, torch.Tensor] = {}
        if weights := self._weights:
            for tensors in map(weights.read, weights.buckets()):
                if self._world.is_leader:
                    copy |= {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
        self._orchestrator.short_call(lambda: self._engine.call(EmbeddedEngine.publish, joined(copy.items()), version))


def load_teacher(spec: Spec, device: torch.device, plan: TrainingPlan, banned: tuple[int, ...]) -> EmbeddedTeacher:
    """Loads a teacher that gives no probability to the `banned` tokens, since its student cannot sample them."""
    assert spec.teacher
    model = spec.teacher.as_pretrained(spec.model)
    return EmbeddedTeacher(_load_whole(spec, model, device, Distribution(banned=banned), plan), plan.micro_batch_tokens)


def _load_whole(
    spec: Spec, model: Pretrained, device: torch.device, sampling: Distribution | None, plan: TrainingPlan
) -> Network:
    """Loads an unsharded, frozen model on one device. Its world has one rank, so no other rank takes part."""
    load = partial(load_network, longest=plan.longest, max_image_pixels=spec.data.max_image_pixels)
    return load(model, World(device=device), Mesh(), sampling=sampling, trained=False)

"""Loads the models that a job trains with, as its training plan says."""

from dataclasses import dataclass
from functools import partial

import torch

from rljob_api import InputError, Spec
from rljob_trainer.learner.gpu import keep_free
from rljob_trainer.learner.learner import Learner
from rljob_trainer.learner.memory_plan.plan import NCCL_BYTES, VLLM_BYTES, TrainingPlan, needs_reference
from rljob_trainer.learner.memory_plan.planning import plan_here
from rljob_trainer.learner.mesh import Mesh
from rljob_trainer.learner.model.compilation import compiles
from rljob_trainer.learner.model.head import Distribution
from rljob_trainer.learner.model.loading import load_network
from rljob_trainer.learner.model.network import Network
from rljob_trainer.learner.world import Collective, World


@dataclass(frozen=True)
class Models:
    """Holds one rank's part of every model that the train step runs."""

    plan: TrainingPlan
    learner: Learner
    reference: Network | None  # `reference` is the frozen starting model, if the job needs a separate copy of it.


def load_models(
    spec: Spec, world: World, longest: int, sampling: Distribution | None, image_patches: int = 0
) -> Collective[Models]:
    """Loads a policy if `sampling` is given, and otherwise a reward model. No sequence may be longer than `longest`."""
    plan = plan_here(spec, longest, world, image_patches)
    mesh = Mesh.of(world, plan.dims)
    if world.device.type == "cuda" and (world.size > 1 or spec.generation.weight_transfer == "nccl"):
        keep_free(world.device, NCCL_BYTES + VLLM_BYTES * spec.colocated)
    compile = compiles(spec.trainer.compile, world.device)
    load = partial(load_network, spec.model, world, mesh, sampling=sampling, longest=longest, compile=compile)
    load = partial(load, max_image_pixels=spec.data.max_image_pixels)
    torch.manual_seed(spec.seed)  # All ranks must draw the same initial values for a new score head or adapter.
    network = load(trained=True, recompute=plan.activation_checkpointing)
    if spec.optimizer.router_balance and not network.routers.layers:
        raise InputError(f"optimizer.routerBalance is set, but rljob finds no router of experts in {spec.model.name}.")
    learner = Learner(network, world, plan.dims, spec.optimizer, plan.micro_batch_tokens)
    return Models(plan, learner, load(trained=False) if needs_reference(spec) else None)

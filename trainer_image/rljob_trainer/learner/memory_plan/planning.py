"""Makes a job's training plan from the configurations of its models."""

import logging
from dataclasses import astuple
from typing import Any

from rljob_api import InputError, Spec
from rljob_trainer.learner.hardware import compute_dtype, device_memory
from rljob_trainer.learner.memory_plan.degrees import Degrees
from rljob_trainer.learner.memory_plan.obstacles import obstacles
from rljob_trainer.learner.memory_plan.plan import GIB, Hardware, Planner, TrainingPlan
from rljob_trainer.learner.model.loading import model_outline
from rljob_trainer.learner.model.size import ModelSize
from rljob_trainer.learner.model.tower import working_bytes
from rljob_trainer.learner.world import Collective, World
from rljob_trainer.model_files.vision import vision_of

log = logging.getLogger(__name__)


def planner_for(spec: Spec, longest: int, hardware: Hardware, image_patches: int = 0) -> Planner:
    """Returns a job's planner. A reward model that another job has yet to train is assumed as large as the policy.

    `image_patches` is the size of the data's largest image, where that is known.
    """
    outline = model_outline(spec.model, reward_model=spec.algorithm.trains_reward_model, trained=True)
    size = ModelSize.of(outline)
    reward_models = [
        ModelSize.of(model_outline(model.as_pretrained(spec.model), reward_model=True, trained=False))
        if model.name
        else size
        for model in (reward.model for reward in spec.rewards)
        if model
    ]
    if spec.teacher and not spec.teacher_replicas:
        reward_models.append(teacher_size(spec))
    tower = _tower_bytes(spec, outline.config, image_patches, hardware.value_bytes)
    return Planner(spec, size, Degrees.of(outline), reward_models, longest, hardware, tower)


def _tower_bytes(spec: Spec, config: Any, patches: int, value_bytes: int) -> int:
    """Returns the memory for encoding images. If only the job's settings speak of images, the largest is assumed."""
    vision = vision_of(spec.model, config, spec.data.max_image_pixels)
    if not vision or not (patches or spec.names_images):
        return 0
    if not patches or (spec.named_environments and spec.names_images):
        patches = vision.most_patches(None)
    return working_bytes(config, patches, value_bytes, is_trained=spec.model.train_vision)


def teacher_size(spec: Spec) -> ModelSize:
    assert spec.teacher
    return ModelSize.of(model_outline(spec.teacher.as_pretrained(spec.model), reward_model=False, trained=False))


def plan_here(spec: Spec, longest: int, world: World, image_patches: int = 0) -> Collective[TrainingPlan]:
    """Plans for the smallest device among the job's ranks.

    A plan is only an estimate, so a job whose plan does not fit gets a warning and is still tried.
    """
    memory = min(world.gather(device_memory(world.device)))
    value_bytes = compute_dtype(spec.model.dtype, world.device).itemsize
    hardware = Hardware(memory, world.device.type, value_bytes, world.size, world.ranks_per_pod)

    def checked_plan() -> TrainingPlan:
        planner = planner_for(spec, longest, hardware, image_patches)
        if found := obstacles(spec) | planner.degrees.refusals(spec.trainer):
            raise InputError(" ".join(found.values()))
        return planner.plan()

    plan = world.on_leader(checked_plan)
    log.info(
        "Micro-batches of %d tokens, %s activation checkpointing: about %.1f GiB of %.0f on each rank.",
        plan.micro_batch_tokens,
        "with" if plan.activation_checkpointing else "without",
        plan.peak_bytes / GIB,
        memory / GIB,
    )
    if world.size > 1:
        log.info(
            "Of the %d ranks, %d share a copy of the model, %d share a micro-batch, and %d share a layer's experts.",
            *astuple(plan.dims),
        )
    if plan.replica_disk_bytes:
        log.info(
            "The weights for vLLM take about %.1f GiB of each trainer pod's own disk, and %.1f GiB of each vLLM pod's.",
            plan.trainer_disk_bytes / GIB,
            plan.replica_disk_bytes / GIB,
        )
    if plan.shortage:
        log.warning("This job is unlikely to fit in memory. %s `rljob plan` says what would.", plan.shortage)
    return plan

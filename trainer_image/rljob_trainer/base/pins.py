"""Pins the models and the date at a run's first start, so that every later attempt has the same models and prompts.

A branch on the Hub moves with every push, a folder may be overwritten, and some chat templates print today's date.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from rljob_api import Spec, pod
from rljob_api.base import Json
from rljob_api.inputs import ALL_LINEAR, FrozenModel, Pretrained
from rljob_trainer.base.disk import read_json

# Chat templates print the date by calling `strftime_now`. A run passes its pinned date under the same name.
DATE_VARIABLE = "strftime_now"
POLICY = "model"
TEACHER = "grpo.teacher"
ADAPTS_EXPERTS = "adaptsExperts"  # This pin says whether LoRA's default targets include the experts.
HAS_IMAGES = "hasImages"  # A job has this pin if its data has images, or if it has an environment.


def stored_pins(run: Path) -> Json:
    record = run / pod.JOB_RECORD
    return dict(read_json(record).get("pins", {})) if record.exists() else {}


def at_commit(field: str, model: Any, pins: Json) -> Any:
    return model.replace(revision=pins.get("models", {}).get(field, {}).get("commit", model.revision))


def pinned(spec: Spec, pins: Json) -> Spec:
    """Returns the spec with a commit in place of each branch, the chat template's date, and LoRA's targets."""
    spec = map_models(spec, lambda field, model: at_commit(field, model, pins))
    variables = {DATE_VARIABLE: pins["date"]} | (spec.model.chat_template_kwargs or {})
    lora = spec.model.lora
    if lora and not lora.targets and not pins[ADAPTS_EXPERTS]:
        lora = lora.replace(targets=[ALL_LINEAR])
    return spec.replace(model=spec.model.replace(chat_template_kwargs=variables, lora=lora))


def map_models(spec: Spec, change: Callable[[str, Pretrained | FrozenModel], Any]) -> Spec:
    """Returns the spec with each model replaced by `change(field, model)`, where `field` is the model's path."""
    rewards = [
        reward.replace(model=change(f"rewards[{at}].model", reward.model)) if reward.model else reward
        for at, reward in enumerate(spec.rewards)
    ]
    grpo = spec.grpo.replace(teacher=change(TEACHER, spec.teacher)) if spec.grpo and spec.teacher else spec.grpo
    return spec.replace(model=change(POLICY, spec.model), grpo=grpo, rewards=rewards)

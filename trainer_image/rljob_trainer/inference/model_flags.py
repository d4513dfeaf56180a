"""Chooses the settings of vLLM that depend on what kind of model it serves."""

import json
import re
from typing import Any

from rljob_api import Spec
from rljob_trainer.model_files.pretrained import has_experts, has_towers
from rljob_trainer.model_files.vision import vision_of

LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # vLLM's --max-lora-rank accepts only these values.
# vLLM may refuse to start if it is told to report routes together with one of these flags.
_AGAINST_ROUTES = re.compile(
    r"(-pp|-dcp|-pcp|-sc|--(pipeline-parallel|(decode|prefill)-context-parallel|no-enable-prefix-caching|spec"
    r"|kv-transfer|enable-dbo))"
)


def of_policy(spec: Spec, config: Any, has_images: bool = False) -> list[str]:
    flags = of_any_model(spec, config, has_images)
    if spec.model.lora and spec.sends_adapter(has_experts=has_experts(config)):
        rank = next(rank for rank in LORA_RANKS if rank >= spec.model.lora.rank)
        flags += [
            "--enable-lora",
            f"--max-lora-rank={rank}",
            f"--max-loras={min(spec.step_shape.max_staleness + 1, 8)}",
        ]
        if has_experts(config):  # With this flag, every model takes the experts' adapters as peft stores them.
            flags.append("--enable-mixed-moe-lora-format")
    if _reports_routes(spec, config):
        flags.append("--enable-return-routed-experts")
    return flags


def of_any_model(spec: Spec, config: Any, has_images: bool) -> list[str]:
    """Returns the flags for a policy or a teacher. In a job without images, vLLM needs no memory for a vision tower."""
    vision = vision_of(spec.model, config, spec.data.max_image_pixels) if has_images else None
    if not vision:
        return ["--language-model-only"] if has_towers(config) else []
    # The trainer scales images with Pillow. vLLM can do so too, but not for a model whose processor also takes videos.
    options = vision.options | ({} if hasattr(config, "video_token_id") else {"backend": "pil"})
    return ["--enable-scale-out", '--limit-mm-per-prompt={"video": 0}', f"--mm-processor-kwargs={json.dumps(options)}"]


def _reports_routes(spec: Spec, config: Any) -> bool:
    """Returns whether vLLM is to report the experts that it chose. Only its model runner for GPUs can."""
    is_wanted = spec.grpo and spec.grpo.router_replay and has_experts(config)
    is_ruled_out = any(_AGAINST_ROUTES.match(word.replace("_", "-")) for word in spec.generation.args)
    return bool(is_wanted and spec.vllm_gpus and not is_ruled_out)

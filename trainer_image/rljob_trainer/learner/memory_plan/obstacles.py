"""Finds settings that cannot work with a model, however much memory there is, from the model's configuration."""

import re
from collections.abc import Sequence
from typing import Any

from rljob_api import Spec
from rljob_trainer.model_files import quantized
from rljob_trainer.model_files.pretrained import load_config, max_length_of

# A matching flag in generation.args means that the user has overridden the setting, so its check is skipped.
_OWN_PARALLELISM = re.compile(r"(--tensor[-_]parallel[-_]size|-tp)\b")
_OWN_LENGTH = re.compile(r"--(max[-_]model[-_]len|hf[-_]overrides)\b")


def obstacles(spec: Spec) -> dict[str, str]:
    """Returns a sentence about each setting that cannot work, keyed by the field that is at fault."""
    config = load_config(spec.model)
    found = {"model": quantized.refusal(spec.model.name, config)}
    if spec.uses_vllm:
        found["generation.gpus"] = _uneven_heads("generation", spec.vllm_gpus, spec.generation.args, config)
    if spec.generates:
        found["maxTokens"] = _too_long(spec, config)
    if spec.teacher and spec.teacher_replicas:
        teacher_config = load_config(spec.teacher.as_pretrained(spec.model))
        found["grpo.teacher.gpus"] = _uneven_heads("grpo.teacher", spec.teacher.gpus, spec.teacher.args, teacher_config)
    return {field: sentence for field, sentence in found.items() if sentence}


def _uneven_heads(field: str, gpus: int, args: Sequence[str], config: Any) -> str | None:
    """Returns why vLLM cannot split the model's attention heads over `gpus` GPUs, or None if it can.

    vLLM gives each GPU an equal share of the heads, and copies the key heads if there are fewer of them than GPUs.
    """
    config = config.get_text_config()
    heads = getattr(config, "num_attention_heads", None)
    if not isinstance(heads, int) or any(map(_OWN_PARALLELISM.match, args)):
        return None
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    counts = [n for n in range(1, heads + 1) if heads % n == 0 and (key_heads % n == 0 or n % key_heads == 0)]
    if not gpus or gpus in counts:
        return None
    return (
        f"{field}.gpus is {gpus}, and vLLM cannot split the model's attention heads ({heads}, with {key_heads} for"
        f" keys) over that many GPUs. These numbers of GPUs work: {', '.join(map(str, counts[:8]))}."
    )


def _too_long(spec: Spec, config: Any) -> str | None:
    """Returns a message if the job's token limits exceed the model's context length.

    A prompt must leave room for its completion, and vLLM refuses to start with a longer limit than the model's.
    """
    positions = max_length_of(config)
    longest = spec.longest_sequence or 0
    is_validation_limit = spec.most_new_tokens == spec.validation.max_new_tokens
    new_tokens = "validation.maxNewTokens" if is_validation_limit else "maxNewTokens"
    if spec.named_environments:
        is_told_to_vllm = spec.vllm_replicas and not any(map(_OWN_LENGTH.match, spec.generation.args))
        if not is_told_to_vllm or longest <= _stretched(positions, config):
            return None
        excess = f"environment.maxTokens is {longest}"
    elif longest > positions:
        excess = f"data.maxPromptTokens and {new_tokens} add up to {longest}"
    elif spec.most_new_tokens >= positions:
        excess = f"{new_tokens} is {spec.most_new_tokens}"
    else:
        return None
    return f"{excess}, and the model has only {positions} positions. Lower that."


def _stretched(positions: int, config: Any) -> float:
    """Returns the model's context length as vLLM counts it, including the positions that a scaling of RoPE adds."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    factor = rope.get("factor") if rope.get("rope_type") in ("linear", "dynamic", "yarn") else None
    return float(max(positions, (rope.get("original_max_position_embeddings") or positions) * (factor or 1)))

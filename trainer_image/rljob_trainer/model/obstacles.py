"""Settings that cannot work with a model, whatever the memory. The model's configuration alone shows them."""

import re
from collections.abc import Sequence
from typing import Any

from rljob_api import Spec
from rljob_trainer.rendering.pretrained import load_config, max_length_of

# With these, generation.args takes over what is checked here.
_OWN_PARALLELISM = re.compile(r"(--tensor[-_]parallel[-_]size|-tp)\b")
_OWN_LENGTH = re.compile(r"--(max[-_]model[-_]len|hf[-_]overrides)\b")


def obstacles(spec: Spec) -> dict[str, str]:
    """Returns a sentence for each, by the field that is at fault."""
    config = load_config(spec.model)
    found = {"model": _quantization(spec, config)}
    if spec.uses_vllm:
        found["generation.gpus"] = _uneven_heads("generation", spec.vllm_gpus, spec.generation.args, config)
    if spec.vllm_replicas:
        found["maxTokens"] = _too_long(spec, config)
    if spec.teacher and spec.teacher_replicas:
        of_teacher = load_config(spec.teacher.as_pretrained(spec.model))
        found["grpo.teacher.gpus"] = _uneven_heads("grpo.teacher", spec.teacher.gpus, spec.teacher.args, of_teacher)
    return {field: sentence for field, sentence in found.items() if sentence}


def _quantization(spec: Spec, config: Any) -> str | None:
    text = config.get_text_config()
    settings = getattr(config, "quantization_config", None) or getattr(text, "quantization_config", None)
    if not settings:
        return None
    return (
        f"model {spec.model.name} has quantized weights ({settings.get('quant_method', 'of an unknown kind')!s:.40}),"
        " which cannot be trained. Name a release of the model in bfloat16."
    )


def _uneven_heads(field: str, gpus: int, args: Sequence[str], config: Any) -> str | None:
    """vLLM gives each GPU an equal share of the heads, and copies key heads where there are fewer than GPUs."""
    config = config.get_text_config()
    heads = getattr(config, "num_attention_heads", None)
    if not isinstance(heads, int) or any(map(_OWN_PARALLELISM.match, args)):
        return None
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    counts = [n for n in range(1, heads + 1) if heads % n == 0 and (key_heads % n == 0 or n % key_heads == 0)]
    if not gpus or gpus in counts:
        return None
    return (
        f"{field}.gpus is {gpus}, and vLLM cannot split the model's {heads} attention heads and {key_heads} key heads"
        f" over that many GPUs. It can over {', '.join(map(str, counts[:8]))}."
    )


def _too_long(spec: Spec, config: Any) -> str | None:
    """vLLM refuses to start with a longer sequence than the model has positions for."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    stretch = rope.get("factor") if rope.get("rope_type") in ("linear", "dynamic", "yarn") else None
    unstretched = rope.get("original_max_position_embeddings") if stretch else None
    positions = max(max_length_of(config), int((unstretched or max_length_of(config)) * (stretch or 1)))
    if (spec.longest_sequence or 0) <= positions or any(map(_OWN_LENGTH.match, spec.generation.args)):
        return None
    fields = "environment.maxTokens is" if spec.environment else "data.maxPromptTokens and maxNewTokens add up to"
    return f"{fields} {spec.longest_sequence}, and the model has only {positions} positions. Lower that to {positions}."

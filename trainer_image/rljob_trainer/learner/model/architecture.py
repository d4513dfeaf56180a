"""Reads how a transformers model is put together: its language model, its layers and their kinds."""

from typing import Any

from torch import nn
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
)

from rljob_trainer.model_files.pretrained import has_towers

FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"


def auto_class_of(config: Any, *, reward_model: bool) -> Any:
    """Returns the class that loads all of a model. AutoModelForCausalLM would leave some models' vision tower out."""
    if reward_model:
        return AutoModelForSequenceClassification
    reads_images = has_towers(config) and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if reads_images else AutoModelForCausalLM


def untrainable_kind(config: Any, *, reward_model: bool) -> str | None:
    """Returns what kind of model this is, if it is of a kind that rljob cannot train."""
    if config.is_encoder_decoder:
        return "an encoder with a decoder"
    # transformers loads BERT and its kin as causal language models, although their tokens see the tokens after them.
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        return "an encoder"
    auto_class = auto_class_of(config, reward_model=reward_model)
    if type(config) in auto_class._model_mapping or auto_class.__name__ in getattr(config, "auto_map", {}):
        return None
    return "a model that transformers has no score head for" if reward_model else "no causal language model"


def decoder_of(model: Any) -> Any:
    """Returns the part of a model that turns token ids into hidden states."""
    return model.get_decoder() if has_towers(model.config) else model.base_model


def language_parts(model: Any) -> list[nn.Module]:
    """Returns a model's decoder and its head. All other parts belong to the encoders for images or sound."""
    head = model.get_output_embeddings() or getattr(model, "score", None)
    return [part for part in (decoder_of(model), head) if part is not None]


def tower_weights(model: Any) -> dict[str, nn.Parameter]:
    """Returns the weights of the model's encoders for images or sound, by name."""
    if not has_towers(model.config):
        return {}
    language = {weight for part in language_parts(model) for weight in part.parameters()}
    return {name: weight for name, weight in model.named_parameters() if weight not in language}


def decoder_layers(model: Any) -> list[nn.Module]:
    """Returns the decoder's layers, which are taken to be its ModuleList that holds the most weights."""
    stacks = [module for module in decoder_of(model).modules() if isinstance(module, nn.ModuleList)]
    return list(max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()), default=[]))


def layer_kinds(config: Any, layers: int) -> list[str]:
    """Returns the kind of each layer in transformers' words, such as full_attention. `config` is the text's."""
    kind = SLIDING_ATTENTION if getattr(config, "sliding_window", None) else FULL_ATTENTION
    return list(getattr(config, "layer_types", None) or [kind] * layers)


def window_of(config: Any, kind: str) -> int | None:
    """Returns how many tokens a layer of this kind sees, or None if the layer has no sliding window."""
    return getattr(config, "sliding_window", None) if kind == SLIDING_ATTENTION else None

"""Makes tiny random models, and a task that they learn in seconds, for tests and for benchmarks of the operator."""

import json
from pathlib import Path
from typing import Any

from rljob_api.base import Json

SPECIAL = ["<pad>", "<s>", "</s>", "<end>", "<unk>", "<user>", "<assistant>", "<system>"]
ANSWERS = {"red": "one", "green": "two", "blue": "three", "grey": "four"}
WORDS = [*ANSWERS, *ANSWERS.values(), "say", "please", "now", "it", "a", "b", "c", "d"]
# This chat template has two traps. It writes a BOS token, which the tokenizer would add again, and it ends a turn with
# a token other than EOS.
TEMPLATE = (
    "<s>{% for m in messages %}<{{ m.role }}> {{ m.content }} <end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
_DECODER = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
_GROUPED = _DECODER | {"num_key_value_heads": 1, "head_dim": 32, "max_position_embeddings": 1024}
_WINDOWED = _GROUPED | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}
_HYBRID = _GROUPED | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [4, 2, 2],
    },
}
_GEMMA4 = _WINDOWED | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 64,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": len(SPECIAL + WORDS),
    "final_logit_softcapping": 30.0,
}
SHAPES: dict[str, Json] = {
    "llama": _GROUPED | {"tie_word_embeddings": True, "attention_dropout": 0.5},
    "mistral": _GROUPED | {"sliding_window": 4},
    "qwen2": _GROUPED,
    "qwen3": _GROUPED,
    "qwen3_moe": _GROUPED | _EXPERTS,
    "qwen3_next": _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3_5": _HYBRID,
    "qwen3_5_moe": _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 32},
    "gemma": _GROUPED,
    "gemma2": _WINDOWED | {"final_logit_softcapping": 1.0, "attn_logit_softcapping": 0.05},
    "gemma3_text": _WINDOWED,
    "gemma4_text": _GEMMA4
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "gpt_oss": _WINDOWED | _LOCAL_EXPERTS,
    "granite": _GROUPED | {"logits_scaling": 4.0},
    "granitemoe": _GROUPED | _LOCAL_EXPERTS | {"logits_scaling": 4.0},
    "lfm2": _GROUPED | {"layer_types": ["conv", "full_attention"]},
    "jamba": _GROUPED | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False},
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 2},
}
# The real checkpoints of these shapes have a vision tower, and so the tiny ones have one too.
_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
TOWERS: dict[str, Json] = {"qwen3_5": _TOWER, "qwen3_5_moe": _TOWER}


def make_model(folder: Path, shape: str = "llama", **changes: Any) -> Path:
    """Writes a random model of one of the SHAPES, with `changes` to its configuration, and a tokenizer of WORDS."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import AutoConfig, GenerationConfig, PreTrainedTokenizerFast
    from transformers.models.auto.tokenization_auto import MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS

    from rljob_trainer.learner.model.architecture import auto_class_of

    vocabulary = {word: at for at, word in enumerate(SPECIAL + WORDS)}
    core = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    core.add_special_tokens(SPECIAL)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )
    if shape in MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS:
        # transformers would load the real model's class of tokenizer, which drops our words. An auto_map prevents that.
        tokenizer.init_kwargs["auto_map"] = {"AutoTokenizer": [None, "TokenizersBackend"]}
    tokenizer.save_pretrained(folder)
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    torch.manual_seed(0)
    text = {"vocab_size": len(vocabulary), "initializer_range": 0.05, **ids, **SHAPES[shape], **changes}
    parts = {"text_config": text, "vision_config": TOWERS[shape]} if shape in TOWERS else text
    config = AutoConfig.for_model(shape, **parts)
    model = auto_class_of(config, reward_model=False).from_config(config)
    for name, parameter in model.named_parameters():
        # A state that fades fast would hide a leak between sequences, and a bias of 0 would hide a lost bias.
        if name.endswith("A_log"):
            torch.nn.init.constant_(parameter, -3.0)
        elif name.endswith(("_proj_bias", "sinks")):
            torch.nn.init.normal_(parameter, std=0.5 if name.endswith("sinks") else 0.05)
    # The saved sampling settings are a trap for tests: an engine must ignore them.
    model.generation_config = GenerationConfig(do_sample=True, top_k=1, repetition_penalty=3.0, eos_token_id=2)
    model.save_pretrained(folder)
    return folder


def quantize(folder: Path, method: str) -> Path:
    """Rewrites a tiny model as real checkpoints are quantized: with fp8 in blocks, or gpt-oss with mxfp4.

    The MXFP4 values are new random ones.
    """
    import torch
    from safetensors.torch import load_file, save_file

    torch.manual_seed(0)
    tensors = load_file(folder / "model.safetensors")
    for name, weight in list(tensors.items()):
        if method == "fp8" and name.endswith("_proj.weight"):
            blocks = weight.unflatten(1, (-1, 16)).unflatten(0, (-1, 16))
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            tensors[name] = (blocks / scales).view(weight.shape).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()
        elif method == "mxfp4" and name.endswith("_proj"):
            experts, inputs, outputs = tensors.pop(name).shape
            tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(119, 123, (experts, outputs, inputs // 32), dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = {"quant_method": method} | ({"weight_block_size": [16, 16]} if method == "fp8" else {})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _lines(rows: list[Json]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def data_map() -> Json:
    def rows(*openings: str) -> list[Json]:
        return [
            {"prompt": f"{start} {word}", "answer": answer} for start in openings for word, answer in ANSWERS.items()
        ]

    def pairs(*openings: str) -> list[Json]:
        wrong = ("a", "b", "it")
        return [{"prompt": r["prompt"], "chosen": r["answer"], "rejected": w} for r in rows(*openings) for w in wrong]

    files = {
        "train.jsonl": _lines(rows("say", "please say", "now say")),
        "validation.jsonl": _lines(rows("now please say", "say say")[:7]),
        "pairs.jsonl": _lines(pairs("say", "please say")),
        "held-out-pairs.jsonl": _lines(pairs("now say")[:7]),
    }
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "tiny"}, "data": files}


def policy_job(model: Path | str, /, name: str = "tiny", **changes: Any) -> Json:
    """Returns a tiny GRPO job.

    `changes` are a JSON merge patch of the spec: objects merge, None removes a field, and a list replaces a list.
    """
    spec = {
        "model": {"name": str(model), "dtype": "float32"},
        "data": _data("train.jsonl", "validation.jsonl"),
        "grpo": {"promptsPerStep": 8, "generationsPerPrompt": 16, "maxNewTokens": 1},
        "rewards": [{"exactMatch": {}}],
        "optimizer": {"learningRate": 0.002},
        "validation": {"everySteps": 2},
        "maxSteps": 4,
        "trainer": {"gpus": 0},
        "generation": {"engine": "transformers", "gpus": 0},
    }
    return _job(name, patched(spec, changes))


def reward_model_job(model: Path | str, /, name: str = "tiny-rm", **changes: Any) -> Json:
    """Returns a tiny job that trains a reward model. `changes` are applied as in `policy_job`."""
    data = _data("pairs.jsonl", "held-out-pairs.jsonl")
    spec = policy_job(model, data=data, grpo=None, rewards=None, rewardModel={"pairsPerStep": 7})["spec"]
    return _job(name, patched(spec, changes))


def sft_job(model: Path | str, /, name: str = "tiny-sft", **changes: Any) -> Json:
    """Returns a tiny SFT job. `changes` are applied as in `policy_job`."""
    spec = policy_job(model, grpo=None, rewards=None, sft={"samplesPerStep": 6, "maxNewTokens": 2})["spec"]
    return _job(name, patched(spec, changes))


def dpo_job(model: Path | str, /, name: str = "tiny-dpo", **changes: Any) -> Json:
    """Returns a tiny DPO job. `changes` are applied as in `policy_job`."""
    spec = reward_model_job(model, rewardModel=None, dpo={"pairsPerStep": 7})["spec"]
    return _job(name, patched(spec, changes))


def sweep_of(job: Json, parameters: Json, **fields: Any) -> Json:
    """Returns an RLSweep that has the job's name, and the job's spec as its template."""
    spec = {"template": job["spec"], "parameters": parameters} | patched({}, fields)
    return _job(job["metadata"]["name"], spec) | {"kind": "RLSweep"}


def pacing(seconds: float) -> str:
    """Returns the source of a slow reward `pace`. It favours one completion, so that a job never loses its signal."""
    scores = "[0.001] + [0] * (len(completions) - 1)"
    return f"import time\ndef pace(completions):\n    time.sleep({seconds})\n    return {scores}\n"


def bucket_secret(variables: dict[str, str]) -> Json:
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "bucket"}, "stringData": variables}


def in_bucket(job: Json, uri: str) -> Json:
    """Returns a job with its run in a bucket. The trainer gets its credentials from the Secret of `bucket_secret`."""
    pod = job["spec"]["trainer"].get("template", {}).get("spec", {})
    (container,) = pod.get("containers", [{"name": "trainer"}])
    containers = [container | {"envFrom": [{"secretRef": {"name": "bucket"}}]}]
    changes = {"storage": {"uri": uri}, "trainer": {"template": {"spec": {"containers": containers}}}}
    return dict(patched(job, {"spec": changes}))


def after(job: str) -> Json:
    """Returns the value of `model` that makes a job start from the model that another job has trained."""
    return {"name": None, "fromJob": job}


def nested_json(document: Json, depth: int) -> bytes:
    """Returns the document as JSON, with each "NESTED" replaced by lists nested too deeply for json.dumps."""
    return json.dumps(document).replace('"NESTED"', "[" * depth + "]" * depth).encode()


def _job(name: str, spec: Json) -> Json:
    return {"apiVersion": "rljob.dev/v1alpha1", "kind": "RLJob", "metadata": {"name": name}, "spec": spec}


def patched(base: Any, patch: Any) -> Any:
    """Returns `base` with a JSON merge patch applied."""
    if not isinstance(patch, dict):
        return patch
    base = base if isinstance(base, dict) else {}
    merged = base | {key: patched(base.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in merged.items() if value is not None}


def _data(train: str, validation: str) -> Json:
    return {
        "train": {"configMap": {"name": "tiny", "key": train}},
        "validation": [{"name": "held-out", "configMap": {"name": "tiny", "key": validation}}],
    }

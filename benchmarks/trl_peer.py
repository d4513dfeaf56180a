"""Runs the TRL side of a benchmark, in TRL's own Python environment, on a job that benchmarks.measure has written."""

import errno
import json
import pkgutil
import re
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, Image
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoProcessor,
    AutoTokenizer,
    TrainerCallback,
)
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, RewardConfig, RewardTrainer, SFTConfig, SFTTrainer

from rljob_trainer.workers.rewards.math_match import math_match
from rljob_trainer.workers.rewards.text_match import exact_match

CUDA_OUT_OF_MEMORY = 2  # CUDA calls this error code cudaErrorMemoryAllocation.


def passes(term: dict[str, Any], text: str, answer: str) -> bool:
    if "regex" in term:
        return bool(re.search(term["regex"]["pattern"], text, re.DOTALL))
    return (math_match if "math" in term else exact_match)(text, answer)


class Recorder(TrainerCallback):  # type: ignore[misc]
    """Writes metrics.jsonl as rljob does, and applies the same stop rule."""

    def __init__(self, job: dict[str, Any], validate: Any, output: Path) -> None:
        self._job = job
        self._validate = validate
        self._output = output
        self._since = time.perf_counter()
        self._generate = 0.0
        self._tokens = 0

    def generated(self, answers: list[list[int]]) -> None:
        self._generate = time.perf_counter() - self._since
        self._tokens = sum(map(len, answers))

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._since = time.perf_counter()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" not in logs:
            return
        spec = self._job["spec"]
        step = state.global_step
        ended = time.perf_counter()
        validation = {}
        if spec.get("stop") and step % spec["validation"]["everySteps"] == 0:
            validation = self._validate()
            control.should_training_stop |= validation["accuracy"] >= spec["stop"]["threshold"]
        now = time.perf_counter()
        timing = {"generate": self._generate, "train": ended - self._since - self._generate, "validate": now - ended}
        line = {
            "step": step,
            "train": {"loss": logs["loss"], "tokens": self._tokens},
            "rollout": {"generated_tokens": self._tokens, "tool_calls_mean": logs.get("tools/call_frequency")},
            "validation": {spec["data"]["validation"][0]["name"]: validation} if validation else {},
            "timing": timing | {"total": now - self._since},
        }
        with (self._output / "metrics.jsonl").open("a") as file:
            print(json.dumps(line), file=file)
        self._since = now


def main(job: dict[str, Any], output: Path) -> None:
    spec = job["spec"]
    micro = job["micro_batch"]
    optimizer = job["spec"]["optimizer"]
    name = spec["model"]["name"]
    grpo = spec.get("grpo")
    device = "cuda" if spec["trainer"]["gpus"] else "cpu"
    batch = job["batch"]
    common = {
        "output_dir": output,
        "use_cpu": device == "cpu",
        "bf16": job["bfloat16"],
        "gradient_checkpointing": False,
        "per_device_train_batch_size": micro,
        "gradient_accumulation_steps": batch // micro,
        "optim": "adamw_torch_fused",
        "learning_rate": optimizer["learningRate"],
        "weight_decay": optimizer["weightDecay"],
        "warmup_steps": optimizer["warmupSteps"],
        "lr_scheduler_type": optimizer["schedule"].replace("constant", "constant_with_warmup"),
        "max_grad_norm": optimizer["maxGradNorm"],
        "max_steps": spec["maxSteps"],
        "seed": spec["seed"],
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    } | job["settings"]
    tokenizer = AutoTokenizer.from_pretrained(name)
    train = Dataset.from_list(job["train"])
    if "sft" in spec or "dpo" in spec:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        configure, kind = (SFTConfig, SFTTrainer) if "sft" in spec else (DPOConfig, DPOTrainer)
        config = configure(**common, max_length=None, train_sampling_strategy="sequential")
        trainer = kind(model, args=config, train_dataset=train, processing_class=tokenizer)
    elif not grpo:
        model = AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32)
        config = RewardConfig(**common, max_length=None, train_sampling_strategy="sequential")
        trainer = RewardTrainer(model, config, train_dataset=train, processing_class=tokenizer)
    else:
        has_images = "image" in train.column_names
        model = (AutoModelForImageTextToText if has_images else AutoModelForCausalLM).from_pretrained(
            name, dtype=torch.float32
        )
        if has_images:
            train = train.cast_column("image", Image())
            tokenizer = AutoProcessor.from_pretrained(name, backend="pil", **job["processor"])
            for tower in (model.model.vision_model, model.model.connector):
                tower.requires_grad_(False)

        def reward(completions: list[Any], completion_ids: Any, answer: Any = None, **_: Any) -> list[float]:
            recorder.generated(completion_ids)
            if "environment" in spec:
                return [0] * len(completions)
            if "rollouts" in job:
                return [at % 2 for at in range(len(completions))]
            return [
                sum(term["weight"] * passes(term, reply[0]["content"], right) for term in spec["rewards"])
                for reply, right in zip(completions, answer, strict=True)
            ]

        sampling = {
            "max_completion_length": grpo["maxNewTokens"],
            "temperature": grpo["temperature"],
            "top_p": grpo["topP"],
        }
        config = GRPOConfig(**sampling | common, num_generations=grpo["generationsPerPrompt"], shuffle_dataset=False)
        given = (
            {"rollout_func": lambda _, trainer: job["rollouts"][trainer.state.global_step]} if "rollouts" in job else {}
        )
        if "environment" in spec:
            given["environment_factory"] = pkgutil.resolve_name(spec["environment"]["factory"])
        trainer = GRPOTrainer(model, reward, config, train_dataset=train, processing_class=tokenizer, **given)

    @torch.no_grad()
    def validate() -> dict[str, float]:
        """Measures one greedy answer a row, generated in batches, which is TRL's cheapest way."""
        right = 0
        tokens = 0
        rows = job["validation"]
        model.eval()
        for chunk in (rows[at : at + 64] for at in range(0, len(rows), 64)):
            options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
            chats = [row["prompt"] for row in chunk]
            prompts = tokenizer.apply_chat_template(chats, **options, tokenizer_kwargs={"padding_side": "left"}).to(
                device
            )
            with torch.autocast(device, torch.bfloat16, enabled=job["bfloat16"]):
                ids = model.generate(**prompts, max_new_tokens=grpo["maxNewTokens"], do_sample=False, use_cache=True)
            answers = ids[:, prompts["input_ids"].shape[1] :].tolist()
            # An answer is padded after its end-of-turn token, which was sampled too.
            end = tokenizer.eos_token_id
            tokens += sum(answer.index(end) + 1 if end in answer else len(answer) for answer in answers)
            texts = tokenizer.batch_decode(answers, skip_special_tokens=True)
            right += sum(
                all(passes(spec["rewards"][at], text, row["answer"]) for at in job["judges"])
                for text, row in zip(texts, chunk, strict=True)
            )
        model.train()
        return {"accuracy": right / len(rows), "generated_tokens": tokens}

    trainer.add_callback(recorder := Recorder(job, validate, output))
    trainer.train()


if __name__ == "__main__":
    try:
        main(json.loads(Path(sys.argv[1], "job.json").read_text()), Path(sys.argv[1]))
    except (torch.OutOfMemoryError, torch.AcceleratorError) as error:
        if isinstance(error, torch.AcceleratorError) and getattr(error, "error_code", None) != CUDA_OUT_OF_MEMORY:
            raise
        print(error, file=sys.stderr)
        sys.exit(errno.ENOMEM)  # benchmarks.measure turns this exit status into OutOfMemory.

"""`rljob plan`: what fits, from the model's configuration alone."""

import json
import math
import re
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace

import torch
import transformers

from rljob_api import InputError, Spec
from rljob_api.base import Json
from rljob_api.inputs import Lora
from rljob_api.manifest import read_manifest
from rljob_api.resources import trainer_needs
from rljob_cli.local import before_training, relative_to, with_trials
from rljob_operator.decide.children import DEFAULT_SIZE
from rljob_trainer.model.hardware import compute_dtype, device_memory
from rljob_trainer.model.plan import GIB, USABLE, VLLM_BYTES, Hardware, Plan, Planner
from rljob_trainer.model.planning import planner_for, teacher_size
from rljob_trainer.rendering.pretrained import load_config, max_length_of

ASSUMED_GPU_GIB = 80
ASSUMED_PROMPT_TOKENS = 1024
MOST_GPUS = 1024  # that advice looks at
GPUS_PER_NODE = 8


def plan(arguments: Namespace) -> int:
    transformers.logging.set_verbosity_error()
    fits = True
    for job in before_training(with_trials(read_manifest(arguments.file, arguments.set), alike=False)):
        report = describe(relative_to(job.spec, arguments.file.resolve().parent), arguments.gpu_memory)
        print(json.dumps(report) if arguments.json else as_text(job.metadata.name, report))
        fits = fits and report["fits"]
    return 0 if fits else InputError.exit_status


def describe(spec: Spec, gpu_gib: float | None, longest: int | None = None) -> Json:
    """Given `gpu_gib`, a job for the CPU is planned as if each of its pods had one such GPU.

    `longest` is the data's longest sequence, where that is known.
    """
    if gpu_gib is not None and not 0 < gpu_gib < 2**20:
        raise InputError(f"--gpu-memory is {gpu_gib:g}. Give the memory of one GPU in GiB, such as 80.")
    if gpu_gib and not spec.trainer.gpus:
        spec = spec.replace(trainer=spec.trainer.replace(gpus=1))
    planner = planner_for(spec, longest or _longest(spec), _hardware(spec, gpu_gib))
    chosen = planner.plan()
    serving = list(_serving_advice(planner))
    return {
        "fits": chosen.fits and not serving,
        **chosen.summary().to_json(),
        "checkpointGiB": round(chosen.checkpoint_bytes / GIB, 2),
        "cpus": trainer_needs(spec).cpus,
        "device": "GPU" if spec.trainer.gpus else "CPU",
        "deviceGiB": round(planner.hardware.memory_bytes / GIB, 2),
        "shards": chosen.shards,
        "advice": [
            *(() if chosen.fits else _ways_to_fit(planner)),
            *serving,
            *_notes(spec, chosen, assumed=not longest and not spec.environment),
        ],
    }


def _longest(spec: Spec) -> int:
    if spec.environment:
        return spec.episode_tokens(max_length_of(load_config(spec.model)))
    shape = spec.step_shape
    tokens = (shape.max_tokens or spec.data.max_prompt_tokens or ASSUMED_PROMPT_TOKENS) + spec.most_new_tokens
    return min(tokens, max_length_of(load_config(spec.model)))


def _hardware(spec: Spec, gpu_gib: float | None) -> Hardware:
    trainer = spec.trainer
    device = torch.device("cuda" if trainer.gpus else "cpu")
    if trainer.gpus and (gpu_gib or not torch.cuda.is_available()):
        memory = int((gpu_gib or ASSUMED_GPU_GIB) * GIB)
        value_bytes = 4 if spec.model.dtype == "float32" else 2
    else:
        memory = device_memory(device)
        value_bytes = compute_dtype(spec.model.dtype, device).itemsize
    return Hardware(memory, device.type, value_bytes, trainer.replicas * trainer.ranks_per_pod, trainer.ranks_per_pod)


def _ways_to_fit(planner: Planner) -> Iterator[str]:
    """Each is one change that has been planned too, and fits."""
    spec = planner.spec
    changes = {
        "Unset trainer.microBatchTokens": spec.replace(trainer=spec.trainer.replace(micro_batch_tokens=None)),
        "Set model.lora": spec.replace(model=spec.model.replace(lora=spec.model.lora or Lora())),
        "Set model.dtype to bfloat16": spec.replace(model=spec.model.replace(dtype="bfloat16")),
        "Give vLLM GPUs of its own": spec.replace(generation=spec.generation.replace(engine="vllm", colocate=False)),
    }
    found = False
    for change, other in changes.items():
        hardware = replace(planner.hardware, value_bytes=2) if other.model.dtype == "bfloat16" else planner.hardware
        if other != spec and (smaller := planner_for(other, planner.longest, hardware).plan()).fits:
            found = True
            yield f"{change}: it then needs {smaller.peak_bytes / GIB:.1f} GiB, and fits."
    ranks = planner.hardware.ranks
    while spec.trainer.gpus and (ranks := 2 ** ranks.bit_length()) <= MOST_GPUS:
        per_pod = min(ranks, GPUS_PER_NODE)
        if replace(planner, hardware=replace(planner.hardware, ranks=ranks, ranks_per_pod=per_pod)).plan().fits:
            yield f"Train on {ranks} such GPUs: trainer.replicas {ranks // per_pod} and trainer.gpus {per_pod}."
            return
    if not found:
        yield "No one change makes it fit. Use larger GPUs, a smaller model or shorter sequences."


def _serving_advice(planner: Planner) -> Iterator[str]:
    """If a vLLM pod cannot hold its model and the cache of one sequence."""
    spec = planner.spec
    hardware = planner.hardware
    servers = {"generation": (planner.size, spec.generation.gpus)} if spec.vllm_replicas else {}
    if spec.teacher and spec.teacher_replicas:
        servers["grpo.teacher"] = teacher_size(spec), spec.teacher.gpus
    for field, (size, gpus) in servers.items():
        needed = hardware.value_bytes * (size.parameters + size.cache_values * planner.longest)
        room = USABLE * hardware.memory_bytes - VLLM_BYTES
        if gpus and spec.trainer.gpus and needed > gpus * room:
            remedy = f"Set {field}.gpus to {2 ** math.ceil(math.log2(needed / room))}." if room > 0 else ""
            yield f"A vLLM server needs {needed / GIB:.1f} GiB for the model and one sequence. {remedy}".strip()


def _notes(spec: Spec, chosen: Plan, *, assumed: bool) -> Iterator[str]:
    if assumed and not spec.step_shape.max_tokens and not spec.data.max_prompt_tokens:
        yield (
            f"This assumes prompts of up to {ASSUMED_PROMPT_TOKENS} tokens, since data.maxPromptTokens is unset."
            " The job plans again with its longest."
        )
    kept = spec.checkpoint.keep_last + spec.checkpoint.keep_best + 1  # and the one being written
    size = spec.storage.size or DEFAULT_SIZE
    if not spec.storage.claim_name and kept * chosen.checkpoint_bytes > _quantity_bytes(size):
        needed = math.ceil(kept * chosen.checkpoint_bytes / GIB)
        yield f"Raise storage.size from {size}: up to {kept} checkpoints take {needed}Gi."


def _quantity_bytes(size: str) -> float:
    number, prefix, binary = re.split("([MGTP])", size)
    return float(float(number) * (1024 if binary else 1000) ** ("MGTP".index(prefix) + 2))


def as_text(name: str, report: Json) -> str:
    device = f"GPUs of {report['deviceGiB']:g} GiB" if report["device"] == "GPU" else "this machine's memory"
    rows = {
        "Peak memory": f"{report['peakGiB']:.1f} GiB a rank",
        "Micro-batch": f"{report['microBatchTokens']} tokens",
        "Activation checkpointing": "on" if report["activationCheckpointing"] else "off",
        "Ranks that share a copy": report["shards"],
        "Host memory and CPUs": f"{report['hostMemoryGiB']} GiB and {report['cpus']} for a trainer pod",
        "A checkpoint": f"{report['checkpointGiB']:.1f} GiB",
    }
    lines = [f"{name} {'fits' if report['fits'] else 'does not fit'} {device}."]
    lines += [f"  {label:26}{value}" for label, value in rows.items()]
    return "\n".join([*lines, *report["advice"]])

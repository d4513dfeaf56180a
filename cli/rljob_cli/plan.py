"""`rljob plan` estimates whether a job fits in memory, from the model's configuration alone."""

import json
from argparse import Namespace
from collections.abc import Iterator

import torch
import transformers

from rljob_api import InputError, Spec
from rljob_api.base import Json
from rljob_api.manifest import read_manifest
from rljob_api.resources import trainer_needs
from rljob_cli.fitting import Fit, remedies
from rljob_cli.local import before_training, relative_to, with_trials
from rljob_trainer.base.images import DIGEST_BYTES, MAX_SIDE, marked, name_of
from rljob_trainer.learner.hardware import compute_dtype, device_memory
from rljob_trainer.learner.memory_plan.plan import GIB, Hardware
from rljob_trainer.learner.memory_plan.planning import planner_for
from rljob_trainer.model_files.pretrained import load_config, max_length_of
from rljob_trainer.text.renderer import Renderer

ASSUMED_GPU_GIB = 80
ASSUMED_PROMPT_TOKENS = 1024
ASSUMED_GPUS_PER_NODE = 8


def plan(arguments: Namespace) -> int:
    transformers.logging.set_verbosity_error()
    fits = True
    for job in before_training(with_trials(read_manifest(arguments.file, arguments.set), alike=False)):
        spec = relative_to(job.spec, arguments.file.resolve().parent)
        report = describe(spec, arguments.gpu_memory, gpus_per_node=arguments.gpus_per_node)
        print(json.dumps(report) if arguments.json else as_text(job.metadata.name, report))
        fits = fits and report["fits"]
    return 0 if fits else InputError.exit_status


def describe(
    spec: Spec,
    gpu_gib: float | None,
    longest: int | None = None,
    gpus_per_node: int | None = None,
    image_patches: int = 0,
) -> Json:
    """Returns the memory plan of a job, with the reasons why the job cannot run and advice on what to change.

    If `gpu_gib` is given, a job for the CPU is planned as if each trainer pod had one such GPU. `longest` is the length
    of the data's longest sequence, and `image_patches` the size of its largest image, where those are known.
    """
    if gpu_gib is not None and not 0 < gpu_gib < 2**20:
        raise InputError(f"--gpu-memory is {gpu_gib:g}. Give the memory of one GPU in GiB, such as 80.")
    if gpus_per_node is not None and gpus_per_node < 1:
        raise InputError(f"--gpus-per-node is {gpus_per_node}. Give the number of GPUs in one node, such as 8.")
    if gpu_gib and not spec.trainer.gpus:
        spec = spec.replace(trainer=spec.trainer.replace(gpus=1))
    planner = planner_for(spec, longest or _longest(spec), _hardware(spec, gpu_gib), image_patches)
    node = gpus_per_node or max(ASSUMED_GPUS_PER_NODE, spec.trainer.gpus, spec.generation.gpus)
    fit = Fit(planner, node, knows_nodes=bool(gpus_per_node))
    return {
        "fits": not fit.causes,
        **fit.plan.summary().to_json(),
        "checkpointGiB": round(fit.plan.checkpoint_bytes / GIB, 2),
        **({"imagesGiB": round(planner.tower_bytes / GIB, 2)} if planner.tower_bytes else {}),
        "cpus": trainer_needs(spec).cpus,
        "device": "GPU" if spec.trainer.gpus else "CPU",
        "deviceGiB": round(planner.hardware.memory_bytes / GIB, 2),
        "shards": fit.plan.dims.shards,
        "causes": list(fit.causes.values()),
        "advice": [*remedies(fit), *_notes(fit, assumed=not longest and spec.has_single_turns)],
    }


def _longest(spec: Spec) -> int:
    positions = max_length_of(load_config(spec.model))
    shape = spec.step_shape
    tokens = (shape.max_tokens or spec.data.max_prompt_tokens or ASSUMED_PROMPT_TOKENS) + spec.most_new_tokens
    of_episodes = spec.episode_tokens(positions) if spec.named_environments else 0
    if spec.names_images and not shape.max_tokens and not spec.data.max_prompt_tokens:
        tokens += _tokens_of_an_image(spec)
    return max(min(tokens, positions) * spec.has_single_turns, of_episodes)


def _tokens_of_an_image(spec: Spec) -> int:
    """Returns how many tokens the largest square image takes."""
    renderer = Renderer(spec.model, spec.data.max_image_pixels)
    largest = marked(name_of(bytes(DIGEST_BYTES), MAX_SIDE, MAX_SIDE))
    return len(renderer.images.encode(largest)) if renderer.images else 0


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


def _notes(fit: Fit, *, assumed: bool) -> Iterator[str]:
    spec = fit.spec
    if assumed and not spec.step_shape.max_tokens and not spec.data.max_prompt_tokens:
        yield (
            f"This assumes prompts of up to {ASSUMED_PROMPT_TOKENS} tokens{' and one image' * spec.names_images}, since"
            " data.maxPromptTokens is unset. The job plans again with its longest."
        )
    positions = max_length_of(load_config(spec.model))
    if (spec.longest_sequence or spec.step_shape.max_tokens or 0) > positions and "maxTokens" not in fit.causes:
        yield f"The model has {positions} positions, so no sequence is longer than that, whatever the job allows."
    # Problems with default storage settings only get advice, and do not make the plan fail. The nodes may be larger
    # than assumed, and `rljob run` creates no PersistentVolumeClaim.
    notes = fit.crowding, fit.small_volume, fit.own_disks
    yield from (note for note in notes if note and note not in fit.causes.values())


def as_text(name: str, report: Json) -> str:
    device = f"GPUs of {report['deviceGiB']:g} GiB" if report["device"] == "GPU" else "this machine's memory"
    rows = {
        "Peak memory": f"{report['peakGiB']:.1f} GiB a rank",
        **({"Of that, for images": f"{report['imagesGiB']:.1f} GiB"} if "imagesGiB" in report else {}),
        "Micro-batch": f"{report['microBatchTokens']} tokens",
        "Activation checkpointing": "on" if report["activationCheckpointing"] else "off",
        "Ranks that share a copy": report["shards"],
        "Context parallelism": report["contextParallel"],
        "Expert parallelism": report["expertParallel"],
        "Host memory": f"{report['hostMemoryGiB']} GiB for each trainer pod",
        "CPUs": f"{report['cpus']} for each trainer pod",
        "A checkpoint": f"{report['checkpointGiB']:.1f} GiB",
    }
    lines = [f"{name} fits {device}." if report["fits"] else f"{name} does not fit, as planned for {device}:"]
    lines += report["causes"]
    lines += [f"  {label:26}{value}" for label, value in rows.items()]
    return "\n".join([*lines, *report["advice"]])

"""Implements the commands of generation pods and teacher pods. Each command replaces its process with `vllm serve`."""

import os
import secrets
import shutil
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from rljob_api import InputError, Spec, pod
from rljob_api.buckets import is_address
from rljob_api.errors import JobError
from rljob_api.inputs import FrozenModel, Pretrained
from rljob_trainer.base.cpus import with_thread_limits
from rljob_trainer.base.pins import HAS_IMAGES, POLICY, TEACHER, at_commit, stored_pins
from rljob_trainer.base.pod_context import PodContext
from rljob_trainer.base.processes import die_with_parent
from rljob_trainer.inference import model_flags
from rljob_trainer.inference.engine import SERVED_NAME
from rljob_trainer.model_files.pretrained import load_config, loading
from rljob_trainer.model_files.quantized import quantization_of
from rljob_trainer.storage.compile_cache import CompileCache
from rljob_trainer.storage.layout import MODEL_INPUTS
from rljob_trainer.storage.opening import bucket_at, store_at

POLL_SECONDS = 0.2
BUCKET_POLL_SECONDS = 1.0
# Without TORCH_COMPILE_DISABLE, the first request would wait for a C++ compiler.
ON_THE_CPU = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCH_COMPILE_DISABLE": "1"}
TEACHER_ARGUMENT = "teacher"  # With this command-line argument, the module serves the teacher.


def find_vllm() -> str:
    if program := shutil.which("vllm") or shutil.which("vllm", path=Path(sys.executable).parent):
        return program
    raise InputError("vllm is not on PATH. Install rljob[vllm], or set spec.generation.engine=transformers.")


def arguments(
    spec: Spec, dtype: str, address: str, port: int, sizes: Sequence[str] = (), *, has_images: bool = False
) -> list[str]:
    """Returns vLLM's arguments for the policy. `sizes` holds a colocated server's flags, from the trainer's plan.

    The spec's own arguments come last, because vLLM takes the last value of a repeated flag.
    """
    options: dict[str, object] = {
        "max-model-len": spec.longest_sequence or "auto",
        # With this mode, vLLM reports log-probabilities after temperature and topP, as the trainer computes them.
        "logprobs-mode": "processed_logprobs",
        "seed": secrets.randbits(31),  # With a fixed seed, every replica and restart would draw the same numbers.
        "worker-extension-cls": "rljob_vllm.worker_extension.WorkerExtension",
    }
    flags = ["--enable-sleep-mode"] if spec.colocated and spec.vllm_gpus else []
    flags += model_flags.of_policy(spec, load_config(spec.model), has_images)
    common = _serve(spec.model, spec.vllm_gpus, dtype, address, port)
    return [*common, *_words(options), *flags, *sizes, *spec.generation.args]


def _serve(model: Pretrained, gpus: int, dtype: str, address: str, port: int) -> list[str]:
    options: dict[str, object] = {
        "host": address,
        "port": port,
        "served-model-name": SERVED_NAME,
        "dtype": dtype,
        "tensor-parallel-size": max(gpus, 1),
        "generation-config": "vllm",  # With this setting, vLLM ignores the model's own top_k and penalties.
        "middleware": "rljob_vllm.guard.Guard",
    }
    flags = ["--disable-uvicorn-access-log"]
    if model.revision:
        options["revision"] = model.revision
    if model.trust_remote_code:
        flags.append("--trust-remote-code")
    if not gpus:
        flags.append("--enforce-eager")
    return ["serve", model.name, *_words(options), *flags]


def _words(options: Mapping[str, object]) -> list[str]:
    return [word for name, value in options.items() for word in (f"--{name}", str(value))]


def variables(model: Pretrained, gpus: int, inherited: Mapping[str, str]) -> dict[str, str]:
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": inherited[pod.ADDRESS]}
    if not gpus:
        defaults |= ON_THE_CPU
    search = [str(Path(__file__).with_name("vllm_plugin")), *filter(None, [inherited.get("PYTHONPATH")])]
    return {
        **defaults,
        **with_thread_limits(inherited, max(gpus, 1)),
        # vLLM's development mode opens the routes that pause, sleep and call our WorkerExtension.
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1" if model.lora else "0",
        "PYTHONPATH": os.pathsep.join(search),
        "RLJOB_BOOT": secrets.token_hex(8),
    }


def wait_for_checks(marker: str, run: Path) -> None:
    """Waits until the trainer has checked the data and the rewards. If the checks fail, this process is killed.

    If the marker is in a bucket, the pod then fills its own working copy of `run` with what loading a model needs.
    """
    folder, _, name = marker.rpartition("/")
    bucket = bucket_at(folder) if is_address(marker) else None
    is_there = partial(bucket.entry, name) if bucket else Path(marker).exists
    if not is_there():
        print("Waiting for the trainer to check the data and the rewards.", file=sys.stderr, flush=True)
    while not is_there():
        time.sleep(BUCKET_POLL_SECONDS if bucket else POLL_SECONDS)
    if bucket:
        store_at(run).pull(MODEL_INPUTS)


def teacher_arguments(spec: Spec, dtype: str, address: str, port: int, *, has_images: bool = False) -> list[str]:
    """Returns vLLM's arguments for a teacher.

    vLLM does not plan memory for the log-probabilities of a whole prompt, so a larger share of the GPU is left free.
    """
    assert spec.teacher
    options: dict[str, object] = {"max-model-len": "auto"}
    if spec.teacher.gpus:
        options["gpu-memory-utilization"] = 0.8
    flags = [*_words(options), *model_flags.of_any_model(spec, load_config(spec.model), has_images), *spec.teacher.args]
    return [*_serve(spec.model, spec.teacher.gpus, dtype, address, port), *flags]


def as_vllm_loads_it(model: Pretrained, *, is_trained: bool) -> Pretrained:
    """Downloads a model from S3, or merges an adapter. vLLM downloads the weights of a Hub model by itself.

    A quantized model that is trained is dequantized, because vLLM must hold the same weights as the trainer.
    """
    with loading(model, weights=model.name.startswith("s3://")) as files:
        if not files.adapters and not (is_trained and quantization_of(load_config(model))):
            return model.replace(name=files.model)
    from rljob_trainer.learner.model.merging import with_weights

    return with_weights(model)


def main() -> None:
    context = PodContext(os.environ)
    spec = context.job().spec
    _keep_compile_cache("generation", spec.model)
    spec = context.with_policies(spec)
    _become_vllm(spec, POLICY, spec.vllm_gpus, partial(arguments, sizes=sys.argv[1:]))


def serve_teacher() -> None:
    context = PodContext(os.environ)
    spec = context.job().spec
    assert spec.teacher
    _keep_compile_cache("teacher", spec.teacher)
    spec = context.with_policies(spec)
    assert spec.teacher
    as_teacher = spec.replace(model=spec.teacher.as_pretrained(spec.model))
    _become_vllm(as_teacher, TEACHER, spec.teacher.gpus, teacher_arguments)


def _keep_compile_cache(role: str, model: Pretrained | FrozenModel) -> None:
    """Opens the compile cache, and forks a child to keep saving it, since this process is about to become vLLM."""
    if (cache := CompileCache.open(os.environ, role, model)) and not os.fork():
        try:
            die_with_parent()
            cache.keep_saving()
        finally:
            os._exit(1)


def _become_vllm(spec: Spec, field: str, gpus: int, arguments_of: Callable[..., list[str]]) -> None:
    """Replaces this process with vLLM, which serves `spec.model` at the commit that the trainer pinned for `field`."""
    dtype: str = spec.model.dtype
    if dtype == "auto":
        import torch

        from rljob_trainer.learner.hardware import compute_dtype

        dtype = str(compute_dtype(dtype, torch.device("cuda" if gpus else "cpu"))).partition(".")[2]
    run = Path(os.environ[pod.OUTPUT])
    try:
        program = find_vllm()
        if marker := os.environ.get(pod.CHECKED):
            wait_for_checks(marker, run)
        pins = stored_pins(run)
        spec = spec.replace(model=as_vllm_loads_it(at_commit(field, spec.model, pins), is_trained=field == POLICY))
        port = int(os.environ.get(pod.PORT, pod.GENERATION_PORT))
        command = [program, *arguments_of(spec, dtype, os.environ[pod.ADDRESS], port, has_images=HAS_IMAGES in pins)]
    except JobError as error:
        sys.exit(f"{type(error).__name__}: {error}")
    os.execve(program, command, variables(spec.model, gpus, os.environ))


if __name__ == "__main__":
    serve_teacher() if sys.argv[1:] == [TEACHER_ARGUMENT] else main()

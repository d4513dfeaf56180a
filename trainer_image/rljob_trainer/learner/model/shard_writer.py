"""Writes weights as the files of a Hugging Face model. Every rank writes a share of the files, in the background."""

import copy
import json
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed import ProcessGroup
from transformers import GenerationConfig
from transformers.dynamic_module_utils import custom_object_save

from rljob_api.errors import JobError
from rljob_trainer.base.disk import out_of_space, sync
from rljob_trainer.learner.model.weights import Weights, joined
from rljob_trainer.learner.world import Collective, World
from rljob_trainer.model_files.pretrained import copy_processor_files
from rljob_trainer.text.renderer import Renderer


class ShardWriter:
    """Writes one set of model files on a background thread. Call `finish` after the last write.

    A write returns once its tensors are on their way to host memory, so training may go on while the files are written.
    To bound that memory, a write waits while `backlog` files are still unwritten. No other thread may use the process
    group `group`.
    """

    def __init__(self, world: World, group: ProcessGroup | None, *, backlog: int | None, durable: bool = False) -> None:
        self._world = world
        self._group = group
        self._backlog = backlog
        self._durable = durable
        self._thread = ThreadPoolExecutor(1, "export")
        self._writes: list[Future[None]] = []

    def write_model(self, weights: Weights, folder: Path) -> Collective[None]:
        """Writes the weights as transformers and vLLM load them. A stack of experts is put together in host memory."""
        groups = weights.groups()
        count = len(groups) + bool(weights.unused)
        files: dict[str, str] = {}
        size = 0
        for at in range(count):
            name = f"model-{at + 1:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors"
            parts = _stored(weights, groups[at]) if at < len(groups) else weights.unused.items()
            if self._is_own(at):
                self._wait_for_room()
            # Every rank takes part in reading a file's tensors, and only the rank that writes the file keeps them.
            tensors = joined((key, part.to("cpu" if self._is_own(at) else "meta", copy=True)) for key, part in parts)
            files |= dict.fromkeys(tensors, name)
            size += sum(tensor.nbytes for tensor in tensors.values())
            if self._is_own(at):
                self._submit(partial(self._save, tensors, folder / name))
            del tensors
        if self._world.is_leader and count > 1:
            index = json.dumps({"metadata": {"total_size": size}, "weight_map": files})
            self._submit(lambda: (folder / "model.safetensors.index.json").write_text(index))

    def write_buckets(self, weights: Weights, folder: Path) -> Collective[None]:
        """Writes a file for each bucket, for rljob's plugin in vLLM, which puts the stacks of experts together."""
        for at, bucket in enumerate(weights.buckets(at_least=self._world.size)):
            tensors = weights.read(bucket)
            if self._is_own(at):
                self._write_tensors(weights.as_stored(tensors), folder / f"model-{at + 1:05}.safetensors")
            del tensors  # The bucket's memory must be free before the next bucket is read.

    def write_adapter(self, weights: Weights, folder: Path) -> Collective[None]:
        tensors = weights.read_adapter()
        if self._world.is_leader:
            self._write_tensors(tensors, folder / "adapter_model.safetensors")
            self._submit(lambda: weights.adapter_config.save_pretrained(str(folder)))

    def write_description(self, weights: Weights, renderer: Renderer, folder: Path) -> None:
        """Writes the configuration and the tokenizer, which from_pretrained and vllm serve need beside the weights."""
        if self._world.is_leader:
            self._submit(lambda: _describe(weights, renderer, folder))

    def finish(self, folder: Path, then: Callable[[], None] = lambda: None) -> Collective[Future[None]]:
        """Returns a future that is done once all ranks have written their files under `folder`, and `then` has run.

        `then` runs on this writer's thread, and only if no rank has failed.
        """

        def agree() -> Collective[None]:
            error = next(filter(None, (write.exception() for write in self._writes)), None)
            own = error and (out_of_space(error, folder) or JobError(f"{folder} cannot be written: {error}"))
            if failure := next(filter(None, self._world.gather(own, self._group)), None):
                raise failure
            then()

        finished = self._thread.submit(agree)
        self._thread.shutdown(wait=False)
        return finished

    def _is_own(self, file: int) -> bool:
        return file % self._world.size == self._world.rank

    def _wait_for_room(self) -> None:
        if self._backlog and len(self._writes) >= self._backlog:
            wait([self._writes[-self._backlog]])

    def _write_tensors(self, tensors: dict[str, Tensor], path: Path) -> None:
        self._wait_for_room()
        # Copies into pinned memory are faster, and only the writer's thread waits for them. But torch never gives
        # pinned memory back. So only weight sync uses it, since weight sync needs the same small amount at every step.
        is_pinned = self._world.device.type == "cuda" and not self._durable
        copies = {name: tensor.to("cpu", copy=True, non_blocking=is_pinned) for name, tensor in tensors.items()}
        copied = torch.cuda.current_stream(self._world.device).record_event() if is_pinned else None
        self._submit(partial(self._save, copies, path, copied))

    def _save(self, tensors: dict[str, Tensor], path: Path, copied: torch.cuda.Event | None = None) -> None:
        if copied:
            copied.synchronize()
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(tensors, path, metadata={"format": "pt"})
        # safetensors makes its files private, but vLLM may run as another user.
        path.chmod(path.parent.stat().st_mode & 0o666)
        if self._durable:
            sync(path)

    def _submit(self, work: Callable[[], Any]) -> None:
        self._writes.append(self._thread.submit(work))


def _stored(weights: Weights, group: list[str]) -> Collective[Iterable[tuple[str, Tensor]]]:
    for bucket in weights.buckets_of(group):
        yield from weights.as_stored(weights.read_to_save(bucket)).items()


def _describe(weights: Weights, renderer: Renderer, folder: Path) -> None:
    model = weights.model
    config = copy.deepcopy(model.config)
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        if part is not None:
            part.dtype = weights.dtype
    config.architectures = [type(model).__name__]
    if model.can_generate():
        GenerationConfig(eos_token_id=renderer.stop_ids, pad_token_id=renderer.tokenizer.pad_token_id).save_pretrained(
            folder
        )
    else:
        config.get_text_config().pad_token_id = renderer.tokenizer.pad_token_id
    if model._auto_class:  # The model came with its own code.
        custom_object_save(model, folder, config)
    config.save_pretrained(folder)
    renderer.tokenizer.save_pretrained(folder)
    copy_processor_files(renderer.files, folder)
    if renderer.vision:
        renderer.vision.save_options(folder)

"""Checkpoints: written in the background by all ranks, and committed by the leader's rename."""

import logging
import math
import re
import shutil
import warnings
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.tensor import DTensor

from rljob_api.errors import JobError
from rljob_api.status import Metrics
from rljob_trainer.rendering.renderer import Renderer
from rljob_trainer.model.export import Export
from rljob_trainer.model.learner import Learner
from rljob_trainer.model.weights import Weights
from rljob_trainer.runs.disk import out_of_space, read_json, sync, write_json
from rljob_trainer.runs.migrations import migrate_state
from rljob_trainer.metrics.stats import Stats
from rljob_trainer.types import StepRecord
from rljob_trainer.runtime.world import World

log = logging.getLogger(__name__)
warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")


@dataclass(frozen=True)
class State:
    """All of a checkpoint but its tensors. Seeds are derived from the step and the row, so none is kept."""

    record: StepRecord
    validations: dict[int, Metrics]  # every one so far, which is all that the stop rule remembers
    task: dict[str, Any] | None

    def to_json(self) -> dict[str, Any]:
        record = self.record
        return {
            "step": record.step,
            "train": record.train.to_json(),
            "rollout": record.rollout.to_json(),
            "timing": record.timing,
            "performance": record.performance,
            "validation": record.validation,
            "validations": self.validations,
            "task": self.task,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "State":
        train = Stats.from_json(data["train"])
        rollout = Stats.from_json(data["rollout"])
        record = StepRecord(
            data["step"], train, rollout, data["timing"], data["validation"], performance=data["performance"]
        )
        return cls(record, {int(step): metrics for step, metrics in data["validations"].items()}, data["task"])


def checkpoint_name(step: int) -> str:
    return f"checkpoints/step-{step}"


class Checkpoints:
    def __init__(self, run: Path, world: World, renderer: Renderer, memory_limit: float = math.inf) -> None:
        """`memory_limit` is the pod's, in bytes."""
        self._run = run
        self._world = world
        self._renderer = renderer
        self._memory_limit = memory_limit
        self._newest = -1
        self._writing: Future[None] | None = None

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self._run.glob("checkpoints/step-*"))
        return sorted(int(name[1]) for name in names if name)

    def latest(self) -> State | None:
        for leftover in self._run.glob("checkpoints/.*"):
            shutil.rmtree(leftover, ignore_errors=True)
        steps = self.steps()
        return State.from_json(migrate_state(read_json(self._path(steps[-1]) / "state.json"))) if steps else None

    def load(self, step: int, learner: Learner) -> None:
        """Any number of ranks can load what any number saved."""
        reader = dcp.FileSystemReader(self._path(step) / "trainer")
        tensors = learner.state(set(reader.read_metadata().state_dict_metadata))
        dcp.load(tensors, storage_reader=reader, process_group=self._world.control)
        self._newest = step

    def save(self, state: State, learner: Learner, keep: Callable[[list[int]], Collection[int]], *, last: bool) -> None:
        """Writes from a copy in host memory while training goes on.

        If there is no room for one, or this is the `last` save, it writes from the device and returns when done.
        """
        self.wait()
        step = state.record.step
        if step == self._newest:  # its validation may be new
            self._world.on_leader(lambda: write_json(self._path(step) / "state.json", state.to_json()))
            return
        self._newest = step
        tensors = learner.state()
        copied = not last and self._has_room_for(tensors, learner)
        if copied:
            tensors = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
        weights = Weights(learner.network)
        draft = self._draft(step)
        export = Export(self._world, self._world.checkpoint_group, backlog=None if copied else 1, durable=True)
        export.write_model(weights, draft / "model")
        export.write_description(weights, self._renderer, draft / "model")
        if weights.adapter_config:
            export.write_adapter(weights, draft / "adapter")
        self._writing = export.finish(self._run, then=lambda: self._commit(state, tensors, keep))
        if not copied:
            self.wait()

    def raise_if_failed(self) -> None:
        if self._writing and self._writing.done():
            self._conclude(self._writing)

    def wait(self) -> None:
        if writing := self._writing:
            writing.exception()
            self._writing = None
            self._world.on_leader(lambda: self._conclude(writing))

    def close(self) -> None:
        wait([self._writing] if self._writing else [])

    def _path(self, step: int) -> Path:
        return self._run / checkpoint_name(step)

    def _draft(self, step: int) -> Path:
        return self._path(step).with_name(f".step-{step}.partial")

    def _conclude(self, writing: Future[None]) -> None:
        if writing.exception():  # a full disk needs its space back
            shutil.rmtree(self._draft(self._newest), ignore_errors=True)
        writing.result()

    def _has_room_for(self, tensors: dict[str, Tensor], learner: Learner) -> bool:
        """Whether the copies of all of a pod's ranks fit in half of its free memory, in every pod."""
        world = self._world
        own = sum((tensor.to_local() if isinstance(tensor, DTensor) else tensor).nbytes for tensor in tensors.values())
        own += sum(parameter.numel() for parameter in learner.network.parameters()) * learner.network.dtype.itemsize // world.size
        used = world.ranks_per_pod * psutil.Process().memory_info().rss
        free = min(psutil.virtual_memory().available, self._memory_limit - used)
        return all(world.gather(world.ranks_per_pod * own <= free / 2))

    def _commit(self, state: State, tensors: dict[str, Tensor], keep: Callable[[list[int]], Collection[int]]) -> None:
        """On the export's thread, once the model's files are written."""
        final = self._path(state.record.step)
        draft = self._draft(state.record.step)
        on_gpu = any(tensor.is_cuda for tensor in tensors.values())
        if self._world.device.type == "cuda":
            torch.cuda.set_device(self._world.device)  # a new thread is on GPU 0, and would make a context there
        # The writer holds all tensors of a file in host memory until that file is done.
        writer = dcp.FileSystemWriter(draft / "trainer", single_file_per_rank=not on_gpu, per_thread_copy_ahead=0)
        try:
            dcp.save(tensors, storage_writer=writer, process_group=self._world.checkpoint_group)
            if self._world.is_leader:
                write_json(draft / "state.json", state.to_json())
                for path in draft.rglob("*"):
                    sync(path)
                draft.rename(final)
                sync(final.parent)
                self._prune(keep)
        except (Exception, dcp.CheckpointException) as error:
            raise out_of_space(error, self._run) or JobError(f"{final} cannot be written: {error}") from error

    def _prune(self, keep: Callable[[list[int]], Collection[int]]) -> None:
        steps = self.steps()
        for step in set(steps).difference(keep(steps)):
            # Renamed first, so that a crash leaves no half of a checkpoint under a whole one's name.
            shutil.rmtree(self._path(step).rename(self._path(step).with_name(f".step-{step}.removed")))

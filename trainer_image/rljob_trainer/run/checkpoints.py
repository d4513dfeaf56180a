"""Checkpoints: written in the background by all ranks, and committed by the leader's rename."""

import logging
import re
import shutil
import warnings
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp

from rljob_api.errors import JobError
from rljob_api.status import Metrics
from rljob_trainer.chat import Chat
from rljob_trainer.model.learner import Learner
from rljob_trainer.model.weights import Weights
from rljob_trainer.run.disk import out_of_space, read_json, sync, write_json
from rljob_trainer.stats import Stats
from rljob_trainer.threads import in_passing_thread
from rljob_trainer.types import StepRecord
from rljob_trainer.world import World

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
            "validation": record.validation,
            "validations": self.validations,
            "task": self.task,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "State":
        train, rollout = Stats.from_json(data["train"]), Stats.from_json(data["rollout"])
        record = StepRecord(data["step"], train, rollout, data["timing"], data["validation"])
        return cls(record, {int(step): metrics for step, metrics in data["validations"].items()}, data["task"])


def checkpoint_name(step: int) -> str:
    return f"checkpoints/step-{step}"


class Checkpoints:
    def __init__(self, run: Path, world: World, chat: Chat) -> None:
        self._run, self._world, self._chat = run, world, chat
        self._newest = -1
        self._writing: Future[None] | None = None

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self._run.glob("checkpoints/step-*"))
        return sorted(int(name[1]) for name in names if name)

    def latest(self) -> State | None:
        for leftover in self._run.glob("checkpoints/.*"):
            shutil.rmtree(leftover, ignore_errors=True)
        steps = self.steps()
        return State.from_json(read_json(self._path(steps[-1]) / "state.json")) if steps else None

    def load(self, step: int, learner: Learner) -> None:
        """Any number of ranks can load what any number saved."""
        reader = dcp.FileSystemReader(self._path(step) / "trainer")
        tensors = learner.state(set(reader.read_metadata().state_dict_metadata))
        dcp.load(tensors, storage_reader=reader, process_group=self._world.control)
        self._newest = step

    def save(self, state: State, learner: Learner, keep: Callable[[list[int]], Collection[int]], *, last: bool) -> None:
        """`last` promises that the weights will not change again, which spares a copy of them."""
        self.wait()
        step = state.record.step
        if step == self._newest:  # its validation may be new
            self._world.lead(lambda: write_json(self._path(step) / "state.json", state.to_json()))
            return
        self._newest = step
        tensors = {name: tensor.to("cpu", copy=not last) for name, tensor in learner.state().items()}
        weights = Weights.of(learner.network, self._world, borrow=last)
        self._writing = in_passing_thread(self._write, state, tensors, weights, keep)

    def raise_if_failed(self) -> None:
        if self._writing and self._writing.done():
            self._writing.result()

    def wait(self) -> None:
        if writing := self._writing:
            writing.exception()
            self._writing = None
            self._world.lead(writing.result)

    def close(self) -> None:
        wait([self._writing] if self._writing else [])

    def _path(self, step: int) -> Path:
        return self._run / checkpoint_name(step)

    def _write(
        self, state: State, tensors: Any, weights: Weights, keep: Callable[[list[int]], Collection[int]]
    ) -> None:
        final = self._path(state.record.step)
        draft = final.with_name(f".{final.name}.partial")
        try:
            dcp.save(tensors, checkpoint_id=draft / "trainer", process_group=self._world.background)
            if self._world.leads:
                weights.save_model(draft / "model", self._chat)
                if weights.adapter:
                    weights.save_adapter(draft / "adapter")
                write_json(draft / "state.json", state.to_json())
                for path in draft.rglob("*"):
                    sync(path)
                draft.rename(final)
                sync(final.parent)
                self._prune(keep)
        except (Exception, dcp.CheckpointException) as error:
            shutil.rmtree(draft, ignore_errors=True)
            raise out_of_space(error, self._run) or JobError(f"{final} cannot be written: {error}") from error

    def _prune(self, keep: Callable[[list[int]], Collection[int]]) -> None:
        steps = self.steps()
        for step in set(steps).difference(keep(steps)):
            # Renamed first, so that a crash leaves no half of a checkpoint under a whole one's name.
            shutil.rmtree(self._path(step).rename(self._path(step).with_name(f".step-{step}.removed")))

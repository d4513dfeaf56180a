"""One optimizer update, over micro-batches and ranks."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from rljob_api.errors import Diverged
from rljob_api.training import Optimizer
from rljob_trainer.model.network import Network
from rljob_trainer.model.packing import deal
from rljob_trainer.stats import Mean, Stats, Total
from rljob_trainer.types import Route
from rljob_trainer.world import World

log = logging.getLogger(__name__)
MAX_SKIPS_IN_A_ROW = 3


class Unit(Protocol):
    @property
    def routes(self) -> tuple[Route, ...]: ...


U = TypeVar("U", bound=Unit)


def learning_rate(config: Optimizer, step: int, max_steps: int) -> float:
    """For steps counted from 1. A function of the step, so a checkpoint needs nothing else."""
    if step <= config.warmup_steps:
        return config.learning_rate * step / config.warmup_steps
    done = min(1, (step - 1 - config.warmup_steps) / max(1, max_steps - config.warmup_steps))
    factors = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return config.learning_rate * factors[config.schedule]


class Learner:
    def __init__(
        self, network: Network, world: World, config: Optimizer, budget: int, temperature: float = 1, top_p: float = 1
    ) -> None:
        self.network, self.world, self._config, self._budget = network, world, config, budget
        self._sampling = temperature, top_p
        self.trained = {name: each for name, each in network.model.named_parameters() if each.requires_grad}
        groups = [
            {"params": [p for p in self.trained.values() if (p.dim() > 1) == matrices], "weight_decay": decay}
            for matrices, decay in ((True, config.weight_decay), (False, 0.0))
        ]
        self.optimizer = torch.optim.AdamW(groups, fused=True)
        self._skips_in_a_row = 0

    def share(self, units: Sequence[U]) -> list[list[U]]:
        """This rank's micro-batches."""
        dealt = deal([unit.routes for unit in units], self._budget, self.world.size, shared=self.network.takes_trees)
        return [[units[at] for at in batch] for batch in dealt[self.world.rank]]

    def run(self, batch: Sequence[Unit], network: Network | None = None) -> Tensor:
        """A rank with nothing to do still takes its part in FSDP's collectives."""
        idle = [Route([0, 0], 0 if self.network.scorer else 1)]
        output: Tensor = (network or self.network)([r for unit in batch for r in unit.routes] or idle, *self._sampling)
        return output if batch else output[:0]

    @torch.no_grad()
    def measure(self, batches: list[list[U]], network: Network | None = None) -> list[Tensor]:
        with self.world.communicating:
            return [self.run(batch, network) for batch in batches]

    def accumulate(self, batches: list[list[U]], loss_of: Callable[[int, Tensor], tuple[Tensor, Stats]]) -> Stats:
        """Adds up the gradient. `loss_of` takes the index of a micro-batch and the network's output for it."""
        stats = Stats()
        with self.world.communicating:
            for at, batch in enumerate(batches):
                loss, more = loss_of(at, self.run(batch))
                (loss * self.world.size).backward()  # FSDP averages over ranks, and the step's loss is their sum
                tokens, logits = self.network.last_work if batch else (0, 0)
                stats += more | {"computed_tokens": Total(tokens), "computed_logits": Total(logits)}
        return self.world.merge(stats)

    def apply(self, stats: Stats, step: int, max_steps: int) -> Stats:
        """Takes the step that `accumulate` prepared, unless it is not finite."""
        rate, loss = learning_rate(self._config, step, max_steps), stats.summary()["loss"]
        with self.world.communicating:
            norm = torch.nn.utils.get_total_norm([p.grad for p in self.trained.values() if p.grad is not None])
            size = float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)
            finite = math.isfinite(size) and math.isfinite(loss)
            if finite:
                if 0 < self._config.max_grad_norm < size:
                    torch.nn.utils.clip_grads_with_norm_(self.trained.values(), self._config.max_grad_norm, norm)
                for group in self.optimizer.param_groups:
                    group["lr"] = rate
                self.optimizer.step()
        self.optimizer.zero_grad()
        self._skips_in_a_row = 0 if finite else self._skips_in_a_row + 1
        if not finite:
            log.warning("Step %d: the loss is %g and the gradient's norm %g. The update is skipped.", step, loss, size)
        if self._skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise Diverged(
                f"{MAX_SKIPS_IN_A_ROW} updates in a row were not finite; at step {step} the loss was {loss:g} and the"
                f" gradient's norm {size:g}. Lower optimizer.learningRate, or check the size of the rewards."
            )
        return stats | {
            "loss": Mean(loss, 1),
            "grad_norm": Mean(size, 1),
            "learning_rate": Mean(rate, 1),
            "skipped_updates": Total(int(not finite)),
        }

    def state(self, stored: set[str] | None = None) -> dict[str, Tensor]:
        """The live tensors that a checkpoint holds. Given a checkpoint's names, makes room for all that it has."""
        tensors = {}
        for name, parameter in self.trained.items():
            if stored and f"step/{name}" in stored:
                self.optimizer.state[parameter] = {
                    "step": torch.zeros((), device=self.world.device),
                    "exp_avg": torch.zeros_like(parameter),
                    "exp_avg_sq": torch.zeros_like(parameter),
                }
            tensors[f"weight/{name}"] = parameter.detach()
            tensors |= {f"{key}/{name}": value for key, value in self.optimizer.state.get(parameter, {}).items()}
        return tensors

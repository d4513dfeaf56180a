"""The table of algorithms: what the API, the operator and the memory plan need to know of each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rljob_api.training import Grpo, RewardModel

VERDICT_METRICS = ("accuracy", "pass_at_k")  # of rollouts: they need a reward that says what is correct


@dataclass(frozen=True)
class StepShape:
    """What one optimizer update holds, as far as memory goes."""

    sequences: int
    together: int = 1  # sequences that a loss compares, and which so share a micro-batch
    max_tokens: int | None = None  # where a sequence is cut, if it is
    new_tokens: int = 0  # the most that are sampled after a prompt
    top_p: float = 1
    max_staleness: int = 0
    has_reference: bool = False  # the loss needs the starting model's log-probabilities


@dataclass(frozen=True)
class AlgorithmRow:
    """An algorithm is this row, the model of its settings, and its class in the trainer."""

    field: str  # of Spec, which holds its settings
    title: str  # in messages
    implementation: str  # module:Class
    metrics: tuple[str, ...]  # of a validation. The first that a job reports ranks its checkpoints by default
    shape: Callable[[Any], StepShape]  # from its settings
    generates: bool = False  # it samples rollouts, and so has rewards and an engine
    has_signed_kl: Callable[[Any], bool] = lambda _: False  # from its settings: its KL metrics can be negative
    trains_reward_model: bool = False  # the model has a score head, and other jobs may use it as a reward

    def reported(self, *, verifiable: bool) -> list[str]:
        return [name for name in self.metrics if verifiable or not self.generates or name not in VERDICT_METRICS]


def _grpo_shape(grpo: Grpo) -> StepShape:
    return StepShape(
        sequences=grpo.prompts_per_step * grpo.generations_per_prompt // grpo.updates_per_step,
        new_tokens=grpo.max_new_tokens,
        top_p=grpo.top_p,
        max_staleness=grpo.max_staleness,
        has_reference=grpo.loss.kl_coefficient > 0,
    )


def _pairs_shape(settings: RewardModel) -> StepShape:
    return StepShape(sequences=2 * settings.pairs_per_step, together=2, max_tokens=settings.max_tokens)


ALGORITHMS = (
    AlgorithmRow(
        field="grpo",
        title="a GRPO job",
        implementation="rljob_trainer.algorithms.grpo:GrpoAlgorithm",
        metrics=("accuracy", "reward", "pass_at_k", "mean_tokens", "truncation_rate"),
        shape=_grpo_shape,
        generates=True,
        has_signed_kl=lambda grpo: grpo.loss.kl_estimator == "k1",
    ),
    AlgorithmRow(
        field="reward_model",
        title="a reward-model job",
        implementation="rljob_trainer.algorithms.reward_model:RewardModelAlgorithm",
        metrics=("accuracy", "loss", "rewards_chosen_mean", "rewards_rejected_mean"),
        shape=_pairs_shape,
        trains_reward_model=True,
    ),
)

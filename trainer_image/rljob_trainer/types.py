"""The nouns of the trainer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rljob_api.status import Metrics
from rljob_trainer.metrics.stats import Stats

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Row:
    """A data row for a policy."""

    where: str  # the file and line, for messages
    prompt: Messages
    answer: str | None
    conversational: bool  # whether the file held messages rather than text
    columns: dict[str, Any]


@dataclass(frozen=True)
class Preference:
    """A data row for a reward model. `chosen` and `rejected` continue `prompt`."""

    where: str
    prompt: Messages
    chosen: Messages
    rejected: Messages


@dataclass(frozen=True)
class Prompt:
    row: Row
    ids: list[int]


@dataclass(frozen=True)
class Completion:
    ids: list[int]
    logprobs: list[float]
    truncated: bool


@dataclass(frozen=True)
class Pair:
    chosen: list[int]
    rejected: list[int]


@dataclass(frozen=True, eq=False)
class TrainingSample:
    """One token sequence to train on. Every array has one entry for each token, and 0 where the mask is false."""

    token_ids: NDArray[np.int32]
    loss_mask: NDArray[np.bool_]  # true where the policy sampled the token: at least once, and never at position 0
    sampler_logprobs: NDArray[np.float32]  # under the weights that sampled it
    advantages: NDArray[np.float32]
    old_logprobs: NDArray[np.float32] | None = None  # under the weights at the start of the step
    reference_logprobs: NDArray[np.float32] | None = None  # under the starting model

    @classmethod
    def of_completion(
        cls, prompt: Sequence[int], ids: Sequence[int], logprobs: Sequence[float], advantage: float
    ) -> "TrainingSample":
        token_ids = np.array([*prompt, *ids], np.int32)
        loss_mask = np.arange(len(token_ids)) >= len(prompt)
        return cls(token_ids, loss_mask, spread(loss_mask, logprobs), spread(loss_mask, advantage))

    @classmethod
    def to_score(cls, ids: Sequence[int]) -> "TrainingSample":
        """For a reward model. Its score is read at the last token, which is where a next one would be predicted."""
        return cls.of_completion(ids, [0], [0.0], 0.0)

    @property
    def trained_tokens(self) -> int:
        return int(self.loss_mask.sum())

    @property
    def input_ids(self) -> NDArray[np.int32]:
        """What goes through the model. The last trained token is only predicted, and what follows it is unused."""
        return self.token_ids[: np.flatnonzero(self.loss_mask)[-1]]


def spread(loss_mask: NDArray[np.bool_], values: float | Sequence[float] | NDArray[np.float32]) -> NDArray[np.float32]:
    """A per-token array of a sample, from the values of its trained tokens."""
    array = np.zeros(len(loss_mask), np.float32)
    array[loss_mask] = values
    return array


# Samples that a loss compares, and which so go into one micro-batch: the two sides of a pair. Most stand alone.
Example = Sequence[TrainingSample]


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """What one forward pass needs, laid out on the host. It has S samples, with N trained tokens in all.

    The inputs are one row that holds a prefix tree or, for a model that cannot take trees, a padded row a sample.
    A node is a place in the flattened inputs. An output is a node and a token to predict after it, and samples
    that are equal up to and including a token share that token's output.
    """

    examples: list[int]  # which of those that were packed it holds, in its own order; none on an idle rank
    token_ids: NDArray[np.int64]  # [rows, width]
    positions: NDArray[np.int64]  # [rows, width]
    subtree_ends: NDArray[np.int32] | None  # [width], of a tree: node i sees node j when j <= i < subtree_ends[j]
    output_nodes: NDArray[np.int64]  # [outputs], padded to an even count above 0
    output_targets: NDArray[np.int64]  # [outputs]
    token_outputs: NDArray[np.int64]  # [N]: the output of each trained token
    lengths: NDArray[np.int64]  # [S]: trained tokens by sample
    sampler_logprobs: NDArray[np.float32]  # [N]
    advantages: NDArray[np.float32]  # [N]
    old_logprobs: NDArray[np.float32] | None  # [N]
    reference_logprobs: NDArray[np.float32] | None  # [N]
    used_nodes: int  # without padding
    used_outputs: int  # without padding
    attended_pairs: int  # of a node and a node that it sees, without padding


@dataclass(frozen=True, eq=False)
class Group:
    """The completions to one data row. Each list has one entry a completion."""

    prompt_index: int  # its place in the stream of rows
    version: int  # of the oldest weights that wrote any of it
    samples: list[TrainingSample]
    rewards: list[float]
    truncated: list[bool]
    stats: Stats

    @property
    def zero_variance(self) -> bool:
        return not any(sample.advantages.any() for sample in self.samples)


@dataclass(frozen=True)
class StepRecord:
    step: int
    train: Stats = field(default_factory=Stats)
    rollout: Stats = field(default_factory=Stats)
    timing: dict[str, float] = field(default_factory=dict)
    validation: Metrics = field(default_factory=dict)
    samples: list[dict[str, Any]] = field(default_factory=list)
    performance: dict[str, float] = field(default_factory=dict)

    def summaries(self) -> Metrics:
        """The step's own figures, by section."""
        return {"train": self.train.summary(), "rollout": self.rollout.summary(), "performance": self.performance}

"""Defines the trainer's data types, in the order in which data passes through them. This module imports no torch."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rljob_api.base import Json, map_texts
from rljob_api.errors import JobError
from rljob_api.inputs import TRAIN
from rljob_api.redact import redact
from rljob_api.status import Metrics
from rljob_trainer.base.images import Image, readable, used_by
from rljob_trainer.base.stats import Stats

Messages = list[dict[str, Any]]
# Routes are the experts that a mixture of experts chose, as [tokens, layers, experts for each token].
Routes = NDArray[np.integer]


@dataclass(frozen=True)
class Row:
    """A Row is one row of a data file, read as a prompt for the policy."""

    where: str  # `where` is the row's file and line, which error messages quote.
    prompt: Messages
    # The answer is set only if a reward compares with it. Every entry of a list is a right answer.
    answer: str | list[str] | None
    conversational: bool  # `conversational` is true if the file held messages, and false if it held text.
    columns: dict[str, Any]
    gold: Any = None  # `gold` is the unchanged value of the answer column, if the file has that column.
    tools: list[Json] | None = None

    @property
    def answers(self) -> list[str]:
        return [self.answer] if isinstance(self.answer, str) else self.answer or []

    @property
    def keywords(self) -> Json:
        """Returns the columns as keywords for users' code. A renamed answer column is also passed as `answer`."""
        is_renamed = self.gold is not None and self.columns.get("answer") is None
        return self.columns | ({"answer": self.gold} if is_renamed else {})

    @property
    def prompt_text(self) -> str:
        """Returns the text of the prompt's last message."""
        return str(self.prompt[-1]["content"]) if self.prompt else ""


@dataclass(frozen=True)
class Preference:
    """A Preference is a pair of replies to one prompt. Both `chosen` and `rejected` continue `prompt`."""

    where: str
    prompt: Messages
    chosen: Messages
    rejected: Messages
    tools: list[Json] | None = None


@dataclass(frozen=True)
class MaskedSequence:
    """Holds a sequence of token ids, and the spans of it that the model learns to imitate."""

    ids: list[int]
    spans: list[list[int]] = field(default_factory=list)  # Each span is a start and an end. The spans are in order.


# An empty sequence separates the two sides of a DPO pair if a side has several sequences.
BETWEEN_SIDES = MaskedSequence([])


@dataclass(frozen=True)
class Prompt:
    """Holds a data row, and the token ids that the model is given for the row's messages."""

    row: Row
    ids: list[int]
    dataset: str = TRAIN  # `dataset` names the data set that the row comes from.
    images: tuple[Image, ...] = ()


@dataclass(frozen=True)
class Completion:
    """A Completion holds the tokens that an engine sampled after a prompt."""

    # A completion has at least one token id. The last id ends the turn, unless the completion is truncated.
    ids: list[int]
    logprobs: list[float]  # Each sampled token has one log-probability, taken after temperature and topP.
    truncated: bool  # A completion is truncated if it was cut off at maxNewTokens.
    # The routes end with the token before the last, since the last never went through the model. They begin at the
    # request's `routes_from`. Only some engines report routes.
    routes: Routes | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Turn:
    """A Turn records one call of the policy: its prompt and its completion."""

    # If this turn continues another turn, `prompt_ids` holds only the tokens after that turn's completion.
    prompt_ids: list[int]
    completion: Completion
    version: int  # `version` counts the training steps of the oldest weights that sampled any of the completion.
    worker: str  # `worker` names the engine process that sampled the completion.
    # `after` is the index of the turn that this turn continues. If it is None, `prompt_ids` is the whole prompt.
    after: int | None = None


def lineage(turns: Sequence[Turn], last: int | None) -> list[int]:
    """Returns the indices of the turns that lead up to turn `last`, in order and including `last`."""
    indices = []
    while last is not None:
        indices.append(last)
        last = turns[last].after
    return indices[::-1]


@dataclass(frozen=True)
class Transcript:
    """A Transcript records an episode of an environment as messages."""

    messages: Messages  # The messages are in order of arrival. A message that an agent rewrites appears again.
    opening: int = 0  # `opening` counts the messages that came before the first reply.
    last_reply: str = ""
    tool_calls: int = 0
    tool_errors: int = 0
    tool_error_texts: Sequence[str] = ()  # Only the texts of the first few tool errors are kept.
    tools_that_worked: Sequence[str] = ()
    # `tools_that_raised` maps a tool's name to the errors of its calls.
    tools_that_raised: Mapping[str, list[str]] = field(default_factory=dict)
    omissions: Sequence[str] = ()  # Each omission describes something that the chat template left out of the prompts.

    def to_line(self) -> Json:
        """Returns the transcript's fields for a line of a samples or answers file, with secrets redacted."""
        prompt = self.messages[self.opening - 1]["content"] if self.opening else ""
        line = {"prompt": prompt, "completion": self.last_reply, "messages": self.messages}
        return dict(map_texts(lambda text: redact(readable(text)), line))


@dataclass(frozen=True)
class Score:
    """A Score holds the result of scoring one episode. Each of the job's rewards is one term of the score."""

    reward: float | None  # The reward is the weighted sum of the reward terms. It is None exactly when `error` is set.
    # `correct` is None if no reward term decides correctness, or if a deciding term has failed.
    correct: bool | None = None
    # `terms` maps each reward term of the row's data set to its score, or to None if the term gave no score.
    terms: Mapping[str, float | None] = field(default_factory=dict)
    # `timed_out` names the reward terms that ran out of time on the completion. They score 0.
    timed_out: frozenset[str] = frozenset()
    # `error` says why there is no reward. `orchestrator.blame` decides whether the reply caused the error.
    error: JobError | None = None
    # `failed` names the reward terms that failed at every try. A failed episode counts as a failure of the
    # environment's term.
    failed: frozenset[str] = frozenset()
    # `worked` names the reward terms whose code ran on this reply and returned an answer.
    worked: frozenset[str] = frozenset()
    # `first_error` keeps the error of the first try at scoring, even if a later try succeeded.
    first_error: JobError | None = None
    # `gave_up` is true if the agent raised an exception at a limit of the episode. The episode is then scored like a
    # failure that a reply caused.
    gave_up: bool = False

    @property
    def timeouts(self) -> int:
        return len(self.timed_out)


@dataclass(frozen=True)
class Trajectory:
    """A Trajectory holds the turns of one episode. It forks wherever a turn does not continue the previous turn.

    Only a failed episode may have no turns.
    """

    turns: list[Turn]
    score: Score
    transcript: Transcript | None = None  # Only a job with an environment has transcripts.
    out_of_tokens: bool = False  # `out_of_tokens` is true if the episode ended at environment.maxTokens.
    images: tuple[Image, ...] = ()  # The prompts of the turns have these images.

    @property
    def sampled_tokens(self) -> int:
        return sum(len(turn.completion.ids) for turn in self.turns)

    @property
    def truncated(self) -> bool:
        return self.out_of_tokens or any(turn.completion.truncated for turn in self.turns)

    @property
    def ends(self) -> list[int]:
        """Returns the indices of the turns that no other turn continues. Each fork adds one such turn."""
        return sorted(set(range(len(self.turns))) - {turn.after for turn in self.turns})

    def to_samples(self, advantage: float) -> list["TrainingSample"]:
        """Returns a sample for each branch of the episode. A shared turn is trained on only in the first sample."""
        untrained = set(range(len(self.turns)))
        samples = []
        for end in self.ends:
            ids: list[int] = []
            mask: list[bool] = []
            logprobs: list[float] = []
            for index in lineage(self.turns, end):
                turn = self.turns[index]
                ids += turn.prompt_ids + turn.completion.ids
                mask += [False] * len(turn.prompt_ids) + [index in untrained] * len(turn.completion.ids)
                logprobs += turn.completion.logprobs if index in untrained else []
                untrained.discard(index)
            loss_mask = np.array(mask)
            arrays = spread(loss_mask, logprobs), spread(loss_mask, advantage)
            sample = TrainingSample(np.array(ids, np.int32), loss_mask, *arrays, routes=self._routes(end))
            samples.append(sample.with_images(self.images))
        return samples

    def _routes(self, end: int) -> Routes | None:
        """Returns the routes of the branch that ends with turn `end`. Each turn's routes go on where the last's end."""
        parts = [self.turns[index].completion.routes for index in lineage(self.turns, end)]
        known = [part for part in parts if part is not None]
        return np.concatenate(known) if len(known) == len(parts) else None


class Origin(NamedTuple):
    """Identifies the row of a held-out set that a sample comes from."""

    unit: bytes  # Rows that count as one share a unit. They are copies, or the pairs made from one source row.
    row: int  # `row` is the row's index in the tokenized set.


@dataclass(frozen=True, eq=False)
class TrainingSample:
    """Holds one token sequence to train on. Each array has one entry per token, which is 0 where the mask is false."""

    token_ids: NDArray[np.int32]
    # The loss mask is true for each token that is trained on. It is true at least once, and never at position 0.
    loss_mask: NDArray[np.bool_]
    sampler_logprobs: NDArray[np.float32]  # The weights that sampled the tokens gave these log-probabilities.
    advantages: NDArray[np.float32]
    # The weights at the start of the step gave these log-probabilities.
    old_logprobs: NDArray[np.float32] | None = None
    reference_logprobs: NDArray[np.float32] | None = None  # The starting model gave these log-probabilities.
    origin: Origin | None = None  # Only a sample of a held-out set has an origin.
    is_rejected: bool = False  # `is_rejected` is true if the sample belongs to the rejected side of a DPO pair.
    routes: Routes | None = None  # The sampler chose these experts, for all tokens but the last.
    images: tuple[Image, ...] = ()

    @classmethod
    def of_completion(
        cls, prompt: Sequence[int], ids: Sequence[int], logprobs: Sequence[float], advantage: float
    ) -> "TrainingSample":
        token_ids = np.array([*prompt, *ids], np.int32)
        loss_mask = np.arange(len(token_ids)) >= len(prompt)
        return cls(token_ids, loss_mask, spread(loss_mask, logprobs), spread(loss_mask, advantage))

    @classmethod
    def to_imitate(cls, masked: MaskedSequence) -> "TrainingSample":
        """Returns a sample that trains on the spans of a sequence. The sequence must have at least one span."""
        loss_mask = np.zeros(len(masked.ids), np.bool_)
        for start, end in masked.spans:
            loss_mask[start:end] = True
        return cls(np.array(masked.ids, np.int32), loss_mask, spread(loss_mask, 0), spread(loss_mask, 0))

    @classmethod
    def to_score(cls, ids: Sequence[int]) -> "TrainingSample":
        """Returns a sample for a reward model, whose score is read at the last token of `ids`.

        The sample ends with a dummy trained token, because the model's output for that token is at the last of `ids`.
        """
        return cls.of_completion(ids, [0], [0.0], 0.0)

    def with_images(self, images: Sequence[Image]) -> "TrainingSample":
        """Returns the sample with those of the images that its token ids name."""
        return replace(self, images=used_by(self.token_ids, images)) if images else self

    @property
    def trained_tokens(self) -> int:
        return int(self.loss_mask.sum())

    @property
    def first_advantage(self) -> float:
        """Returns the first trained token's advantage. Without a teacher, all of a sample's tokens have the same."""
        return float(self.advantages[self.loss_mask][0])

    @property
    def input_ids(self) -> NDArray[np.int32]:
        """Returns the model's input tokens. The last trained token is only predicted, and later tokens are unused."""
        return self.token_ids[: np.flatnonzero(self.loss_mask)[-1]]


def spread(loss_mask: NDArray[np.bool_], values: float | Sequence[float] | NDArray[np.float32]) -> NDArray[np.float32]:
    """Returns a per-token array that has `values` at the trained tokens, and 0 elsewhere."""
    array = np.zeros(len(loss_mask), np.float32)
    array[loss_mask] = values
    return array


# An example holds the samples that a loss compares, such as the two sides of a pair, so they must share a micro-batch.
# Most examples have only one sample.
Example = Sequence[TrainingSample]


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """Holds the inputs of one forward pass, laid out on the host. It has S samples, with N trained tokens in all.

    The inputs are one row that holds a prefix tree or, for a model that cannot take trees, one padded row for each
    sample. A node is a position in the flattened inputs. An output is a node and a token to predict after that node.
    Samples that are equal up to and including a token share that token's output.
    """

    examples: list[Example]  # An idle rank has no examples.
    token_ids: NDArray[np.int64]  # The token ids have the shape [rows, width]. Those of images are negative.
    positions: NDArray[np.int64]  # The positions have the shape [rows, width].
    # `subtree_ends` has the shape [width]. In a prefix tree, node i attends to node j when j <= i < subtree_ends[j].
    subtree_ends: NDArray[np.int32] | None
    output_nodes: NDArray[np.int64]  # Each output has one node. The outputs are sorted by node.
    output_targets: NDArray[np.int64]  # Each output has one token to predict.
    token_outputs: NDArray[np.int64]  # `token_outputs` gives the index of the output of each of the N trained tokens.
    used_nodes: int  # `used_nodes` counts the nodes that are not padding.
    paths: list[NDArray[np.int64]]  # Each sample has a path, which holds the node of each of its input tokens.
    # `attended_pairs` counts the pairs of nodes in which one attends to the other, without padding.
    attended_pairs: int

    @property
    def samples(self) -> list[TrainingSample]:
        return [sample for example in self.examples for sample in example]

    @property
    def used_outputs(self) -> int:
        return len(self.output_nodes)

    @property
    def lengths(self) -> NDArray[np.int64]:
        """Returns the number of trained tokens in each sample."""
        return np.array([sample.trained_tokens for sample in self.samples], np.int64)

    def trained(self, array_of: Callable[[TrainingSample], NDArray[np.float32] | None]) -> NDArray[np.float32]:
        """Returns the values of a per-token array at all trained tokens. Every sample must have that array."""
        parts = [np.empty(0, np.float32)]
        for sample in self.samples:
            array = array_of(sample)
            assert array is not None
            parts.append(array[sample.loss_mask])
        return np.concatenate(parts)

    def samples_by_node(self) -> NDArray[np.float32]:
        """Returns how many samples pass through each node. None passes through padding."""
        nodes = np.concatenate([np.empty(0, np.int64), *self.paths])
        return np.bincount(nodes, minlength=self.token_ids.size).astype(np.float32)

    def routes(self, nodes: range) -> NDArray[np.int16] | None:
        """Returns the sampler's routes at `nodes`, with -1 where they are unknown, or None if no sample has any.

        A node that several samples share goes through the model once, and so gets the routes of only one of them.
        """
        routes = None
        for sample, path in zip(self.samples, self.paths, strict=True):
            if sample.routes is not None:
                if routes is None:
                    routes = np.full((len(nodes), *sample.routes.shape[1:]), -1, np.int16)
                start, stop = np.searchsorted(path, [nodes.start, nodes.stop])
                routes[path[start:stop] - nodes.start] = sample.routes[start:stop]
        return routes


@dataclass(frozen=True, eq=False)
class RankBatch:
    """Holds one rank's share of a batch. All ranks have the same number of micro-batches, of which some may be idle."""

    micro_batches: list[MicroBatch]
    budget: int  # Each micro-batch was packed with up to `budget` tokens.
    # `total_samples` counts the samples on all ranks. A loss divides by the total, so that the ranks' losses add up to
    # the mean.
    total_samples: int
    total_tokens: int  # `total_tokens` counts the trained tokens on all ranks, also for a loss to divide by.

    @property
    def examples(self) -> list[Example]:
        return [example for batch in self.micro_batches for example in batch.examples]

    def map_samples(self, change: Callable[[TrainingSample], TrainingSample]) -> "RankBatch":
        """Applies `change` to each sample. The layout is reused, so `change` must keep a sample's tokens and mask."""
        batches = [
            replace(batch, examples=[list(map(change, example)) for example in batch.examples])
            for batch in self.micro_batches
        ]
        return replace(self, micro_batches=batches)


@dataclass(frozen=True, eq=False)
class Group:
    """Holds the rollouts of one prompt, which are each other's baseline. The lists omit rollouts without a reward."""

    prompt_index: int  # `prompt_index` is the prompt's index in the endless stream of training rows.
    version: int  # `version` is the version of the oldest weights that sampled any of the group's tokens.
    episodes: list[list[TrainingSample]]  # Each episode has one sample, and one more for each fork.
    rewards: list[float]
    truncated: list[bool]
    stats: Stats
    error: JobError | None = None  # If an outage cost the group any rollouts, `error` is the outage's error.
    # Each transcript is stored as `Transcript.to_line()` returns it. A job without an environment has none.
    transcripts: list[Json] = field(default_factory=list)
    # `error_texts` holds the errors that warnings quote, under the name of the metric that gives their rate.
    error_texts: Mapping[str, list[str]] = field(default_factory=dict)
    # `worked` names the reward terms that scored at least one of the group's replies.
    worked: frozenset[str] = frozenset()
    # Some reward terms may have failed without scoring any reply of the group. `in_doubt` then holds those terms, and
    # the group to train on if the terms turn out to work for other groups.
    in_doubt: tuple[frozenset[str], "Group"] | None = None
    # If the prompt has passed a screen, these are the rewards of the screen's rollouts, which are not trained on.
    screen: Sequence[float] = ()
    is_screened_out: bool = False  # If true, the group has only the few rollouts of a screen, with equal rewards.

    def given(self, working: Set[str]) -> "Group":
        """Returns the group to train on if the `working` reward terms scored other replies, and so have no outage."""
        return self.in_doubt[1] if self.in_doubt and self.in_doubt[0] <= working else self

    def changed(self, change: Callable[["Group"], "Group"]) -> "Group":
        """Applies `change` to the group, and also to the group in `in_doubt`."""
        return replace(change(self), in_doubt=self.in_doubt and (self.in_doubt[0], change(self.in_doubt[1])))

    def without_rollouts(self) -> "Group":
        """Returns a small copy of a group that will not be trained on, with only its rewards and statistics."""
        return replace(self, episodes=[], truncated=[], transcripts=[], in_doubt=None)

    @property
    def samples(self) -> list[TrainingSample]:
        return [sample for episode in self.episodes for sample in episode]

    @property
    def zero_variance(self) -> bool:
        """Returns whether every advantage is 0, as when all rewards are equal. Such a group teaches nothing."""
        return not any(sample.advantages.any() for sample in self.samples)


@dataclass(frozen=True)
class StepRecord:
    """Holds everything that is reported about one step. Step 0 has only a validation."""

    step: int
    train: Stats = field(default_factory=Stats)
    rollout: Stats = field(default_factory=Stats)
    timing: dict[str, float] = field(default_factory=dict)
    validation: Metrics = field(default_factory=dict)
    samples: list[Json] = field(default_factory=list)  # `samples` holds the step's lines for samples.jsonl.
    performance: dict[str, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)  # `warnings` lists the warnings that apply after the step.
    # `changed` names whatever measures the model differently from this step on, such as a reward's edited code.
    changed: list[str] = field(default_factory=list)

    def summaries(self) -> Metrics:
        """Returns the step's metrics by section, without the validation."""
        return {"train": self.train.summary(), "rollout": self.rollout.summary(), "performance": self.performance}

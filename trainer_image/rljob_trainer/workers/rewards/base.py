"""Defines the interface of a kind of reward, with the types of its input and its result."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

from rljob_api.base import Json, map_texts
from rljob_api.errors import JobError
from rljob_api.inputs import TRAIN
from rljob_trainer.base.images import Image, with_placeholders
from rljob_trainer.base.types import Messages, Row
from rljob_trainer.text.thinking import THINK, Form, with_think_tags, with_thinking_apart
from rljob_trainer.workers.errors import UserCodeBug, WrongCount
from rljob_trainer.workers.sandboxes.client import Connection

Values = list[float | None]


@dataclass(frozen=True)
class EpisodeOutcome:
    """Holds the parts of a finished episode that rewards can read."""

    prompt: Messages  # The prompt includes any text that the environment added.
    messages: Messages  # The messages are those that followed the prompt.
    reward: float | None  # The environment's own rewards are summed over the episode.
    attributes: Json  # Only the attributes of the user's object that are plain data are included.
    # If `solved` is set, it decides whether the episode is correct, and the reward does not.
    solved: bool | None = None
    # Tool results that are lists are kept by the ID of their call.
    results: Mapping[str, list[Any]] = field(default_factory=dict)

    def as_in_trl(self) -> Messages:
        """Returns the messages with each tool's list as a list, as in TRL, and not as the text that the model read."""
        return [
            each | {"content": self.results.get(each.get("tool_call_id", ""), each["content"])}
            for each in self.messages
        ]


@dataclass(frozen=True)
class RewardInput:
    """Holds the completions of one row, which are scored together.

    For an episode, the text is the last reply, and the IDs are all the tokens that the model sampled.
    """

    row: Row
    texts: list[str]
    ids: list[list[int]]
    step: int = 0
    max_steps: int = 0
    dataset: str = TRAIN
    # If the chat template ended the prompt with a tag that opens the model's thinking, `opening` holds that tag.
    opening: str = ""
    is_extracted: bool = False  # If true, the texts are bare answers, and no reward term's `extract` applies.
    outcomes: Sequence[EpisodeOutcome] = ()  # If the completions are episodes, each has an outcome.
    sandboxes: Sequence[Connection] = ()  # If a reward takes sandboxes, each completion has one.
    parsed: Sequence[Json] = ()  # If the row has tools, each completion is also parsed into a message with tool calls.
    images: Sequence[Image] = ()  # Only a reward model is given the images. Other rewards see a placeholder for each.

    def only(self, indices: Sequence[int]) -> "RewardInput":
        outcomes = [self.outcomes[index] for index in indices if self.outcomes]
        texts = [self.texts[index] for index in indices]
        parsed = [self.parsed[index] for index in indices if self.parsed]
        sandboxes = [self.sandboxes[index] for index in indices if self.sandboxes]
        ids = [self.ids[index] for index in indices]
        return replace(self, texts=texts, ids=ids, outcomes=outcomes, parsed=parsed, sandboxes=sandboxes)

    def whole_texts(self, form: Form) -> list[str]:
        """Returns the completions with their thinking. As in TRL, a <think> that ends the prompt is left out."""
        if form is Form.SAMPLED or self.opening.startswith(THINK):
            return list(self.texts)
        return [with_think_tags(self.opening + text) for text in self.texts]

    def conversations(self) -> list[Messages]:
        """Returns each completion as a whole conversation.

        The thinking in an episode's replies is left out, because it is not part of the model's answer.
        """
        whole = [outcome.prompt + list(map(_without_thinking, outcome.messages)) for outcome in self.outcomes]
        return whole or [[*self.row.prompt, {"role": "assistant", "content": text}] for text in self.texts]

    def trl_keywords(self, form: Form = Form.SPLIT) -> Json:
        """Returns the keyword arguments that TRL passes to a reward function.

        Prompts and completions are text if the row's prompt was text, and messages for a conversation or an episode.
        The columns, prompts and completions are copies, because a function may edit them.
        """
        row = self.row
        count = len(self.texts)
        prompt = row.prompt if row.conversational else row.prompt_text
        columns = row.keywords
        keywords = {
            **{name: [deepcopy(value) for _ in range(count)] for name, value in columns.items() if name != "prompt"},
            "prompts": [deepcopy(prompt) for _ in range(count)],
            "completions": self._as_messages(form) if row.conversational or self.outcomes else self.whole_texts(form),
            "completion_ids": self.ids,
            "trainer_state": {"global_step": self.step, "max_steps": self.max_steps},
        }
        if self.outcomes:
            keywords["prompts"] = [deepcopy(outcome.prompt) for outcome in self.outcomes]
            keywords["environments"] = [outcome.attributes for outcome in self.outcomes]
        return dict(map_texts(with_placeholders, keywords)) if self.images else keywords

    def _as_messages(self, form: Form) -> list[Messages]:
        if self.outcomes:
            replies = [outcome.as_in_trl() for outcome in self.outcomes]
        elif form is Form.SPLIT:
            plain = ({"role": "assistant", "content": with_think_tags(self.opening + text)} for text in self.texts)
            replies = [[message] for message in self.parsed or plain]
        else:
            replies = [[{"role": "assistant", "content": text}] for text in self.whole_texts(form)]
        return deepcopy([list(map(with_thinking_apart, each)) for each in replies] if form is Form.SPLIT else replies)


def _without_thinking(message: Json) -> Json:
    return {key: value for key, value in with_thinking_apart(message).items() if key != "reasoning_content"}


@dataclass(frozen=True)
class TermScore:
    """Holds one reward term's result for one completion."""

    value: float | None = None  # None without an `error` means that the term does not apply to the completion.
    timed_out: bool = False
    error: JobError | None = None
    is_joint: bool = False  # A failure is joint if a whole call failed, perhaps because of another completion.
    first_error: JobError | None = None  # The error of the first try is kept, even if a retry gave a score.
    is_graded: bool = True  # False means that there was nothing to grade, so the term's function was not called.
    # If `solved` is set, it decides whether the completion is correct, and `value` does not.
    solved: bool | None = None


@dataclass(frozen=True)
class Loaded:
    """Holds the facts about a reward term that become known when the term starts."""

    columns: frozenset[str] = frozenset()  # The term asks for these columns by name.
    code: str | None = None  # The digest in `code` changes when the user's code changes.
    takes_sandbox: bool = False


class RewardFn(ABC):
    """Defines one kind of reward. Its methods run on the orchestrator's event loop, and score many groups at a time."""

    compares = False  # If true, a score may depend on other completions, so a retry repeats the whole group.
    shares_process = False  # If true, calls share a process, so one call's crash or hang fails the other calls.

    async def start(self) -> Loaded:
        """Prepares the reward and checks that it can work. An InputError means that no retry will help."""
        return Loaded()

    @abstractmethod
    async def score(self, group: RewardInput) -> Sequence[TermScore]:
        """Returns a score for each completion. Raising a JobError fails all of the completions."""

    async def score_apart(self, group: RewardInput) -> Sequence[TermScore]:
        """Scores a group as `score` does, but in a process that serves no other call meanwhile."""
        return await self.score(group)

    async def close(self) -> None:  # noqa: B027
        """Ends the reward's processes and connections."""


def as_values(result: object, count: int) -> Values:
    """Checks that a user's function or server gave one value for each of `count` completions, and returns them."""
    wanted = "Return a list with one number for each completion"
    if isinstance(result, Mapping | str | bytes | set | frozenset) or not isinstance(result, Iterable):
        raise UserCodeBug(f"it returned {_kind_of(result)}. {wanted}")
    values = list(result)
    if len(values) != count:
        raise WrongCount(f"it returned {len(values)} values for {count} completions")
    for value in values:
        if isinstance(value, Mapping | list | tuple):
            raise UserCodeBug(f"it returned a list that holds {_kind_of(value)}. {wanted}")
    return [None if value is None else float(value) for value in values]


def _kind_of(value: object) -> str:
    return "None" if value is None else f"a value of type {type(value).__name__}"

"""The terms of a reward, and which of them say that a sample is correct."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field
from pydantic.alias_generators import to_camel

from rljob_api.base import FreeForm, Label, Line, Model, ObjectName, PythonName, Rule, Text, VariableName, exactly_one
from rljob_api.inputs import FrozenModel

Url = Annotated[str, Field(pattern=r"^https?://[^/ ]", max_length=2048)]
TERM_METRIC = "reward_"  # and a term's name: the validation metric of that term


class ExactMatch(Model):
    """1 when the completion is the answer, apart from letter case, spaces, quotes and a sentence's punctuation."""


class Math(Model):
    """1 when the completion's last answer is mathematically equal to the row's."""

    timeout_seconds: float = Field(5, gt=0, le=3600)
    """A completion that takes longer to check scores 0 and is counted."""


class Regex(Model):
    """1 when the pattern is found in the completion."""

    pattern: Line
    """A Python regular expression, in which a dot also matches a line break."""


class ScoringModel(FrozenModel):
    """The score of a reward model: a sequence classifier with one output."""


class PythonFunction(Model):
    """A function with TRL's or verl's reward signature, sync or async."""

    function: PythonName
    """module:function, or module.function."""
    config_map: ObjectName | None = None
    """A ConfigMap whose keys are Python files. Unset, the module comes from the image."""
    kwargs: FreeForm | None = None
    """Keywords that every call is given."""
    env: list[VariableName] | None = Field(None, max_length=64)
    """The variables with secrets that the function may read. It gets no other variable that looks like a secret."""
    timeout_seconds: float = Field(120, gt=0, le=86400)
    """A call, which scores one group, fails if it takes longer. errorPolicy says what happens then."""
    concurrency: int | None = Field(None, ge=1, le=4096)
    """Calls in flight. By default 64 in one process if the function is async, and else up to 8, one a process."""


class Endpoint(Model):
    """A server that scores."""

    api_key_env: VariableName | None = None
    """The variable that holds a bearer token. Set it from a Secret, in trainer.template."""
    concurrency: int = Field(64, ge=1, le=4096)
    """Calls in flight."""
    timeout_seconds: float = Field(120, gt=0, le=86400)
    """A request fails if it takes longer. A call also waits this long, at most, for a busy server."""


class Judge(Endpoint):
    """A language model's verdict on each completion, divided by maxScore."""

    url: Url
    """The base of an OpenAI-compatible API, such as https://example.com/v1."""
    model: Line
    """The model's name there."""
    prompt: Text
    """What the judge is asked. {completion}, {prompt}, {answer} and any {column} are replaced."""
    max_score: float = Field(1, gt=0)
    """The top of the scale that the prompt asks for."""
    parameters: FreeForm | None = None
    """More fields for the request, such as max_tokens. temperature is 0 unless it is set here."""

    rules = (
        Rule(
            "prompt must have {completion}, or the judge would not see what it grades",
            "self.prompt.contains('{completion}')",
            lambda self: "{completion}" in self.prompt,
        ),
    )


class Http(Endpoint):
    """The scores that a server gives a group."""

    url: Url
    """It is sent a POST of a Python function's keywords as JSON, and answers with a list of scores."""


REWARD_KINDS = ("math", "exact_match", "regex", "model", "python", "judge", "http")


class Reward(Model):
    """One term of the reward."""

    name: Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]*$", max_length=40)] | None = None
    """The name in metrics, such as reward_NAME. By default the kind."""
    weight: float = 1
    """The term's factor in the sum."""
    correct: bool | None = None
    """A sample counts in accuracy when all terms that have true here give 1 or more. One with false never decides."""
    extract: Line | None = None
    """A regular expression. The first group of its last match is graded, and without a match the term is 0."""
    datasets: list[Label] | None = Field(None, min_length=1, max_length=24)
    """The training and validation sets that the term applies to. By default all. data.train is named train."""
    math: Math | None = None
    exact_match: ExactMatch | None = None
    regex: Regex | None = None
    model: ScoringModel | None = None
    python: PythonFunction | None = None
    judge: Judge | None = None
    http: Http | None = None

    rules = (exactly_one(*REWARD_KINDS),)

    @property
    def kind(self) -> str:
        return next(to_camel(kind) for kind in REWARD_KINDS if getattr(self, kind) is not None)

    @property
    def needs_answer(self) -> bool:
        return self.kind in ("math", "exactMatch")

    @property
    def is_users_own(self) -> bool:
        """The user says how it grades, and it may read any column."""
        return self.kind in ("python", "judge", "http")

    def applies_to(self, dataset: str) -> bool:
        return self.datasets is None or dataset in self.datasets


Terms = dict[str, Reward]  # by name, in the manifest's order


def named(rewards: Sequence[Reward]) -> Terms:
    """Terms that would share a name are told apart by their place in the list."""
    names = [reward.name or reward.kind for reward in rewards]
    unique = (name if names.count(name) == 1 else f"{name}.{place}" for place, name in enumerate(names))
    return dict(zip(unique, rewards, strict=True))


def answer_checks(terms: Terms) -> list[str]:
    """The names of those that are marked as correct or, if none is, that compare with the row's answer."""
    marked = [name for name, term in terms.items() if term.correct]
    return marked or [name for name, term in terms.items() if term.correct is None and term.needs_answer]


def deciding(terms: Terms) -> list[str]:
    """The names of those, among one set's terms, that decide `accuracy`.

    Unless some are marked, checks of the answer do. Without those a regex does, if it is more than a format check
    beside the user's own grader. A regex that is a penalty says nothing of what is right.
    """
    if checks := answer_checks(terms):
        return checks
    unmarked = {name: term for name, term in terms.items() if term.correct is None}
    patterns = {name: term.weight for name, term in unmarked.items() if term.regex}
    if not patterns:
        return []
    heaviest = max(0, *patterns.values())
    graders = [name for name, term in unmarked.items() if term.is_users_own and term.weight > heaviest]
    return graders or [name for name, weight in patterns.items() if weight >= 0] or list(patterns)

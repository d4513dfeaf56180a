"""This module defines the terms of a reward, and decides which of them say whether a sample is correct."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field
from pydantic.alias_generators import to_camel

from rljob_api.base import (
    FreeForm,
    Label,
    Line,
    Model,
    ObjectName,
    PythonName,
    Rule,
    Text,
    Url,
    VariableName,
    exactly_one,
)
from rljob_api.inputs import FrozenModel

TERM_METRIC = "reward_"  # This prefix and a term's name make the name of that term's validation metric.


class ExactMatch(Model):
    """This reward is 1 if the completion equals the answer, ignoring letter case, spaces, quotes and sentence
    punctuation.
    """


class Math(Model):
    """This reward is 1 if the completion's last answer is mathematically equal to the row's answer."""

    timeout_seconds: float = Field(5, gt=0, le=3600)
    """A completion that takes longer than this to check scores 0, and is counted."""


class Regex(Model):
    """This reward is 1 if the pattern is found in the completion."""

    pattern: Line
    """This is a Python regular expression, in which a dot also matches a line break."""


class Code(Model):
    """This reward is 1 if the completion's last Python block passes all of the row's tests. It runs in a sandbox."""

    tests: Line = "tests"
    """This column holds the tests: assertions, or pairs of an input and the expected output."""
    timeout_seconds: float = Field(10, gt=0, le=3600)
    """All tests of one completion may together take this long."""
    partial: bool = False
    """If true, the score is the share of the tests that pass."""


class ScoringModel(FrozenModel):
    """This reward is the score of a reward model, which is a sequence classifier with one output."""


class PythonFunction(Model):
    """This reward comes from a Python function with TRL's or verl's reward signature. The function may be async."""

    function: PythonName
    """The function is named as module:function or module.function."""
    config_map: ObjectName | None = None
    """The keys of this ConfigMap are the function's Python files. If it is unset, the module comes from the image."""
    kwargs: FreeForm | None = None
    """These keyword arguments are passed to every call."""
    env: list[VariableName] | None = Field(None, max_length=64)
    """The function may read the secrets in these environment variables.

    Other variables that look like secrets are hidden from it.
    """
    timeout_seconds: float = Field(120, gt=0, le=86400)
    """A call, which scores one group of completions, fails if it takes longer than this. errorPolicy says what happens
    then.
    """
    concurrency: int | None = Field(None, ge=1, le=4096)
    """At most this many calls run at the same time.

    By default, an async function gets 64 in one process, and any other gets up to 8, each in its own process.
    """


class Endpoint(Model):
    """An Endpoint is a server that scores completions."""

    api_key_env: VariableName | None = None
    """This environment variable holds a bearer token for the server.

    Set the variable from a Secret, in trainer.template.
    """
    concurrency: int = Field(64, ge=1, le=4096)
    """At most this many calls run at the same time."""
    timeout_seconds: float = Field(120, gt=0, le=86400)
    """A request fails if it takes longer than this. A call also waits at most this long for a busy server."""


class Judge(Endpoint):
    """This reward is the score that another language model gives each completion, divided by maxScore."""

    url: Url
    """This is the base URL of an OpenAI-compatible API, such as https://example.com/v1."""
    model: Line
    """This is the judge model's name in that API."""
    prompt: Text
    """The judge is sent this prompt. {completion}, {prompt}, {answer} and any {column} are replaced by their values."""
    max_score: float = Field(1, gt=0)
    """This is the highest score on the scale that the prompt asks for."""
    parameters: FreeForm | None = None
    """These fields, such as max_tokens, are added to each request. temperature is 0 unless it is set here."""

    rules = (
        Rule(
            "prompt must have {completion}, or the judge would not see what it grades",
            "self.prompt.contains('{completion}')",
            lambda self: "{completion}" in self.prompt,
        ),
    )


class Http(Endpoint):
    """This reward comes from an HTTP server, which scores one group of completions in each request."""

    url: Url
    """This URL gets a POST whose JSON body has the keyword arguments of a Python reward function.

    The server answers with a list of scores.
    """


REWARD_KINDS = ("math", "exact_match", "regex", "model", "python", "judge", "http", "code")


class Reward(Model):
    """A Reward is one term of the summed reward."""

    name: Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]*$", max_length=40)] | None = None
    """Metrics refer to the term by this name, as in reward_NAME. The default is the term's kind, such as math."""
    weight: float = 1
    """The term's score is multiplied by this weight in the sum."""
    correct: bool | None = None
    """If true, this term decides accuracy: a sample is correct when all such terms score 1 or more.

    If false, this term never decides accuracy.
    """
    extract: Line | None = None
    """The term grades only the first group of this regular expression's last match.

    Without a match, the term scores 0.
    """
    datasets: list[Label] | None = Field(None, min_length=1, max_length=24)
    """The term applies only to the data sets with these names, and by default to all sets. data.train is named train.
    """
    math: Math | None = None
    exact_match: ExactMatch | None = None
    regex: Regex | None = None
    model: ScoringModel | None = None
    python: PythonFunction | None = None
    judge: Judge | None = None
    http: Http | None = None
    code: Code | None = None

    rules = (exactly_one(*REWARD_KINDS),)

    @property
    def kind(self) -> str:
        return next(to_camel(kind) for kind in REWARD_KINDS if getattr(self, kind) is not None)

    @property
    def needs_answer(self) -> bool:
        return self.kind in ("math", "exactMatch")

    @property
    def scores_from_0_to_1(self) -> bool:
        return self.kind in ("math", "exactMatch", "regex", "code")

    @property
    def is_users_own(self) -> bool:
        """Returns whether the user defines how this term grades, in which case it may read any column."""
        return self.kind in ("python", "judge", "http")

    @property
    def is_penalty_pattern(self) -> bool:
        """Returns whether the term is a regex that a good completion avoids. A term with `correct: true` never is."""
        return self.regex is not None and self.weight < 0 and not self.correct

    def applies_to(self, dataset: str) -> bool:
        return self.datasets is None or dataset in self.datasets


Terms = dict[str, Reward]  # The keys are the names of the reward terms, in the manifest's order.


def named(rewards: Sequence[Reward]) -> Terms:
    """Returns the reward terms by name. Terms that would share a name get their index in the list as a suffix."""
    names = [reward.name or reward.kind for reward in rewards]
    unique = (name if names.count(name) == 1 else f"{name}.{place}" for place, name in enumerate(names))
    return dict(zip(unique, rewards, strict=True))


def answer_checks(terms: Terms) -> list[str]:
    """Returns the names of the terms with `correct: true` or, without any, of those that check answers or code."""
    marked = [name for name, term in terms.items() if term.correct]
    return marked or [name for name, term in terms.items() if term.correct is None and (term.needs_answer or term.code)]


def deciding(terms: Terms) -> list[str]:
    """Returns the names of the reward terms that decide `accuracy`, among the terms of one data set.

    Terms with `correct: true` come first, and then checks of the row's answer. Without either, a regex decides, unless
    the user's own grader outweighs it. A regex with a negative weight decides only as a last resort, and a
    completion is then correct if it does not match.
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

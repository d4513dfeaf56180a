"""This module has the rules that tie together a job's rewards, its data sets and its stop metric."""

from collections.abc import Callable, Iterator
from typing import Any

from pydantic.alias_generators import to_camel

from rljob_api.algorithms import ALGORITHMS, AlgorithmRow
from rljob_api.base import Rule
from rljob_api.environment import ENVIRONMENT, gives_reward_in_cel
from rljob_api.inputs import TRAIN
from rljob_api.rewards import REWARD_KINDS, TERM_METRIC
from rljob_api.training import TEACHER_KL

NO_STOP = "!has(self.stop) || !has(self.stop.metric)"
_HAS_ENVIRONMENT = "(has(self.environment) || has(self.environments))"
_TEACHER = "(has(self.grpo) && has(self.grpo.teacher))"
_WATCHED = "(has(self.stop.dataset) ? self.stop.dataset : self.data.validation[0].name)"
_TERM_NAME = "(has(r.name) ? r.name : " + "".join(f"has(r.{k}) ? '{k}' : " for k in map(to_camel, REWARD_KINDS)) + "'')"


def _applies(dataset: str) -> str:
    """Returns the CEL expression that says whether the reward term `r` applies to a data set."""
    return f"(!has(r.datasets) || {dataset} in r.datasets)"


def _environment_term(dataset: str | None = None) -> str:
    """Returns the CEL expression that says whether an environment may give a reward on a data set, or on any."""
    plays = f" && {dataset} in e.datasets" if dataset else ""
    return (
        f"(has(self.environment) ? {gives_reward_in_cel('self.environment')}"
        f" : has(self.environments) && self.environments.exists(e, {gives_reward_in_cel('e')}{plays}))"
    )


def reported_metrics() -> Iterator[Rule]:
    """Yields the validation rules which require stop.metric to be a metric that the job reports.

    The reported metrics depend on the algorithm and on the kind of rewards, so each combination has its own rule.
    """
    for row in ALGORITHMS:
        if row.generates != "never":
            yield _reports(row, generates=True, verifiable=True)
            yield _reports(row, generates=True, verifiable=False)
        if row.generates != "always":
            yield _reports(row, generates=False, verifiable=False)


def _reports(row: AlgorithmRow, *, generates: bool, verifiable: bool) -> Rule:
    metrics = row.reported(generates=generates, verifiable=verifiable)
    message = f"stop.metric: {row.title} reports only {', '.join(metrics)}"
    applies = f"has(self.{to_camel(row.field)})"
    is_reported = f"self.stop.metric in {metrics}"
    if row.generates == "with rewards":
        applies += f" && size(self.rewards) {'>' if generates else '=='} 0"
        message += "" if generates else ", unless it has rewards"
    if generates:
        decides = "(has(r.correct) ? r.correct : has(r.math) || has(r.exactMatch) || has(r.regex) || has(r.code))"
        is_decided = f"({_environment_term(_WATCHED)} || self.rewards.exists(r, {_applies(_WATCHED)} && {decides}))"
        applies += f" && {'' if verifiable else '!'}{is_decided}"
        is_reported += f" || self.stop.metric.startsWith('{TERM_METRIC}')"
        is_reported += f" || ({_TEACHER} && self.stop.metric == '{TEACHER_KL}')"
        message += f" and {TERM_METRIC}NAME"
        message += "" if verifiable else ", unless a reward of that set says what is correct: give one correct: true"
        message += f". With a teacher there is also {TEACHER_KL}" if row.generates == "always" else ""

    def holds(spec: Any) -> bool:
        metric = spec.stop_metric
        if (spec.algorithm, spec.generates, bool(spec.deciding(spec.watched_set))) != (row, generates, verifiable):
            return True
        is_of_a_term = generates and metric and metric.startswith(TERM_METRIC)
        return bool(metric in (None, *metrics) or is_of_a_term or (spec.teacher and metric == TEACHER_KL))

    return Rule(message, f"{NO_STOP} || size(self.data.validation) == 0 || !({applies}) || {is_reported}", holds)


def names_a_term() -> Rule:
    is_named = f"self.stop.metric == '{TERM_METRIC}' + {_TERM_NAME}"

    def holds(spec: Any) -> bool:
        metric = spec.stop_metric or ""
        if spec.has_environment_term(spec.watched_set) and metric == TERM_METRIC + ENVIRONMENT:
            return True
        matching = [term for term in spec.rewards if metric == TERM_METRIC + (term.name or term.kind)]
        return not metric.startswith(TERM_METRIC) or [term.applies_to(spec.watched_set) for term in matching] == [True]

    return Rule(
        f"stop.metric: in {TERM_METRIC}NAME, NAME must be the name of exactly one reward, which applies to that set",
        f"{NO_STOP} || size(self.data.validation) == 0 || !self.stop.metric.startsWith('{TERM_METRIC}')"
        f" || ({_environment_term(_WATCHED)} && self.stop.metric == '{TERM_METRIC}{ENVIRONMENT}')"
        f" || (self.rewards.exists_one(r, {is_named}) && self.rewards.exists(r, {is_named} && {_applies(_WATCHED)}))",
        holds,
    )


def sets_and_terms() -> tuple[Rule, ...]:
    """Returns the validation rules that terms and environments name only existing sets, and each set has a term."""
    is_set = (
        f"(has(self.data.train) && name == '{TRAIN}') || self.data.validation.exists(s, s.name == name)"
        " || self.data.test.exists(s, s.name == name)"
        " || (has(self.data.mixture) && self.data.mixture.exists(s, s.name == name))"
    )
    each_has_a_term = f"all(s, {_has_a_term('s.name')})"
    unknown = f"a reward's datasets must be names from data.mixture, validation or test, or {TRAIN} for data.train"
    return (
        Rule(
            unknown,
            f"self.rewards.all(r, !has(r.datasets) || r.datasets.all(name, {is_set}))",
            lambda self: all(name in self.data.set_names for term in self.rewards for name in term.datasets or []),
            explain=lambda self: f"{unknown}: {', '.join(self.data.set_names)}",
        ),
        Rule(
            "an environment's datasets must be names from data.mixture, validation or test, or train for data.train",
            f"!has(self.environments) || self.environments.all(e, e.datasets.all(name, {is_set}))",
            lambda self: all(name in self.data.set_names for each in self.environments or [] for name in each.datasets),
        ),
        Rule(
            "each set needs a reward: add its name to a reward's datasets",
            f"(size(self.rewards) == 0 && (!has(self.environments) || {_TEACHER}))"
            f" || (self.data.validation.{each_has_a_term}"
            f" && self.data.test.{each_has_a_term}"
            f" && (!has(self.data.mixture) || self.data.mixture.{each_has_a_term})"
            f" && (!has(self.data.train) || {_has_a_term(repr(TRAIN))}))",
            lambda self: (
                not (self.rewards or (self.environments and not self.teacher))
                or all(map(self.term_names, self.data.set_names))
            ),
        ),
    )


def _has_a_term(dataset: str) -> str:
    return f"({_environment_term(dataset)} || self.rewards.exists(r, {_applies(dataset)}))"


def environments_rules() -> tuple[Rule, ...]:
    """Returns the validation rules for a list of several environments."""

    def of_list(message: str, cel: str, holds: Callable[[list[Any]], object]) -> Rule:
        return Rule(message, f"!has(self.environments) || {cel}", lambda self: holds(self.environments or []))

    def are_distinct(names: list[str]) -> bool:
        return len(set(names)) == len(names)

    return (
        Rule(
            "set environment or environments, not both",
            "!has(self.environment) || !has(self.environments)",
            lambda self: not (self.environment and self.environments),
        ),
        of_list(
            "each environment needs its own name",
            "self.environments.all(a, self.environments.exists_one(b, a.name == b.name))",
            lambda listed: are_distinct([each.name for each in listed]),
        ),
        of_list(
            "a set can be in the datasets of only one environment",
            "self.environments.all(a, a.datasets.all(name, self.environments.exists_one(b, name in b.datasets)))",
            lambda listed: are_distinct([name for each in listed for name in set(each.datasets)]),
        ),
        of_list(
            "environments with replicas share their pods, so only one of them may have a template",
            "size(self.environments.filter(e, has(e.template))) <= 1",
            lambda listed: sum(each.template is not None for each in listed) <= 1,
        ),
    )


def rewards_rules() -> tuple[Rule, ...]:
    """Returns the validation rules that say which algorithms need rewards, take none, or may have an environment."""
    needing = [to_camel(row.field) for row in ALGORITHMS if row.generates == "always"]
    refusing = [to_camel(row.field) for row in ALGORITHMS if row.generates == "never"]
    needs, refuses = (f"({' || '.join(f'has(self.{field})' for field in fields)})" for fields in (needing, refusing))

    def has_what_it_takes(spec: Any) -> bool:
        if spec.algorithm.generates == "always":
            return bool(
                spec.rewards or spec.teacher or any(each.gives_reward for each in spec.named_environments.values())
            )
        return spec.algorithm.generates != "never" or not spec.rewards

    return (
        Rule(
            f"environment needs {' or '.join(needing)}",
            f"!{_HAS_ENVIRONMENT} || {needs}",
            lambda self: not self.named_environments or self.algorithm.generates == "always",
        ),
        Rule(
            f"rewards: {' or '.join(needing)} needs at least one, and {' or '.join(refusing)} takes none."
            " A teacher counts as one. So does an environment, unless it has only tools",
            f"size(self.rewards) > 0 ? !{refuses} : !{needs} || {_environment_term()} || {_TEACHER}",
            has_what_it_takes,
        ),
        Rule(
            f"no reward may be named {ENVIRONMENT}, which is the name of the environment's own",
            f"!{_HAS_ENVIRONMENT} || self.rewards.all(r, !has(r.name) || r.name != '{ENVIRONMENT}')",
            lambda self: not self.named_environments or all(term.name != ENVIRONMENT for term in self.rewards),
        ),
    )


def set_names_in_cel() -> str:
    # The API server estimates that CEL's join() costs more than it allows, so the names are spelled out.
    rest = (f"(size(self.data.validation) > {i} ? ', ' + self.data.validation[{i}].name : '')" for i in range(1, 8))
    return " + ".join(["self.data.validation[0].name", *rest])

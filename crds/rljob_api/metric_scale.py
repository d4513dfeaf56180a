"""This module lists the settings that define a stop metric. Two jobs' scores are comparable only if these agree.

A setting belongs here if it changes what counts as a good answer, how much that is worth, or which rows are counted.
Settings that change the model or its prompt do not: comparing those is what a sweep is for.
"""

from rljob_api.base import Json
from rljob_api.environment import ENVIRONMENT, KINDS
from rljob_api.job import Spec
from rljob_api.rewards import TERM_METRIC, Reward
from rljob_api.stop_rule import goal_of
from rljob_api.training import TEACHER_KL

_LENGTH_METRICS = ("mean_tokens", "truncation_rate")
_ONLY_FOR_CALLING = ("concurrency", "timeoutSeconds", "apiKeyEnv")


def scale_of(spec: Spec) -> Json:
    """Returns the value of each setting that the stop metric depends on, keyed by the name that messages use for it."""
    metric = goal_of(spec).metric
    rows = {"data.maxPromptTokens": spec.data.max_prompt_tokens}
    if metric in spec.algorithm.metrics:
        return rows | _of_fixed_replies(spec, metric)
    if metric == TEACHER_KL:
        return rows | _of_divergence(spec)
    own = _of_length(spec) if metric in _LENGTH_METRICS else _of_grading(spec, metric)
    return rows | _of_sampling(spec, metric) | own


def _of_fixed_replies(spec: Spec, metric: str) -> Json:
    """Returns the settings that affect a metric measured on the data set's own replies, which are cut at maxTokens."""
    settings: Json = {"maxTokens": spec.step_shape.max_tokens}
    if spec.dpo and metric in ("margin", "loss"):
        settings["dpo.beta"] = spec.dpo.beta
    if spec.dpo and metric == "loss":
        settings |= {"dpo.loss": spec.dpo.loss, "dpo.sftWeight": spec.dpo.sft_weight}
    return settings


def _of_divergence(spec: Spec) -> Json:
    """Returns the settings that affect the KL divergence from the teacher, which is sampled as in training."""
    if not spec.grpo or not (teacher := spec.teacher):
        return {}
    return {
        "grpo.teacher": (teacher.name, teacher.from_job, teacher.revision),
        "grpo.temperature": spec.grpo.temperature,
        "grpo.topP": spec.grpo.top_p,
    }


def _of_sampling(spec: Spec, metric: str) -> Json:
    """Returns the sampling settings that affect the stop metric.

    Without validation.temperature, a single sample for each prompt is decoded greedily, and several samples are not.
    """
    validation = spec.validation
    is_greedy_by_default = validation.temperature is None and validation.samples_per_prompt == 1
    return {
        "validation.temperature": validation.temperature,
        "validation.maxNewTokens": validation.max_new_tokens,
        "validation.samplesPerPrompt": validation.samples_per_prompt if metric == "pass_at_k" else is_greedy_by_default,
    }


def _of_length(spec: Spec) -> Json:
    settings: Json = {
        "maxNewTokens": spec.validation_new_tokens,
        "grpo.stopStrings": spec.grpo and spec.grpo.stop_strings,
    }
    if environment := spec.environment_for(spec.watched_set):
        settings |= {"environment.maxTurns": environment.max_turns, "environment.maxTokens": environment.max_tokens}
    return settings


def _of_grading(spec: Spec, metric: str) -> Json:
    """Returns the reward settings that affect the stop metric.

    The terms' weights matter only for the summed reward, and not for accuracy or for a single term.
    """
    dataset = spec.watched_set
    is_verdict = metric in ("accuracy", "pass_at_k")
    if is_verdict:
        names = [*spec.deciding(dataset), *spec.deciding_instead(dataset)]
    else:
        names = spec.term_names(dataset) if metric == "reward" else [metric.removeprefix(TERM_METRIC)]
    terms = [term for name, term in spec.terms_for(dataset).items() if name in names]
    settings: Json = {"the rewards that it is made of": [_grader(term) for term in terms]}
    if metric == "reward":
        settings["the rewards' weights"] = [term.weight for term in terms]
    if not is_verdict:
        settings["errorPolicy.reward"] = spec.error_policy.to_json().get("reward")
    if (environment := spec.environment_for(dataset)) and environment.gives_reward and ENVIRONMENT in names:
        settings["the environment"] = [getattr(environment, field) for field in (*KINDS, "kwargs", "config_map")]
        if not is_verdict:  # The rewards of an episode's turns add up, so the limit on turns affects the score.
            settings["environment.maxTurns"] = environment.max_turns
    return settings


def _grader(term: Reward) -> Json:
    """Returns the part of a reward term that decides its score for a completion."""
    own = {
        name: value for name, value in term.to_json()[term.kind].items() if name not in _ONLY_FOR_CALLING or term.code
    }
    return {term.kind: own, "extract": term.extract}

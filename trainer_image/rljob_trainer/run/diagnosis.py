"""Names what is going wrong in a GRPO job, with the evidence and the remedy. It reads only the job's own metrics."""

import math
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import pairwise
from statistics import fmean

from rljob_api import Grpo, Spec
from rljob_api.base import Json
from rljob_api.confidence import STDERR

FIRST_STEPS = 3  # The mean over this many steps says how a job began.
RECENT_STEPS = 10  # A finding rests on at least this many of the latest steps,
RECENT_GROUPS = 64  # and on at least this many groups.
NEARLY_ALL = 0.9
NEARLY_NONE = 0.1
MANY_CUT_OFF = 0.25
OVERFITTING_GAP = 0.25  # Training accuracy may be this far above validation accuracy.

Vitals = Mapping[str, float]  # Vitals are the few metrics of a step that a diagnosis reads, or their means over steps.
_ROLLOUT_METRICS = ("reward_mean_all", "accuracy_all", "truncation_rate", "reward_mean", "reward_mean_truncated")


class Diagnosis:
    """Follows the lines of metrics.jsonl. A finding keeps its first text, so the job's status changes only once."""

    def __init__(self, spec: Spec) -> None:
        assert spec.grpo
        self._spec = spec
        self._grpo = spec.grpo
        self._first: list[Vitals] = []
        self._recent: deque[Vitals] = deque(maxlen=max(RECENT_STEPS, RECENT_GROUPS // spec.grpo.prompts_per_step))
        self._first_accuracies: dict[str, float] = {}  # Each validation set began with this accuracy.
        self._has_learned = False
        self._texts: dict[str, str] = {}
        self._holds: dict[str, bool] = {}

    @property
    def findings(self) -> list[str]:
        return [self._texts[kind] for kind, holds in self._holds.items() if holds]

    def add(self, line: Json) -> None:
        if line.get("changed"):  # Rewards and scores from before a change are not compared with later ones.
            self._first = []
            self._recent.clear()
            self._first_accuracies = {}
            self._texts = {}
            self._holds = {}
        elif line["rollout"]:
            vitals = _vitals_of(line)
            self._first = [*self._first, vitals][:FIRST_STEPS]
            self._recent.append(vitals)
            self._has_learned |= vitals.get("flat_share", 1) < 1
        judged = {name: own for name, own in line["validation"].items() if own.get("accuracy") is not None}
        self._first_accuracies = {name: own["accuracy"] for name, own in judged.items()} | self._first_accuracies
        if len(self._recent) == self._recent.maxlen:
            self._examine(line["step"], judged)

    def _examine(self, step: int, validation: Json) -> None:
        now = _means(self._recent)
        if self._spec.watched_set in validation:
            self._note("reward", step, self._empty_reward(validation))
        self._note("entropy", step, _collapsed_entropy(_means(self._first), now))
        self._note("length", step, _cut_off(now))
        is_explained = any(self._holds.get(kind) for kind in ("reward", "entropy", "length"))
        self._note("signal", step, _weak_signal(now, self._grpo) if self._has_learned and not is_explained else None)

    def _note(self, kind: str, step: int, finding: str | None) -> None:
        self._holds[kind] = finding is not None
        if finding:
            self._texts.setdefault(kind, f"At step {step}: {finding}")

    def _empty_reward(self, validation: Json) -> str | None:
        """Returns a finding if the training reward has clearly risen, and no validation set's accuracy has."""
        spec = self._spec
        accuracy = validation[spec.watched_set]["accuracy"]
        before = self._first_accuracies[spec.watched_set]
        start = _means(self._first)
        late = _means(list(self._recent)[len(self._recent) // 2 :])
        rewards = [vitals["reward_mean_all"] for vitals in self._recent if "reward_mean_all" in vitals]
        has_any_risen = any(
            own["accuracy"] > self._first_accuracies[name] + max(own.get("accuracy" + STDERR) or 0, 0.02)
            for name, own in validation.items()
        )
        if accuracy >= NEARLY_ALL or has_any_risen or len(rewards) < RECENT_STEPS:
            return None
        was, now = (means.get("reward_mean_all", math.nan) for means in (start, late))
        noise = math.sqrt(fmean((b - a) ** 2 for a, b in pairwise(rewards)) / 2)
        if not now - was > max(3 * noise, 0.1 * abs(now), 0.1 * abs(was)):
            return None
        evidence = (
            f"the reward has risen from {was:.3g} to {now:.3g}, but accuracy on {spec.watched_set} has not: it was"
            f" {before:.3g}, and is {accuracy:.3g}."
        )
        weights = {name: weight for each in spec.data.training for name, weight in spec.term_weights(each).items()}
        rises = {name: late.get(f"term/{name}", 0) - start.get(f"term/{name}", 0) for name in weights}
        term = max(rises, key=lambda name: weights[name] * rises[name], default="")
        trained = late.get("accuracy_all", 0)
        is_deciding = any(term in spec.deciding(name) for name in spec.data.training)
        if not is_deciding or trained - start.get("accuracy_all", 0) < abs(rises[term]) / 2:
            return (
                f'{evidence} Most of the rise is in the reward "{term}", which the model may be exploiting. Read its'
                " answers with `rljob report`, and then fix that reward or bring its weight nearer to 0."
            )
        if trained - accuracy > OVERFITTING_GAP:
            return (
                f"{evidence} Training accuracy is {trained:.3g}, so the model is memorizing its training rows, or they"
                " differ from the validation rows. Add training rows that are like the validation rows."
            )
        return None  # The model only samples more often what was already its likeliest answer.


def _vitals_of(line: Json) -> Vitals:
    rollout = line["rollout"]
    found = {name: rollout.get(name) for name in _ROLLOUT_METRICS} | {"entropy": line["train"].get("entropy")}
    found |= {f"term/{name}": mean for name, mean in rollout.get("reward_by_name", {}).items()}
    if (flat := rollout.get("groups_with_equal_rewards")) is not None:
        found["flat_share"] = flat / (rollout["groups"] + rollout["groups_dropped"])
    cut = found["truncation_rate"]
    if cut and found["reward_mean"] is not None and found["reward_mean_truncated"] is not None:
        found["reward_from_truncated"] = cut * found["reward_mean_truncated"]
    elif cut == 0:
        found["reward_from_truncated"] = 0
    return {name: value for name, value in found.items() if value is not None}


def _means(steps: Iterable[Vitals]) -> Vitals:
    values: dict[str, list[float]] = {}
    for vitals in steps:
        for name, value in vitals.items():
            values.setdefault(name, []).append(value)
    return {name: fmean(own) for name, own in values.items()}


def _collapsed_entropy(start: Vitals, now: Vitals) -> str | None:
    has_fallen = now.get("entropy", math.inf) < NEARLY_NONE * start.get("entropy", 0)
    if not has_fallen or now.get("flat_share", 0) < 0.75 or now.get("accuracy_all", 0) >= NEARLY_ALL:
        return None
    return (
        f"the entropy has collapsed from {start['entropy']:.3g} to a mean of {now['entropy']:.3g} in recent steps, and"
        f" {now['flat_share']:.0%} of the groups have equal rewards. The model no longer tries other answers. Unless"
        " its answers are good already, train again with a lower optimizer.learningRate or a higher"
        " grpo.loss.entropyCoefficient."
    )


def _cut_off(now: Vitals) -> str | None:
    """Returns a finding if many completions are cut off, and earn clearly less than the others."""
    share = now.get("truncation_rate", 0)
    if not MANY_CUT_OFF <= share < 1 or not {"reward_from_truncated", "reward_mean"} <= now.keys():
        return None
    of_cut = now["reward_from_truncated"] / share
    of_others = (now["reward_mean"] - now["reward_from_truncated"]) / (1 - share)
    if of_others - of_cut <= max(abs(of_others), abs(of_cut)) / 2 + 1e-9:
        return None
    return (
        f"{share:.0%} of the completions are cut off at the token limit. Their mean reward is {of_cut:.3g}, against"
        f" {of_others:.3g} for the others. Unless you want shorter answers, raise grpo.maxNewTokens."
    )


def _weak_signal(now: Vitals, config: Grpo) -> str | None:
    if now.get("flat_share", 0) < NEARLY_ALL:
        return None
    cause = why_rewards_are_equal(now, config)
    return f"{now['flat_share']:.0%} of the groups have equal rewards, and teach nothing. {cause}"


def why_rewards_are_equal(rollout: Vitals, config: Grpo) -> str:
    """Returns the likely cause of groups with equal rewards, and its remedy."""
    accuracy = rollout.get("accuracy_all")
    cut = rollout.get("truncation_rate", 0)
    or_select = ", or set grpo.promptSelection to adaptive" if config.prompt_selection == "uniform" else ""
    if accuracy is not None and accuracy >= NEARLY_ALL:
        return f"The task is too easy: {accuracy:.0%} of the completions are correct. Add harder rows{or_select}."
    if accuracy is not None and accuracy > NEARLY_NONE:
        return (
            f"{accuracy:.0%} of the completions are correct, so most rows are either too easy or too hard. Raise"
            f" grpo.temperature{or_select}."
        )
    if cut >= 0.5:
        return (
            f"{cut:.0%} of the completions are cut off at the token limit. Raise grpo.maxNewTokens, or ask for shorter"
            " answers. Set logging.samples to read the completions."
        )
    if accuracy is not None:
        return (
            f"The task is too hard: {accuracy:.0%} of the completions are correct. Set logging.samples to check that"
            " the reward accepts right answers. Then add easier rows, put an example in the prompt, or begin with SFT."
        )
    return "The reward does not tell the completions apart. Set logging.samples to read them, then check the reward."

"""Chooses the report's charts, and gives the page the points of each. The page's script draws them."""

import math
from collections.abc import Sequence

from rljob_api.base import Json
from rljob_api.confidence import BOUND, STDERR
from rljob_api.rewards import TERM_METRIC
from rljob_api.training import NEVER_NEGATIVE, SHARES, TEACHER_KL
from rljob_cli.report.run import BAND, Run

Path = tuple[str, ...]  # A Path leads to a metric within a line of metrics.jsonl.

VALIDATION_METRICS = ("accuracy", "reward", "loss", "token_accuracy", "margin", TEACHER_KL)
REWARDS = {"Training reward": ("rollout", "reward_mean")}
TRAINING = {
    "Training accuracy": ("train", "accuracy"),
    "Training accuracy of all sampled answers": ("rollout", "accuracy_all"),
    "Training token accuracy": ("train", "token_accuracy"),
    "Training margin": ("train", "margin"),
    "Training KL to the teacher": ("train", TEACHER_KL),
    "Training loss": ("train", "loss"),
    "Gradient norm": ("train", "grad_norm"),
    "Entropy (nats a token)": ("train", "entropy"),
    "Trainer and engine mismatch": ("train", "token_mult_prob_error"),
    "Share of answers with no advantage": ("rollout", "zero_advantage_rate"),
    "Tokens an answer": ("rollout", "gen_tokens_mean"),
    "Sampled tokens a step": ("rollout", "generated_tokens"),
    "Seconds a step": ("timing", "total"),
}
# Each of these charts is left out if it would show nothing but the value given here.
IF_UNUSUAL = {
    "Share of answers cut off": (("rollout", "truncation_rate"), 0),
    "Share of answers lost to outages": (("rollout", "error_rate"), 0),
    "Share of answers that made your code fail": (("rollout", "reply_error_rate"), 0),
    "Turns an episode": (("rollout", "turns_mean"), 1),
    "Tool calls an episode": (("rollout", "tool_calls_mean"), 0),
    "Share of tool calls that failed": (("rollout", "tool_error_rate"), 0),
    "Share of episodes that forked": (("rollout", "fork_rate"), 0),
}


def charts_of(runs: Sequence[Run]) -> list[Json]:
    """Returns the charts that apply to the runs. Runs of a single step have no curves, and so no charts."""
    if all(len(run.lines) < 2 for run in runs):
        return []
    unusual = {
        title: path
        for title, (path, usual) in IF_UNUSUAL.items()
        if any(value != usual for run in runs for _, value in run.series(*path))
    }
    paths = _validation_paths(runs) | REWARDS | _reward_paths(runs) | TRAINING | unusual
    charts = ({"title": title, "curves": _curves(path, runs)} for title, path in paths.items())
    return [chart for chart in charts if chart["curves"]]


def _validation_paths(runs: Sequence[Run]) -> dict[str, Path]:
    paths: list[Path] = [run.watched for run in runs]
    for run in runs:
        for name in run.spec.validation_names:
            terms = run.spec.term_names(name)
            metrics = [run.watched[2], *VALIDATION_METRICS, *(TERM_METRIC + term for term in terms if len(terms) > 1)]
            paths += [("validation", name, metric) for metric in metrics]
    return {f"Validation {path[2]} on {path[1]}": path for path in paths}


def _reward_paths(runs: Sequence[Run]) -> dict[str, Path]:
    """Returns the training reward with any dropped groups, by term and by training set, where there are several."""
    paths: dict[str, Path] = {}
    for run in runs:
        if run.spec.grpo and run.spec.grpo.dynamic_sampling:
            paths["Training reward, with the dropped groups"] = ("rollout", "reward_mean_all")
        for family, word in (("reward_by_name", "from"), ("reward_by_dataset", "on")):
            names = dict.fromkeys(name for _, members in run.series("rollout", family) for name in members)
            paths |= {f"Training reward {word} {name}": ("rollout", family, name) for name in names if len(names) > 1}
    return paths


def _curves(path: Path, runs: Sequence[Run]) -> list[Json]:
    """Returns a curve for each run that has the metric. `run` is the run's index, which picks the curve's colour."""
    curves = []
    for index, run in enumerate(runs):
        if points := run.series(*path):
            curve = {"run": index, "points": points, "band": _band(path, run)}
            if path[0] == "validation":
                curve["coverage"] = run.coverage(path[1])
            if path == run.watched and run.spec.stop:
                curve |= {"threshold": run.spec.stop.threshold, "bound": run.series(*path[:-1], path[-1] + BOUND)}
            curves.append(curve)
    return curves


def _band(path: Path, run: Run) -> list[tuple[int, float, float]]:
    """Returns the step and both edges of a metric's error band, within the range that the metric can have."""
    reach = {step: BAND * error for step, error in run.series(*path[:-1], path[-1] + STDERR)}
    if not reach:
        return []
    lowest, highest = _range_of(run, *path[1:])
    values = ((step, value) for step, value in run.series(*path) if step in reach)
    return [(step, max(y - reach[step], min(lowest, y)), min(y + reach[step], highest)) for step, y in values]


def _range_of(run: Run, dataset: str, metric: str) -> tuple[float, float]:
    if metric in SHARES:
        return 0, 1
    return run.spec.reward_range(dataset, metric) or (0 if metric in NEVER_NEGATIVE else -math.inf, math.inf)

"""`rljob report` writes one HTML page about runs. The page has no scripts and loads no other files."""

import base64
import json
import tempfile
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from importlib.resources import files
from io import BytesIO
from pathlib import Path
from typing import Any

from jinja2 import Environment

from rljob_api import InputError, Spec
from rljob_api.base import Json
from rljob_api.buckets import address_of, is_address, with_addresses, working_copy
from rljob_api.confidence import BOUND, STDERR
from rljob_api.errors import JobError
from rljob_api.job import name_from
from rljob_api.rewards import TERM_METRIC
from rljob_api.status import Status
from rljob_api.stop_rule import goal_of
from rljob_api.sweep import MAX_TRIALS
from rljob_api.trials import folder_of
from rljob_cli.comparison import View, by_row, views
from rljob_cli.open_run import open_run
from rljob_cli.story import Story, story_of
from rljob_cli.sweep_table import sweep_table, trials_in
from rljob_trainer.base.disk import STANDINGS, out_of_space, read_json
from rljob_trainer.base.images import NAME
from rljob_trainer.run.answers import answers_name, preview_name
from rljob_trainer.run.events import EVENTS
from rljob_trainer.storage.layout import named
from rljob_trainer.storage.opening import pulled, store_at

SAMPLES_SHOWN = 12
BAND = 2  # A chart's error band reaches this many standard errors to each side of the curve.
FILES = ("job.json", "result.json", "metrics.jsonl", "samples.jsonl", EVENTS)
CHARTS = {
    "Reward": ("rollout", "reward_mean"),
    "Training accuracy": ("train", "accuracy"),
    "Token accuracy": ("train", "token_accuracy"),
    "Margin": ("train", "margin"),
    "KL to the teacher": ("train", "teacher_kl"),
    "Loss": ("train", "loss"),
    "Gradient norm": ("train", "grad_norm"),
    "Entropy (nats a token)": ("train", "approx_entropy"),
    "Trainer and engine mismatch": ("train", "token_mult_prob_error"),
    "Share of answers with no advantage": ("rollout", "zero_advantage_rate"),
    "Share of answers cut off": ("rollout", "truncation_rate"),
    "Tokens an answer": ("rollout", "gen_tokens_mean"),
    "Seconds a step": ("timing", "total"),
}

EPISODE_CHARTS = {
    "Turns an episode": ("rollout", "turns_mean"),
    "Tool calls an episode": ("rollout", "tool_calls_mean"),
    "Share of tool calls that failed": ("rollout", "tool_error_rate"),
    "Share of episodes that forked": ("rollout", "fork_rate"),
}


@dataclass(frozen=True)
class Run:
    """Holds what the report shows of one run folder."""

    name: str
    spec: Spec
    result: Json
    lines: list[Json]
    samples: list[Json]
    story: Story
    # The views compare the validation answers at the two steps that `compared` returns.
    views: list[View] = field(default_factory=list)
    previews: dict[str, str] = field(default_factory=dict)  # The name of each shown image maps to its file, in base64.

    def series(self, *path: str) -> list[tuple[int, float]]:
        def value(node: Any) -> Any:
            for key in path:
                node = node.get(key) if node else None
            return node

        return [(line["step"], found) for line in self.lines if (found := value(line)) is not None]

    def band(self, *path: str) -> list[tuple[int, float, float]]:
        """Returns the step and both edges of a metric's error band, for each step that has a standard error."""
        reach = {step: BAND * error for step, error in self.series(*path[:-1], path[-1] + STDERR)}
        return [(step, value - reach[step], value + reach[step]) for step, value in self.series(*path) if step in reach]

    @property
    def watched(self) -> tuple[str, str, str]:
        goal = goal_of(self.spec)
        return "validation", goal.dataset, goal.metric

    @property
    def terms(self) -> list[str]:
        return self.spec.term_names(self.spec.watched_set)

    @property
    def comparable(self) -> list[tuple[int, float]]:
        """Returns the stop metric's values since the last change to a reward's code or a validation set."""
        since = max((line["step"] for line in self.lines if line.get("changed")), default=0)
        return [(step, value) for step, value in self.series(*self.watched) if step >= since]

    @property
    def compared(self) -> list[int]:
        """Returns the first validated step and the step to compare it with.

        The second step is that of the run's final model, if that is a later step. Otherwise it is the best step after
        the first.
        """
        goal = goal_of(self.spec)
        first = [step for step, _ in self.comparable[:1]]
        later = {step: {goal.dataset: {goal.metric: value}} for step, value in self.comparable[1:]}
        shipped = self.result.get("best", {}).get("step")
        return first + ([shipped] if shipped in later else goal.ranking(later)[:1])

    @property
    def beats_start(self) -> bool:
        """Returns whether the stop metric has improved between the two steps that the report compares."""
        values = dict(self.comparable)
        first, last = (goal_of(self.spec).sign * values[self.compared[at]] for at in (0, -1))
        return last > first

    @property
    def tested(self) -> list[tuple[str, float, float | None]]:
        """Returns each test set's name, its value of the stop metric, and the half-width of that value's error band."""
        metric = self.watched[2]
        by_set = {name: own for name, own in self.result.get("test", {}).items() if metric in own}
        return [
            (name, own[metric], BAND * own[metric + STDERR] if metric + STDERR in own else None)
            for name, own in by_set.items()
        ]

    @property
    def minutes(self) -> float:
        return sum(seconds for _, seconds in self.series("timing", "total")) / 60


def _json_lines(path: Path) -> Iterator[Json]:
    if path.exists():
        with path.open(encoding="utf-8") as file:
            for number, line in enumerate(file, 1):
                try:
                    yield json.loads(line)
                except ValueError:
                    if line.endswith("\n"):  # A line without a newline is still being written by a running job.
                        raise InputError(f"{path}, line {number}: not valid JSON.") from None


def read_run(
    folder: Path, name: str, fetch: Callable[[list[str]], None] = lambda _: None, status: Status | None = None
) -> Run:
    """Reads a run folder.

    `fetch` is called with the paths of further files that are needed, and must copy these files into the folder.
    `status` is the RLJob's status, if the job is in a cluster.
    """
    if not _has_started(folder):
        raise InputError(f"{folder} has no metrics.jsonl, so it is not the folder of a run that has started.")
    result = read_json(folder / "result.json") if (folder / "result.json").exists() else {}
    spec = Spec.model_validate(
        read_json(folder / "job.json")["spec"] | {key: result[key] for key in {"stop"} & {*result}}
    )
    samples = deque(_json_lines(folder / "samples.jsonl"), SAMPLES_SHOWN)
    lines = list(_json_lines(folder / "metrics.jsonl"))
    story = story_of(spec, result, lines, list(_json_lines(folder / EVENTS)), status)
    run = Run(name, spec, result, lines, list(samples), story)
    names = list(map(answers_name, run.compared))
    fetch(names)
    if not names or not all((folder / name).exists() for name in names):
        return run
    *first, best = (by_row(_json_lines(folder / name)) for name in names)
    compared = views(first[0] if first else {}, best)
    paths = {image: preview_name(image) for view in compared for image in view.images if NAME.fullmatch(image)}
    if paths:
        fetch(list(paths.values()))
    kept = {image: folder / path for image, path in paths.items() if (folder / path).exists()}
    previews = {image: base64.b64encode(path.read_bytes()).decode() for image, path in kept.items()}
    return replace(run, views=compared, previews=previews)


def _has_started(folder: Path) -> bool:
    """Returns whether the folder has a run to show.

    A run that failed before its first validation has no metrics, but its events still give the cause.
    """
    return (folder / "job.json").exists() and any((folder / name).exists() for name in ("metrics.jsonl", EVENTS))


def find_run(given: Path, name: str, arguments: Namespace) -> Run:
    """Reads a run from a local folder or, if `given` does not exist and could be a job's name, from the cluster."""
    if address_of(given):
        return read_run(given, name, lambda paths: store_at(given).pull(named(*paths)))
    if given.exists() or str(given) != name_from(str(given)):
        return read_run(given, name)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as exits:
        try:
            remote = exits.enter_context(open_run(arguments, str(given)))
        except JobError as error:
            raise InputError(f"{given} is no folder here, and cannot be read from the cluster: {error}") from None

        def fetch(paths: Collection[str]) -> None:
            remote.copy([file for file in remote.files if file.path in paths], Path(scratch))

        fetch(FILES)
        if not _has_started(Path(scratch)):
            raise InputError(f"The job {given} has no metrics yet.")
        return read_run(Path(scratch), name, fetch, remote.job.status if remote.job else None)


def chart(title: str, path: tuple[str, ...], runs: list[Run]) -> bytes | None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(5.2, 3.1), layout="constrained")
    axes = figure.subplots()
    thresholds = set()
    for colour, run in enumerate(runs):
        if points := run.series(*path):
            # Without these changes to the label, matplotlib would hide a label like _name, and typeset $name$ as
            # mathematics.
            label = "\u200b" + run.name.replace("$", r"\$")
            axes.plot(
                *zip(*points, strict=True), color=f"C{colour}", marker="." if len(points) < 40 else "", label=label
            )
            if band := run.band(*path):
                style: Json = {"color": f"C{colour}", "alpha": 0.18, "linewidth": 0, "gid": f"band-{colour}"}
                steps, lower, upper = zip(*band, strict=True)
                axes.fill_between(steps, lower, upper, **style)
            for step in run.story.resumed_at:
                axes.axvline(step, color=f"C{colour}", linestyle=":", linewidth=1, gid=f"resume-{colour}-{step}")
            if bounds := run.series(*path[:-1], path[-1] + BOUND) if path == run.watched else []:
                axes.plot(
                    *zip(*bounds, strict=True), color=f"C{colour}", linestyle="-.", linewidth=1, label="its bound"
                )
            if path == run.watched and run.spec.stop and run.spec.stop.threshold is not None:
                thresholds.add(run.spec.stop.threshold)
    if not axes.lines:
        return None
    for threshold in sorted(thresholds):
        axes.axhline(threshold, color="0.4", linestyle="--", linewidth=1, label=f"threshold {threshold:g}")
    axes.set_title(title, loc="left")
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.ticklabel_format(useOffset=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    if len(runs) > 1 or thresholds:
        axes.legend(frameon=False, fontsize=8)
    figure.savefig(image := BytesIO(), format="svg", metadata={"Date": None})
    return image.getvalue()


def report(arguments: Namespace) -> None:
    with tempfile.TemporaryDirectory(prefix="rljob-") as scratch:
        _report([_as_folder(given, Path(scratch)) for given in arguments.folders], arguments)


def _as_folder(given: str, scratch: Path) -> Path:
    """Returns an argument as a path. For an address, that is a working copy with the files of a run or of a sweep."""
    if not is_address(given):
        return Path(given)
    of_trials = (f"{folder_of(number)}/{name}" for number in range(MAX_TRIALS) for name in FILES)
    return pulled(working_copy(scratch, given), named(*FILES, STANDINGS, *of_trials)).path


def _report(given_folders: list[Path], arguments: Namespace) -> None:
    folders = [each for given in given_folders for each in trials_in(given) or [given]]
    names = [folder.resolve().name for folder in folders]
    runs = [
        find_run(given, name if names.count(name) == 1 else with_addresses(str(given)), arguments)
        for given, name in zip(folders, names, strict=True)
    ]
    paths = [run.watched for run in runs]
    paths += [("validation", name, run.watched[2]) for run in runs for name in run.spec.validation_names]
    paths += [(*run.watched[:2], TERM_METRIC + term) for run in runs for term in run.terms if len(run.terms) > 1]
    wanted = {f"Validation {path[2]} on {path[1]}": path for path in paths} | CHARTS
    if any(run.spec.named_environments for run in runs):
        wanted |= EPISODE_CHARTS
    has_curves = any(len(run.lines) > 1 for run in runs)
    drawn = ((title, chart(title, path, runs)) for title, path in wanted.items() if has_curves)
    charts = {title: base64.b64encode(svg).decode() for title, svg in drawn if svg}
    sweeps = list(filter(None, map(sweep_table, given_folders)))
    template = Environment(autoescape=True).from_string(files("rljob_cli").joinpath("report.html").read_text("utf-8"))
    try:
        page = template.render(runs=runs, sweeps=sweeps, charts=charts)
        arguments.output.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        unwritable = InputError(f"{arguments.output} cannot be written: {error.strerror}.")
        raise out_of_space(error, arguments.output, advice="") or unwritable from None
    print(arguments.output)

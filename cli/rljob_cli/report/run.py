"""Reads what the report shows of one run folder."""

import json
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rljob_api import InputError, Spec
from rljob_api.base import Json
from rljob_api.confidence import ROWS, STDERR, UNMEASURED
from rljob_api.status import Status
from rljob_api.stop_rule import goal_of
from rljob_cli.report.story import Story, story_of
from rljob_cli.watch import duration
from rljob_trainer.base.disk import RESULT, read_json
from rljob_trainer.run.events import EVENTS

SAMPLES_SHOWN = 200
BAND = 2  # An error band reaches this many standard errors to each side of a value.
FILES = ("job.json", RESULT, "metrics.jsonl", "samples.jsonl", EVENTS)
Points = list[tuple[int, Any]]


class NotStarted(InputError):
    """A run has nothing to show yet."""


@dataclass(frozen=True)
class Run:
    """Holds a run's settings, metrics and last samples."""

    name: str
    spec: Spec
    result: Json
    lines: list[Json]
    samples: list[Json]
    story: Story

    def series(self, *path: str) -> Points:
        def value(node: Any) -> Any:
            for key in path:
                node = node.get(key) if node else None
            return node

        return [(line["step"], found) for line in self.lines if (found := value(line)) is not None]

    @property
    def watched(self) -> tuple[str, str, str]:
        goal = goal_of(self.spec)
        return "validation", goal.dataset, goal.metric

    @property
    def answered_steps(self) -> list[int]:
        """Returns the steps whose validation has sampled answers."""
        return [line["step"] for line in self.lines if line["validation"] and self.spec.generates]

    def coverage(self, dataset: str) -> dict[int, str]:
        """Returns the steps whose validation of a set ended early, each with words for the rows that it covers."""
        rows = dict(self.series("validation", dataset, ROWS))
        left = self.series("validation", dataset, UNMEASURED)
        return {step: f"{rows[step]:.0f} of {rows[step] + count:.0f} rows" for step, count in left}

    @property
    def first_and_last(self) -> str:
        """Returns the stop metric's first comparable value and its latest value, in words."""
        if not self.comparable:
            return ""
        first_step, first = self.comparable[0]
        step, last = self.series(*self.watched)[-1]
        rows = self.coverage(self.spec.watched_set).get(step)
        change = f" → {last:.3f}" + (f" (on {rows})" if rows else "")
        return f"{self.watched[2]} {first:.3f}{change if step > first_step else ''}"

    @cached_property
    def comparable(self) -> Points:
        """Returns the stop metric's values in the whole validations since a reward's code or a set last changed."""
        since = max((line["step"] for line in self.lines if line.get("changed")), default=0)
        partial = self.coverage(self.spec.watched_set)
        return [(step, value) for step, value in self.series(*self.watched) if step >= since and step not in partial]

    @cached_property
    def compared(self) -> list[int]:
        """Returns the first validated step and the step to compare it with.

        The second step is that of the run's final model, if that is a later step. Otherwise it is the best step after
        the first or, if every later validation ended early, the latest step.
        """
        goal = goal_of(self.spec)
        first = [step for step, _ in self.comparable[:1]]
        later = {step: {goal.dataset: {goal.metric: value}} for step, value in self.comparable[1:]}
        shipped = self.result.get("best", {}).get("step")
        latest = [step for step, _ in self.series(*self.watched)[-1:] if first and step > first[0]]
        return first + ([shipped] if shipped in later else goal.ranking(later)[:1] or latest)

    @property
    def comparison(self) -> str:
        """Returns sentences that say why the report compares those two steps, and whether the second is better."""
        if len(self.comparable) < 2:
            return ""
        first, last = self.compared
        role = "the result" if self.result.get("best", {}).get("step") == last else "the best after the first"
        values = dict(self.comparable)
        has_improved = goal_of(self.spec).sign * (values[last] - values[first]) > 0
        return f"Step {last} is {role}." + ("" if has_improved else f" It did not beat step {first}.")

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
    def duration(self) -> str:
        return duration(sum(seconds for _, seconds in self.series("timing", "total")))

    @property
    def sampled_tokens(self) -> int | None:
        """Returns all tokens that steps and validations have sampled, or None if some step has not counted them."""
        counts = [
            section.get("generated_tokens")
            for line in self.lines
            for section in (line["rollout"], *line["validation"].values())
            if section
        ]
        return None if None in counts or not counts else int(sum(counts))


def json_lines(path: Path) -> Iterator[Json]:
    """Yields the lines of a file that may be missing. A number that is not finite becomes None, as JSON demands."""
    if path.exists():
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    yield json.loads(line, parse_constant=lambda _: None)
                except ValueError:
                    # A line without a newline is still being written by a running job.
                    if line.endswith(b"\n") and not line.isspace():
                        raise InputError(f"{path}, line {number}: not valid JSON.") from None


def has_started(folder: Path) -> bool:
    """Returns whether the folder has a run to show.

    A run that failed before its first validation has no metrics, but its events still give the cause.
    """
    return (folder / "job.json").exists() and any((folder / name).exists() for name in ("metrics.jsonl", EVENTS))


def read_run(folder: Path, name: str, status: Status | None = None) -> Run:
    """Reads a run folder. `status` is the RLJob's status, if the job is in a cluster."""
    if not has_started(folder):
        raise NotStarted(f"{folder} has no metrics.jsonl, so it is not the folder of a run that has started.")
    result = read_json(folder / RESULT) if (folder / RESULT).exists() else {}
    edited = {"stop": result["stop"]} if "stop" in result else {}
    spec = Spec.model_validate(read_json(folder / "job.json")["spec"] | edited)
    samples = deque(json_lines(folder / "samples.jsonl"), SAMPLES_SHOWN)
    lines = list(json_lines(folder / "metrics.jsonl"))
    story = story_of(spec, result, lines, list(json_lines(folder / EVENTS)), status)
    return Run(name, spec, result, lines, list(samples), story)

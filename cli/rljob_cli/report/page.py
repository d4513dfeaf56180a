"""Builds the report's page, which holds its scripts and its data, and so needs no network."""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, PackageLoader
from plotly.offline import get_plotlyjs

from rljob_api.base import Json
from rljob_api.buckets import with_addresses
from rljob_cli.report.answers import answers_at, by_importance, images_in, previews_of, shown
from rljob_cli.report.charts import charts_of
from rljob_cli.report.places import Place
from rljob_cli.report.run import Run, read_run
from rljob_cli.report.settings import differences
from rljob_cli.report.sweep_table import SweepTable, sweep_table, trials_in
from rljob_trainer.run.answers import answers_name

# A page holds the answers from about this many bytes of files, and always those of the steps that it compares.
ANSWER_BYTES = 2**25
SCRIPTS = ("dom.js", "charts.js", "comparison.js", "answers.js", "main.js")
_TEMPLATES = Environment(loader=PackageLoader("rljob_cli.report", "."), autoescape=True)


@dataclass(frozen=True)
class Found:
    """Holds a run, and says where its further files are."""

    run: Run
    folder: Path
    place: Place

    def answers(self, step: int) -> Json | None:
        self._fetch_answers([step])
        return answers_at(self.folder, step)

    def answers_within(self, room: int) -> dict[int, Json]:
        """Returns the answers of the compared steps, and of as many further steps as fit into `room` bytes of files."""
        waiting = list(by_importance(self.run))
        batch = [step for step in waiting if step in self.run.compared] or waiting[:1]
        found: dict[int, Json] = {}
        while batch:
            sizes = self._fetch_answers(batch)
            found |= {step: answers for step in batch if (answers := answers_at(self.folder, step))}
            room -= sum(sizes)
            waiting = waiting[len(batch) :]
            # A fetch from a cluster is slow, so the next one takes all the files that are likely to fit.
            batch = waiting[: max(room, 0) // max(*sizes, 1)]
        return found

    def previews(self, names: set[str]) -> dict[str, str]:
        return previews_of(self.folder, names, partial(self.place.fetch, self.folder))

    def _fetch_answers(self, steps: Sequence[int]) -> list[int]:
        """Brings the files of answers of some steps up to date, and returns their sizes."""
        names = list(map(answers_name, steps))
        self.place.fetch(self.folder, names)
        return [path.stat().st_size if (path := self.folder / name).exists() else 0 for name in names]


@dataclass(frozen=True)
class Report:
    """Holds the runs and the sweeps of a page, as they were at one moment."""

    found: list[Found]
    sweeps: list[SweepTable]

    @classmethod
    def read(cls, places: Sequence[Place]) -> "Report":
        folders = run_folders(places)
        names = [folder.resolve().name for folder, _ in folders]
        found = [
            Found(
                read_run(folder, name if names.count(name) == 1 else with_addresses(str(folder)), place.status),
                folder,
                place,
            )
            for (folder, place), name in zip(folders, names, strict=True)
        ]
        return cls(found, [table for place in places for part in place.parts() if (table := sweep_table(part))])

    def state(self) -> Json:
        """Returns everything that the page shows, except the validation answers."""
        runs = [each.run for each in self.found]
        settings = differences([run.spec for run in runs])
        summary = _TEMPLATES.get_template("summary.html").render(runs=runs, sweeps=self.sweeps, settings=settings)
        return {"summary": summary, "charts": charts_of(runs), "runs": list(map(_run_state, runs))}

    def as_file(self) -> str:
        """Returns a page with as many of the validation answers as fit."""
        parts: Json = {}
        for index, each in enumerate(self.found):
            by_step = each.answers_within(ANSWER_BYTES // len(self.found))
            parts |= {f"answers/{index}/{step}": answers for step, answers in by_step.items()}
            parts[f"images/{index}"] = each.previews(set().union(*map(images_in, by_step.values())))
        return page(self.state(), parts, is_live=False)


def run_folders(places: Sequence[Place]) -> list[tuple[Path, Place]]:
    return [(folder, place) for place in places for part in place.parts() for folder in trials_in(part) or [part]]


def _run_state(run: Run) -> Json:
    return {
        "name": run.name,
        "resumedAt": run.story.resumed_at,
        "steps": run.answered_steps,
        "coverage": run.coverage(run.spec.watched_set),
        "compared": run.compared,
        "comparison": run.comparison,
        "weights": {name: run.spec.term_weights(name) for name in run.spec.validation_names},
        "samples": list(map(shown, reversed(run.samples))),
    }


def page(state: Json, parts: Json, *, is_live: bool) -> str:
    """Returns the page. It runs no script but its own, so even a fault in escaping could not run a model's text."""
    scripts = _scripts()
    digests = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
    policy = "default-src 'none'; img-src data: blob:; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'"
    policy += "; script-src " + " ".join(f"'sha256-{digest}'" for digest in digests)
    policy += "; connect-src 'self'" if is_live else ""
    data = {"state": {key: value for key, value in state.items() if key != "summary"}, **parts}
    template = _TEMPLATES.get_template("page.html")
    return template.render(state=state, data=data, scripts=scripts, policy=policy, is_live=is_live)


@cache
def _scripts() -> list[str]:
    own = (files("rljob_cli.report").joinpath(name).read_text("utf-8") for name in SCRIPTS)
    return [get_plotlyjs(), '"use strict";\n' + "\n".join(own)]

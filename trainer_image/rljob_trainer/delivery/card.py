"""The model card: the recipe and the scores of each stage."""

import re
import textwrap
from collections.abc import Iterator
from typing import Any

from rljob_api.base import Json
from rljob_api.job import Spec
from rljob_api.manifest import to_yaml
from rljob_trainer.runs.folder import IDENTITY

_LEFT_OUT = ("kwargs", "parameters")  # the user's own keys, which may hold secrets


def model_card(stages: list[Json], dtype: str) -> str:
    """Users' text is only ever in an indented block, where Markdown means nothing."""
    specs = [Spec.model_validate(stage["spec"]) for stage in stages]
    base = specs[0].model.name
    header: Json = {
        "library_name": "transformers",
        "tags": ["rljob", *dict.fromkeys(spec.algorithm.field for spec in specs)],
    }
    header["pipeline_tag"] = "text-classification" if specs[-1].algorithm.trains_reward_model else "text-generation"
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", base):
        header["base_model"] = base
    lines = ["---", to_yaml(header).strip().removeprefix("---").strip(), "---", "", f"# {stages[-1]['name']}", ""]
    lines += [
        f"Trained with rljob, in {len(stages)} stage{'s' * (len(stages) > 1)}. Its scores were measured in {dtype}, so",
        f"serve it so: `vllm serve FOLDER --dtype {dtype}`.",
    ]
    for number, (stage, spec) in enumerate(zip(stages, specs, strict=True), 1):
        lines += [
            "",
            f"## {number}. {stage['name']}",
            "",
            f"The best model of {spec.algorithm.title}, from step {stage['step']}.",
        ]
        lines += [*_scores("Validation", stage["validation"]), *_scores("Test", stage.get("test", {}))]
        recipe = {
            field: _shown(stage["spec"][field]) for field in (*IDENTITY, "stop", "maxSteps") if field in stage["spec"]
        }
        lines += ["", textwrap.indent(to_yaml(recipe).removeprefix("---\n").rstrip(), "    ", lambda _: True)]
    return "\n".join(lines) + "\n"


def _scores(split: str, by_set: Json) -> Iterator[str]:
    """The API allows only plain words as the names of sets and terms."""
    if by_set:
        yield from ("", f"| {split} set | Metric | Value |", "| --- | --- | --- |")
    for name, metrics in by_set.items():
        yield from (f"| {name} | {metric} | {value:.6g} |" for metric, value in metrics.items() if value is not None)


def _shown(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _shown(item) for key, item in value.items() if key not in _LEFT_OUT}
    return list(map(_shown, value)) if isinstance(value, list) else value

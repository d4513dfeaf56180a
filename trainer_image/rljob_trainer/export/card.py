"""Writes the model card.

Cards get published, so a card holds only numbers and validated names, and never free text from the user.
"""

import re
from collections.abc import Iterator
from typing import Any

from rljob_api.base import Json
from rljob_api.confidence import ROWS
from rljob_api.job import Spec
from rljob_api.manifest import to_yaml
from rljob_api.stop_rule import THRESHOLD_REACHED, goal_of
from rljob_api.training import Optimizer
from rljob_trainer.export.shipment import ADAPTER, CARD, Files, ShippedFile
from rljob_trainer.run.optimizer_history import EARLIER_OPTIMIZERS

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


def with_card(files: Files, stages: list[Json], dtype: str, trained_in: str) -> Files:
    """Returns `files` with a model card added.

    `stages` is the result of `stages_of`. The card opens with the last stage's result, and then lists all stages in
    order.
    """
    has_adapter = any(name.startswith(f"{ADAPTER}/") for name in files)
    specs = [Spec.model_validate(stage["spec"]) for stage in stages]
    paragraphs = [_front_matter(specs), f"# {stages[-1]['name']}", *_result(stages[-1], specs[-1])]
    paragraphs.append(_usage(dtype, trained_in, has_adapter))
    for number, (stage, spec) in enumerate(zip(stages, specs, strict=True), 1):
        paragraphs.append(f"## {number}. {stage['name']}")
        if number < len(stages):
            paragraphs += _result(stage, spec)
        paragraphs.append(f"The model of this stage is from step {stage['step']} of {spec.algorithm.title}.")
        paragraphs.append(_settings(spec, stage.get(EARLIER_OPTIMIZERS, [])))
    return files | {CARD: ShippedFile.of_text("\n\n".join(paragraphs) + "\n")}


def _front_matter(specs: list[Spec]) -> str:
    header: Json = {
        "library_name": "transformers",
        "tags": ["rljob", *dict.fromkeys(spec.algorithm.field for spec in specs)],
        "pipeline_tag": "text-classification" if specs[-1].algorithm.trains_reward_model else "text-generation",
    }
    if _HUB_NAME.fullmatch(specs[0].model.name):
        header["base_model"] = specs[0].model.name
    return f"---\n{to_yaml(header).strip().removeprefix('---').strip()}\n---"


def _result(stage: Json, spec: Spec) -> Iterator[str]:
    """Yields the score in a few sentences, and then a table if the same metric was measured on other sets."""
    goal = goal_of(spec)
    metric = stage.get("metric") or goal.metric
    dataset = stage.get("dataset") or goal.dataset
    value = stage.get("value")
    if value is None:
        value = stage["validation"].get(dataset, {}).get(metric)
    if value is None:
        yield f"No score is recorded for step {stage['step']}."
        return
    start = stage.get("startValue")
    before = "It was not recorded before training." if start is None else f"Before training it was {start:.4g}."
    if stage["step"] == 0:
        before = "This is the starting model: no training step was kept."
    count = stage["validation"].get(dataset, {}).get(ROWS)
    size = [f"The set has {count:g} distinct rows."] if count else []
    yield " ".join([f"**{metric} on {dataset} is {value:.4g}.** {before}", *_threshold(stage, spec, value), *size])
    rows = [
        f"| {split} | {name} | {metric} | {metrics[metric]:.4g} |"
        for split in ("validation", "test")
        for name, metrics in stage.get(split, {}).items()
        if metrics.get(metric) is not None
    ]
    if len(rows) > 1:
        yield "\n".join(["| Split | Set | Metric | Value |", "| --- | --- | --- | --- |", *rows])


def _threshold(stage: Json, spec: Spec, value: float) -> Iterator[str]:
    stop = spec.stop
    if not stop or stop.threshold is None:
        return
    sign = goal_of(spec).sign
    if stage.get("reason") == THRESHOLD_REACHED:
        yield f"The threshold of {stop.threshold:g} was met."
    elif stage.get("reason") or sign * value < sign * stop.threshold:
        yield f"The threshold of {stop.threshold:g} was **not** met."
    else:  # Reaching the threshold once may not satisfy stop.consecutive or stop.confidence.
        yield f"The score reaches the threshold of {stop.threshold:g}, but no ending of the job is recorded."
    if stop.confidence and stage.get("bound") is not None:
        side = "least" if sign > 0 else "most"
        yield f"With confidence {stop.confidence:g}, the true score is at {side} {stage['bound']:.4g}."


def _usage(dtype: str, trained_in: str, has_adapter: bool) -> str:
    sentences = [f"The model was trained with rljob, and its weights are in {dtype}."]
    if dtype == trained_in == "float32":
        sentences.append(
            "Serve it with `vllm serve FOLDER --dtype float32`. Without that flag vLLM rounds the weights to nearest,"
            " which can undo most of the training."
        )
    elif trained_in == "float32":
        sentences.append("They were rounded stochastically from float32, in which the scores were measured.")
    if has_adapter:
        sentences.append(f"The LoRA adapter is merged into them, and `{ADAPTER}/` has it on its own.")
    return " ".join(sentences)


def _settings(spec: Spec, earlier_optimizers: list[Json]) -> str:
    """Lists a stage's numeric settings. Text is left out, because it may be a prompt, a path or an address."""
    parts: dict[str, Any] = {"algorithm": getattr(spec, spec.algorithm.field)}
    for each in earlier_optimizers:
        parts[f"optimizer, up to step {each['untilStep']}"] = Optimizer.model_validate(each["optimizer"])
    parts["optimizer, after that" if earlier_optimizers else "optimizer"] = spec.optimizer
    parts["lora"] = spec.model.lora
    lines = []
    for title, part in parts.items():
        numbers = [(key, value) for key, value in (part.to_json() if part else {}).items() if _is_number(value)]
        if numbers:
            lines.append(f"- {title}: {', '.join(f'{key} {value:g}' for key, value in numbers)}")
    return "\n".join(lines)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)

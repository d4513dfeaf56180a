"""Equal rows count once in a held-out set, and so do the pairs and sequences that one row makes."""

import json

import pyarrow
import pytest

from rljob_api.manifest import parse_job
from rljob_trainer.base.row_means import RowMeans
from rljob_trainer.base.stats import Mean, Stats
from rljob_trainer.data.datasets import Datasets
from rljob_trainer.orchestrator.algorithms import encoders_of
from rljob_trainer.text.renderer import Renderer
from tests.helpers import code_map, python_reward
from tools.tiny import data_map, policy_job

FORGETFUL = (
    "{% for m in messages %}<{{ m.role }}> {{ 'it' if m.role == 'assistant' and not loop.last else m.content }} <end>"
    "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
COLOURS = ["red", "green", "blue"]


def turns(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def ranked(colour):
    replies = [{"rank": rank, "completion": reply} for rank, reply in enumerate(["one", "two", "three", "four"])]
    return {"prompt": f"say {colour}", "completions": replies}


JOBS = {
    "grpo": (lambda colour: {"prompt": f"say {colour}"}, {"rewards": [python_reward("f")]}),
    "sft": (
        lambda colour: {"messages": turns(colour, "one two", "now", colour)},
        {"grpo": None, "rewards": None, "sft": {}, "model": {"chatTemplate": FORGETFUL}},
    ),
    "dpo": (ranked, {"grpo": None, "rewards": None, "dpo": {"sftWeight": 0}}),
    "rewardModel": (ranked, {"grpo": None, "rewards": None, "rewardModel": {}}),
}


@pytest.mark.parametrize("algorithm", JOBS)
def test_copies_change_no_metric_and_a_source_row_counts_once(runner, model, algorithm):
    row_of, settings = JOBS[algorithm]
    data = data_map()
    for key, colours in {"once": COLOURS, "copies": [*COLOURS, *["red"] * 9, "blue"]}.items():
        data["data"][key] = "\n".join(json.dumps(row_of(colour) | {"id": at}) for at, colour in enumerate(colours))
    sets = [{"name": key, "configMap": {"name": data["metadata"]["name"], "key": key}} for key in ("once", "copies")]
    code = code_map("def f(prompts, id):\n    return [len(prompt) for prompt in prompts]\n")
    run = runner(policy_job(model, data={"validation": sets}, maxSteps=0, **settings), data, code)
    metrics = run.result["validation"]
    assert metrics["once"]["rows"] == 3
    if algorithm == "grpo":  # The copies are answered too, and that has its cost.
        assert [metrics[name].pop("generated_tokens") for name in ("once", "copies")] == [3, 13]
    assert metrics["copies"] == pytest.approx(metrics["once"], rel=1e-4, abs=1e-6)
    (warning,) = (each for each in run.result["warnings"] if "are copies" in each)
    assert warning.startswith("validation set copies: ")
    assert warning.endswith("over 3 rows.")


def test_distinct_rows_are_known_at_the_start_and_a_training_cache_needs_no_units(tmp_path, model):
    def load():
        return Datasets(spec.data, spec.seed, encoders_of(spec), Renderer(spec.model), tmp_path / "cache")

    file = tmp_path / "rows.jsonl"
    file.write_text("\n".join(json.dumps(ranked(colour)) for colour in COLOURS * 2))
    source = {"configMap": None, "uri": str(file)}
    data = {"train": source, "validation": [{"name": "v", "uri": str(file)}]}
    spec = parse_job(policy_job(model, data=data, **JOBS["rewardModel"][1])).spec
    (training,) = load().training
    without_units = pyarrow.ipc.open_file(training.path.read_bytes()).read_all().drop_columns("unit")
    training.path.unlink()
    with pyarrow.ipc.new_file(str(training.path), without_units.schema) as cache:
        cache.write_table(without_units)
    again = load()
    summary = again.summary()
    assert "unit" not in again.training[0].table.column_names
    assert (summary.rows("validation"), summary.distinct_rows("validation")) == ({"v": 36}, {"v": 3})


def test_each_metric_counts_its_own_rows():
    means = RowMeans()
    for value in (1, 1, None, None, None):
        means.add(Stats({"reward": Mean.of([] if value is None else [value]), "mean_tokens": Mean(3, 1)}))
    expected = {"reward": 1, "reward_stderr": 0, "reward_rows": 2, "mean_tokens": 3, "mean_tokens_stderr": 0, "rows": 5}
    assert means.summary() == expected


def test_the_parts_of_a_row_and_its_copies_merge_across_ranks():
    first, second = RowMeans(), RowMeans()
    for means, unit, row, total in [(first, "a", 0, 1), (second, "a", 0, 3), (first, "a", 1, 1), (first, "a", 1, 3)]:
        means.add(Stats({"loss": Mean(total, 1)}), unit, row)
    second.add(Stats({"loss": Mean(8, 2)}), "b", 2)
    assert RowMeans.joined([first, second]).summary() == {"loss": 3, "loss_stderr": 1, "loss_skew": 0, "rows": 2}


GAME = """
class Game:
    def reset(self, seed):
        self.seed = seed
        return "say red" if seed != 1001 else "say blue"
    def step(self, reply):
        return "it", float(self.seed != 1001), True
"""


def test_rows_of_an_environment_count_once_if_their_first_prompts_are_equal(runner, model):
    data = {
        "train": {"configMap": None, "seeds": {"count": 8}},
        "validation": [{"name": "v", "seeds": {"first": 1000, "count": 40}}],
    }
    settings = {"environment": {"gym": "mine:Game", "configMap": "code"}, "grpo": {"promptsPerStep": 2}}
    settings["stop"] = {"metric": "accuracy", "threshold": 0.6, "confidence": 0.8}
    run = runner(policy_job(model, data=data, rewards=None, maxSteps=1, **settings), code_map(GAME))
    assert run.result["validation"]["v"].items() >= {"accuracy": 0.5, "rows": 2}.items()
    assert len(run.answers(0)) == 40
    warnings = " ".join(run.result["warnings"])
    assert "the same first prompt for all 3 rows that were tried, and for training rows too" in warnings
    assert "only 2 different first prompts" in warnings

"""Tests which model a run ships, what is recorded about that model, and what the run pins at its start."""

import json
import shutil
from datetime import datetime

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from rljob_api.errors import InputError, Interrupted, JobError
from rljob_api.inputs import Pretrained
from rljob_api.manifest import parse_job
from rljob_api.stop_rule import goal_of
from rljob_trainer.base.pins import POLICY, at_commit, stored_pins
from rljob_trainer.export.main import export
from rljob_trainer.model_files import pinning
from rljob_trainer.run.result import choose_best, doubts_about
from rljob_trainer.run.stages import take_over
from rljob_trainer.storage.store import Store
from rljob_trainer.trainer.algorithms.sft import SftAlgorithm
from tests.helpers import read_lines
from tools import tiny
from tools.tiny import dpo_job, policy_job, reward_model_job, sft_job

# Training lowers the loss, so by this stop rule every step is worse than the step before it.
BACKWARDS = {"metric": "loss", "direction": "AtLeast", "patience": 9}


def with_test(job):
    """Makes the job's validation set its test set too, so the two must give the same scores for the same model."""
    job["spec"]["data"]["test"] = job["spec"]["data"]["validation"]
    return job


def events(run):
    return [(each["event"], each["step"], each.get("reason")) for each in read_lines(run.folder / "events.jsonl")]


@pytest.mark.parametrize(
    ("values", "ending", "step"),
    [
        ([0.1, 0.80, 0.60, 0.76, 0.77], "ThresholdReached", 4),
        ([0.1, 0.80, 0.60, 0.76, 0.77], "MaxStepsReached", 1),
        ([0.9, 0.80, 0.60], "NoImprovement", 0),
        ([0.5, 0.5], None, 1),
    ],
)
def test_the_step_that_passed_ships_and_otherwise_the_best_with_step_0(values, ending, step):
    validations = {at: {"held-out": {"accuracy": value, "rows": 7}} for at, value in enumerate(values)}
    best = choose_best(goal_of(parse_job(policy_job("a/b")).spec), validations.keys(), validations, ending)
    assert (best.step, best.value, best.start_value, best.rows) == (step, values[step], values[0], 7)


@pytest.mark.parametrize(
    ("make_job", "changes"),
    [
        (sft_job, {}),
        (sft_job, {"model": {"dtype": "bfloat16", "lora": {"rank": 4}}}),
        (dpo_job, {}),
        (reward_model_job, {}),
        pytest.param(sft_job, {"rewards": [{"exactMatch": {}}], "trainer": {"replicas": 2}}, marks=pytest.mark.slow),
    ],
    ids=["sft", "lora in bfloat16", "dpo", "reward model", "an engine on two ranks"],
)
def test_a_run_that_only_got_worse_ships_and_tests_its_starting_model_and_says_so(runner, model, make_job, changes):
    run = runner(with_test(make_job(model, stop=BACKWARDS, **changes)))
    best, start, last = run.result["best"], run.lines[0]["validation"], run.lines[-1]["validation"]
    assert (best["step"], best["value"], best["startValue"]) == (0, start["held-out"]["loss"], best["value"])
    assert run.result["test"]["held-out"] == pytest.approx(start["held-out"], abs=1e-6)
    assert last["held-out"]["loss"] < best["value"] - 0.001
    assert "Training did not help" in run.result["warnings"][0]
    assert "The best is step 0, the starting model" in run.err
    assert run.saved[-1] == run.result["step"] == 4


def test_a_run_that_keeps_no_best_step_still_warns_that_it_got_worse(runner, model):
    run = runner(sft_job(model, stop=BACKWARDS, checkpoint={"keepBest": 0}))
    assert (run.result["best"]["step"], "Training did not help" in run.result["warnings"][0]) == (4, True)


@pytest.mark.parametrize(("keep_best", "shipped"), [(0, 4), (1, 2)])
def test_a_run_warns_if_it_has_not_kept_its_best_step(runner, model, keep_best, shipped):
    validation = {"atStart": False, "everySteps": 2}
    run = runner(
        sft_job(model, stop=BACKWARDS, validation=validation, checkpoint={"keepBest": keep_best, "everySteps": 9})
    )
    assert run.result["best"]["step"] == shipped
    lost = [text for text in run.result.get("warnings", []) if text.startswith("Step 2 was better than the result")]
    assert len(lost) == 1 - keep_best


def test_a_higher_score_that_the_stop_rule_took_for_luck_is_no_lost_step():
    validations = {at: {"held-out": {"accuracy": value}} for at, value in enumerate([0.1, 0.8, 0.6, 0.76, 0.77])}
    goal = goal_of(parse_job(policy_job("a/b")).spec)
    best = choose_best(goal, [4], validations)
    assert list(doubts_about(goal, best, validations, "ThresholdReached")) == []
    assert "Step 1 was better" in next(doubts_about(goal, best, validations, "MaxStepsReached"))


def test_a_test_that_fails_is_a_warning_and_the_run_completes_and_exports(runner, model, monkeypatch):
    def measure(self, step, split, measure=SftAlgorithm.measure):
        if split == "test":
            raise JobError("The reward server is down.")
        return measure(self, step, split)

    monkeypatch.setattr(SftAlgorithm, "measure", measure)
    run = runner(with_test(sft_job(model, export={"uri": str(runner.folder / "shipped")})))
    assert (run.result["reason"], "test" in run.result) == ("MaxStepsReached", False)
    assert "The test sets could not be measured" in run.result["warnings"][0]
    assert (runner.folder / "shipped/config.json").exists()


@pytest.mark.parametrize(("error", "status"), [(Interrupted("stopped"), 1), (RuntimeError("a crash"), 0)])
def test_a_finished_run_that_is_repeated_and_cut_short_keeps_its_result(runner, model, monkeypatch, error, status):
    def measure(*_):
        raise error

    before = runner(with_test(sft_job(model))).result
    monkeypatch.setattr(SftAlgorithm, "measure", measure)
    run = runner(with_test(sft_job(model)))
    after_it = json.loads((run.folder / "result.json").read_text())
    assert run.status == status
    assert {key: after_it[key] for key in before} == before


def test_a_run_that_trains_on_has_no_result_until_it_ends_again(runner, model, monkeypatch):
    runner(sft_job(model))
    monkeypatch.setattr(SftAlgorithm, "step", lambda *_: 1 / 0)
    run = runner(sft_job(model, maxSteps=6))
    assert not (run.folder / "result.json").exists()
    assert events(run) == [
        ("start", 0, None),
        ("ending", 4, "MaxStepsReached"),
        ("resume", 4, None),
        ("ending", 4, "Error"),
    ]
    assert "ZeroDivisionError" in read_lines(run.folder / "events.jsonl")[-1]["message"]


def test_a_job_that_is_refused_a_folder_writes_no_event_into_it(runner, model):
    before = events(runner(sft_job(model)))
    assert events(runner(sft_job(model, seed=9))) == before


def test_a_model_that_was_changed_after_its_validation_is_not_handed_on(runner, model):
    run = runner(sft_job(model))
    path = run.folder / run.result["best"]["checkpoint"] / "model/model.safetensors"
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)
    with pytest.raises(InputError, match="are not those that were validated"):
        take_over("tiny-sft", Store(run.folder), Store(runner.folder / "next"), has_trained=False)
    with pytest.raises(InputError, match="are not those that were validated"):
        export(run.folder, parse_job(sft_job(model, export={"uri": str(runner.folder / "shipped")})))
    assert not (runner.folder / "shipped").exists()


def test_every_look_counts_through_a_restart_and_resume_from(runner, model):
    def shares(run):
        return [tuple(look) for look in json.loads((run.folder / "looks.json").read_text())["looks"]]

    stop = {"metric": "loss", "threshold": 0, "confidence": 0.95}
    first = runner(sft_job(model, stop=stop, checkpoint={"everySteps": 2}))
    assert shares(first) == [(0, 1 / 3), (2, 1 / 3), (4, 1 / 3)]
    validation = first.result["validation"]["held-out"]
    assert validation["loss_bound"] > validation["loss"] + 2 * validation["loss_stderr"]
    resume_from = {"path": str(first.folder / "checkpoints/step-2")}
    second = runner(sft_job(model, stop=stop, resumeFrom=resume_from), output="second")
    assert shares(second)[:3] == shares(first)
    ((step, share),) = shares(second)[3:]
    assert (step, 0 < share < 0.02) == (4, True)
    assert second.result["validation"]["held-out"]["loss_bound"] > validation["loss_bound"]


@pytest.mark.parametrize("role", ["model", "teacher"])
def test_a_run_does_not_resume_on_other_weights_in_the_same_folder(runner, model, tmp_path, role):
    folder = shutil.copytree(model, tmp_path / "base")
    changes = (
        {"model": {"name": str(folder), "lora": {}}}
        if role == "model"
        else {"grpo": {"teacher": {"name": str(folder)}}}
    )
    assert runner(policy_job(model, maxSteps=1, **changes)).status == 0
    (folder / "README.md").write_text("This changes no weight.")
    assert runner(policy_job(model, maxSteps=2, **changes)).status == 0
    weights = {name: each + 1 for name, each in load_file(folder / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    refused = runner(policy_job(model, maxSteps=3, **changes))
    assert (refused.status, "holds other weights than when the run" in refused.err) == (2, True)


def test_a_run_and_its_vllm_stay_at_the_commit_that_the_hub_had_at_the_start(runner, model, monkeypatch, tmp_path):
    """A local cache of the Hub stands in for the Hub. In that cache, `main` moves to other weights."""

    def push(commit, seed):
        snapshot = shutil.copytree(model, repository / "snapshots" / commit)
        torch.manual_seed(seed)
        weights = {name: torch.randn_like(each) for name, each in load_file(snapshot / "model.safetensors").items()}
        save_file(weights, snapshot / "model.safetensors", {"format": "pt"})
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit)
        return weights["model.embed_tokens.weight"]

    repository = tmp_path / "cache/models--some--base"
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    first = push("a" * 40, 1)
    runner(sft_job("some/base", model={"lora": {}}, maxSteps=1))
    push("b" * 40, 2)
    run = runner(sft_job("some/base", model={"lora": {}}, maxSteps=2))
    assert torch.equal(run.weights()["model.embed_tokens.weight"], first)
    assert at_commit(POLICY, Pretrained(name="some/base"), stored_pins(run.folder)).revision == "a" * 40


def test_a_run_that_has_trained_goes_on_from_its_cache_when_its_data_cannot_be_fetched(runner, model, web_folder):
    folder, address = web_folder
    (folder / "train.jsonl").write_text(tiny.data_map()["data"]["train.jsonl"])
    data = {"train": {"configMap": None, "uri": f"{address}/train.jsonl"}}
    assert runner(sft_job(model, data=data)).status == 0
    (folder / "train.jsonl").unlink()
    resumed = runner(sft_job(model, data=data, maxSteps=5)).result
    assert (resumed["step"], "goes on with the rows that it has cached" in resumed["warnings"][0]) == (5, True)
    assert runner(sft_job(model, data=data), output="new").status == 2


def test_a_template_that_prints_the_date_resumes_on_another_day_without_its_cache(runner, model, monkeypatch):
    def on(year):
        now = type("Frozen", (datetime,), {"now": staticmethod(lambda: datetime(year, 1, 1))})
        monkeypatch.setattr(pinning, "datetime", now)
        monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", now)

    dated = {"chatTemplate": "{{ 'red' if strftime_now('%Y') == '2030' else 'blue' }} " + tiny.TEMPLATE}
    on(2030)
    first = runner(sft_job(model, model=dated))
    on(2031)
    shutil.rmtree(first.folder / "data-cache")
    assert runner(sft_job(model, model=dated, maxSteps=5)).result["step"] == 5
    continued = runner(sft_job(model, model=dated, maxSteps=6, resumeFrom={"path": str(first.folder)}), output="later")
    assert continued.result["step"] == 6
    assert runner(sft_job(model, model=dated), output="new").lines[0]["validation"] != first.lines[0]["validation"]

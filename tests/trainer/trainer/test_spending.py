"""Whole runs that stop on a bound, on patience, on a budget, and as a sweep."""

import json
import math
import os
import statistics
import time
from types import SimpleNamespace

import pytest
from transformers import AutoModelForCausalLM

from rljob_api import Spec
from rljob_api.spending import BudgetDeadline
from rljob_cli.report.charts import charts_of
from rljob_cli.report.run import read_run
from rljob_trainer.data.datasets import DataSummary
from rljob_trainer.run.stages import best_model
from rljob_trainer.trainer.algorithms.grpo import GrpoAlgorithm
from rljob_trainer.trainer.budget import BudgetTimer
from tests.helpers import Run, code_map, python_reward, read_lines
from tools.tiny import dpo_job, policy_job, reward_model_job, sft_job, sweep_of

STILL = {"learningRate": 1e-12}


def with_test(job):
    """Adds a test set that has the same rows as the job's validation set."""
    job["spec"]["data"]["test"] = [job["spec"]["data"]["validation"][0] | {"name": "final"}]
    return job


def test_each_mean_has_the_standard_error_of_its_rows_and_the_report_draws_it(runner, model):
    run = runner(policy_job(model, validation={"samplesPerPrompt": 8}, maxSteps=6))
    answers = run.answers(6)
    by_row = [statistics.fmean(each["correct"] for each in answers if each["index"] == row) for row in range(7)]
    metrics = run.result["validation"]["held-out"]
    assert 0 < metrics["accuracy_stderr"] == pytest.approx(statistics.stdev(by_row) / math.sqrt(7))
    assert {f"{name}_stderr" for name in ("reward", "pass_at_k", "reward_exactMatch", "mean_tokens")} < metrics.keys()
    ((curve,), *_) = (chart["curves"] for chart in charts_of([read_run(run.folder, "run")]))
    assert curve["band"][-1][2] == pytest.approx(min(metrics["accuracy"] + 2 * metrics["accuracy_stderr"], 1))


def test_a_job_with_confidence_goes_on_past_a_score_that_would_stop_another(runner, model):
    job = policy_job(model, stop={"metric": "accuracy", "threshold": 0.3}, validation={"everySteps": 1}, maxSteps=150)
    hasty = runner(job, output="hasty")
    careful = runner(job, flags=["--set=spec.stop.confidence=0.95"])
    assert careful.result["reason"] == "ThresholdReached"
    assert careful.result["step"] > hasty.result["step"]
    assert careful.result["validation"]["held-out"]["accuracy"] == 1
    assert "with confidence 0.95" in careful.err


def test_a_set_too_small_to_prove_the_threshold_is_refused_unless_the_job_has_trained(runner, model):
    stop = {"metric": "accuracy", "threshold": 0.9, "confidence": 0.95}
    job = policy_job(model, stop=stop)
    for refused in (runner(job), runner.command("check", runner.write(job))):
        assert (refused.status, "has 7 distinct rows" in refused.err, "need 39 rows" in refused.err) == (2, True, True)
    runner(policy_job(model, maxSteps=2))
    trained = runner(job)
    (warning,) = trained.result["warnings"]
    assert ("too few to prove" in warning, warning in trained.err) == (True, True)


@pytest.mark.parametrize("kind", [policy_job, sft_job, dpo_job, reward_model_job])
def test_a_test_set_is_measured_on_the_last_model_and_changes_nothing(runner, model, kind):
    tested = runner(with_test(kind(model)))
    assert tested.result["test"]["final"] == pytest.approx(tested.result["validation"]["held-out"])
    assert {"accuracy_stderr", "loss_stderr"} & tested.result["test"]["final"].keys()
    plain = runner(kind(model), output="plain")
    assert [(line["train"], line["validation"]) for line in tested.lines] == [
        (line["train"], line["validation"]) for line in plain.lines
    ]
    assert "test" not in plain.result


def test_a_test_set_may_be_added_later_and_its_score_reaches_the_model_card(runner, model):
    settings = {"stop": {"metric": "accuracy", "threshold": 0.5}, "maxSteps": 150}
    step = runner(policy_job(model, **settings)).result["step"]
    run = runner(with_test(policy_job(model, export={"uri": "model", "dtype": "float32"}, **settings)))
    assert (run.result["step"], len(read_lines(run.folder / "test.jsonl"))) == (step, 7)
    assert "| final | accuracy | " in (runner.folder / "model" / "README.md").read_text()


def test_patience_counts_through_a_restart(runner, model):
    job = with_test(sft_job(model, optimizer=STILL, stop={"patience": 3, "minDelta": 0.001}, maxSteps=100))
    paused = runner(job, flags=["--set=spec.suspendAtStep=4"])
    assert (paused.result["reason"], paused.saved[-1], "test" in paused.result) == ("SuspendedAtStep", 4, False)
    run = runner(job)
    assert (run.result["reason"], run.result["step"], "test" in run.result) == ("NoImprovement", 6, True)
    assert "loss had no new best in 3 validations" in run.err


def test_a_step_is_begun_only_if_it_and_all_after_it_can_be_paid_for(monkeypatch):
    clock = [0]
    monkeypatch.setattr(time, "time", lambda: clock[0])
    monkeypatch.setattr(DataSummary, "rows", lambda _, split: {"set": 100 if split == "validation" else 300})
    budget = BudgetTimer(lambda: BudgetDeadline(until=1000), 0, lambda: 10, DataSummary([], []))
    for work, seconds in (("step", 500), ("step", 30), ("validation", 10), ("step", 40), ("step", 20)):
        with budget.timing(work):
            clock[0] += seconds
    clock[0] = 1000 - 1.25 * (40 + 10 + 10 + 30) - 1
    assert (budget.is_spent(validates_first=False), budget.is_spent(validates_first=True)) == (False, True)


def test_a_run_ends_for_its_budget_with_a_validated_model_and_counts_over_its_attempts(runner, model, monkeypatch):
    """The job's one rank is charged as a GPU. Each step takes an hour on a fake clock, and all else takes no time."""
    clock, train = [10**9], GrpoAlgorithm.step

    def step_of_an_hour(self, *arguments):
        clock[0] += 3600
        return train(self, *arguments)

    for module in ("rljob_cli.spending", "rljob_trainer.trainer.budget"):
        monkeypatch.setattr(f"{module}.time", SimpleNamespace(time=lambda: clock[0]))
    monkeypatch.setattr(GrpoAlgorithm, "step", step_of_an_hour)
    monkeypatch.setattr(Spec, "gpus", 1)
    job = policy_job(model, validation={"everySteps": 10**6}, maxSteps=10**6)
    run = runner(job, flags=["--set=spec.budget.gpuHours=10"])
    assert (run.result["reason"], run.saved[-1], run.result["best"]["step"]) == ("BudgetExhausted", 9, 9)
    assert json.loads((run.folder / "spending.json").read_text())["gpuSeconds"] == 9 * 3600
    assert runner(job, flags=["--set=spec.budget.gpuHours=5"]).result["step"] == 9


def test_a_run_without_a_result_still_has_its_best_model(runner, model):
    run = runner(sft_job(model, optimizer={"learningRate": 0.3}, maxSteps=8))
    expected = best_model(run.folder)
    (run.folder / "result.json").unlink()
    assert best_model(run.folder) == expected


def rates_of(model, rates, **changes):
    job = sft_job(model, **{"stop": {"metric": "loss", "threshold": 0.5}, "maxSteps": 100} | changes)
    return sweep_of(job, {"optimizer.learningRate": rates}, halving={"firstStep": 4})


def test_a_sweep_resumes_its_best_trial_exactly_and_exports_that_alone(runner, model):
    sweep = rates_of(model, [1e-5, 0.005, 1e30, 1e-4], export={"uri": "model", "dtype": "float32"})
    run = runner(sweep)
    best = run.result["best"]
    assert (run.result["reason"], best["trial"], best["parameters"]) == (
        "ThresholdReached",
        "trial-1",
        {"optimizer.learningRate": 0.005},
    )
    assert [trial["state"] for trial in run.result["trials"]] == ["Dropped", "Ended", "Failed", "Dropped"]
    winner = Run(0, "", "", run.folder / "trial-1")
    alone = runner(sft_job(model, optimizer={"learningRate": 0.005}, maxSteps=winner.result["step"]), output="alone")
    assert [line["train"] for line in winner.lines] == [line["train"] for line in alone.lines]
    exported = AutoModelForCausalLM.from_pretrained(runner.folder / "model").state_dict()
    assert all(exported[name].equal(weight) for name, weight in alone.weights().items())
    assert runner(sweep).result["best"] == best
    assert runner.command("report", run.folder, "-o", runner.folder / "report.html").status == 0
    assert "trial-3" in (runner.folder / "report.html").read_text()
    assert "other parameters" in runner(rates_of(model, [0.1, 0.2])).err


def test_a_dpo_trial_computes_its_reference_only_as_far_as_it_trains(runner, model):
    job = dpo_job(model, dpo={"pairsPerStep": 2}, maxSteps=8)
    run = runner(sweep_of(job, {"optimizer.learningRate": [1e-9, 1e-3]}, halving={"firstStep": 1}))
    dropped, winner = (next(run.folder.glob(f"trial-{at}/data-cache/reference-*")).stat().st_size for at in (0, 1))
    assert (run.result["best"]["trial"], dropped < winner) == ("trial-1", True)
    alone = runner(job, output="alone", flags=["--set=spec.optimizer.learningRate=0.001"])
    resumed = Run(0, "", "", run.folder / "trial-1")
    assert [line["train"] for line in resumed.lines] == [line["train"] for line in alone.lines]


def test_a_sweep_that_is_interrupted_goes_on_with_the_same_command(runner, model):
    source = (
        "import os, signal\n"
        "def once(completions, marker, process):\n"
        "    if os.path.isdir(marker + '/out/trial-1/checkpoints') and not os.path.exists(marker + '/sent'):\n"
        "        open(marker + '/sent', 'w').close()\n"
        "        os.kill(process, signal.SIGTERM)\n"
        "    return [0] * len(completions)\n"
    )
    interrupting = python_reward("once", kwargs={"marker": str(runner.folder), "process": os.getpid()})
    job = policy_job(model, rewards=[{"exactMatch": {}}, interrupting], checkpoint={"everySteps": 1}, maxSteps=12)
    documents = code_map(source), sweep_of(job, {"seed": [1, 2]}, halving={"firstStep": 10})
    first = runner(*documents)
    assert (first.status, "trial-1: The trainer was asked to stop" in first.err) == (1, True)
    assert sorted(trial["step"] for trial in runner(*documents).result["trials"]) == [10, 12]


def test_a_sweep_exits_as_a_job_does(runner, model):
    wrong = rates_of(model, [0.1, -1])
    for refused in (runner(wrong), runner.command("validate", runner.write(wrong))):
        assert (refused.status, "learningRate=-1" in refused.err) == (2, True)
    assert not (runner.folder / "out").exists()
    missed = runner(rates_of(model, [1e-5], stop={"metric": "loss", "threshold": 0, "required": True}, maxSteps=5))
    assert (missed.status, json.loads(missed.out)["reason"]) == (3, "ThresholdMissed")
    unreadable = runner(rates_of(model, [1e-5, 1e-4], data={"train": {"columns": {"completion": "gone"}}}), output="b")
    assert (unreadable.status, 'no column "gone"' in unreadable.err) == (2, True)
    assert runner.command("check", runner.write(rates_of(model, [1e-5, 1e-4]))).out.count("The first row") == 1

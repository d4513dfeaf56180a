"""Tests resumeFrom and stop.required."""

import json
import re
import shutil

import pytest

from rljob_trainer.export.card import with_card
from rljob_trainer.export.shipment import CARD
from rljob_trainer.run.stages import stages_of
from tests.trainer.run.test_resume import assert_same_run, job
from tools.tiny import sft_job


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("path", ["first", "first/checkpoints/step-3"])
def test_a_run_goes_on_exactly_from_another_which_stays_as_it_is(runner, model, path):
    first = runner(job(model, maxSteps=4, checkpoint={"everySteps": 3, "keepBest": 3}), output="first")
    before = files_of(first.folder)
    resumed = runner(job(model, resumeFrom={"path": path}, maxSteps=6))
    assert f"Resumed at step {3 if 'step' in path else 4}." in resumed.err
    assert files_of(first.folder) == before
    shutil.rmtree(first.folder)
    assert_same_run(runner(job(model, resumeFrom={"path": path})), runner(job(model), output="whole"))


def test_a_missed_threshold_exits_with_3_and_its_checkpoint_goes_on_at_another_rate(runner, model):
    missed = runner(job(model, stop={"metric": "reward", "threshold": 2, "required": True}, maxSteps=2), output="first")
    assert (missed.status, json.loads(missed.out)["reason"], missed.saved) == (3, "ThresholdMissed", [0, 2])
    assert "The threshold of 2 was not reached" in missed.err
    resumed = runner(job(model, resumeFrom={"path": "first"}, optimizer={"learningRate": 0.5}, maxSteps=3))
    assert (resumed.lines[:3], resumed.lines[3]["train"]["learning_rate"]) == (missed.lines, 0.5)


def test_jobs_of_one_file_resume_each_other_in_order(runner, model):
    first = job(model, maxSteps=2) | {"metadata": {"name": "first"}}
    done = runner(job(model, resumeFrom={"job": "first"}, maxSteps=3), first)
    assert (done.status, "Resumed at step 2." in done.err) == (0, True)
    first["spec"]["resumeFrom"] = {"job": "tiny"}
    assert "These jobs wait for each other" in runner(job(model, resumeFrom={"job": "first"}), first).err


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"resumeFrom": {"path": "nowhere"}}, "there is no folder"),
        ({"resumeFrom": {"path": "first/checkpoints"}}, "neither a run folder nor a checkpoint"),
        ({"resumeFrom": {"job": "first"}}, "which is not in the file"),
        ({"seed": 1}, "other settings (spec.seed)"),
        ({"data": {"train": {"configMap": {"key": "validation.jsonl"}}}}, "other settings (the training data"),
    ],
)
def test_a_run_that_cannot_be_resumed_is_refused_before_anything_is_copied(runner, model, changes, words):
    runner(job(model, maxSteps=1), output="first")
    refused = runner(job(model, **{"resumeFrom": {"path": "first"}} | changes))
    assert (refused.status, words in refused.err, (refused.folder / "checkpoints").exists()) == (2, True, False)


def test_an_unvalidated_checkpoint_can_be_the_result_and_the_card_says_how_it_was_trained(runner, model):
    saves = {"checkpoint": {"everySteps": 1, "keepLast": 2, "keepBest": 0}, "validation": {"everySteps": 100}}
    runner(sft_job(model, maxSteps=4, optimizer={"learningRate": 0.003}, suspendAtStep=1, **saves), output="first")
    runner(sft_job(model, maxSteps=4, **saves), output="first")
    ruinous = {"resumeFrom": {"path": "first/checkpoints/step-3"}, "optimizer": {"learningRate": 5}}
    resumed = runner(sft_job(model, maxSteps=5, validation={"everySteps": 100}, **ruinous))
    assert resumed.result["best"]["step"] == 3
    card = b"".join(with_card({}, stages_of(resumed.folder), "float32", "float32")[CARD].blocks()).decode()
    assert re.findall(r"- (optimizer.*): learningRate ([\d.]+)", card) == [
        ("optimizer, up to step 1", "0.003"),
        ("optimizer, after that", "0.002"),
    ]

"""Runs whole jobs whose run folder is in MinIO, and compares them with the same jobs on a disk."""

import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import requests
import torch
from safetensors.torch import load_file

from rljob_api.errors import JobError
from rljob_trainer.run.disk_space import GIB, check_own_disk
from rljob_trainer.storage import bucket as bucket_module
from tests.browser import live_report
from tests.trainer.run.test_resume import assert_same_run, job
from tools.cluster.process import wait_until
from tools.faulty_proxy import at_random, no_faults
from tools.programs import ROOT
from tools.tiny import after, dpo_job, policy_job, reward_model_job, sft_job, sweep_of

pytestmark = pytest.mark.slow


@pytest.fixture
def in_bucket(runner, bucket):
    """Returns a function that runs a manifest into the bucket. The result's folder is what `fetch --all` brings."""

    def in_bucket(*documents, folder="run", fetched=""):
        run = runner.command("run", runner.write(*documents), "-o", f"{bucket.uri}/{folder}", output="fetched")
        shutil.rmtree(run.folder, ignore_errors=True)
        if not run.status:
            assert runner.command("fetch", f"{bucket.uri}/{folder}{fetched}", "--all", "-o", run.folder).status == 0
        assert ".rljob-buckets" not in run.err + run.out, "messages name the address, and not the working copy"
        return run

    return in_bucket


def test_a_run_that_is_killed_in_an_upload_resumes_through_faults_to_the_same_result(runner, bucket, in_bucket, model):
    trap = ["rljob_trainer.storage.bucket_store:BucketStore", "commit", "3", "SIGKILL"]
    command = [sys.executable, "-m", "tests.trainer.run.killed", *trap, "run", runner.write(job(model))]
    killed = subprocess.run([*command, "-o", f"{bucket.uri}/run"], cwd=ROOT, env=os.environ | {"TMPDIR": runner.folder})
    assert killed.returncode == -9
    assert "step-3/state.json" in bucket.names("run/checkpoints/"), "all of step 3 is there, but is not committed"
    bucket.proxy.choose = at_random(0.03, seed=1)
    resumed, whole = in_bucket(job(model)), runner(job(model))
    assert "Resumed at step 2." in resumed.err
    assert_same_run(resumed, whole)
    assert resumed.saved == whole.saved
    assert {name.split("/")[0] for name in bucket.names("run/checkpoints/")} == {f"step-{n}" for n in whole.saved}
    assert [row["completion"] for row in resumed.answers(2)] == [row["completion"] for row in whole.answers(2)]

    bucket.proxy.choose = no_faults
    assert "Resumed at step 2." in runner.command("logs", f"{bucket.uri}/run").out
    assert runner.command("report", f"{bucket.uri}/run", whole.folder, "-o", runner.folder / "page.html").status == 0
    assert runner.command("fetch", f"{bucket.uri}/run", "-o", runner.folder / "model").status == 0
    shipped = load_file(whole.folder / whole.result["best"]["checkpoint"] / "model/model.safetensors")
    torch.testing.assert_close(
        load_file(runner.folder / "model/model.safetensors"), shipped, rtol=0.01, atol=1e-3, check_dtype=False
    )
    assert "These folders in it have one: run." in runner.command("fetch", bucket.uri, "-o", runner.folder / "x").err
    assert "holds a run" in runner.command("eval", runner.write(job(model)), "-o", f"{bucket.uri}/run").err


def test_an_outage_ends_the_attempt_and_loses_no_committed_checkpoint(runner, bucket, in_bucket, model, monkeypatch):
    for name in ("PATIENCE_SECONDS", "FIRST_PATIENCE_SECONDS"):
        monkeypatch.setattr(bucket_module, name, 1)
    is_out = []

    def from_step_6(method, path):
        is_out.extend([True] * ("step-6/trainer" in path))
        return "drop" if is_out else None

    bucket.proxy.choose = from_step_6
    failed = in_bucket(job(model))
    assert (failed.status, f"Requests to {bucket.uri}/run have failed" in failed.err) == (1, True)
    bucket.proxy.choose = no_faults
    committed = json.loads(bucket.read("run/commits.json"))["folders"]
    resumed = in_bucket(job(model))
    assert f"Resumed at {max(committed).rpartition('/')[2].replace('-', ' ')}." in resumed.err
    assert_same_run(resumed, runner(job(model)))


def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_is_resumed(bucket, in_bucket, model):
    in_bucket(job(model, maxSteps=4))
    name = "run/checkpoints/step-4/trainer/__0_0.distcp"
    content = bucket.read(name)
    bucket.client.pipe_file(f"{bucket.uri}/{name}", content[: len(content) // 2])
    resumed = in_bucket(job(model, maxSteps=4))
    assert "Resumed at step 3." in resumed.err
    assert f"{bucket.uri}/{name} is damaged" in resumed.result["warnings"][0]
    assert "state.json" in bucket.names("run/damaged/step-4/")


def test_two_ranks_upload_their_own_shards_and_one_rank_resumes_them(runner, bucket, in_bucket, model):
    lora = {"model": {"lora": {"rank": 4}}}
    in_bucket(sft_job(model, trainer={"replicas": 2}, maxSteps=2, **lora))
    assert {"trainer/__0_0.distcp", "trainer/__1_0.distcp"} < set(bucket.names("run/checkpoints/step-2/"))
    resumed = in_bucket(sft_job(model, export={"uri": "exported"}, **lora))
    assert "Resumed at step 2." in resumed.err
    torch.testing.assert_close(resumed.weights(), runner(sft_job(model, **lora)).weights(), rtol=0, atol=1e-4)
    assert (runner.folder / "exported/adapter/adapter_config.json").exists()


@pytest.mark.long
def test_a_chain_passes_its_models_through_the_bucket(runner, bucket, in_bucket, model):
    chain = [
        sft_job(model, maxSteps=2),
        reward_model_job(model, maxSteps=2),
        dpo_job(model, model=after("tiny-sft"), maxSteps=2),
        policy_job(model, model=after("tiny-dpo"), rewards=[{"model": {"fromJob": "tiny-rm"}}], maxSteps=2),
    ]
    last = in_bucket(*chain, fetched="/tiny")
    on_disk = runner(*chain)
    assert last.result == json.loads((on_disk.folder / "tiny/result.json").read_text())
    # The stage's own copy of its starting model is enough to go on, in the bucket and from it.
    bucket.client.rm(f"{bucket.uri}/run/tiny-sft", recursive=True)
    resume = {"model": after("tiny-sft"), "maxSteps": 3, "resumeFrom": {"path": f"{bucket.uri}/run/tiny-dpo"}}
    more = [in_bucket(dpo_job(model, **resume), folder="more"), runner(dpo_job(model, **resume), output="more")]
    assert all("Resumed at step 2." in run.err for run in more)
    assert_same_run(*more)


def test_a_live_report_follows_a_run_in_a_bucket(bucket, in_bucket, model):
    in_bucket(policy_job(model, maxSteps=2))
    with live_report(f"{bucket.uri}/run") as address:
        assert requests.get(f"{address}answers/0/4", timeout=60).json() is None
        run = in_bucket(policy_job(model, maxSteps=4))
        wait_until(lambda: requests.get(f"{address}answers/0/4", timeout=60).json(), "the answers of step 4")
        shown = requests.get(f"{address}answers/0/4", timeout=60).json()["answers"]
    assert [each["completion"] for each in shown] == [each["completion"] for each in run.answers(4)]


@pytest.mark.long
def test_a_sweep_runs_in_a_bucket_and_goes_on_from_there(runner, bucket, in_bucket, model):
    sweep = sweep_of(sft_job(model), {"seed": [1, 2]}, halving={"firstStep": 2})
    winner = in_bucket(sweep)
    best = json.loads(bucket.read("run/result.json"))["best"]
    assert winner.result == json.loads(bucket.read(f"run/{best['trial']}/result.json"))
    assert json.loads(in_bucket(sweep).out)["best"] == best
    assert runner.command("report", f"{bucket.uri}/run", "-o", runner.folder / "page.html").status == 0
    assert "Winner" in (runner.folder / "page.html").read_text()


def test_a_run_folder_that_was_copied_into_the_bucket_resumes(runner, bucket, in_bucket, model):
    bucket.client.put(f"{runner(job(model, maxSteps=2)).folder}/", f"{bucket.uri}/run/", recursive=True)
    resumed = in_bucket(job(model))
    assert "Resumed at step 2." in resumed.err
    assert_same_run(resumed, runner(job(model), output="whole"))


def test_a_job_with_the_wrong_address_harms_nothing(bucket, in_bucket, model):
    in_bucket(job(model, maxSteps=1))
    bucket.client.pipe_file(f"{bucket.uri}/theirs/checkpoints/step-0/weights.pt", b"theirs")
    commits = bucket.read("run/commits.json")
    other = in_bucket(job(model, seed=5))
    assert (other.status, f"{bucket.uri}/run holds a run with other settings" in other.err) == (2, True)
    assert bucket.read("run/commits.json") == commits, "the folder's own job is still its writer"
    assert "has results that are not an rljob run's" in in_bucket(job(model), folder="theirs").err
    assert bucket.names("theirs/checkpoints/") == ["step-0/weights.pt"]


@pytest.mark.parametrize("denied", ["PUT", "DELETE", "GET"])
def test_credentials_that_lack_a_right_are_refused_before_any_training(bucket, in_bucket, model, denied):
    bucket.proxy.choose = lambda method, path: "deny" if method == denied and "list-type" not in path else None
    run = in_bucket(job(model))
    assert (run.status, f"{bucket.uri}/run cannot be used: AccessDenied" in run.err) == (2, True)
    assert "run/job.json" not in bucket.names()


def test_a_job_that_has_saved_retries_a_refusal_and_never_starts_from_nothing(bucket, in_bucket, model, monkeypatch):
    monkeypatch.setenv("RLJOB_HAS_SAVED", "1")
    emptied = in_bucket(job(model))
    assert (emptied.status, "are gone" in emptied.err) == (2, True)
    bucket.proxy.choose = lambda method, path: "deny" if method == "PUT" else None
    refused = in_bucket(job(model))
    assert (refused.status, "AccessDenied" in refused.err) == (1, True)


def test_a_save_that_would_get_the_pod_evicted_is_refused_before_training(monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=100 * GIB, free=60 * GIB))
    check_own_disk(tmp_path, 49 * GIB)
    with pytest.raises(JobError, match="has 60.0 GiB free, and needs 65.0 GiB"):
        check_own_disk(tmp_path, 55 * GIB)


def test_fetch_gives_the_best_model_intact_or_nothing(runner, bucket, in_bucket, model):
    result = in_bucket(sft_job(model)).result
    best = result["best"]["checkpoint"]
    run = f"{bucket.uri}/run"

    def fetch(*flags):
        return runner.command("fetch", run, "-o", runner.folder / "model", *flags)

    assert "is in a checkpoint of the run" in in_bucket(sft_job(model), folder=f"run/{best}").err
    assert "Give the address of its run" in runner.command("fetch", f"{run}/{best}", "-o", runner.folder / "x").err
    bucket.client.rm(f"{run}/{best}/model/tokenizer.json")
    assert "they have been changed or damaged" in fetch().err
    bucket.client.rm(f"{run}/{best}", recursive=True)
    assert f"The best step is {result['best']['step']}, but its checkpoint is gone" in fetch().err
    bucket.client.pipe_file(f"{run}/checkpoints/step-2/model/config.json", b"{}")
    assert "they have been changed or damaged" in fetch("--step=2").err
    assert not list(runner.folder.glob("*model*"))

"""Follows a job on the cluster through its forecast, a live report and the loss of its signal."""

import time

import pytest
import requests

from tests.browser import live_report
from tests.cluster.dashboards import OF_FORECAST, check_dashboards
from tests.cluster.space import condition
from tests.cluster.test_spending import wide
from tests.helpers import code_map, python_reward
from tools.cluster.process import wait_until
from tools.tiny import policy_job

# The score rises steadily, and training waits at step 6 until the file "go" is there. After that all rewards are equal.
SCRIPTED = """
import os, time
def score(completions, trainer_state, **_):
    step = trainer_state.global_step
    while step == 6 and len(completions) > 1 and not os.path.exists({go!r}):
        time.sleep(0.1)
    return [min(step, 8) / 20 + 0.001 * (step < 6 and at == 1) for at in range(len(completions))]
"""


@pytest.mark.long
def test_a_job_shows_its_forecast_is_followed_live_and_completes_once_its_signal_is_lost(local, space, model, tmp_path):
    start = time.time()
    settings = {"stop": {"metric": "reward", "threshold": 0.45}, "validation": {"everySteps": 1}, "maxSteps": 500}
    job = policy_job(model, rewards=[python_reward("score", timeoutSeconds=900)], **settings)
    space.apply(code_map(SCRIPTED.format(go=str(tmp_path / "go"))), job)
    status = space.until(lambda job: job["status"].get("validation", {}).get("step") == 6)["status"]
    assert status["forecast"]["stepsLow"] <= 3 <= status["forecast"]["stepsHigh"]
    assert wide(space, "rlj")["MAX-STEPS-LEFT"] == str(status["forecast"]["stepsHigh"])
    assert status["metrics"]["rollout"]["reward_mean"] == pytest.approx(0.25, abs=0.001)
    wait_until(lambda: local.query(f'rljob_operator_forecast_steps{{namespace="{space.name}"}}'), "the forecast")
    time.sleep(2)  # The dashboards' queries look at every other second.
    check_dashboards(local, space, start, lambda title: "tiny" if title in OF_FORECAST else None)

    with live_report("-n", space.name, "tiny", env=local.env) as address:

        def shown():
            return requests.get(f"{address}state?after=", timeout=60).json()["state"]

        assert shown()["runs"][0]["steps"] == list(range(7))
        (tmp_path / "go").touch()
        done = space.until_reason("NoLearningSignal")
        assert (done["status"]["phase"], done["status"]["step"], "forecast" in done["status"]) == (
            "Complete",
            56,
            False,
        )
        assert "nothing left to learn" in condition(done, "Complete")["message"]
        wait_until(lambda: "NoLearningSignal" in shown()["summary"], "the report to show the ending")
        assert len(requests.get(f"{address}answers/0/56", timeout=300).json()["answers"]) == 7
        wait_until(lambda: not space.get("pods")["items"], "the reader pod of a finished job to go")

from dataclasses import replace
from itertools import pairwise

import pytest

from benchmarks.pipeline import Workload, simulate
from rljob_api import Report
from rljob_api.spending import Activity
from rljob_operator.decide.kueue import QUEUE_LABEL
from rljob_operator.decide.observed import Admission, Child
from tests.operator.test_decide import SERVER, TRAINER, advance, job, on_its_claim, wanted

STEADY = Workload(lambda done: 1000, steps=150)  # 3.3 replicas keep up with its trainer
SCALING = {"generation": {"autoscale": {"maxReplicas": 6}}, "grpo": {"maxStaleness": 1}}


def turns(counts):
    """How often they change from rising to falling, or back."""
    rises = [later > earlier for earlier, later in pairwise(counts)]
    return sum(a != b for a, b in pairwise(rises))


@pytest.mark.parametrize("start", [1, 16])
@pytest.mark.parametrize("staleness", [1, 2, 4])
def test_replicas_settle_near_the_need_and_stay_there_through_noise(start, staleness):
    for seed in range(3):
        counts = simulate(replace(STEADY, max_staleness=staleness, seed=seed, noise=0.1), start).replicas
        assert counts[-1] in (4, 5) and turns(counts) <= 1, counts


def test_replicas_follow_answers_that_grow_and_shrink_again():
    counts = simulate(Workload(lambda done: 3000 if 0.3 < done < 0.6 else 100, steps=600), 1).replicas
    assert max(counts) >= 5 and counts[-1] == 2 and turns(counts) <= 3, counts


def test_replicas_that_do_not_help_are_given_back():
    counts = simulate(replace(STEADY, latency=300), 2).replicas
    assert counts == [2, 4, 2]


def test_they_stay_within_their_limits_and_the_admission():
    assert simulate(STEADY, 1, most=2).replicas == [1, 2]
    assert simulate(STEADY, 9, least=7).replicas == [9, 7]
    assert max(simulate(STEADY, 1, admitted=3).replicas) == 3


def after_waiting(current, windows, children=()):
    """Its trainer waits for half of the time, and all its replicas are ready."""
    for window in range(windows):
        replicas = current.status.autoscale.replicas
        before = current.status.activity or Activity()
        activity = before.plus(Activity(steps=3, tokens=1000 * replicas, seconds=60, waiting_seconds=30))
        servers = [replace(SERVER, name=f"server-{at}") for at in range(replicas)]
        progress = Report(step=3 * window, activity=activity)
        current, plan = on_its_claim(current, pods=[TRAINER, *servers], progress=progress, children=children)
    return current, plan


def test_the_stateful_set_follows_within_one_attempt_and_an_edit_of_replicas_counts_at_once():
    current, plan = advance(job(**SCALING))
    assert wanted(plan, "PersistentVolumeClaim")["spec"]["accessModes"] == ["ReadWriteMany"]
    current, plan = after_waiting(current, 12)
    assert (wanted(plan, "StatefulSet")["spec"]["replicas"], plan.status.attempts) == (6, 1)
    edited = current.replace(spec=current.spec.with_vllm_replicas(3))
    assert wanted(on_its_claim(edited, pods=[TRAINER])[1], "StatefulSet")["spec"]["replicas"] == 3


def test_kueue_is_asked_for_the_most_and_no_more_than_it_admits_are_started():
    current, plan = advance(job(labels={QUEUE_LABEL: "main"}, **SCALING))
    assert [each["count"] for each in wanted(plan, "Workload")["spec"]["podSets"]] == [1, 6]
    workload = Child("Workload", "rljob-tiny-1", admission=Admission(admitted=True, counts={"generation": 3}))
    current, plan = advance(current, children=[workload])
    assert wanted(plan, "StatefulSet")["spec"]["replicas"] == 1
    _, plan = after_waiting(current, 12, [workload])
    assert wanted(plan, "StatefulSet")["spec"]["replicas"] == plan.status.autoscale.replicas == 3

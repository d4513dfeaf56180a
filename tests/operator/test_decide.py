import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rljob_api import Report, Status
from rljob_api.manifest import parse_job
from rljob_api.status import Best, Location, MemoryPlan
from rljob_operator.decide import decide
from rljob_operator.decide.observed import (
    ATTEMPT,
    ROLE,
    Admission,
    Child,
    Claim,
    Exit,
    Observed,
    Pod,
    Reason,
    Settings,
    to_seconds,
    to_time,
)
from rljob_operator.decide.plan import ConfigRefresh
from rljob_operator.observe import read_child, read_pod
from tools.tiny import policy_job, reward_model_job

SETTINGS = Settings(image="trainer:1", kueue=True)
NOW = 1_000_000
GPU_KINDS = {"Job", "StatefulSet"}
RANKS, SERVERS = Child("Job", "tiny-trainer-1", "j"), Child("StatefulSet", "tiny-generation", "s")
SERVER = Pod("tiny-generation-0", "generation", 1, scheduled_at=NOW, started=True, ready=True)
TRAINER = Pod("tiny-trainer-1-0", "trainer", 1, scheduled_at=NOW, started=True, ready=True)


def job(uid="12345678-a", labels=None, **changes):
    gpus = {"trainer": {"gpus": 2}, "generation": {"engine": "vllm", "gpus": 1}}
    document = policy_job("some/model", **{key: gpus.get(key, {}) | changes.pop(key, {}) for key in gpus}, **changes)
    document["metadata"] |= {"uid": uid, "labels": labels or {}}
    return parse_job(document)


def advance(current, now=NOW, settings=SETTINGS, **observed):
    plan = decide(current, Observed(now, **observed), settings)
    return current.replace(status=plan.status), plan


def on_its_claim(current, now=NOW, **observed):
    """Advances a job whose PersistentVolumeClaim exists, as it must once the job has trained."""
    return advance(current, now, claim=Claim(["ReadWriteMany"], made_for="tiny"), **observed)


def started(**changes):
    return advance(job(**changes))[0]


def exited(code, reason=None, message=None, kind="Error", **report):
    said = Report(reason=reason, message=message, **report) if reason else None
    return replace(TRAINER, started=False, ready=False, ended=True, exit=Exit(code, kind, said))


def wanted(plan, kind):
    return next(body for body in plan.wanted if body["kind"] == kind)


def kinds(plan):
    return {body["kind"] for body in plan.wanted}


def reason(plan):
    return plan.status.condition("Running").reason


def test_a_new_job_wants_all_its_children_and_only_the_claim_has_no_owner():
    _, plan = advance(job())
    assert kinds(plan) == {"PersistentVolumeClaim", "ConfigMap", "Service", "NetworkPolicy", "Secret"} | GPU_KINDS
    assert [body["kind"] for body in plan.wanted if "ownerReferences" not in body["metadata"]] == [
        "PersistentVolumeClaim"
    ]
    assert (plan.status.phase, plan.status.attempts) == ("Starting", 1)
    assert wanted(plan, "Service")["spec"]["publishNotReadyAddresses"]


@pytest.mark.parametrize(("kind", "gpus"), [("Job", "2"), ("StatefulSet", "1")])
def test_pods_avoid_the_known_traps(kind, gpus):
    pod = wanted(advance(job())[1], kind)["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": gpus}
    assert (pod["enableServiceLinks"], pod["automountServiceAccountToken"]) == (False, False)
    assert {"name": "rljob-shm", "emptyDir": {"medium": "Memory"}} in pod["volumes"]
    assert {"HOME", "USER"} <= {each["name"] for each in container["env"]}
    assert container["securityContext"]["readOnlyRootFilesystem"]
    startup = container.get("startupProbe")
    assert "livenessProbe" not in container or startup["periodSeconds"] * startup["failureThreshold"] > 86400


def test_the_users_text_is_only_in_the_config_map_and_secrets_are_not():
    template = {"spec": {"containers": [{"name": "trainer", "env": [{"name": "KEY", "value": "hunter2"}]}]}}
    _, plan = advance(
        job(data={"systemPrompt": "$(HOME)"}, generation={"args": ["$(HOME)"]}, trainer={"template": template})
    )
    assert [body["kind"] for body in plan.wanted if "$(HOME)" in json.dumps(body)] == ["ConfigMap"]
    assert [body["kind"] for body in plan.wanted if "hunter2" in json.dumps(body)] == ["Job"]


def test_a_template_adds_to_the_pod_and_can_name_another_gpu():
    container = {
        "name": "trainer",
        "env": [{"name": "HOME", "value": "/x"}],
        "resources": {"limits": {"amd.com/gpu": 2}},
    }
    spec = {
        "nodeSelector": {"a": "b"},
        "volumes": [{"name": "data", "emptyDir": {}}],
        "containers": [{"name": "side"}, container],
    }
    _, plan = advance(job(trainer={"template": {"metadata": {"labels": {"rljob": "other"}}, "spec": spec}}))
    template = wanted(plan, "Job")["spec"]["template"]
    main, side = template["spec"]["containers"]
    assert main["resources"]["limits"] == container["resources"]["limits"]
    assert (main["command"], side) == (["rljob-trainer"], {"name": "side"})
    assert [each["value"] for each in main["env"] if each["name"] == "HOME"] == ["/x"]
    assert (template["metadata"]["labels"]["rljob"], template["spec"]["volumes"][-1]["name"]) == ("tiny", "data")


def test_a_reward_model_job_has_no_generation_pods():
    assert "StatefulSet" not in kinds(advance(parse_job(reward_model_job("a/b", generation={"engine": "vllm"})))[1])


def test_a_result_completes_the_job_and_frees_everything_even_with_a_sidecar_running():
    done = replace(exited(0, "ThresholdReached", step=5, checkpoint="checkpoints/step-5"), ended=False)
    _, plan = advance(started(), pods=[done, SERVER], children=[RANKS, SERVERS])
    assert (plan.status.phase, reason(plan), plan.status.step, plan.wanted) == ("Complete", "ThresholdReached", 5, [])
    assert {child.name for child in plan.unwanted} == {RANKS.name, SERVERS.name, SERVER.name, TRAINER.name}


@pytest.mark.parametrize(
    ("code", "message", "phase"), [(0, None, "Complete"), (1, "No learning signal.", "Failed"), (1, None, "Failed")]
)
def test_a_job_that_lost_its_signal_completes_and_one_that_never_had_any_fails(code, message, phase):
    ended = exited(code, "NoLearningSignal", message, step=60, checkpoint="checkpoints/step-60")
    _, plan = on_its_claim(started(), pods=[ended, SERVER], children=[RANKS, SERVERS])
    assert (plan.status.phase, reason(plan)) == (phase, "NoLearningSignal")


def test_bad_input_fails_at_once_and_keeps_the_trainers_pod_for_its_log():
    _, plan = advance(started(), pods=[exited(2, "InvalidInput", "a.csv is empty."), SERVER], children=[RANKS, SERVERS])
    assert (plan.status.phase, plan.status.condition("Failed").message) == ("Failed", "a.csv is empty.")
    assert [child.name for child in plan.unwanted] == [SERVERS.name, SERVER.name]


@pytest.mark.parametrize(
    ("pods", "outcome", "failures", "words"),
    [
        ([exited(1, "Error", "It broke.")], None, 1, "It broke."),
        ([exited(137, kind="OOMKilled")], None, 1, "ran out of memory"),
        ([replace(TRAINER, deleting=True)], None, 1, "was deleted"),
        ([], "Failed", 1, "was lost"),
        ([replace(TRAINER, deleting=True, disrupted=True)], None, 0, "evicted"),
        ([exited(1, "Error", "Peer gone."), replace(exited(137), index=1, disrupted=True)], None, 0, "evicted"),
        ([], "Disrupted", 0, "evicted"),
    ],
)
def test_a_lost_trainer_ends_the_attempt_and_only_faults_count(pods, outcome, failures, words):
    seen = {"pods": [*pods, SERVER], "children": [replace(RANKS, outcome=outcome), SERVERS]}
    waiting, plan = advance(started(), **seen)
    assert (plan.status.phase, plan.status.failures, kinds(plan) & GPU_KINDS) == ("Pending", failures, set())
    assert words in plan.status.last_failure
    assert reason(advance(waiting, plan.wake_at, **seen)[1]) == "WaitingForPods"
    assert wanted(advance(waiting, plan.wake_at)[1], "Job")["metadata"]["name"] == "tiny-trainer-2"
    assert reason(advance(started(backoffLimit=0), **seen)[1]) == ("BackoffLimitExceeded" if failures else "BackingOff")


def test_the_wait_doubles_with_each_failure():
    first = started()
    jobs = [first.replace(status=first.status.replace(failures=count)) for count in (0, 1, 2)]
    assert [advance(each, pods=[exited(1)])[1].wake_at - NOW for each in jobs] == [5, 10, 20]


def test_half_placed_jobs_give_their_pods_back_and_return_at_different_times():
    pods = [TRAINER, Pod(SERVER.name, "generation", 1, problem=Reason("Unschedulable", "Insufficient nvidia.com/gpu"))]
    returns = set()
    for uid in "ab":
        stalled, plan = advance(started(uid=uid), pods=pods, children=[RANKS, SERVERS])
        assert (reason(plan), plan.wake_at) == ("Unschedulable", NOW + 300)
        _, plan = advance(stalled, plan.wake_at, pods=pods, children=[RANKS, SERVERS])
        assert (kinds(plan) & GPU_KINDS, plan.status.failures) == (set(), 0)
        returns.add(plan.wake_at)
    assert len(returns) == 2


@pytest.mark.parametrize("placed", [[], [TRAINER, SERVER]], ids=["holds nothing", "is training"])
def test_a_job_that_holds_nothing_or_is_training_keeps_waiting_for_its_pod(placed):
    seen = {
        "pods": [*placed, Pod("tiny-generation-1", "generation", 1, problem=Reason("Unschedulable", ""))],
        "children": [RANKS],
    }
    stalled, _ = advance(started(), **seen)
    assert kinds(advance(stalled, NOW + 9999, **seen)[1]) >= GPU_KINDS


def test_deadline_suspension_and_time_to_live():
    current = started(activeDeadlineSeconds=100, ttlSecondsAfterFinished=10)
    paused, plan = advance(current.replace(spec=current.spec.replace(suspend=True)), NOW + 50, pods=[TRAINER])
    assert (plan.status.phase, plan.status.condition("Suspended")) == ("Suspended", None)
    paused, plan = advance(paused, NOW + 500)
    assert plan.status.condition("Suspended").status == "True"
    resumed, plan = advance(paused.replace(spec=current.spec), NOW + 600)
    assert (plan.status.attempts, plan.status.failures, plan.wake_at) == (2, None, NOW + 700)
    failed, plan = advance(resumed, NOW + 700)
    assert (reason(plan), plan.expired, to_seconds(plan.status.completion_time)) == (
        "DeadlineExceeded",
        False,
        NOW + 700,
    )
    assert advance(failed, plan.wake_at)[1].expired


def test_a_policy_waits_without_pods_and_then_mounts_the_best_reward_model():
    policy, other = job(rewards=[{"model": {"fromJob": "rm"}}]), parse_job(reward_model_job("a/b", "rm"))
    assert advance(policy, upstream={"rm": other})[1].wanted == []
    assert reason(advance(policy, upstream={"rm": other.replace(status=Status(phase="Failed"))})[1]) == "InvalidInput"
    best, folder = Best(step=3, value=1, checkpoint="checkpoints/step-3"), Location(claimName="rm-runs", path="rm-1")
    _, plan = advance(
        policy, upstream={"rm": other.replace(status=Status(phase="Complete", best=best, runFolder=folder))}
    )
    mount = wanted(plan, "Job")["spec"]["template"]["spec"]["containers"][0]["volumeMounts"][-1]
    assert (mount["subPath"], mount["readOnly"]) == ("rm-1/checkpoints/step-3/model", True)


@pytest.mark.parametrize(
    ("replicas", "mode", "one_node", "said"),
    [(1, "ReadWriteOnce", True, False), (2, "ReadWriteOnce", True, True), (2, "ReadWriteMany", False, False)],
)
def test_pods_share_a_node_unless_the_volume_spans_nodes(replicas, mode, one_node, said):
    _, plan = advance(job(trainer={"replicas": replicas}, storage={"claimName": "mine"}), claim=Claim([mode]))
    assert ("affinity" in wanted(plan, "Job")["spec"]["template"]["spec"]) == one_node
    assert ("ReadWriteMany" in json.dumps(plan.status.to_json())) == said


def test_a_job_made_again_gets_another_run_folder():
    assert started(uid="aaaaaaaa").status.run_folder != started(uid="bbbbbbbb").status.run_folder


def test_a_queued_job_has_no_pod_before_it_is_admitted_and_keeps_its_quota_until_they_are_gone():
    queued, plan = advance(job(labels={"kueue.x-k8s.io/queue-name": "q"}))
    assert (reason(plan), kinds(plan) & GPU_KINDS) == ("Queued", set())
    workload = Child("Workload", "rljob-tiny-1", "w", admission=Admission(evicted=True))
    evicted, plan = advance(queued, pods=[TRAINER], children=[workload, RANKS])
    assert (plan.status.failures, workload in plan.unwanted) == (0, False)
    assert (plan.requeued_workload, advance(evicted, children=[workload])[1].requeued_workload) == (None, workload.name)


@pytest.mark.parametrize(
    ("last", "cause", "words"),
    [
        ({"exitCode": 137, "reason": "OOMKilled"}, "OutOfMemory", "memory limit."),
        ({"exitCode": 137, "message": "OSError: an old one"}, "CrashLoop", "exit status 137."),
        (
            {"exitCode": 1, "message": f"a\nValueError: bad key hf_{'x' * 34}\nb"},
            "CrashLoop",
            "ValueError: bad key ***",
        ),
    ],
)
def test_a_crash_is_named_without_secrets(last, cause, words):
    status = {
        "name": "generation",
        "state": {"waiting": {"reason": "CrashLoopBackOff"}},
        "lastState": {"terminated": last},
    }
    body = {
        "metadata": {"name": "p", "labels": {}},
        "spec": {"containers": []},
        "status": {"containerStatuses": [status]},
    }
    assert read_pod(body).problem.reason == cause
    assert read_pod(body).problem.message.endswith(words)


PODS = st.builds(
    replace,
    st.sampled_from(
        [
            TRAINER,
            SERVER,
            exited(0, "MaxStepsReached", step=4),
            exited(2, "InvalidInput", "No."),
            *[exited(1), TRAINER, SERVER] * 3,
        ]
    ),
    attempt=st.integers(1, 3),
    deleting=st.sampled_from([False, False, False, True]),
    disrupted=st.booleans(),
    problem=st.sampled_from([None, Reason("Unschedulable", ""), Reason("BadImage", "")]),
)
MOMENTS = st.tuples(
    st.sampled_from([0, 1, 20, 400]),
    st.sampled_from([False, False, False, True]),
    st.lists(PODS, max_size=3),
    st.lists(
        st.sampled_from([RANKS, SERVERS, replace(RANKS, outcome="Failed")]), max_size=2, unique_by=lambda c: c.name
    ),
)


@given(st.lists(MOMENTS, min_size=1, max_size=12), st.sampled_from([None, 500]))
def test_properties_of_decide_over_any_history(moments, deadline):
    current, now = job(backoffLimit=2, activeDeadlineSeconds=deadline), NOW
    for seconds, suspend, pods, children in moments:
        before, now = current.status, now + seconds
        pods = [pod for pod in pods if pod.attempt <= (before.attempts or 0)]
        current, plan = advance(
            current.replace(spec=current.spec.replace(suspend=suspend)), now, pods=pods, children=children
        )
        assert advance(current, now, pods=pods, children=children)[1] == plan, "it is idempotent"
        assert not before.finished or plan.status.phase == before.phase
        if plan.status.finished or suspend:
            assert not kinds(plan) & GPU_KINDS
            assert {pod.name for pod in pods if not (pod.ended or pod.deleting)} <= {
                each.name for each in plan.unwanted
            }
        if plan.status.attempts != before.attempts:
            assert all(pod.ended for pod in pods), "two attempts never overlap"


def main_container(plan, kind="Job"):
    return wanted(plan, kind)["spec"]["template"]["spec"]["containers"][0]


def with_container(**container):
    return {"template": {"spec": {"containers": [{"name": "trainer", **container}]}}}


def test_pods_request_host_memory_and_cpus_unless_the_chart_says_not_to():
    _, plan = advance(job())
    assert main_container(plan)["resources"]["requests"] == {"cpu": "4", "memory": "12Gi"}
    assert main_container(plan, "StatefulSet")["resources"]["requests"] == {"cpu": "2", "memory": "6Gi"}
    _, plan = advance(job(), settings=SETTINGS.replace(request_resources=False))
    assert "requests" not in main_container(plan)["resources"]


@pytest.mark.parametrize(
    ("resources", "requests"),
    [({"limits": {"memory": "1Gi"}}, {"cpu": "4"}), ({"requests": {"cpu": "500m"}}, {"cpu": "500m", "memory": "12Gi"})],
)
def test_a_templates_own_request_or_limit_stands(resources, requests):
    _, plan = advance(job(trainer=with_container(resources=resources)))
    assert main_container(plan)["resources"]["requests"] == requests


def test_a_later_attempt_requests_the_host_memory_that_the_trainer_planned():
    planned = MemoryPlan(peak_gib=60.5, micro_batch_tokens=4096, activation_checkpointing=False, host_memory_gib=50)
    current, _ = advance(started(), pods=[exited(1, "Error", "a crash", step=0, plan=planned)], children=[RANKS])
    current, plan = advance(current, now=NOW + 1000)
    assert current.status.to_json()["plan"]["hostMemoryGiB"] == 50
    assert main_container(plan)["resources"]["requests"]["memory"] == "50Gi"


@pytest.mark.parametrize(
    ("trainer", "visible"),
    [
        ({"gpus": 0}, "void"),
        ({"gpus": 1}, None),
        ({"gpus": 0} | with_container(resources={"limits": {"nvidia.com/gpu": 1}}), None),
        ({"gpus": 0} | with_container(env=[{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]), "all"),
    ],
)
def test_a_pod_that_asks_for_no_gpu_is_shown_none(trainer, visible):
    variables = {each["name"]: each.get("value") for each in main_container(advance(job(trainer=trainer))[1])["env"]}
    assert variables.get("NVIDIA_VISIBLE_DEVICES") == visible


def test_a_colocated_job_has_only_trainer_pods():
    _, plan = advance(job(generation={"colocate": True, "replicas": 3}))
    assert kinds(plan) & GPU_KINDS == {"Job"}
    assert main_container(plan)["resources"]["limits"] == {"nvidia.com/gpu": "2"}
    assert wanted(plan, "PersistentVolumeClaim")["spec"]["accessModes"] == ["ReadWriteOnce"]


def test_an_engine_mismatch_fails_the_job_without_another_attempt():
    _, plan = advance(started(), pods=[exited(1, "EngineMismatch", "old weights")], children=[RANKS])
    assert (plan.status.phase, reason(plan)) == ("Failed", "EngineMismatch")


CLAIM = Claim(["ReadWriteOnce"], "tiny", "claim-1")
AT_WORK = {"pods": [TRAINER, SERVER], "children": [RANKS, SERVERS], "claim": CLAIM}


def edited(current, **changes):
    return current.replace(spec=job(**changes).spec, metadata=current.metadata.replace(generation=2))


def pods_spec(plan):
    return json.loads(wanted(plan, "ConfigMap")["data"]["job.json"])["spec"]


def test_a_running_attempt_keeps_its_pods_settings_and_the_next_takes_the_edit():
    current = edited(started(), trainer={"replicas": 3}, generation={"gpus": 2, "replicas": 2}, maxSteps=9)
    current, plan = advance(current, **AT_WORK)
    assert (reason(plan), plan.unwanted, plan.config_refresh) == ("Training", [], ConfigRefresh(TRAINER.name, "2"))
    assert (wanted(plan, "Job")["spec"]["parallelism"], wanted(plan, "StatefulSet")["spec"]["replicas"]) == (1, 2)
    assert (pods_spec(plan)["trainer"], pods_spec(plan)["maxSteps"]) == ({"gpus": 2}, 9)
    assert advance(current, **AT_WORK | {"pods": [replace(TRAINER, config_version="2")]})[1].config_refresh is None
    planned = MemoryPlan(peak_gib=60.5, micro_batch_tokens=4096, activation_checkpointing=False, host_memory_gib=50)
    current, _ = advance(current, **AT_WORK | {"pods": [exited(1, "Error", "a crash", step=0, plan=planned)]})
    _, plan = advance(current, NOW + 1000, claim=CLAIM)
    assert (wanted(plan, "Job")["spec"]["parallelism"], pods_spec(plan)["generation"]["gpus"]) == (3, 2)
    assert plan.status.plan is None


@pytest.mark.parametrize(("consecutive", "every_steps"), [(1, 2), (5, 1)])
def test_an_edit_of_the_optimizer_or_the_validations_waits_for_the_next_attempt(consecutive, every_steps):
    """Five validations in a row are possible only at the new interval, which must not unpin the other settings."""
    stop = {"metric": "accuracy", "threshold": 1, "consecutive": consecutive}
    edit = {"optimizer": {"learningRate": 0.5}, "validation": {"everySteps": 1}}
    current, plan = advance(edited(started(), stop=stop, trainer={"replicas": 3}, **edit), **AT_WORK)
    spec = pods_spec(plan)
    assert (spec["optimizer"], spec["validation"]) == ({"learningRate": 0.002}, {"everySteps": every_steps})
    assert (wanted(plan, "Job")["spec"]["parallelism"], plan.unwanted) == (1, [])
    current, _ = advance(current, **AT_WORK | {"pods": [exited(1)]})
    assert pods_spec(advance(current, NOW + 1000, claim=CLAIM)[1]).items() >= edit.items()


def test_a_refused_template_fails_a_new_job_and_only_stalls_one_that_has_trained():
    refusal = Reason("InvalidInput", "The API server refused the Job.")
    trained, _ = advance(started(), progress=Report(step=5), **AT_WORK)
    assert [advance(each, refusal=refusal, claim=CLAIM)[1].status.finished for each in (started(), trained)] == [
        True,
        False,
    ]


@pytest.mark.parametrize("claim", [None, replace(CLAIM, deleting=True), replace(CLAIM, uid="claim-2")])
def test_a_claim_that_is_lost_fails_a_job_only_once_it_has_trained(claim):
    fresh, _ = advance(started(), **AT_WORK)
    trained, _ = advance(fresh, progress=Report(step=5), **AT_WORK)
    _, plan = advance(trained, **AT_WORK | {"claim": claim})
    assert (reason(plan), plan.wanted) == ("ClaimLost", [])
    assert not advance(fresh, **AT_WORK | {"claim": claim})[1].status.finished


def test_a_job_does_not_start_on_a_claim_that_goes_with_an_earlier_job():
    assert reason(advance(job(), claim=replace(CLAIM, owner="earlier"))[1]) == "ClaimDeleting"


def test_the_wait_after_a_shortage_doubles_until_a_step_is_made():
    seen = {
        "pods": [TRAINER, Pod(SERVER.name, "generation", 1, problem=Reason("Unschedulable", ""))],
        "children": [RANKS],
    }
    stalled, _ = advance(started(), **seen)
    jobs = [stalled.replace(status=stalled.status.replace(releases=count)) for count in (0, 2, 4, 50)]
    plans = [advance(each, NOW + 300, **seen)[1] for each in jobs]
    first, *later = (plan.wake_at - NOW - 301 for plan in plans)
    assert (later, plans[0].status.releases) == (pytest.approx([4 * first, 16 * first, 16 * first], abs=16), 1)
    assert advance(jobs[1], progress=Report(step=1), **AT_WORK)[1].status.releases is None


@pytest.mark.parametrize(("disrupted", "failures"), [(True, 0), (False, 1)])
def test_an_exit_by_a_signal_is_judged_only_once_the_kubelet_could_have_called_it_an_eviction(disrupted, failures):
    terminated = {"exitCode": 137, "reason": "Error", "finishedAt": to_time(NOW)}
    body = {
        "metadata": {"name": "p", "labels": {ROLE: "trainer", ATTEMPT: "1"}},
        "spec": {"containers": []},
        "status": {"phase": "Running", "containerStatuses": [{"name": "trainer", "state": {"terminated": terminated}}]},
    }
    current, plan = advance(started(), pods=[read_pod(body)], children=[RANKS])
    assert (plan.status.failures, plan.wake_at) == (None, NOW + 15)
    pod = replace(read_pod(body), disrupted=disrupted)
    assert advance(current, NOW + 15, pods=[pod], children=[RANKS])[1].status.failures == failures


def queued_with(**admission):
    current = started(labels={"kueue.x-k8s.io/queue-name": "q"})
    return current, Child("Workload", "rljob-tiny-1", "w", admission=Admission(**admission))


def test_a_deactivated_job_drops_its_pods_and_keeps_its_workload_until_that_is_active():
    current, workload = queued_with(active=False, evicted=True)
    current, plan = advance(current, pods=[TRAINER], children=[workload, RANKS])
    assert ([child.name for child in plan.unwanted], plan.status.failures) == ([RANKS.name, TRAINER.name], 0)
    current, plan = advance(current, NOW + 9999, children=[workload])
    assert (reason(plan), plan.unwanted, plan.status.attempts) == ("Deactivated", [], 1)
    active = replace(workload, admission=Admission())
    assert advance(current, NOW + 9999, children=[active])[1].unwanted == [active]


def test_kueues_timeout_for_ready_pods_counts_as_a_failure():
    current, _ = queued_with()
    status = {"admission": {}, "conditions": [{"type": "Evicted", "status": "True", "reason": "PodsReadyTimeout"}]}
    body = {
        "metadata": {"name": "rljob-tiny-1", "uid": "w", "generation": 1},
        "spec": {"podSets": []},
        "status": status,
    }
    _, plan = advance(current, children=[read_child("Workload", body)])
    assert (plan.status.failures, plan.requeued_workload) == (1, "rljob-tiny-1")


@pytest.mark.parametrize(("server", "told"), [(SERVER, "rljob-tiny-1"), (replace(SERVER, ready=False), None)])
def test_kueue_hears_that_pods_are_ready_only_when_generation_pods_are_too(server, told):
    current, workload = queued_with(admitted=True)
    assert advance(current, pods=[TRAINER, server], children=[workload, RANKS])[1].ready_workload == told


def test_a_child_that_kueue_takes_over_stalls_the_job_and_costs_no_failure():
    metadata = {"name": RANKS.name, "uid": "j", "generation": 1, "labels": {"kueue.x-k8s.io/queue-name": "default"}}
    taken = read_child("Job", {"metadata": metadata, "spec": {"suspend": True}})
    assert "externalFrameworks" in advance(started(), children=[taken])[1].status.condition("Stalled").message
    assert advance(started(), pods=[replace(TRAINER, deleting=True)], children=[taken])[1].status.failures == 0


@pytest.mark.parametrize(("claim", "path"), [("other-runs", "/rljob/resumed"), ("tiny-runs", "/rljob/storage/other-1")])
def test_a_resumed_run_is_mounted_only_until_the_job_has_a_checkpoint_of_its_own(claim, path):
    def variable(plan):
        return {each["name"]: each.get("value") for each in main_container(plan)["env"]}.get("RLJOB_RESUME_FROM")

    resuming, folder = job(resumeFrom={"job": "other"}), Location(claimName=claim, path="other-1")
    running, failed = (job().replace(status=Status(phase=phase, runFolder=folder)) for phase in ("Running", "Failed"))
    assert reason(advance(resuming, upstream={"other": running})[1]) == "WaitingForJob"
    current, plan = advance(resuming, upstream={"other": failed})
    assert variable(plan) == path
    _, plan = advance(current, progress=Report(step=4, checkpoint="checkpoints/step-4"), **AT_WORK)
    assert (variable(plan), "other-runs" in json.dumps(plan.wanted)) == (None, False)


def test_an_environments_pods_have_no_gpu_volume_or_token_and_no_way_to_the_other_pods():
    template = {"spec": {"nodeSelector": {"pool": "cpu"}}}
    environment = {"gym": "a:B", "configMap": "code", "replicas": 3, "template": template}
    _, plan = advance(job(environment=environment))
    (pods,) = (body["spec"] for body in plan.wanted if body["kind"] == "StatefulSet" and body["spec"]["replicas"] == 3)
    spec = pods["template"]["spec"]
    assert not any(
        word in json.dumps(spec) for word in ("nvidia.com/gpu", "ecret", "Claim", "affinity", "job.json", "metrics")
    )
    assert (spec["automountServiceAccountToken"], spec["nodeSelector"]) == (False, {"pool": "cpu"})
    mounted = [volume["configMap"] for volume in spec["volumes"] if "configMap" in volume]
    only_its_part = [{"key": "environment.json", "path": "environment.json"}]
    assert mounted == [{"name": "tiny-rljob", "items": only_its_part}, {"name": "code"}]
    assert json.loads(wanted(plan, "ConfigMap")["data"]["environment.json"]).keys() == {"gym", "configMap", "replicas"}

    others = [{"key": ROLE, "operator": "NotIn", "values": ["environment"]}]
    (from_own,) = wanted(plan, "NetworkPolicy")["spec"]["ingress"]
    assert from_own["from"][0]["podSelector"]["matchExpressions"] == others
    affinity = wanted(plan, "Job")["spec"]["template"]["spec"]["affinity"]["podAffinity"]
    assert affinity["requiredDuringSchedulingIgnoredDuringExecution"][0]["labelSelector"]["matchExpressions"] == others
    assert wanted(plan, "PersistentVolumeClaim")["spec"]["accessModes"] == ["ReadWriteOnce"]


@pytest.mark.parametrize("prometheus", [[], [{"podSelector": {"matchLabels": {"app": "prometheus"}}}]])
def test_only_the_operator_and_prometheus_reach_a_job_from_outside_and_never_its_environment(prometheus):
    operator = [{"podSelector": {"matchLabels": {"app": "operator"}}}]
    settings = SETTINGS.replace(operator_peers=operator, metrics_peers=prometheus)
    _, plan = advance(job(environment={"gym": "a:B", "configMap": "code", "replicas": 1}), settings=settings)
    inside, outside = (body["spec"] for body in plan.wanted if body["kind"] == "NetworkPolicy")
    assert inside["ingress"] == [{"from": [{"podSelector": outside["podSelector"]}]}]
    assert outside["podSelector"]["matchExpressions"] == [{"key": ROLE, "operator": "NotIn", "values": ["environment"]}]
    for_metrics = [{"from": prometheus, "ports": [{"port": 8000}, {"port": 9400}]}] if prometheus else []
    assert outside["ingress"] == [{"from": operator, "ports": [{"port": 9400}]}, *for_metrics]

"""Tests against real vLLM servers. The servers are slow to start, so most jobs borrow the servers of this module.

vLLM's sampling is not seeded, so a test may assert only what holds for all but one draw in a million.
"""

import asyncio
import json
import os
import signal
import subprocess
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from itertools import count
from pathlib import Path

import psutil
import pytest
import requests
from safetensors.torch import load_file

from rljob_api import InputError, pod
from rljob_api.manifest import parse_job
from rljob_cli import machine
from rljob_trainer.base.actors import ThreadActor
from rljob_trainer.base.disk import write_json
from rljob_trainer.inference import vllm_engine
from rljob_trainer.inference.engine import Request
from rljob_trainer.inference.replica import Replica, Unreachable
from rljob_trainer.inference.server_process import ServerProcess
from rljob_trainer.inference.vllm_plugin.rljob_vllm.guard import Guard
from rljob_trainer.learner.model import weights
from rljob_trainer.orchestrator.main import Orchestrator
from rljob_trainer.orchestrator.monitors import agreement
from rljob_trainer.run.sinks.journal import Journal
from rljob_trainer.trainer import orchestrator_client
from rljob_trainer.trainer.drivers import vllm as drivers
from rljob_trainer.weight_sync.adapter.receiver import AdapterReceiver
from rljob_trainer.weight_sync.broadcast.sender import BroadcastSender
from rljob_trainer.weight_sync.files.receiver import FileReceiver
from rljob_trainer.weight_sync.rounds import sender
from rljob_trainer.weight_sync.rounds.receiver import RoundReceiver
from tests.helpers import COLOURS, OFTEN_EARNED, assert_engine_agrees, engine_errors, game_job
from tools.cluster.process import wait_until
from tools.tiny import policy_job, sft_job

SAMPLING = {"maxNewTokens": 6, "temperature": 0.7, "topP": 0.9, "promptsPerStep": 4}
VLLM = {"engine": "vllm"}
DELTA = VLLM | {"weightTransfer": "delta"}
LORA = {"lora": {"rank": 4}}
TOKEN = "a token for the tests"


def job(model, /, **changes):
    still_learning = {"rewards": OFTEN_EARNED, "optimizer": {"learningRate": 0.0005}, "maxSteps": 5}
    return policy_job(model, **still_learning | {"generation": VLLM, "grpo": SAMPLING} | changes)


@pytest.fixture(scope="module")
def servers(model, tmp_path_factory):
    """Starts three vLLM servers side by side, and yields them by name."""
    folder = tmp_path_factory.mktemp("servers")
    with ExitStack() as exits:
        started = {}
        for name, changes in {"full": {}, "doomed": {}, "lora": {"model": LORA}}.items():
            (folder / name).write_text(json.dumps(job(model, **changes)))
            variables = {pod.JOB_FILE: str(folder / name), pod.OUTPUT: str(folder), pod.TOKEN: TOKEN}
            variables = os.environ | variables | {pod.ADDRESS: "127.0.0.1"}
            started[name] = exits.enter_context(closing(ServerProcess(name, variables, range(0))))
        for server in started.values():
            health = f"http://{server.address}/health"
            wait_until(lambda: server.failure() or requests.get(health, timeout=60).ok, "vLLM", 500)  # noqa: B023
            assert not server.failure()
        yield started


@pytest.fixture
def borrow(servers, monkeypatch):
    def use(*names):
        monkeypatch.setattr(machine.secrets, "token_urlsafe", lambda _: TOKEN)
        monkeypatch.setattr(machine, "_vllm", lambda spec, at, *_: nullcontext(servers[names[at]].address))

    return use


@pytest.fixture
def patchable(monkeypatch):
    """Runs the orchestrator on a thread, where the test's patches reach it."""
    monkeypatch.setattr(
        orchestrator_client, "start_actor", lambda *given: ThreadActor(partial(Orchestrator, *given), "orchestrator")
    )


def after_step(monkeypatch, step, action):
    emit = Journal.emit
    monkeypatch.setattr(Journal, "emit", lambda self, record: (emit(self, record), record.step == step and action()))


@pytest.mark.slow
@pytest.mark.parametrize("transfer", ["volume", "delta"])
@pytest.mark.parametrize(("server", "source"), [("full", {}), ("lora", LORA)], ids=["full", "lora"])
def test_two_ranks_train_against_vllm_with_a_kl_term(runner, model, borrow, server, source, transfer):
    """With delta, a file has the name of the folder for weights, so nothing can pass through that folder."""
    if transfer == "delta":
        (runner.folder / "out").mkdir()
        (runner.folder / "out/weights").touch()
    borrow(server)
    grpo = SAMPLING | {"loss": {"klCoefficient": 0.01}}
    generation = VLLM | {"weightTransfer": transfer}
    run = runner(job(model, model=source, grpo=grpo, trainer={"replicas": 2}, generation=generation))
    assert run.status == 0, run.err
    assert_engine_agrees(run.lines)
    assert run.lines[1]["train"]["kl_penalty"] == pytest.approx(0, abs=1e-6)
    assert run.lines[-1]["train"]["kl_penalty"] > 1e-5
    assert not (run.folder / "weights").is_dir()

    stored = next((run.folder / run.result["checkpoint"]).glob("adapter/*.safetensors"), model / "model.safetensors")
    whole = sum(tensor.nbytes for tensor in load_file(stored).values())
    received = [line["performance"]["weight_sync_bytes"] for line in run.lines[1:]]
    if transfer == "volume":
        assert received == [whole] * 5
    else:
        assert 0 < max(received[1:]) < whole


@pytest.mark.slow
def test_two_asynchronous_ranks_choose_their_prompts_and_end_validations_early(runner, model, borrow):
    """Most groups have equal rewards, and the model learns too slowly to come near the threshold."""
    borrow("lora")
    settings = {
        "grpo": {"promptSelection": "adaptive", "maxStaleness": 1, "generationsPerPrompt": 16},
        "rewards": [{"exactMatch": {}}],
        "optimizer": {"learningRate": 1e-6},
        "validation": {"endEarly": True, "everySteps": 4},
        "stop": {"metric": "accuracy", "threshold": 1},
        "checkpoint": {"keepBest": 0},
    }
    run = runner(job(model, model=LORA, trainer={"replicas": 2}, maxSteps=12, **settings))
    validations = [line["validation"]["held-out"] for line in run.lines if line["validation"]]
    assert ["rows_unmeasured" in each for each in validations] == [False, True, True, False]
    state = json.loads((run.folder / run.result["checkpoint"] / "state.json").read_text())
    assert state["task"]["prompts"]["skipped"]["train"] > 0


@pytest.mark.slow
def test_the_orchestrator_is_a_process_without_torch_and_the_job_saves_when_it_dies(runner, model, borrow, monkeypatch):
    def kill_the_orchestrator():
        (worker,) = psutil.Process(actors[0]._process.pid).children()
        libraries.extend(region.path for region in worker.memory_maps())
        worker.kill()

    actors, libraries, start = [], [], orchestrator_client.start_actor
    borrow("full")
    monkeypatch.setattr(orchestrator_client, "start_actor", lambda *given: actors.append(start(*given)) or actors[-1])
    after_step(monkeypatch, 3, lambda: len(actors) == 1 and kill_the_orchestrator())
    document = job(model, generation=DELTA, grpo=SAMPLING | {"maxStaleness": 1}, checkpoint={"keepBest": 0})
    run = runner(document)
    assert any("/tokenizers/" in path for path in libraries)
    assert not any("/torch/" in path for path in libraries)
    assert run.saved == [3]
    assert "The orchestrator ended with status 137" in run.err.splitlines()[-1]
    assert [line["step"] for line in runner(document).lines] == [0, 1, 2, 3, 4, 5]


@pytest.mark.slow
@pytest.mark.usefixtures("patchable")
def test_an_engine_that_keeps_an_old_cache_or_old_weights_is_warned_of_and_then_fails(
    runner, model, borrow, monkeypatch
):
    """The model has tied embeddings, its own top_k, and prompts that fill vLLM's prefix cache."""
    load, post = FileReceiver.load, vllm_engine.VllmEngine._post

    async def until_step_4(self, replica, version):
        return await load(self, replica, version) if version < 4 else version

    borrow("full")
    monkeypatch.setattr(FileReceiver, "load", until_step_4)
    monkeypatch.setattr(
        vllm_engine.VllmEngine, "_post", lambda *given: post(*given[:-1], 2 if given[-1] == 3 else given[-1])
    )
    monkeypatch.setattr(agreement, "FAIL_AFTER", 5)
    run = runner(job(model, grpo=SAMPLING | {"topP": 1}, data={"systemPrompt": "please " * 300}, maxSteps=30))
    assert run.lines[1]["train"]["grad_norm"]
    errors = engine_errors(run.lines)
    up_to_date, old_cache, old_weights = max(errors[1], errors[2], errors[3]), errors[4], errors[5]
    assert up_to_date < 1.001 < min(old_cache, old_weights)
    assert run.lines[1]["rollout"]["gen_tokens_mean"] < 6
    assert run.status == 1
    assert run.err.count("The engine may not sample from the model being trained") == 1
    assert "above 1.03 for 5 steps" in run.err
    assert "vLLM has kept old weights" in run.err.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.usefixtures("patchable")
def test_a_lora_job_sends_only_its_adapter_and_survives_a_failed_health_check(runner, model, borrow, monkeypatch):
    load, check, loads, sent = AdapterReceiver.load, Replica.check, [], set()

    async def spy(self, replica, version):
        loads.append(version)
        sent.update(path.name for path in Path(self._path(version)).iterdir())
        return await load(self, replica, version)

    async def fail_once(self):
        monkeypatch.setattr(Replica, "check", check)
        raise Unreachable("a blip")

    def blip():
        monkeypatch.setattr(Replica, "check", fail_once)
        wait_until(lambda: loads.count(2) == 2, "the replica to be taken up again", 20)

    borrow("lora")
    monkeypatch.setattr(AdapterReceiver, "load", spy)
    after_step(monkeypatch, 2, blip)
    run = runner(job(model, model=LORA))
    assert run.status == 0, run.err
    assert sent == {"adapter_config.json", "adapter_model.safetensors"}
    assert_engine_agrees(run.lines)


IN_EACH_RANK = """
import sys

if sys.orig_argv[-2:-1] == ["rljob_trainer.trainer.rank"] and "rljob_trainer.trainer.torchrun" not in sys.orig_argv:
    from torch.multiprocessing import set_sharing_strategy
    from rljob_trainer.learner.model import weights
    from rljob_trainer.trainer.drivers import vllm

    set_sharing_strategy("file_system")
    weights.BUCKET_BYTES = 1
    vllm.transport_of = lambda _: print("The transport is forced.", file=sys.stderr) or {transport!r}
"""


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["ipc", "broadcast"])
def test_two_ranks_send_their_weights_to_vllm_bucket_by_bucket(runner, model, borrow, monkeypatch, transport):
    """This runs the code for CUDA IPC with the CPU's kind of handle, and the code for NCCL over gloo."""
    (runner.folder / "site").mkdir()
    (runner.folder / "site/sitecustomize.py").write_text(IN_EACH_RANK.format(transport=transport))
    monkeypatch.setenv("PYTHONPATH", str(runner.folder / "site"), prepend=os.pathsep)
    borrow("full")
    run = runner(job(model, trainer={"replicas": 2}))
    assert run.status == 0, run.err
    assert run.err.count("The transport is forced.") == 2
    assert_engine_agrees(run.lines)


@pytest.mark.slow
@pytest.mark.usefixtures("patchable")
def test_a_broadcast_goes_on_without_a_replica_that_hangs_or_dies_midway(runner, model, servers, borrow, monkeypatch):
    """This runs the code for NCCL over gloo. A frozen process leaves its sockets open, as on a lost node."""
    send, buckets, doomed = BroadcastSender._send, {}, servers["doomed"].process.pid

    def interrupt(self, tensors):
        if next(buckets.setdefault(self._version, count())) == 2 and self._version in (2, 5):
            os.killpg(doomed, signal.SIGSTOP if self._version == 2 else signal.SIGKILL)
        send(self, tensors)

    async def ask(self, replica, version):
        asked.append((replica.name, version))
        return await load(self, replica, version)

    def thaw():
        asked.clear()
        os.killpg(doomed, signal.SIGCONT)
        wait_until(lambda: ("doomed", 2) in asked, "the replica to ask again", 60)

    asked, load = [], RoundReceiver.load
    monkeypatch.setattr(RoundReceiver, "load", ask)
    borrow("full", "doomed")
    monkeypatch.setattr(weights, "BUCKET_BYTES", 1)
    monkeypatch.setattr(sender, "DEADLINE_SECONDS", 5.0)
    monkeypatch.setattr(BroadcastSender, "_send", interrupt)
    monkeypatch.setattr(drivers, "transport_of", lambda _: "broadcast")
    after_step(monkeypatch, 3, thaw)
    run = runner(job(model, generation=VLLM | {"replicas": 2}, maxSteps=7))
    assert run.status == 0, run.err
    workers = {line["step"]: sorted(line["rollout"]["tokens_by_worker"]) for line in run.lines[1:]}
    assert workers[2] == workers[5] == ["doomed", "full"]
    assert workers[3] == workers[6] == workers[7] == ["full"]
    assert_engine_agrees(run.lines)


@pytest.mark.slow
@pytest.mark.usefixtures("patchable")
def test_a_colocated_gemma_2_takes_its_weights_and_the_job_saves_when_vllm_dies(runner, model_of, monkeypatch):
    """vLLM's Gemma 2 has no output head of its own, and refuses weights for such a head."""
    post, routes = Replica.post, []

    async def spy(self, route, body=None, **query):
        routes.append(" ".join([body["method"] if route == "/collective_rpc" else route, *query.values()]))
        return await post(self, route, body, **query)

    def start(*arguments):
        started.append(ServerProcess(*arguments))
        return started[0]

    started = []
    monkeypatch.setattr(drivers, "ServerProcess", start)
    monkeypatch.setattr(Replica, "post", spy)
    after_step(monkeypatch, 5, lambda: os.killpg(started[0].process.pid, signal.SIGKILL))
    colocated = VLLM | {"colocate": True}
    run = runner(job(model_of("gemma2"), generation=colocated, checkpoint={"keepBest": 0}, maxSteps=9))
    assert (run.status, run.saved) == (1, [5])
    assert "vLLM has ended; its log is" in run.err
    assert_engine_agrees(run.lines)
    control = [route for route in routes if route != "/v1/completions"]
    turn = ["/sleep 2 keep", "/wake_up weights", "rljob_begin", "rljob_load_files", "rljob_finish", "/wake_up"]
    assert control[:12] == turn * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "generation",
    [
        pytest.param({"colocate": True}, marks=pytest.mark.gpu),
        pytest.param({"args": ["--gpu-memory-utilization=0.3"]}, marks=pytest.mark.gpu(count=2)),
        pytest.param({"weightTransfer": "delta"}, marks=pytest.mark.gpu(count=2)),
        pytest.param({"weightTransfer": "nccl"}, marks=pytest.mark.gpu(count=2)),
    ],
    ids=["colocated", "volume", "delta", "nccl"],
)
def test_weights_reach_vllm_on_a_gpu(runner, model, generation):
    on_gpus = {"generation": VLLM | {"gpus": 1} | generation, "trainer": {"gpus": 1}, "model": {"dtype": "bfloat16"}}
    run = runner(job(model, **on_gpus, maxSteps=20))
    assert run.status == 0, run.err
    assert max(engine_errors(run.lines).values()) < 1.05


BUCKET = {"storage": {"uri": "s3://bucket/runs"}}
ON_GPUS = {"trainer": {"gpus": 1, "replicas": 2}}
COLOCATED = {"generation": VLLM | {"colocate": True, "gpus": 1}}


@pytest.mark.parametrize(
    ("changes", "transport"),
    [
        ({}, "files"),
        ({"model": LORA}, "adapter"),
        ({"generation": DELTA}, "delta"),
        (BUCKET, "delta"),
        (BUCKET | {"model": LORA}, "adapter-delta"),
        (BUCKET | {"generation": VLLM | {"colocate": True}, "trainer": {"replicas": 2}}, "delta"),
        (BUCKET | ON_GPUS | COLOCATED, "ipc"),
        (BUCKET | ON_GPUS | COLOCATED | {"model": LORA}, "adapter-delta"),
        (BUCKET | ON_GPUS | {"generation": VLLM | {"gpus": 1, "weightTransfer": "nccl"}}, "broadcast"),
    ],
)
def test_no_transport_of_a_job_in_a_bucket_needs_a_shared_folder(model, changes, transport):
    assert drivers.transport_of(parse_job(job(model, **changes)).spec) == transport


def test_an_answer_that_vllm_shortened_is_an_error():
    with pytest.raises(InputError, match="max-model-len is too small"):
        vllm_engine._completion({"token_ids": [5, 6], "finish_reason": "length"}, Request([1], 2, 8, 1, 1, 0))


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/health", {}, 200),
        ("/collective_rpc", {}, 401),
        ("/health/../pause", {b"authorization": b"Bearer other"}, 401),
        ("/pause", {b"authorization": b"Bearer right"}, 200),
        ("/v1/completions", {b"authorization": b"Bearer right", b"x-rljob-boot": b"earlier"}, 409),
    ],
)
def test_the_guard_wants_the_token_and_refuses_requests_for_an_earlier_process(monkeypatch, path, headers, status):
    for name, value in {"TOKEN": "right", "BOOT": "now", "WORKER": "w"}.items():
        monkeypatch.setenv(f"RLJOB_{name}", value)
    sent = []

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})

    async def send(message):
        sent.append(message)

    asyncio.run(Guard(app)({"type": "http", "path": path, "headers": list(headers.items())}, None, send))
    assert sent[0]["status"] == status


@pytest.mark.slow
def test_vllm_ends_a_completion_with_the_token_of_a_stop_string(runner, model, borrow):
    borrow("full")
    stops = ["one", "two", "<user>", "<system>"]
    grpo = SAMPLING | {"stopStrings": stops, "topP": 1}
    run = runner(job(model, grpo=grpo, maxSteps=2, validation={"samplesPerPrompt": 32, "maxNewTokens": 9}))
    assert_engine_agrees(run.lines)
    for stop in stops:
        stopped = [answer for answer in run.answers(0) if stop in answer["completion"]]
        assert stopped
        assert all(answer["completion"].endswith(stop) and not answer["truncated"] for answer in stopped)
    assert max(len(answer["completion"].split()) for answer in run.answers(0)) == 9


@pytest.mark.slow
def test_vllm_and_the_trainer_agree_over_many_turns(runner, model, borrow):
    """At this length about half of the 32 episodes have a truncated turn, so whole and truncated episodes occur."""
    borrow("full")
    grpo = SAMPLING | {"maxNewTokens": 24}
    settings = {"generation": VLLM, "grpo": grpo, "optimizer": {"learningRate": 0.0005}, "maxSteps": 3}
    run = runner(COLOURS, game_job(model, **settings))
    assert run.status == 0, run.err
    assert_engine_agrees(run.lines)
    assert (run.lines[1]["rollout"]["turns_mean"], run.lines[1]["rollout"]["fork_rate"]) == (2, 0)
    assert 0 < run.lines[1]["rollout"]["truncation_rate"] < 1


@pytest.mark.slow
def test_a_served_teacher_agrees_with_a_student_that_starts_as_its_copy(runner, model, borrow):
    borrow("full")
    grpo = SAMPLING | {"temperature": 1, "topP": 1, "teacher": {"name": str(model), "gpus": 0}}
    run = runner(job(model, grpo=grpo, maxSteps=3, optimizer={"learningRate": 0.005}))
    assert run.status == 0, run.err
    assert run.lines[0]["validation"]["held-out"]["teacher_kl"] == pytest.approx(0, abs=1e-4)
    assert run.lines[1]["train"]["teacher_kl"] == pytest.approx(0, abs=1e-4)
    assert run.lines[3]["train"]["teacher_kl"] > 0.01


@pytest.mark.slow
def test_sft_validates_with_vllm(runner, model, borrow):
    borrow("full")
    stop = {"metric": "accuracy", "threshold": 0.7}
    settings = {"generation": VLLM, "rewards": [{"exactMatch": {}}], "validation": {"everySteps": 10, "atStart": False}}
    assert runner(sft_job(model, stop=stop, maxSteps=100, **settings)).result["reason"] == "ThresholdReached"


@pytest.mark.long
@pytest.mark.usefixtures("patchable")
def test_sft_wakes_a_colocated_vllm_only_to_validate_and_to_test(runner, model, monkeypatch):
    post, routes = Replica.post, []

    async def spy(self, route, body=None, **query):
        routes.append(route)
        return await post(self, route, body, **query)

    monkeypatch.setattr(Replica, "post", spy)
    settings = {"generation": VLLM | {"colocate": True}, "rewards": [{"exactMatch": {}}]}
    document = sft_job(model, validation={"everySteps": 30}, maxSteps=60, **settings)
    document["spec"]["data"]["test"] = document["spec"]["data"]["validation"]
    run = runner(document)
    assert run.result["test"] == run.result["validation"]
    assert run.result["test"]["held-out"]["accuracy"] > 0.7 > run.lines[0]["validation"]["held-out"]["accuracy"]
    assert routes.count("/sleep") == 4


@pytest.mark.long
def test_a_server_with_tensor_parallelism_starts_from_its_own_model_and_follows_by_patches(runner, model):
    run = runner(job(model, generation=DELTA | {"args": ["--tensor-parallel-size=2"]}))
    assert run.status == 0, run.err
    assert "Worker_TP1" in (run.folder / "logs/generation-0.log").read_text()
    assert_engine_agrees(run.lines)
    first, *later = (line["performance"]["weight_sync_bytes"] for line in run.lines[1:])
    assert first < 0.05 * (model / "model.safetensors").stat().st_size < max(later)


ULIMIT = (
    "WARNING 01-01 [system_utils.py:255] Found ulimit of 1024 and failed to automatically increase with error current"
    " limit exceeds maximum limit. This can cause fd limit errors like `OSError: [Errno 24] Too many open files`."
)


def test_vllm_starts_only_after_the_checks_and_its_exception_is_named_and_not_its_warning(model, tmp_path):
    (tmp_path / "vllm").write_text(f"#!/bin/sh\necho '{ULIMIT}'\necho 'ValueError: no room for the cache'\nexit 1\n")
    (tmp_path / "vllm").chmod(0o755)
    (tmp_path / "spec").write_text(json.dumps(job(model)))
    variables = {pod.JOB_FILE: tmp_path / "spec", pod.OUTPUT: tmp_path, pod.CHECKED: tmp_path / "job.json"}
    variables |= {pod.ADDRESS: "127.0.0.1", "PATH": tmp_path}
    with closing(ServerProcess("server", {name: str(value) for name, value in variables.items()}, range(0))) as server:
        wait_until(lambda: "Waiting for the trainer" in (tmp_path / "logs/server.log").read_text(), "it to wait")
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(0.5)
        write_json(tmp_path / "job.json", {})
        assert wait_until(server.failure, "its end").endswith("server.log. ValueError: no room for the cache")

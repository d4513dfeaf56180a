import asyncio
import signal
import threading

import pytest

from rljob_trainer.generation.decoding import Answers
from rljob_trainer.model.network import Network
from rljob_trainer.model.weights import Weights
from rljob_trainer.rollout import background
from tools.tiny import policy_job, reward_model_job


def threads_calling(monkeypatch, owner, name):
    threads, real = [], getattr(owner, name)

    def spy(*args, **kwargs):
        threads.append(threading.current_thread())
        return real(*args, **kwargs)

    monkeypatch.setattr(owner, name, spy)
    return threads


@pytest.mark.parametrize(("staleness", "threads"), [(0, 1), (1, 3)])
def test_only_a_job_that_runs_ahead_computes_on_other_threads(runner, model, monkeypatch, staleness, threads):
    callers = threads_calling(monkeypatch, Network, "states")
    rewards = [{"model": {"fromJob": "tiny-rm"}}]
    policy = policy_job(model, rewards=rewards, grpo={"maxStaleness": staleness}, maxSteps=2)
    assert runner(policy, reward_model_job(model, maxSteps=1)).status == 0
    assert len(set(callers)) == threads


def test_the_thread_that_writes_a_checkpoint_ends_with_it(runner, model, monkeypatch):
    writers = threads_calling(monkeypatch, Weights, "save_model")
    assert runner(policy_job(model, maxSteps=2, checkpoint={"everySteps": 1})).status == 0
    for writer in writers:
        writer.join(30)
    assert len(set(writers)) == 2
    assert not any(writer.is_alive() for writer in writers)


def test_a_signal_ends_generation_at_the_next_token(runner, model, monkeypatch):
    tokens, real = [], Answers.extend

    def extend(answers, logits):
        tokens.append(len(logits))
        signal.raise_signal(signal.SIGTERM)
        return real(answers, logits)

    monkeypatch.setattr(Answers, "extend", extend)
    run = runner(policy_job(model, grpo={"maxNewTokens": 50}, data={"validation": []}))
    assert len(tokens) == 1
    assert "can resume from step 0" in run.err


def test_closing_ends_even_while_a_process_is_being_started(monkeypatch):
    monkeypatch.setattr(background, "CANCEL_SECONDS", 0.1)
    tasks, rollouts = [], background.Background(threading.Event(), runs_ahead=False)

    async def begin_to_start_one():
        tasks.append(asyncio.create_task(asyncio.create_subprocess_exec("cat", stdin=asyncio.subprocess.PIPE)))
        await asyncio.sleep(0)

    closing = threading.Thread(target=rollouts.close, args=[begin_to_start_one()], daemon=True)
    closing.start()
    closing.join(30)
    assert not closing.is_alive()

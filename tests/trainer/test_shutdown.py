import asyncio
import os
import signal
import threading
import time

from rljob_trainer.generation.decoding import DecodeState
from rljob_trainer.rollout import background
from tools.tiny import policy_job


def test_a_signal_ends_generation_at_the_next_token(runner, model, monkeypatch):
    tokens, real = [], DecodeState.extend

    def extend(state, logits):
        tokens.append(len(logits))
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.5)  # the main thread handles it
        return real(state, logits)

    monkeypatch.setattr(DecodeState, "extend", extend)
    run = runner(policy_job(model, grpo={"maxNewTokens": 50}, data={"validation": []}))
    assert len(tokens) == 1
    assert "can resume from step 0" in run.err


def test_closing_ends_even_while_a_process_is_being_started(monkeypatch):
    monkeypatch.setattr(background, "CANCEL_SECONDS", 0.1)
    tasks, rollouts = [], background.Background(threading.Event())

    async def begin_to_start_one():
        tasks.append(asyncio.create_task(asyncio.create_subprocess_exec("cat", stdin=asyncio.subprocess.PIPE)))
        await asyncio.sleep(0)

    closing = threading.Thread(target=rollouts.close, args=[begin_to_start_one()], daemon=True)
    closing.start()
    closing.join(30)
    assert not closing.is_alive()

import os
import signal
import time

from rljob_trainer.generation.decoding import DecodeState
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

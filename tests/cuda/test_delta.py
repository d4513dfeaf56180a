import time
from concurrent.futures import Future
from contextlib import closing

import pytest
import torch

from rljob_trainer.inference.vllm_plugin.rljob_vllm.patches import PIECE_BYTES
from rljob_trainer.learner.model.weights import Weights
from rljob_trainer.weight_sync.delta import sender
from rljob_trainer.weight_sync.delta.store import PieceStore
from tests.cuda.steps import ONE_GPU, allocated_without_garbage, readme_workload
from tools.null_gpu.counters import Counts


class Receiver:
    """A fake receiver that keeps the argument of its last call."""

    def call(self, _, argument):
        self.argument = argument
        done = Future()
        done.set_result(None)
        return done


@pytest.mark.null_gpu("h100")
def test_staging_takes_no_gpu_memory_pins_a_few_pieces_and_waits_once_for_each_piece(hollow, monkeypatch):
    def slow_put(*arguments):
        time.sleep(0.02)
        return put(*arguments)

    put = PieceStore.put
    monkeypatch.setattr(PieceStore, "put", slow_put)
    monkeypatch.setattr(sender, "WAITING_PIECES", 3)
    workload = readme_workload(hollow("1.5b", num_hidden_layers=4, vocab_size=8192))
    weights = Weights(workload.load(workload.spec(ONE_GPU), ONE_GPU).learner.network)
    receiver = Receiver()
    before = allocated_without_garbage()
    torch.cuda.reset_peak_memory_stats()
    pinned_before = torch.cuda.host_memory_stats()["allocated_bytes.current"]
    with closing(sender.DeltaSender(weights, ONE_GPU, receiver, "127.0.0.1", "a token")) as delta:
        delta.stage(0).result()
        assert receiver.argument.update_bytes == pytest.approx(weights.model_bytes, rel=0.001)
        counts = Counts.now()
        delta.stage(1).result()
    pieces = -(-weights.model_bytes // PIECE_BYTES)
    assert pieces > 20
    assert (Counts.now() - counts).waits == pieces
    assert torch.cuda.max_memory_allocated() == before
    pinned = torch.cuda.host_memory_stats()["allocated_bytes.current"] - pinned_before
    assert PIECE_BYTES <= pinned <= 6 * PIECE_BYTES

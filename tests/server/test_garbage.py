"""A round's models are freed when it ends, and do not wait for the garbage collector."""

import gc
import tracemalloc

import pytest
import torch
from kit import SMALL

from fedlab.server.loop import Loop


@pytest.mark.parametrize("trainer", ["auto", "plain"])
def test_a_round_leaves_no_model_behind(run, monkeypatch, trainer):
    play, held = Loop._round, []

    def measured(*arguments):
        play(*arguments)
        tensors = sum(
            type(one) is torch.Tensor and one.numel() >= 90_000 for one in gc.get_objects()
        )
        held.append((tensors, tracemalloc.get_traced_memory()[0]))

    monkeypatch.setattr(Loop, "_round", measured)
    wide = {"model": {"name": "mlp", "hidden": [300, 300]}, "train.trainer": trainer}
    gc.disable()
    tracemalloc.start()
    try:
        run(SMALL, wide, "rounds=9", "evaluate_every=100", "checkpoint_seconds=1000")
    finally:
        tracemalloc.stop()
        gc.enable()
    (tensors, messages), (tensors_later, messages_later) = held[3], held[7]
    assert tensors_later == tensors and messages_later - messages < 4 * 90_000

"""Looks inside run folders."""

from contextlib import closing

import torch

from fedlab.clients.store import DiskStore
from fedlab.core import Tree
from fedlab.protocol import checkpoint
from fedlab.results.loading import Results


def model_bytes(results: Results) -> bytes:
    return (results.folder / "model.safetensors").read_bytes()


def last_checkpoint(results: Results) -> checkpoint.Checkpoint:
    found = next(checkpoint.load_all(results.folder / "checkpoint"))[1]
    assert found is not None, "the last checkpoint is damaged"
    return found


def client_states(results: Results) -> dict[int, Tree]:
    with closing(DiskStore(results.folder / "checkpoint")) as store:
        return {c: store.get(c, v) for c, v in last_checkpoint(results).versions.items()}


def assert_same_models(first: Results, second: Results, tolerance: float = 1e-5) -> None:
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=tolerance)

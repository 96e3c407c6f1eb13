"""Seeded fuzzing of the codec, of checkpoints and of a node's replies."""

import math
import random
import shutil

import numpy as np
import pytest
import torch
from kit import SMALL, model_bytes

import fedlab
from fedlab.base.codec import pack, unpack
from fedlab.core import Tensors
from fedlab.protocol import checkpoint, wire
from fedlab.protocol.updates import StackedUpdates
from fedlab.server.engines.local import LocalGrid

ODD = [None, True, -1, 0, 1.0, 7, 10**400, math.nan, math.inf, "", "x", b"x", [], [[]], {}, {1: 2}]
ODD += [torch.ones(2), torch.tensor(1.0), np.ones(1), Tensors(w=torch.ones(1)), {"x": "y"}]
TOKENS = [b"-", b"9" * 30, b"[", b"]", b"{}", b'"O"', b"null", b"1e999", b",", b"[" * 5000, b"\xff"]


def tries(quick, long):
    return pytest.mark.parametrize("count", [quick, pytest.param(long, marks=pytest.mark.long)])


def mutated(content, rng):
    place = rng.randrange(len(content))
    new = rng.choice([rng.randbytes(1), rng.choice(TOKENS), b"", str(rng.randrange(10)).encode()])
    return content[:place] + new + content[place + rng.choice([0, 1, 1, 4, len(content)]) :]


def spoil(tree, rng):
    """Replace or remove one part of a tree, in place."""
    key = rng.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    if isinstance(tree[key], dict | list) and tree[key] and rng.random() < 0.7:
        spoil(tree[key], rng)
    elif isinstance(tree[key], torch.Tensor) and rng.random() < 0.5:
        tree[key] = tree[key].to(rng.choice([torch.bool, torch.int64, torch.cfloat, torch.float64]))
    elif rng.random() < 0.2:
        del tree[key]
    else:
        tree[key] = rng.choice(ODD)


@tries(3000, 300_000)
def test_the_codec_gives_a_tree_or_a_value_error(count):
    rng, refused = random.Random(0), 0
    content = pack({"a": Tensors(w=torch.ones(2, 3).bfloat16()), 1: [np.arange(3), b"xy", 0.5]})
    end = 8 + int.from_bytes(content[:8], "little")
    for attempt in range(count):
        head = mutated(content[8:end], rng)
        framed = len(head).to_bytes(8, "little") + head + content[end:]
        given = framed if attempt % 4 else mutated(content, rng)
        try:
            tree = unpack(given)
        except ValueError:
            refused += 1
        else:
            assert len(pack(tree)) < 2 * max(len(content), len(given))
    assert count / 2 < refused < count


@tries(12, 600)
def test_a_damaged_checkpoint_falls_back_to_the_same_bits(run, tmp_path, count):
    settings = SMALL | {"strategy": {"name": "scaffold"}, "checkpoint_seconds": 0}
    half, whole, rng = run(settings), model_bytes(run(settings, "rounds=4")), random.Random(0)
    for attempt in range(count):
        folder = shutil.copytree(half.folder, tmp_path / "copy")
        path = rng.choice(sorted((folder / "checkpoint").iterdir()))
        if attempt % 3 == 0 and path.suffix == ".ckpt":  # a right checksum around something else
            path.write_bytes(checkpoint.seal(pack(rng.choice(ODD))))
        else:
            path.write_bytes(mutated(path.read_bytes(), rng))
        assert model_bytes(fedlab.resume(folder, "rounds=4", quiet=True)) == whole, attempt
        shutil.rmtree(folder)


@tries(2, 100)
def test_a_spoilt_reply_costs_at_most_the_clients_of_its_node(run, monkeypatch, count):
    rng, deliver = random.Random(0), LocalGrid.send_and_receive

    def spoiling(grid, messages):
        replies = deliver(grid, messages)
        if messages[0].metadata.message_type == wire.EXCHANGE and len(replies) > 1:
            place = rng.randrange(2)
            spoil(answer := wire.read(replies[place]), rng)
            replies[place] = wire.reply(answer, messages[place])
        return replies

    monkeypatch.setattr(LocalGrid, "send_and_receive", spoiling)
    notes = []
    for attempt in range(count):
        gathering = ["aggregator.name=median"] if attempt % 2 else []
        results = run(SMALL, "rounds=60", "checkpoint_seconds=100", *gathering, workers=2)
        assert all(
            t.dtype == torch.float32 and t.isfinite().all() for t in results.state_dict().values()
        )
        notes += results.summary["notes"]
    assert any("dropped" in note for note in notes)


def test_a_reply_in_float64_leaves_the_model_in_float32(run, monkeypatch):
    expected, exact = run(SMALL).state_dict(), StackedUpdates.total

    def widened(stack):
        update = exact(stack)
        update.values = update.values.map(torch.Tensor.double)
        return update

    monkeypatch.setattr(StackedUpdates, "total", widened)
    torch.testing.assert_close(run(SMALL).state_dict(), expected)

"""Secure aggregation in simulation: the sum, dropouts, overflow and what the server sees."""

import numpy as np
import pytest
import torch
from kit import SMALL, assert_same_models, federation, quadratic, weight
from torch import nn

from fedlab.clients.training.masking import Masker
from fedlab.core import InputError, RunError
from fedlab.server.training.masking import neighbourhoods

MASKED = {"secure_aggregation.name": "bonawitz"}


def centres(values, curvature=1):
    """One step takes each client to its centre. Client k has 1 + k % 3 rows."""
    clients = ([quadratic(curvature, value)] * (1 + k % 3) for k, value in enumerate(values))
    return federation(*clients) | {"rounds": 1, "train": {"lr": 1 / curvature, "batch_size": 0}}


def mean_without(values, gone):
    kept = [k for k in range(len(values)) if k not in gone]
    return np.average([values[k] for k in kept], weights=[1 + k % 3 for k in kept])


@pytest.fixture
def leaving(monkeypatch):
    """`leaving[client] = stage` makes a client fail there."""
    plan, party = {}, Masker._party

    def failing(self, client, round, stage):
        if plan.get(client) == stage:
            raise ConnectionError("gone")
        return party(self, client, round, stage)

    monkeypatch.setattr(Masker, "_party", failing)
    return plan


def answers(messages, step, payload=None):
    for request, reply in messages:
        for place, call in enumerate((request["body"] or {}).get("calls", [])):
            if call["step"] == step and (payload is None or call["payload"] == payload):
                yield from reply["body"][place]["each"].items()


@pytest.mark.parametrize(("bits", "tolerance"), [(64, 1e-6), (32, 1e-4)])
def test_the_run_equals_the_plain_one_up_to_quantization(run, bits, tolerance):
    plain = run(SMALL, "strategy.name=scaffold")
    masked = run(SMALL, "strategy.name=scaffold", f"secure_aggregation.bits={bits}")
    assert_same_models(plain, masked, tolerance)
    assert masked.metrics["train_loss"] == pytest.approx(plain.metrics["train_loss"], abs=1e-4)
    assert masked.summary["client_updates"] == plain.summary["client_updates"]


def test_the_server_sees_uniform_words_and_no_weight_or_loss(run, messages):
    run(SMALL, MASKED, "model.hidden=[200]", "rounds=1")
    updates = [update for _, update in answers(messages, "train")]
    assert len(updates) == 4
    for update in updates:
        assert (update["weight"], update["metrics"]) == (1, {"train_loss": 0})
        bits = np.unpackbits(update["values"]["masked"].numpy().view(np.uint8)).reshape(-1, 64)
        assert np.abs(bits.mean(0) - 0.5).max() < 0.06
        assert abs(np.corrcoef(bits[:, -1], bits[:, -9])[0, 1]) < 0.15  # no run of sign bits


@pytest.mark.parametrize("neighbours", [None, 8])
def test_dropouts_at_every_stage_leave_the_sum_of_the_rest(run, leaving, messages, neighbours):
    values = np.arange(14.0) ** 2
    leaving |= {1: "keys", 4: "shares", 7: "mask", 9: "unmask"}
    table = {"secure_aggregation": {"neighbours": neighbours}}
    assert weight(run(centres(values), table)) == pytest.approx(mean_without(values, {1, 4, 7}))
    for _, update in answers(messages, "protocol", "unmask"):
        assert all(len(share) == 16 for share in update["values"].values())  # one share a peer
        assert len(update["values"]) <= (neighbours or 12) + 1


@pytest.mark.parametrize("stage", ["shares", "mask", "unmask"])
def test_the_threshold_is_where_it_stops(run, leaving, stage):
    values = [1.0, 2, 4, 8, 16]
    leaving |= dict.fromkeys([0, 1], stage)
    expected = mean_without(values, set() if stage == "unmask" else {0, 1})
    assert weight(run(centres(values), MASKED)) == pytest.approx(expected)
    leaving[2] = stage
    with pytest.raises(RunError, match="too few"):
        run(centres(values), MASKED)


def test_an_update_that_could_overflow_is_dropped_and_named(run):
    values = [1.0, 2, 3, 1e4]  # 32 bits leave each of four clients ±8192
    result = run(centres(values), "secure_aggregation.bits=32")
    assert weight(result) == pytest.approx(mean_without(values, {3}), abs=1e-3)
    assert any("client 3: OverflowError" in note for note in result.summary["notes"])
    edge = run(centres([8191.0, 4095, 2730, 8191], 1e-4), "secure_aggregation.bits=32")
    assert weight(edge) == pytest.approx(mean_without([8191, 4095, 2730, 8191], ()))


def test_masks_that_do_not_cancel_are_caught(run, monkeypatch):
    unmask = Masker._unmask
    wrong = lambda *given: dict.fromkeys(unmask(*given), bytes(16))  # noqa: E731
    monkeypatch.setattr(Masker, "_unmask", wrong)
    with pytest.raises(RunError, match="do not cancel"):
        run(SMALL, MASKED)


@pytest.mark.parametrize(("count", "degree"), [(2, 1), (4, 3), (5, 4), (50, 6)])
def test_neighbourhoods_are_mutual_and_of_one_size(count, degree):
    graph = neighbourhoods(range(count), degree, np.random.default_rng(0))
    assert {len(own) for own in graph.values()} == {degree + 1}
    assert all(client in graph[peer] for client, own in graph.items() for peer in own)


def test_the_bandit_is_masked_too(run):
    small = "bandit", "bandit.horizon=20", "clients.count=3"
    plain, masked = run(*small), run(*small, MASKED)
    assert masked.metrics["mean_reward"] == pytest.approx(plain.metrics["mean_reward"])
    torch.testing.assert_close(masked.state_dict(), plain.state_dict(), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("clients.per_round=1", "at least 2"),
        ("strategy.name=flwr.serverapp.strategy:FedMedian", "only the sum"),
    ],
)
def test_what_cannot_be_masked_is_refused(run, override, message):
    with pytest.raises(InputError, match=message):
        run(SMALL, MASKED, override)


def uneven_sites(folder, *sizes):
    rng = np.random.default_rng(0)
    folder.mkdir()
    for number, rows in enumerate(sizes):
        x = rng.normal(size=(rows, 2)).astype("f4")
        np.savez(folder / f"{number}.npz", x=x, y=(x[:, 0] > 0).astype(int))
    return {"rounds": 1, "data": {"path": str(folder), "test_fraction": 0.0}, "train.steps": 1}


def test_a_client_too_heavy_for_32_bits_counts_in_full(run, tmp_path):
    settings = uneven_sites(tmp_path / "sites", 20_000, 300, 7)
    plain, masked = run(settings), run(settings, "secure_aggregation.bits=32")
    assert masked.summary["client_updates"] == 3
    assert_same_models(plain, masked, 1e-4)


class Counting(nn.Linear):
    """One step stands for 50,000 batches of a BatchNorm layer."""

    def __init__(self, in_features, out_features):
        super().__init__(in_features, out_features)
        self.register_buffer("batches", torch.tensor(0))

    def forward(self, x):
        self.batches += 50_000 * self.training
        return super().forward(x)


def test_a_counter_times_a_large_weight_fits(run, tmp_path):
    settings = uneven_sites(tmp_path / "sites", 100_000, 100_000)
    assert run(settings, MASKED, {"model": Counting}).state_dict()["batches"] == 50_000
    with pytest.raises(InputError, match="32 bits cannot hold"):
        run(settings, "secure_aggregation.bits=32", {"model": Counting}, "train.steps=500000")


@pytest.mark.parametrize("workload", ["supervised", "bandit", "logs"])
def test_empty_clients_are_no_dropouts(run, workload):
    clients = {"count": 4000, "per_round": 12, "partition": "dirichlet", "min_rows": 0}
    settings = workload, {"clients": clients, "rounds": 1}
    plain, masked = run(*settings), run(*settings, MASKED)
    assert 2 <= masked.summary["client_updates"] < 6
    assert "dropped_clients" not in masked.history[0]
    torch.testing.assert_close(masked.state_dict(), plain.state_dict(), rtol=0, atol=1e-3)


def test_a_lone_client_with_rows_is_not_unmasked(run, messages):
    results = run(federation([quadratic(1, 3.0)], [], []), MASKED, "rounds=1")
    assert weight(results) == 0 and not [*answers(messages, "train")]
    assert any("is skipped" in note for note in results.summary["notes"])

"""The transform interfaces, through small transforms whose effect is known."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from kit import SMALL, assert_same_models, client_states, federation, quadratic, weight

from fedlab.base.codec import size_in_bytes
from fedlab.core import InputError, Tensors
from fedlab.core.transform import Aggregator, Attack, Compression, Sampler

# One step of rate 1 takes each client from 0 to its centre.
CENTRES = federation(*([quadratic(1, c)] * n for c, n in [(1, 1), (2, 2), (4, 3), (9, 4)])) | {
    "rounds": 1,
    "train": {"lr": 1.0, "batch_size": 0},
}
MEAN = (1 + 4 + 12 + 36) / 10


class Half(Compression):
    def client_variables(self, scene):
        return Tensors(sent=torch.zeros(()))

    def send(self, uploads):
        uploads.values = uploads.values.map(torch.Tensor.half)
        uploads.state = uploads.state + 1

    def decode(self, uploads):
        uploads.values = uploads.values.map(torch.Tensor.float)


class Largest(Aggregator):
    def server_variables(self, scene):
        return 0

    def aggregate(self, uploads, turn):
        turn.state += len(uploads.clients)
        turn.metrics["seen"] = turn.state
        return uploads.values.map(lambda tensor: tensor.amax(0))


class Opposite(Attack):
    """Everybody sends minus the mean of clients 0 and 1."""

    def announce(self, turn):
        return turn.rehearse([0, 1]).mean

    def send(self, uploads):
        uploads.values = -uploads.announced.stacked(len(uploads.clients))


class Doubled(Attack):
    def rows(self, pool, uploads):
        return replace(pool, rows=replace(pool.rows, targets=2 * pool.rows.targets))


class Watching(Attack):
    def score(self, scene, rows):
        hits = (scene.network(rows.inputs).argmax(1) == rows.targets).float()
        return {"hits": hits, "ones": rows.targets.float().where(rows.targets == 1, torch.nan)}


class Listed(Sampler):
    cohort: list[int]

    def draw(self, rng, scene):
        return self.cohort

    def inclusion(self, clients, scene):
        return np.array([0.2, 0.5, 0.7, 0.9])[clients]


def test_a_wire_form_is_counted_and_decoded(run):
    plain = run(SMALL)
    half = run(SMALL, {"compression.name": Half})
    assert half.summary["bytes_up"] * 2 == plain.summary["bytes_up"]
    assert_same_models(plain, half, tolerance=1e-3)
    assert sum(own["compression"]["sent"] for own in client_states(half).values()) == 12


def test_a_node_with_one_client_sends_the_wire_form(run, messages):
    result = run(SMALL, {"compression.name": Half, "clients.per_round": 1, "rounds": 1})
    answer = [r["body"][0] for _, r in messages if isinstance(r["body"], list)][2]  # after round 0
    (update,) = answer["each"].values()
    assert not answer["total"]
    assert size_in_bytes(update["values"]) == result.summary["bytes_up"] == 2 * 53


def test_an_aggregator_gets_decoded_updates_and_keeps_state(run):
    result = run(CENTRES, {"aggregator.name": Largest, "compression.name": Half})
    assert weight(result) == pytest.approx(9)
    assert run(CENTRES, {"aggregator.name": Largest, "rounds": 3}).metrics["seen"] == 12


def test_an_attack_may_read_honest_updates_or_alter_rows(run):
    assert weight(run(CENTRES, {"attack.name": Opposite})) == pytest.approx(-5 / 3)
    assert weight(run(CENTRES, {"attack.name": Doubled})) == pytest.approx(2 * MEAN)


def test_a_transforms_metric_skips_the_rows_that_it_marks(run):
    metrics = run(SMALL, {"attack.name": Watching}).metrics
    assert metrics["hits"] == pytest.approx(metrics["test_accuracy"])
    assert metrics["ones"] == 1


def test_inclusion_probabilities_give_the_full_mean_in_expectation(run):
    p, expected = np.array([0.2, 0.5, 0.7, 0.9]), 0.0
    for drawn in itertools.product([False, True], repeat=4):
        sampler = {"name": Listed, "cohort": np.flatnonzero(drawn).tolist()}
        expected += np.where(drawn, p, 1 - p).prod() * weight(run(CENTRES, {"sampler": sampler}))
    assert expected == pytest.approx(MEAN)


def test_a_strategy_that_shares_nothing_is_refused(run):
    with pytest.raises(InputError, match="local shares nothing"):
        run(SMALL, {"compression.name": Half, "strategy.name": "local"})


def test_transforms_serve_the_bandit(run):
    small = "bandit", "bandit.horizon=40", "clients.count=3"
    plain, half = run(*small), run(*small, {"compression.name": Half})
    assert half.summary["bytes_up"] * 2 == plain.summary["bytes_up"]

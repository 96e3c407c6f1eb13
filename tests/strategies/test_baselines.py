"""FedDyn, Ditto, FedRep, fine-tuning and MOON, against closed forms and plain loops."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from kit import SMALL, client_states, federation, quadratic, weight
from torch import nn

from fedlab.base.randomness import seeded_torch
from fedlab.core import Column, InputError, Model, Table, TableSource
from fedlab.protocol.config import load_experiment

TWO_BOWLS = federation([quadratic(1, 0)], [quadratic(4, 1)])
OPTIMUM = 4 / 5


def personal(results, name="weight"):
    return [state["model"][name].item() for state in client_states(results).values()]


@pytest.mark.parametrize("per_round", [2, 1])
def test_feddyn_finds_the_optimum_where_fedavg_drifts(run, per_round):
    settings = {"rounds": 90, "train": {"lr": 0.1, "steps": 30}, "clients.per_round": per_round}
    results = run(TWO_BOWLS, settings, "strategy.name=feddyn", "strategy.alpha=2")
    assert weight(results) == pytest.approx(OPTIMUM, abs=1e-3)
    assert abs(weight(run(TWO_BOWLS, settings)) - OPTIMUM) > 0.1


def test_feddyn_follows_the_papers_recursion_and_sends_what_fedavg_sends(run):
    curvature, centre, alpha = np.array([1, 4]), np.array([0, 1]), 0.5
    theta, h, slopes = 0.0, 0.0, np.zeros(2)
    for _ in range(3):
        own = (curvature * centre + slopes + alpha * theta) / (curvature + alpha)
        slopes -= alpha * (own - theta)
        h -= alpha * (own - theta).mean()
        theta = own.mean() - h / alpha
    settings = {"rounds": 3, "train": {"lr": 0.2, "steps": 60}}
    results = run(TWO_BOWLS, settings, "strategy.name=feddyn", f"strategy.alpha={alpha}")
    assert weight(results) == pytest.approx(theta, abs=1e-5)
    assert results.summary["bytes_down"] == run(TWO_BOWLS, settings).summary["bytes_down"]


def test_ditto_is_fedavg_with_personal_models_at_their_regularized_minimum(run):
    settings = {"rounds": 40, "train": {"lr": 0.1, "steps": 5}}
    results = run(TWO_BOWLS, settings, "strategy.name=ditto", "strategy.pull=2")
    x = weight(run(TWO_BOWLS, settings))
    assert weight(results) == pytest.approx(x, abs=1e-6)
    assert personal(results) == pytest.approx([2 * x / (1 + 2), (4 + 2 * x) / (4 + 2)], abs=1e-4)


class Product(Model):
    """head · body · x, from 1 and 1."""

    def build(self, shape, outputs):
        layers = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
        for layer in layers:
            nn.init.ones_(layer.weight)
        return layers


@pytest.mark.parametrize("trainer", ["auto", "plain"])
def test_fedrep_fits_the_head_and_then_steps_the_body(run, trainer):
    experiment = federation([quadratic(1, 2)], [quadratic(4, 3)], model=Product)
    train = {"lr": 0.01, "steps": 1, "trainer": trainer}
    results = run(
        experiment, {"rounds": 1, "train": train}, "strategy.name=fedrep", "strategy.head_work=7"
    )
    curvature, centre = np.array([1, 4]), np.array([2, 3])
    heads = centre + (1 - centre) * (1 - 0.01 * curvature) ** 7
    bodies = 1 - 0.01 * curvature * (heads - centre) * heads
    assert personal(results, "1.weight") == pytest.approx(heads, abs=1e-6)
    assert results.state_dict()["0.weight"].item() == pytest.approx(bodies.mean(), abs=1e-6)


class ScoredOnItsRows(TableSource):
    rows: list[list[float]]
    standardize: bool = False

    def tables(self, node):
        columns = [Column("x"), Column("y"), Column("owner")]
        rows = np.column_stack([self.rows, range(len(self.rows))])
        return Table(rows, columns, ["y"]), Table(rows, columns, ["y"])


def test_fine_tuning_scores_each_client_after_its_own_steps_from_the_final_model(run):
    experiment = federation([quadratic(1, 0)], [quadratic(4, 1)])
    experiment["data"]["name"] = ScoredOnItsRows
    experiment["clients"] = {"column": "owner"}
    settings = {"rounds": 3, "train": {"lr": 0.1, "steps": 2}}
    settings["clients.per_round"] = 1
    results = run(experiment, settings, "strategy.name=fedavg-ft", "strategy.tuning_work=3")
    plain = run(experiment, settings)
    curvature, x = np.array([1, 4]), weight(plain)
    losses = curvature / 2 * ((x - np.array([0, 1])) * (1 - 0.1 * curvature) ** 6) ** 2
    assert weight(results) == x
    assert results.metrics["client_mean_test_loss"] == pytest.approx(losses.mean(), rel=1e-3)
    assert results.metrics["global_test_loss"] == pytest.approx(plain.metrics["test_loss"])


def test_moon_equals_a_plain_loop(run):
    settings = SMALL | {"clients": {"count": 2}, "train": {"batch_size": 0, "steps": 4, "lr": 0.3}}
    experiment = load_experiment(settings)
    pools = [experiment.data.open(experiment.clients, 0, None).train([c]) for c in (0, 1)]
    with seeded_torch(0, "model"):
        shared = nn.Sequential(nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 3))
    previous = [copy.deepcopy(shared) for _ in pools]
    for _ in range(3):
        for client, pool in enumerate(pools):
            x, y, net = pool.rows.inputs, pool.rows.targets, copy.deepcopy(shared)
            others = [other[:2](x).detach() for other in (shared, previous[client])]
            optimizer = torch.optim.SGD(net.parameters(), lr=0.3)
            for _ in range(4):
                optimizer.zero_grad()
                logits = torch.stack([F.cosine_similarity(net[:2](x), z) for z in others], 1) / 0.5
                contrast = F.cross_entropy(logits, torch.zeros_like(y))
                (F.cross_entropy(net(x), y) + 2 * contrast).backward()
                optimizer.step()
            previous[client] = net
        a, b = (len(pool.rows) for pool in pools)
        first, second = (net.state_dict() for net in previous)
        shared.load_state_dict({k: (a * first[k] + b * second[k]) / (a + b) for k in first})
    found = run(settings, "strategy.name=moon", "strategy.mu=2").state_dict()
    torch.testing.assert_close(found, dict(shared.state_dict()), rtol=0, atol=1e-4)
    assert not torch.allclose(found["0.weight"], run(settings).state_dict()["0.weight"], atol=1e-3)


@pytest.mark.parametrize("name", ["ditto", "fedrep", "fedavg-ft", "moon"])
def test_work_that_example_level_privacy_does_not_count_is_refused(run, name):
    privacy = {"privacy": {"name": "dp-sgd", "noise_multiplier": 1.0}}
    with pytest.raises(InputError, match="cannot work together"):
        run(SMALL, privacy, {"strategy.name": name})

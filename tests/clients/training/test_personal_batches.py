"""Personal adapters score in shared batches what they score one client at a time."""

import json

import pytest
import torch
from tiny_models import text_experiment
from torch import nn

from fedlab.clients.training import personal_batches
from fedlab.clients.training.learner import Learner

DIGITS = {"rounds": 1, "data.limit": 200, "clients.count": 10, "clients.per_round": 7}
DIGITS |= {"adapter.name": "flora", "train.trainer": "plain", "data.test_fraction": 0.1}
DIGITS |= {"strategy.name": "local", "train.lr": 0.3, "model.name": "mlp", "model.hidden": [16]}
long = pytest.mark.long


class TimeFirst(nn.Module):
    """Two steps, as many as the rows on which the rule tries a model."""

    def __init__(self):
        super().__init__()
        self.step, self.head = nn.Linear(32, 8), nn.Linear(8, 10)

    def forward(self, inputs):
        return self.head(self.step(inputs.view(-1, 2, 32).transpose(0, 1)).relu().mean(0))


class ReadsWeight(TimeFirst):
    def forward(self, inputs):
        return self.head(inputs.flatten(1)[:, :32] @ self.step.weight.T)


@pytest.fixture
def mixed(monkeypatch):
    """The number of clients in each batch that went through personal models, less the trials."""
    counts, call = [], personal_batches.PersonalModels.__call__

    def counting(self, inputs, places):
        if len(places) > 2:
            counts.append(len({*places}))
        return call(self, inputs, places)

    monkeypatch.setattr(personal_batches.PersonalModels, "__call__", counting)
    return counts


def scores_of(run, folder, settings):
    results = run("supervised", settings, out=folder)
    lines = [*results.history, results.metrics]
    kept = [{k: v for k, v in line.items() if "test_" in k or "valid" in k} for line in lines]
    return kept, json.loads((folder / "clients.json").read_text())


def assert_alike(ours, theirs):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        ours, theirs = [ours[key] for key in theirs], [*theirs.values()]
    if isinstance(theirs, list):
        for one, other in zip(ours, theirs, strict=True):
            assert_alike(one, other)
    elif isinstance(theirs, float):
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-5)
    else:
        assert ours == theirs


def both_ways(run, tmp_path, mixed, settings):
    alone = scores_of(run, tmp_path / "alone", settings | {"adapter.score_together": False})
    assert not mixed
    together = scores_of(run, tmp_path / "together", settings)
    assert_alike([*together], [*alone])
    return together[0][-1]


@pytest.mark.parametrize(
    "changes",
    [
        {"adapter.rank": 3, "data.validation_fraction": 0.1},
        {"strategy.name": "lsgd-pfl", "strategy.private": ["*flora*"]},
        pytest.param({"strategy.name": "lsgd-pfl", "clients.partition": "dirichlet"}, marks=long),
        {"strategy.name": "ditto"},
        pytest.param({"evaluation.by_client": "all"}, marks=long),
    ],
    ids=["local", "shared head", "personal head", "with a global model", "own AUROC"],
)
def test_the_scores_are_those_of_one_client_at_a_time(run, tmp_path, mixed, changes):
    last = both_ways(run, tmp_path, mixed, DIGITS | changes)
    assert max(mixed) >= 8 and "test_auroc" in last
    assert ("global_test_loss" in last) == ("ditto" in changes.values())


@pytest.mark.parametrize("task", [pytest.param("classification", marks=long), "causal-lm"])
def test_so_are_those_of_padded_texts(run, tmp_path, mixed, task):
    settings = text_experiment(tmp_path, "bert" if task == "classification" else "gpt2")
    settings |= {"adapter.name": "flora", "strategy.name": "local", "rounds": 1, "data.task": task}
    if task == "causal-lm":
        del settings["data.label"]
    both_ways(run, tmp_path, mixed, settings)
    assert max(mixed) == 3


@long
def test_memory_bounds_the_clients_and_the_rows_of_a_batch(run, tmp_path, mixed, monkeypatch):
    monkeypatch.setattr(personal_batches, "_MOST_VALUES", 5 * (64 + 16 + 170))
    both_ways(run, tmp_path, mixed, DIGITS)
    assert 2 <= max(mixed) <= 5


@pytest.mark.parametrize(
    "changes",
    [
        {"model.name": TimeFirst},
        pytest.param({"model.name": ReadsWeight}, marks=long),
        pytest.param({"adapter.rank": 5}, marks=long),
        pytest.param({"strategy.name": "fedavg-ft", "clients.count": 7}, marks=long),
        pytest.param({"clients.count": 2, "clients.per_round": 2, "data.limit": 400}, marks=long),
    ],
    ids=["rows come second", "reads a weight", "high rank", "adapts first", "many rows"],
)
def test_others_are_scored_one_at_a_time(run, tmp_path, mixed, changes):
    settings = {key: value for key, value in DIGITS.items() if key != "model.hidden"}
    both_ways(run, tmp_path, mixed, settings | changes)
    assert not mixed


@pytest.mark.parametrize(
    ("fault", "pooled"),
    [("nan", "never"), ("nan", "always"), pytest.param("raises", "always", marks=long)],
)
def test_one_bad_client_is_dropped_alone(run, tmp_path, mixed, monkeypatch, fault, pooled):
    settings, own_weights = DIGITS | {"evaluation.pooled": pooled}, Learner.own_weights

    def spoilt(self, request, client):
        weights = own_weights(self, request, client)
        if client == 0 and fault == "raises":
            raise ValueError("broken")
        return weights | {"0.flora_A": torch.full((1, 64), torch.nan)} if client == 0 else weights

    monkeypatch.setattr(Learner, "own_weights", spoilt)
    both_ways(run, tmp_path, mixed, settings)
    scored = json.loads((tmp_path / "together" / "clients.json").read_text())
    assert [one["client"] for one in scored] == [*range(1, 10)]

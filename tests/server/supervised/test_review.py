"""A run that looks wrong says so, and a sound one stays quiet."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from kit import SMALL
from scipy.optimize import minimize
from torch import nn

from fedlab.core import Classification, Multilabel, Schema, review_learning

CONSTANT = "no better than a constant"


def warnings(results):
    return " ".join(note for note in results.summary["notes"] if note.startswith("Warning"))


def table(folder, task, signal, rows=1500):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 3))
    y = signal * x[:, 0] + rng.normal(size=rows)
    labels = {
        "regression": {"y": 40 * y + 7},
        "classification": {"y": np.where(y > 0, "b", "a")},
        "rare": {"y": np.where(y > np.quantile(y, 0.95), "yes", "no")},
        "multilabel": {"y": (y > 0) * 1, "z": (y > 1) * 1},
    }[task]
    pd.DataFrame(dict(zip("uvw", x.T, strict=True)) | labels).to_csv(folder / "t.csv", index=False)
    data = {"path": str(folder / "t.csv"), "label": [*labels] if len(labels) > 1 else "y"}
    return {"rounds": 6, "data": data, "clients": {"count": 3}, "model": {"name": "linear"}}


@pytest.mark.parametrize("task", ["classification", "rare", "multilabel", "regression"])
def test_labels_of_pure_noise_draw_a_warning_and_a_weak_signal_none(run, tmp_path, task):
    assert CONSTANT in warnings(run(table(tmp_path, task, 0.0)))
    assert not warnings(run(table(tmp_path, task, 0.7)))


def test_a_regression_that_runs_away_says_to_lower_the_rate(run, tmp_path):
    said = warnings(run(table(tmp_path, "regression", 2.0), "train.lr=1.0", "train.steps=5"))
    assert "train_loss grew from" in said and CONSTANT in said and "a lower train.lr" in said


@pytest.mark.parametrize("name", ["supervised", "fedpop", "vertical"])
def test_other_workloads_are_reviewed_too(run, name):
    small = {"fedpop": ["tune.members=2"], "vertical": ["split.generations=1"]}.get(name, [])
    still = ["space.lr=[1e-9,2e-9]"] if name == "fedpop" else ["train.lr=1e-9"]
    assert CONSTANT in warnings(run(name, "rounds=1", *small, *still))


def lines(**series):
    return [dict(zip(series, row, strict=True)) for row in zip(*series.values(), strict=True)]


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        (lines(train_loss=[2, 1, 0.5], test_loss=[2, 1, 1.2]), None),
        (lines(train_loss=[1, 0.9, 0.4, 1.4] * 4), None),  # cohorts differ
        (lines(train_loss=[-1, -2, -3]), None),
        (lines(train_loss=[2, 1, 0.1], test_loss=[1, 1.1, 2]), "early_stopping"),
        (lines(train_loss=[2, 0.2, 1.5]), "fell to 0.2, and then grew to 1.5. Try a lower"),
        (lines(test_loss=[1, 9]), "test_loss grew from 1 to 9. Try a lower"),
    ],
)
def test_which_losses_count_as_grown(history, expected):
    found = review_learning(history, {}, 100)
    assert expected in found[0] if expected else not found


@pytest.mark.parametrize("kind", [Classification, Multilabel])
@pytest.mark.parametrize("weights", [None, [3.0, 0.5, 1.0]])
def test_the_constants_loss_is_the_least_that_a_search_finds(kind, weights):
    classes = torch.tensor([0] * 6 + [1] * 3 + [2])
    targets = classes if kind is Classification else nn.functional.one_hot(classes).double()
    schema = Schema(kind.__name__.lower(), [*"abc"], (1,), rows=10, class_counts=[6, 3, 1])
    task = kind(class_weights=weights).fitted(schema)
    least = minimize(lambda z: task.loss(torch.tensor(z).expand(10, 3), targets).mean(), [0, 0, 0])
    assert math.isclose(task.constant_scores(schema)["loss"], least.fun, rel_tol=1e-5)


class Collapsing(nn.Linear):
    def __init__(self, in_features, out_features):
        super().__init__(in_features, out_features)
        self.norm = nn.BatchNorm1d(64, momentum=1.0, affine=False)
        self.norm.running_var.copy_(torch.linspace(1e5, 1e6, 64))

    def forward(self, x):
        return super().forward(x) + self.norm(x.new_ones(len(x), 64)).mean()


def test_buffers_cost_the_same_up_and_down_and_a_variance_stays_positive(run):
    results = run(SMALL, "rounds=1", {"model": Collapsing})
    assert results.summary["bytes_up"] == results.summary["bytes_down"]
    assert results.state_dict()["norm.running_var"].min() == 0

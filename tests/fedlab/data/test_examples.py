import numpy as np
import pytest
import torch
from kit import model_bytes
from papers import SIMULATED, rows_of
from torch import nn

from fedlab.core import InputError, Model, Partitioner
from fedlab.data.examples import Examples, ExampleSource


class Bags(ExampleSource):
    """Lists of tokens of any length. The class says whether token 0 is among them."""

    def examples(self, node, seed):
        bags = [[(n + k * k) % 7 for k in range(1 + n % 4)] for n in range(200)]
        targets = torch.tensor([int(0 in bag) for bag in bags])
        return Examples(bags, targets, ["without", "with"], (7,), collate=list)


class Summing(nn.Embedding):
    def forward(self, bags):
        return torch.stack([self.weight[bag].sum(0) for bag in bags])


class BagModel(Model):
    batchable = False

    def build(self, shape, outputs):
        return Summing(shape[0], outputs)


def test_rows_of_any_type_are_split_dealt_and_learnt(run):
    settings = {"data": {"name": Bags}, "model": {"name": BagModel}, "train": {"lr": 1.0}}
    results = run(settings, "clients.count=4", "clients.partition=dirichlet")
    assert results.metrics["test_accuracy"] == 1
    assert model_bytes(
        run(settings, "clients.count=4", "clients.partition=dirichlet")
    ) == model_bytes(results)


def opened(**settings):
    return Bags(**settings).open(Partitioner.model_validate({"count": 1}), 0, SIMULATED)


def test_folds_test_each_example_once_and_balance_the_classes():
    targets = Bags().examples(SIMULATED, 0).targets
    folds = [opened(folds=7, fold=fold, validation_fraction=0.1) for fold in range(7)]
    tested = [rows_of(data, "test") for data in folds]
    assert sorted(row for rows in tested for row in rows) == list(range(200))
    positives = [int(targets[list(rows)].sum()) for rows in tested]
    assert max(positives) - min(positives) <= 1
    parts = [rows_of(folds[3], part) for part in ("train", "validation", "test")]
    assert sorted(row for rows in parts for row in rows) == list(range(200))
    assert len(parts[1]) == 20


@pytest.mark.parametrize("settings", [{"fold": 1}, {"folds": 3, "fold": 3}, {"folds": 201}])
def test_a_fold_that_cannot_exist_is_refused(settings):
    with pytest.raises(ValueError, match=r"data\.folds"):
        opened(**settings)


class Wards(ExampleSource):
    ids: str = "numbers"

    def examples(self, node, seed):
        x, numbers = torch.linspace(-1, 1, 300)[:, None], np.arange(300) // 10
        owners = {
            "numbers": numbers,
            "codes": 101 + 7 * numbers,
            "names": [f"ward {number}" for number in numbers],
            "negative": numbers - 1,
        }
        parts = ["test", "train", "train", "train", "spare"] * 60
        targets = (x[:, 0] > 0).long()
        return Examples(x, targets, ["a", "b"], (1,), parts=parts, owners=owners[self.ids])


@pytest.mark.parametrize("ids", ["numbers", "codes", "names"])
def test_each_owner_is_a_client(run, ids):
    results = run({"rounds": 1, "data": Wards(ids=ids)})
    assert [client["test_rows"] for client in results.clients] == [2] * 30
    assert "Left out 60 examples" in " ".join(results.summary["notes"])


def test_a_count_that_contradicts_the_owners_is_never_silent(run):
    with pytest.raises(InputError, match="is 10, but the examples have 30 owners"):
        run({"rounds": 1, "data": Wards}, "clients.count=10")
    notes = run({"rounds": 1, "data": Wards}, "clients.count=40").summary["notes"]
    assert "is 40, but the examples have 30 owners" in " ".join(notes)
    with pytest.raises(InputError, match="from 0 up"):
        run({"rounds": 1, "data": Wards(ids="negative")})

import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score, precision_score, recall_score

from fedlab.core import Classification, Rows, Schema
from fedlab.losses.glvq import GLVQ
from fedlab.metrics.reject import THRESHOLDS, RejectCurves, confusion, curves
from fedlab.models.lvq import GMLVQ, LGMLVQ, RSLVQ
from fedlab.results.predictor import Trained


def cases(rows=40):
    rng = np.random.default_rng(0)
    return map(torch.tensor, (rng.integers(1, 13, rows) / 13, *rng.integers(0, 3, (2, rows))))


def test_every_point_is_that_of_filtering_the_rows():
    certainty, chosen, actual = cases()
    found = curves(confusion(certainty, chosen, actual, 3), positive=2)
    assert len(found["accepted"]) == len(certainty.unique())  # a tie is one step
    for point, threshold in enumerate(certainty.unique().flip(0)):
        kept = certainty >= threshold
        pair = (actual[kept] == 2).numpy(), (chosen[kept] == 2).numpy()
        expected = {
            "accepted": kept.double().mean().item(),
            "accuracy": accuracy_score(actual[kept], chosen[kept]),
            "precision": precision_score(*pair, zero_division=np.nan),
            "recall": recall_score(*pair, zero_division=np.nan),
        }
        assert {n: found[n][point] for n in expected} == pytest.approx(expected, nan_ok=True)
        assert found["by_class"][1, point] == pytest.approx(kept[actual == 1].double().mean())


def test_nothing_to_divide_by_is_missing_and_not_zero():
    counts = confusion(torch.tensor([0.9, 0.6]).double(), *torch.tensor([[0, 1], [0, 1]]), 2)
    assert curves(counts, 1)["precision"].tolist() == pytest.approx([np.nan, 1], nan_ok=True)


def test_only_the_order_of_certainties_matters():
    certainty, *classes = cases()
    plain, bent = (curves(confusion(c, *classes, 3), 0) for c in (certainty, certainty**3))
    np.testing.assert_equal(plain, bent)
    assert THRESHOLDS.diff().min() > 0 and THRESHOLDS.diff().max() < 0.001


def test_rejecting_raises_accuracy_but_lowers_the_recall_of_a_rare_class():
    rng = np.random.default_rng(0)
    y = (rng.random(100_000) < 0.1).astype(int)
    log_odds = torch.tensor(rng.normal(y, 1) - 0.5 + np.log(1 / 9))
    schema = Schema("classification", ["common", "rare"], (1,))
    metric = RejectCurves(accepting=[95, 100]).fitted(schema, Classification())
    outputs = torch.stack([0 * log_odds, log_odds], 1)
    found = metric.pooled(metric.statistics(outputs, Rows(None, torch.tensor(y))))
    assert found["accuracy_accepting_95"] > found["accuracy_accepting_100"] + 0.01
    assert found["recall_accepting_95"] < found["recall_accepting_100"] - 0.03


@pytest.mark.parametrize("kind", [GMLVQ, LGMLVQ, RSLVQ])
def test_the_lvq_models_have_their_papers_losses(kind):
    torch.manual_seed(0)
    module, x, label = kind(prototypes=2).build((4,), 3), torch.randn(4), torch.tensor([1])
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter)
    d = torch.zeros(3, 2)
    for c, p in np.ndindex(3, 2):
        gap, relevance = x - module.prototypes[c, p], torch.eye(4)
        if kind is not RSLVQ:
            omega = module.omega[(c, p) if kind is LGMLVQ else (0, 0)]
            relevance = omega.T @ omega / (omega.T @ omega).trace()
        d[c, p] = gap @ relevance @ gap
    if kind is RSLVQ:
        task, expected = Classification(), -((-d[1] / 2).exp().sum() / (-d / 2).exp().sum()).log()
    else:
        right, wrong = d[1].min(), d[[0, 2]].min()
        task, expected = GLVQ(), ((right - wrong) / (right + wrong)).sigmoid()
        nearest, next_nearest = d.amin(1).sort().values[:2].double()
        counts = RejectCurves(certainty="relsim").statistics(module(x[None]), Rows(x, label))
        relsim = (next_nearest - nearest) / (next_nearest + nearest)
        assert counts["counts"].sum((0, 1)).argmax() == (relsim >= THRESHOLDS).sum()
    assert task.loss(module(x[None]), label).item() == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("clients", [1, 4])
def test_prototypes_start_at_the_class_means_of_all_clients(run, clients):
    dealt = {"clients": {"count": clients, "partition": "dirichlet"}, "data.standardize": False}
    results = run("reject-curves", dealt, "rounds=1", "train.lr=1e-9")
    assert Trained(results.folder).task.name == "glvq"
    means = torch.tensor([[4, 0.5], [-4, 4.5]])
    assert torch.allclose(results.state_dict()["prototypes"][:, 0], means, atol=0.8)


@pytest.mark.parametrize("model", ["gmlvq", "lgmlvq", "rslvq"])
def test_each_model_gains_by_rejecting(run, model):
    found = run("reject-curves", "rounds=3", "clients.count=4", f"model.name={model}").metrics
    assert found["test_accuracy_accepting_100"] == pytest.approx(found["test_accuracy"])
    assert found["test_accuracy_accepting_80"] > found["test_accuracy"] + 0.02 > 0.85

"""FedBN, FedPer, FedBABU, APFL, pFedMe, Per-FedAvg, FedALA, FedProto and IFCA, by plain loops."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from kit import (
    SMALL,
    assert_same_models,
    client_states,
    federation,
    last_checkpoint,
    quadratic,
)
from three_classes import CLASSES, CLIENTS, TRAIN, assert_weights, mean_of, new_model, sgd_step
from torch import nn

from fedlab.core import InputError, Model
from fedlab.testing import Quadratic, simulate

H, CENTRE, P = np.array([1.0, 3.0]), np.array([-1.0, 2.0]), np.array([0.25, 0.75])
BOWLS = [Quadratic(-1.0), Quadratic(2.0, curvature=3.0, rows=3)]


def slope(w):
    return H * (w - CENTRE)


def own_weights(trace):
    return [state["model"]["w"].item() for state in trace.client_states.values()]


def train(model, x, y, part=None):
    for _ in range(TRAIN["steps"]):
        sgd_step(part or model, F.cross_entropy(model(x), y))


def assert_personal(results, models):
    for client, model in enumerate(models):
        assert_weights(client_states(results)[client]["model"], model)


@pytest.mark.parametrize(("name", "layer", "tensors"), [("fedbn", "1.", 5), ("fedper", "3.", 2)])
def test_one_layer_stays_with_each_client_and_the_rest_is_averaged(run, name, layer, tensors):
    models = [new_model(norm=name == "fedbn") for _ in CLIENTS]
    for _ in range(2):
        for model, rows in zip(models, CLIENTS, strict=True):
            train(model, *rows)
        shared = {key: t for key, t in mean_of(models).items() if not key.startswith(layer)}
        for model in models:
            model.load_state_dict(shared, strict=False)
    results = run(CLASSES, {"strategy.name": name, "model.norm": name == "fedbn"})
    assert_weights({key: results.state_dict()[key] for key in shared}, models[0])
    assert_personal(results, models)
    assert len(client_states(results)[0]["model"]) == tensors
    assert not any("no BatchNorm" in note for note in results.summary["notes"])


def test_fedbn_says_when_there_is_nothing_to_keep():
    assert "no BatchNorm" in simulate("fedbn", BOWLS).notes[0]


def test_fedbabu_trains_the_body_under_the_first_head(run):
    model = new_model()
    for _ in range(2):
        trained = [copy.deepcopy(model) for _ in CLIENTS]
        for own, rows in zip(trained, CLIENTS, strict=True):
            train(own, *rows, part=own[0])
        model.load_state_dict(mean_of(trained))
    assert_weights(run(CLASSES, "strategy.name=fedbabu").state_dict(), model)
    tuned = run(SMALL, "strategy.name=fedbabu").metrics
    assert tuned["test_loss"] < tuned["global_test_loss"]


@pytest.mark.parametrize("trainer", ["auto", "plain"])
def test_apfl_follows_its_recursion(trainer):
    x, v, alpha = 0.0, np.zeros(2), np.full(2, 0.3)
    for _ in range(3):
        w = np.full(2, x)
        for _ in range(2):
            g = slope(alpha * v + (1 - alpha) * w)
            v, alpha, w = (
                v - 0.1 * alpha * g,
                (alpha - 0.1 * (v - w) * g).clip(0, 1),
                w - 0.1 * slope(w),
            )
        x = P @ w
    settings = {"rounds": 3, "train": {"steps": 2, "lr": 0.1, "trainer": trainer}}
    trace = simulate("apfl", BOWLS, settings, "strategy.alpha=0.3")
    assert trace.w[-1] == pytest.approx(x, abs=1e-5)
    assert own_weights(trace) == pytest.approx(alpha * v + (1 - alpha) * w, abs=1e-5)
    assert trace.metrics[-1]["train_alpha"] == pytest.approx(P @ alpha, abs=1e-5)


def test_pfedme_finds_the_minimum_of_the_moreau_envelopes():
    settings = {"strategy": {"pull": 2.0, "inner_steps": 12, "inner_lr": 0.25}, "rounds": 15}
    trace = simulate("pfedme", BOWLS, settings, "train.lr=0.8")
    flattened = P * H * 2 / (H + 2)  # each envelope is a bowl of this curvature
    x = flattened @ CENTRE / flattened.sum()
    assert trace.w[-1] == pytest.approx(x, abs=1e-5)
    assert own_weights(trace) == pytest.approx((H * CENTRE + 2 * x) / (H + 2), abs=1e-5)
    with pytest.raises(InputError, match="inner steps diverge"):
        simulate("pfedme", BOWLS, "strategy.pull=100")


def test_per_fedavg_steps_by_the_gradient_after_a_personal_step():
    w = np.zeros(2)
    for _ in range(3):
        w -= 0.5 * slope(w - 0.2 * slope(w))
    trace = simulate("per-fedavg", BOWLS, "strategy.alpha=0.2", "train.steps=3")
    assert trace.w[1] == pytest.approx(P @ w, abs=1e-5)


def test_per_fedavg_is_scored_after_that_step(run):
    rows = federation([quadratic(2, 3)] * 4) | {"clients": {"count": 1}}
    results = run(rows, "rounds=1", "data.test_fraction=0.5", "strategy.name=per-fedavg")
    scores = results.metrics
    assert scores["test_loss"] == pytest.approx((1 - 0.05 * 2) ** 2 * scores["global_test_loss"])


def test_fedala_starts_from_a_learnt_mixture_of_the_heads(run):
    model, owns = new_model(), [new_model() for _ in CLIENTS]
    mixings = [[torch.ones(3, 4), torch.ones(3)] for _ in CLIENTS]
    for passes in (0, 4, 1):
        for own, mixing, (x, y) in zip(owns, mixings, CLIENTS, strict=True):
            own[0].load_state_dict(model[0].state_dict())
            heads = [
                (a.data.clone(), b.data)
                for a, b in zip(own[3].parameters(), model[3].parameters(), strict=True)
            ]

            def mixed(ws, heads=heads):
                return [old + (new - old) * w for (old, new), w in zip(heads, ws, strict=True)]

            for _ in range(passes):
                ws = [w.requires_grad_() for w in mixing]
                loss = F.cross_entropy(F.linear(own[:3](x), *mixed(ws)), y)
                steps = zip(ws, torch.autograd.grad(loss, ws), strict=True)
                mixing[:] = [(w.detach() - 20 * g).clamp(0, 1) for w, g in steps]
            own[3].weight.data, own[3].bias.data = mixed(mixing)
            train(own, x, y)
        model.load_state_dict(mean_of(owns))
    assert min(w.min() for mixing in mixings for w in mixing) < 0.5
    results = run(
        CLASSES, "rounds=3", {"strategy": {"name": "fedala", "mixing_lr": 20.0, "first_passes": 4}}
    )
    assert_weights(results.state_dict(), model)
    assert_personal(results, owns)


def test_fedproto_draws_representations_to_the_pooled_class_means(run):
    models, prototypes = [new_model() for _ in CLIENTS], None
    labels = torch.cat([y for _, y in CLIENTS])
    for _ in range(2):
        for model, (x, y) in zip(models, CLIENTS, strict=True):
            for _ in range(TRAIN["steps"]):
                pull = 0 if prototypes is None else F.mse_loss(model[:3](x), prototypes[y])
                sgd_step(model, F.cross_entropy(model(x), y) + 2 * pull)
        z = torch.cat([model[:3](x) for model, (x, _) in zip(models, CLIENTS, strict=True)])
        prototypes = torch.stack([z[labels == k].mean(0) for k in range(3)]).detach()
    results = run(CLASSES, "strategy.name=fedproto", "strategy.pull=2")
    assert_personal(results, models)
    found = last_checkpoint(results).state["server"]["prototypes/mean"]
    torch.testing.assert_close(found, prototypes, rtol=0, atol=1e-5)
    assert results.summary["bytes_up"] == 2 * 2 * (3 * 4 + 3) * 4  # no weight travels


class Ramp(Model):
    """w · x, from w = (1, −1)."""

    def build(self, shape, outputs):
        layer = nn.Linear(2, 1, bias=False)
        layer.weight.data = torch.tensor([[1.0, -1.0]])
        return layer


def test_ifca_learns_a_model_for_each_group_of_clients(run):
    def rows(a, b):
        return [[1, 0, a], [0, 1, b]] * 6

    groups = federation(rows(3, -2), rows(5, -2), rows(4, -5), rows(-2.5, 4), model=Ramp)
    settings = {"rounds": 12, "train": {"lr": 0.7, "steps": 2, "batch_size": 0}}
    results = run(groups, settings, "strategy.name=ifca", "strategy.clusters=4")
    server = last_checkpoint(results).state["server"]
    models = [server[f"model{j}/weight"].flatten().tolist() for j in range(4)]
    for centre in ([4, -3], [-2.5, 4]):
        assert any(model == pytest.approx(centre, abs=1e-4) for model in models), models
    assert results.state_dict()["weight"].flatten().tolist() == pytest.approx([4, -3], abs=1e-4)


def test_ifca_with_one_cluster_is_fedavg(run):
    one, fedavg = run(SMALL, "strategy.name=ifca", "strategy.clusters=1"), run(SMALL)
    assert_same_models(one, fedavg)
    assert one.metrics["test_loss"] == pytest.approx(fedavg.metrics["test_loss"], abs=1e-5)


@pytest.mark.parametrize("name", ["ifca", "fedproto"])
def test_masks_leave_what_is_exchanged_as_it_is(run, name):
    settings = SMALL, {"strategy.name": name, "clients.per_round": 6, "rounds": 2}
    plain, masked = run(*settings), run(*settings, "secure_aggregation.neighbours=2")
    found, expected = (dict(last_checkpoint(one).state["server"]) for one in (masked, plain))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)

"""FedSAM, FedLC, FedNTD, Mime, FedExP, q-FFL, AFL and power-of-choice, against their equations."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from kit import federation, last_checkpoint, quadratic, weight
from three_classes import CLASSES, CLIENTS, TRAIN, assert_weights, mean_of, new_model, sgd_step

from fedlab.core import InputError
from fedlab.testing import Quadratic, Scripted, simulate


def federated(step, rounds=2):
    """FedAvg around `step(model, global model, x, y)`, as a plain loop."""
    model = new_model()
    for _ in range(rounds):
        trained = [copy.deepcopy(model) for _ in CLIENTS]
        for own, (x, y) in zip(trained, CLIENTS, strict=True):
            for _ in range(TRAIN["steps"]):
                step(own, model, x, y)
        model.load_state_dict(mean_of(trained))
    return model


@pytest.mark.parametrize("trainer", ["auto", "plain"])
def test_fedsam_steps_by_the_gradient_at_the_worst_point_nearby(run, trainer):
    def step(model, _, x, y):
        g = torch.autograd.grad(F.cross_entropy(model(x), y), model.parameters())
        norm, worst = torch.cat([part.flatten() for part in g]).norm(), copy.deepcopy(model)
        for parameter, part in zip(worst.parameters(), g, strict=True):
            parameter.data += 0.3 * part / norm
        g = torch.autograd.grad(F.cross_entropy(worst(x), y), worst.parameters())
        for parameter, part in zip(model.parameters(), g, strict=True):
            parameter.data -= TRAIN["lr"] * part

    results = run(CLASSES, "strategy.name=fedsam", "strategy.rho=0.3", f"train.trainer={trainer}")
    assert_weights(results.state_dict(), federated(step))


def test_fedlc_trains_on_calibrated_logits(run):
    def step(model, _, x, y):
        counts = torch.tensor([max((y == k).sum().item(), 1e-8) for k in range(3)])
        sgd_step(model, F.cross_entropy(model(x) - 0.7 / counts**0.25, y))

    results = run(CLASSES, "strategy.name=fedlc", "strategy.tau=0.7")
    assert_weights(results.state_dict(), federated(step))


def test_fedntd_distils_the_classes_that_are_not_true(run):
    def step(model, teacher, x, y):
        loss = F.cross_entropy(model(x), y)
        for row, label in zip(x, y, strict=True):
            others = [k for k in range(3) if k != label]
            p, q = ((one(row)[others] / 0.5).softmax(0) for one in (teacher, model))
            loss = loss + 3 * (p.detach() * (p.detach() / q).log()).sum() / len(x)
        sgd_step(model, loss)

    results = run(CLASSES, {"strategy": {"name": "fedntd", "beta": 3.0, "temperature": 0.5}})
    assert_weights(results.state_dict(), federated(step))


def test_mime_follows_its_recursion():
    h, centre, p = np.array([1.0, 3.0]), np.array([-1.0, 2.0]), np.array([0.25, 0.75])
    x, m, expected = 0.0, 0.0, []
    for _ in range(3):
        c, y = p @ (h * (x - centre)), np.full(2, x)
        for _ in range(4):
            y -= 0.2 * (0.4 * (h * (y - x) + c) + 0.6 * m)
        x, m = p @ y, 0.4 * c + 0.6 * m
        expected.append(x)
    clients = [Quadratic(-1.0), Quadratic(2.0, curvature=3.0, rows=3)]
    settings = "rounds=3", "train.steps=4", "train.lr=0.2", "strategy.momentum=0.6"
    assert simulate("mime", clients, *settings).w[1:] == pytest.approx(expected, abs=1e-5)


def test_mime_cancels_the_noise_of_batches(run):
    """With one curvature, the two gradients on a batch differ by the same amount for every row."""
    rows = federation([quadratic(1, c) for c in (0, 9, 4)], [quadratic(1, c) for c in (-7, 4)])
    settings = {"rounds": 1, "train": {"lr": 0.1, "batch_size": 1, "steps": 6}}
    results = run(rows, settings, "strategy.name=mime", "strategy.momentum=0")
    assert weight(results) == pytest.approx(2 * (1 - 0.9**6), abs=1e-5)


def test_fedexp_extrapolates_only_if_clients_disagree():
    apart = simulate("fedexp", [Scripted([3.0, 1.0]), Scripted([-3.0, 1.0])], "strategy.epsilon=1")
    assert apart.metrics[0]["server_step"] == pytest.approx(10 / (2 * (1 + 1)))
    assert apart.w[1] == pytest.approx([0, 2.5])
    assert simulate("fedexp", [Scripted(2.0), Scripted(3.0)]).w[1] == pytest.approx(2.5)


@pytest.mark.parametrize("q", [0.0, 2.0])
def test_qffl_takes_the_papers_step(q):
    centre, lipschitz = np.array([1.0, 3.0]), 1 / 0.5
    loss, slope = centre**2 / 2, lipschitz * -(1 - 0.5**2) * centre
    h = q * loss ** (q - 1) * slope**2 + lipschitz * loss**q
    trace = simulate("qffl", [*map(Quadratic, centre)], f"strategy.q={q}", "train.steps=2")
    assert trace.w[1] == pytest.approx(-(loss**q * slope).sum() / h.sum())


def test_afl_moves_the_mixture_toward_the_higher_loss():
    clients = [Quadratic(0.0), Quadratic(2.0), Quadratic(4.0, rows=5)]
    trace = simulate("afl", clients, "rounds=2", "strategy.mixture_lr=0.15")
    # 1/3 + 0.15 · (0, 2, 8), less 7/12 in each entry, and then cut off at 0.
    assert trace.states[1]["server"]["mixture/weights"].tolist() == pytest.approx([0, 0.05, 0.95])
    assert trace.w[1:] == pytest.approx([1, 1 + 0.5 * (0.05 * 1 + 0.95 * 3)])


def test_afl_finds_the_point_where_the_worst_loss_is_least(run):
    rows = federation([quadratic(1, 0)] * 9, [quadratic(4, 3)])
    results = run(
        rows, "rounds=60", "train.lr=0.2", "strategy.name=afl", "strategy.mixture_lr=0.05"
    )
    assert weight(results) == pytest.approx(2, abs=1e-3)  # where w²/2 = 4 (w − 3)²/2
    mixture = last_checkpoint(results).state["server"]["mixture/weights"]
    assert mixture.tolist() == pytest.approx([2 / 3, 1 / 3], abs=1e-3)


def test_power_of_choice_trains_the_candidates_with_the_highest_loss():
    centres = np.array([1.0, -5.0, 2.0, 4.0, 0.5, -3.0])
    settings = "rounds=6", "clients.per_round=2", "sampler.name=power-of-choice"
    trace = simulate("fedavg", [*map(Quadratic, centres)], *settings)
    for round in range(1, 7):
        sent = [one for one in trace.messages if one.round == round]
        asked, trained = (
            [m.client for m in sent if m.step == s] for s in ("training_loss", "train")
        )
        asked.sort(key=lambda client: abs(trace.w[round - 1] - centres[client]))
        assert len(asked) == 4 and {*trained} == {*asked[2:]}


def test_power_of_choice_passes_over_a_client_that_fails():
    clients = [Quadratic(1.0), Quadratic(9.0).fails(), Quadratic(2.0)]
    settings = "clients.per_round=1", "sampler.name=power-of-choice"
    assert simulate("fedavg", clients, *settings, "sampler.candidates=3").w[1] == 1
    with pytest.raises(InputError, match="must be from 1, the clients of a round, to 3"):
        simulate("fedavg", clients, *settings, "sampler.candidates=4")

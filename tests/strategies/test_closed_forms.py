import numpy as np
import pytest
import torch
from kit import (
    SMALL,
    Slope,
    assert_same_models,
    client_states,
    federation,
    last_checkpoint,
    model_bytes,
    quadratic,
    variables,
    weight,
)
from torch import nn

from fedlab.base.codec import leaves
from fedlab.base.randomness import seeded_torch
from fedlab.clients.training.schedule import plan
from fedlab.core import Groups, Model, Task, Tensors
from fedlab.plugins import registry
from fedlab.protocol.config import load_experiment

DRIFTING = federation([quadratic(1, 0)], [quadratic(4, 1)]) | {
    "rounds": 60,
    "train": {"lr": 0.05, "steps": 10},
}


@pytest.mark.parametrize(
    "options", [{}, {"momentum": 0.9, "weight_decay": 0.01}, {"optimizer": "adam"}]
)
def test_one_client_equals_a_plain_loop(run, options):
    settings = SMALL | {"clients": {"count": 1}, "train": SMALL["train"] | options}
    experiment = load_experiment(settings)
    pool = experiment.data.open(experiment.clients, 0, None).train([0])
    with seeded_torch(0, "model"):
        net = nn.Sequential(nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 3))
    for round in (1, 2, 3):
        if "optimizer" in options:
            optimizer = torch.optim.Adam(net.parameters(), lr=0.1)
        else:
            optimizer = torch.optim.SGD(net.parameters(), lr=0.1, **options)
        schedule = plan(pool, [0], experiment.train, 0, round)
        for rows, count in zip(schedule.rows[:, 0], schedule.counts[:, 0], strict=True):
            optimizer.zero_grad()
            x, y = pool.rows.inputs[rows[:count]], pool.rows.targets[rows[:count]]
            nn.functional.cross_entropy(net(x), y).backward()
            optimizer.step()
    torch.testing.assert_close(
        run(settings).state_dict(), dict(net.state_dict()), rtol=0, atol=1e-4
    )


def test_one_full_batch_step_is_gradient_descent_on_the_pooled_data(run):
    rows = np.random.default_rng(0).normal(size=(20, 4))
    results = run(federation(rows[:2], rows[2:9], rows[9:]), "rounds=5", "train.batch_size=0")
    x, y, w = rows[:, :3], rows[:, 3], np.zeros(3)
    for _ in range(5):
        w -= 0.1 * 2 * x.T @ (x @ w - y) / len(x)
    assert results.state_dict()["weight"][0].numpy() == pytest.approx(w, abs=1e-6)


def test_uniform_weights_ignore_client_sizes(run):
    experiment = federation([quadratic(1, 1)], [quadratic(1, 5)] * 3) | {"rounds": 1}
    assert weight(run(experiment)) == pytest.approx(0.1 * (1 + 3 * 5) / 4)
    assert weight(run(experiment, "strategy.weighting=uniform")) == pytest.approx(0.1 * (1 + 5) / 2)


def test_scaffold_finds_the_optimum_where_fedavg_drifts(run):
    moved = 1 - (1 - 0.05 * np.array([1, 4])) ** 10  # how far each client gets to its own optimum
    assert weight(run(DRIFTING)) == pytest.approx(moved[1] / moved.sum(), abs=1e-3)
    assert weight(run(DRIFTING, "strategy.name=scaffold")) == pytest.approx(4 / 5, abs=1e-3)


class Ramp(Task):
    def loss(self, outputs, targets):
        return outputs[:, 0]


@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_scaffold_learns_a_constant_gradient_in_one_round(run, momentum):
    experiment = federation([[2.5, 0]] * 3, [[2.5, 0]] * 11, [[2.5, 0]] * 21)
    train = {"epochs": 3, "batch_size": 4, "momentum": momentum}
    results = run(
        experiment, {"task.name": Ramp, "train": train}, "rounds=1", "strategy.name=scaffold"
    )
    found = [state["strategy"]["c/weight"].item() for state in client_states(results).values()]
    assert found == pytest.approx([2.5] * 3)


@pytest.mark.parametrize("weighting", ["samples", "uniform"])
def test_scaffold_keeps_c_the_mean_of_all_clients(run, weighting):
    sizes = [1, 2, 3, 4, 5]
    experiment = federation(*([quadratic(n, n)] * n for n in sizes))
    results = run(
        experiment,
        "rounds=3",
        "clients.per_round=2",
        "strategy.name=scaffold",
        f"strategy.weighting={weighting}",
    )
    weights = sizes if weighting == "samples" else [1] * 5
    own = {c: state["strategy"]["c/weight"].item() for c, state in client_states(results).items()}
    mean = np.average([own.get(client, 0) for client in range(5)], weights=weights)
    assert variables(last_checkpoint(results).state["server"], "c")[
        "weight"
    ].item() == pytest.approx(mean)


def test_fedprox_pulls_back_from_the_second_step_on(run):
    experiment = federation([quadratic(1, 1)]) | {"rounds": 1, "train": {"steps": 2}}
    assert weight(run(experiment)) == pytest.approx(0.1 + 0.1 * 0.9)
    pulled = run(experiment, "strategy.name=fedprox", "strategy.mu=1")
    assert weight(pulled) == pytest.approx(0.1 + 0.1 * (0.9 - 0.1))


@pytest.mark.parametrize("change", ["seed=0", "train.weight_decay=0.1", "train.trainer=plain"])
def test_fedprox_without_a_pull_is_exactly_fedavg(run, change):
    pulled = run(SMALL, change, "strategy.name=fedprox", "strategy.mu=0")
    assert model_bytes(pulled) == model_bytes(run(SMALL, change))


@pytest.mark.parametrize("momentum", [0.0, 0.5])
def test_fednova_weighs_gradients_by_rows_and_not_by_steps(run, momentum):
    experiment = federation([[1, 0]] * 2, [[-3, 0]] * 6) | {"rounds": 1, "task": {"name": Ramp}}
    results = run(
        experiment, "strategy.name=fednova", "train.batch_size=1", f"train.momentum={momentum}"
    )
    work = [sum(momentum**j for k in range(steps) for j in range(k + 1)) for steps in (2, 6)]
    gradient, effective_steps = 0.25 * 1 + 0.75 * -3, 0.25 * work[0] + 0.75 * work[1]
    assert weight(results) == pytest.approx(-0.1 * effective_steps * gradient, rel=1e-5)


def server_steps(name, deltas, **settings):
    optimizer, x = registry.find("server_optimizer", name)(**settings), Tensors(w=torch.zeros(3))
    state = Groups(optimizer.start(x))
    for delta in deltas:
        x = optimizer.step(x, Tensors(w=delta), state)
    return x["w"]


DELTAS = torch.randn(8, 3, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("name", "settings", "reference"),
    [
        ("sgd", {"momentum": 0.9}, lambda w: torch.optim.SGD(w, 0.3, momentum=0.9)),
        (
            "adagrad",
            {"tau": 0.1},
            lambda w: torch.optim.Adagrad(w, 0.3, eps=0.1, initial_accumulator_value=0.01),
        ),
        ("adam", {"tau": 1e-8, "beta1": 0.0}, lambda w: torch.optim.RMSprop(w, 0.3, alpha=0.99)),
    ],
)
def test_server_optimizers_match_pytorch(name, settings, reference):
    w = torch.zeros(3, requires_grad=True)
    optimizer = reference([w])
    for delta in DELTAS:
        w.grad = -delta
        optimizer.step()
    torch.testing.assert_close(server_steps(name, DELTAS, lr=0.3, **settings), w.detach())


def test_yogi_follows_its_equations():
    x, m, v = 0.0, 0.0, 1e-6
    for delta in DELTAS[:, 0].tolist():
        m = 0.9 * m + 0.1 * delta
        v += 0.01 * delta**2 * (1 if delta**2 > v else -1)
        x += 0.01 * m / (v**0.5 + 1e-3)
    assert server_steps("yogi", DELTAS)[0].item() == pytest.approx(x, rel=1e-4)


def test_a_server_optimizer_combines_with_another_client_half(run):
    change = "strategy.name=scaffold", "server_optimizer.name=adagrad", "server_optimizer.lr=0.3"
    assert weight(run(DRIFTING, *change)) == pytest.approx(0.8, abs=1e-3)
    assert weight(run(DRIFTING, *change, "rounds=1")) == pytest.approx(0.3, abs=1e-2)


def test_lsgd_pfl_spans_fedavg_and_local(run):
    assert model_bytes(run(SMALL, "strategy.name=lsgd-pfl", "strategy.private=[]")) == model_bytes(
        run(SMALL)
    )
    private = run(SMALL, "strategy.name=lsgd-pfl", 'strategy.private=["*"]')
    local = run(SMALL, "strategy.name=local")
    assert private.history == local.history
    assert local.summary["bytes_up"] == 0
    torch.testing.assert_close(client_states(private), client_states(local), rtol=0, atol=0)


def test_lsgd_pfl_recovers_a_shared_slope_and_own_offsets(run):
    xs = np.linspace(-1, 1, 20)
    offsets = [-3, 0, 4]
    experiment = federation(
        *([[x, 2 * x + offset] for x in xs] for offset in offsets), model="linear"
    )
    personal = run(experiment, "rounds=150", "strategy.name=lsgd-pfl", "strategy.private_lr=0.3")
    assert weight(personal) == pytest.approx(2, abs=1e-3)
    found = [state["model"]["bias"].item() for state in client_states(personal).values()]
    assert found == pytest.approx(offsets, abs=1e-3)
    assert run(experiment, "rounds=150").metrics["train_loss"] == pytest.approx(
        np.var(offsets), rel=1e-3
    )


def test_the_private_rate_moves_only_private_parameters(run):
    class Line(Model):
        def build(self, shape, outputs):
            return registry.find("model", "linear")(start_bias=0.0).build(shape, outputs)

    results = run(
        federation([[1, 1]], model=Line),
        "rounds=1",
        "strategy.name=lsgd-pfl",
        "strategy.private_lr=0.3",
    )
    assert weight(results) == pytest.approx(0.1 * 2)
    assert client_states(results)[0]["model"]["bias"].item() == pytest.approx(0.3 * 2)


def test_no_private_tensor_appears_in_any_message(run, messages):
    results = run(SMALL, "strategy.name=lsgd-pfl", "evaluation.pooled=never")
    sent = [leaf for leaf in leaves(messages) if isinstance(leaf, torch.Tensor)]
    assert {tuple(tensor.shape) for tensor in sent} == {(5, 6), (5,)}  # the first layer alone
    assert set(client_states(results)[0]["model"]) == {"2.weight", "2.bias"}


def test_the_mixture_reaches_the_minimum_of_its_objective(run):
    experiment = federation([quadratic(1, 0)], [quadratic(4, 1)], model=Slope) | {"rounds": 300}
    results = run(experiment, "strategy.name=lsgd-pfl-mixture", "strategy.penalty=2")
    # The gradient of Σ a_i (β_i − b_i)²/2 + (β_i − w)², by β_1, β_2 and w, is zero.
    expected = np.linalg.solve([[3, 0, -2], [0, 6, -2], [-2, -2, 4]], [0, 4, 0])
    found = [state["model"]["weight"].item() for state in client_states(results).values()]
    assert [*found, weight(results)] == pytest.approx(expected, abs=1e-3)


def test_personal_and_global_models_are_reported_apart(run):
    metrics = run(SMALL, "strategy.name=lsgd-pfl-mixture").metrics
    assert metrics["test_loss"] != metrics["global_test_loss"]


def test_scaffold_with_one_client_is_fedavg(run):
    alone = SMALL | {"clients": {"count": 1}}
    assert_same_models(run(alone, "strategy.name=scaffold"), run(alone))

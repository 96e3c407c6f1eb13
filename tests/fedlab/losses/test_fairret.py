import numpy as np
import pytest
import torch
from kit import assert_same_models, shared
from scipy.optimize import LinearConstraint, minimize
from scipy.special import rel_entr

from fedlab.core import Classification, Column, Rows, Schema, find
from fedlab.metrics.fairness import COEFFICIENTS, Fairness
from fedlab.plugins import registry
from fedlab.results.predictor import Trained
from fedlab.testing import simulate_workload

SENSITIVE = [Column("sex", ("f", "m")), Column("site", ("x", "y")), Column("age")]
SCHEMA = Schema("classification", ["no", "yes"], (1,), sensitive=SENSITIVE)
SHORT = "fairret", "data.rows=2000", "rounds=3", "penalty.warmup=0"
DIVERGENCES = {
    "fairret-kl": lambda f, h: kl(f, h),
    "fairret-js": lambda f, h: (kl(f, (f + h) / 2) + kl(h, (f + h) / 2)) / 2,
    "fairret-squared": lambda f, h: 2 * (f - h) ** 2,
}


def kl(f, h):
    return rel_entr(f, h) + rel_entr(1 - f, 1 - h)


def people(count, seed=0):
    """Probabilities that favour one sex, and the rows."""
    rng = np.random.default_rng(seed)
    sex, site, y = rng.integers(0, 2, (3, count))
    groups = np.column_stack([sex == 0, sex, site == 0, site, rng.uniform(20, 70, count)])
    h = torch.tensor(rng.normal(sex - 0.5, 1)).sigmoid()
    return h, Rows(None, torch.tensor(y), sensitive=torch.tensor(groups))


def outputs_of(h):
    return torch.stack([(1 - h).log(), h.log()], 1)


def penalty(name, **settings):
    return find("penalty", name)(**settings).fitted(SCHEMA, Classification())


def test_on_decisions_the_statistics_are_the_rates_of_the_confusion_matrix():
    h, rows = people(200)
    women = rows.sensitive[:, 0] == 1
    tn, fp, fn, tp = (2 * rows.targets + (h > 0.5))[women].bincount().tolist()
    expected = {
        "demographic-parity": (tp + fp) / (tn + fp + fn + tp),
        "equal-opportunity": tp / (tp + fn),
        "false-positive-parity": fp / (fp + tn),
        "predictive-parity": tp / (tp + fp),
        "false-omission-parity": fn / (fn + tn),
        "accuracy-equality": (tp + tn) / (tn + fp + fn + tp),
        "treatment-equality": fn / fp,
    }
    for name in COEFFICIENTS:
        metric = Fairness(statistic=name).fitted(SCHEMA, Classification())
        bars = metric.plots(metric.statistics(outputs_of(h), rows))[1].bars
        assert bars["sex=f"] == pytest.approx(expected[name])


def test_a_condition_compares_within_its_group():
    h, rows = people(200)
    metric = Fairness(given="site=y").fitted(SCHEMA, Classification())
    bars = metric.plots(metric.statistics(outputs_of(h), rows))[0].bars
    women, there, age = rows.sensitive[:, [0, 3, 4]].T
    weights = {"all rows": there, "sex=f": there * women, "sex=m": there * (1 - women)}
    weights["age"] = there * age
    assert bars == pytest.approx({name: float(h @ w / w.sum()) for name, w in weights.items()})


@pytest.mark.parametrize("name", [n for n in registry.names("penalty") if "fairret" in n])
@pytest.mark.parametrize("statistic", COEFFICIENTS)
def test_a_penalty_vanishes_only_on_fair_scores(name, statistic):
    h, rows = people(60)
    found = penalty(name, statistic=statistic)
    assert found.value(outputs_of(h), rows, {}) > 1e-4
    # Everybody has a twin in the other groups, and the site y is absent.
    groups = torch.tensor([[1, 0, 1, 0, 30], [0, 1, 1, 0, 50]]).repeat_interleave(60, 0)
    twins = Rows(None, rows.targets.repeat(2), sensitive=groups)
    outputs = outputs_of(h.repeat(2)).requires_grad_()
    value = found.value(outputs, twins, {})
    assert abs(value) < 1e-12 and torch.autograd.grad(value, outputs)[0].isfinite().all()


def test_the_norm_and_the_smooth_maximum_by_hand():
    h, rows = people(60)
    v = (h @ rows.sensitive / rows.sensitive.sum(0) / h.mean() - 1).abs()
    for name, expected in (("fairret-norm", v.sum()), ("fairret-smoothmax", v.exp().mean().log())):
        assert penalty(name).value(outputs_of(h), rows, {}).item() == pytest.approx(expected.item())


@pytest.mark.parametrize("name", DIVERGENCES)
@pytest.mark.parametrize("statistic", ["demographic-parity", "predictive-parity"])
def test_a_projection_is_a_generic_solvers(name, statistic):
    h, rows = people(24)
    found = penalty(name, statistic=statistic)
    s, y, scores = rows.sensitive.numpy()[:, [0, 1, 2, 4]].T, rows.targets.numpy(), h.numpy()
    if statistic == "demographic-parity":
        matrix, level = s, s.sum(1) * scores.mean()
    else:
        matrix, level = s * (y - y @ scores / scores.sum()), np.zeros(4)
    best = minimize(
        lambda f: DIVERGENCES[name](f, scores).mean(),
        np.full(24, 0.5),
        method="SLSQP",
        bounds=[(1e-12, 1 - 1e-12)] * 24,
        constraints=LinearConstraint(matrix, level, level),
        options={"ftol": 1e-13, "maxiter": 500},
    )
    f = found.projected(h, rows, {}).numpy()
    assert np.abs(matrix @ f - level).max() / 24 < 1e-6
    assert f == pytest.approx(best.x, abs=1e-3)
    assert found.value(outputs_of(h), rows, {}).item() == pytest.approx(best.fun, rel=1e-4)


@pytest.mark.parametrize("clients", ["clients.count=1", "clients.count=4"])
def test_the_penalty_halves_the_violation_at_little_cost(run, clients):
    plain, fair = (run("fairret", clients, f"penalty.strength={s}").metrics for s in (0, 10))
    key = "test_demographic_parity_violation"
    assert fair[key] < plain[key] / 2 and fair["test_auroc"] > plain["test_auroc"] - 0.05


def test_clients_of_one_group_each_see_nothing_alone(run):
    apart = {"clients": {"partition": "column", "column": "group", "count": 2}}
    settings = *SHORT, apart, "rounds=12", "evaluation.by_client=all", "penalty.name=fairret-norm"
    local, joint = (run(*settings, f"penalty.scope={scope}") for scope in ("local", "global"))
    key = "test_demographic_parity_violation"
    assert [client[key] for client in local.clients] == pytest.approx([0, 0], abs=1e-12)
    assert joint.metrics[key] < local.metrics[key] / 2 and local.metrics[key] > 0.1


def test_one_step_of_four_clients_is_one_step_on_all_rows(run):
    steps = {"train": {"optimizer": "sgd", "lr": 0.1, "batch_size": 0, "keep_optimizer": False}}
    settings = *SHORT, steps, "penalty.name=fairret-smoothmax", "clients.partition=dirichlet"
    assert_same_models(run(*settings), run(*settings, "clients.count=4"), tolerance=1e-5)


def test_one_client_is_a_plain_loop(run):
    steps = {"train": {"optimizer": "sgd", "lr": 0.1, "batch_size": 0}, "model.name": "linear"}
    results = run(*SHORT, steps, "penalty.name=fairret-norm", "penalty.warmup=1")
    trained = Trained(results.folder)
    data = trained.experiment.data.open(trained.experiment.clients, 0)
    data.prepare(trained.schema)
    rows, model = data.train([0]).rows, trained.network.module
    assert rows.inputs.shape[1] == 4  # the group is no input
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for strength in (0, 10, 10):
        optimizer.zero_grad()
        h = (outputs := model(rows.inputs)).softmax(1)[:, 1]
        v = sum((h[inside > 0].mean() / h.mean() - 1).abs() for inside in rows.sensitive.T)
        (torch.nn.functional.cross_entropy(outputs, rows.targets) + strength * v).backward()
        optimizer.step()
    assert torch.allclose(results.state_dict()["weight"], model.weight, atol=1e-5)


def test_adult(run):
    data = {"path": str(shared("data/adult/adult.data.gz")), "sensitive": "sex"}
    settings = "fairret", {"data": data}, "rounds=3", "penalty.warmup=0", "clients.count=4"
    found = run(*settings).metrics
    # In the labels it is 0.55: 11% of the women earn more, and 24% of all.
    assert found["test_demographic_parity_violation"] < 0.55 / 2 and found["test_auroc"] > 0.8


def test_a_global_penalty_pools_the_clients_that_a_sampler_drew():
    cohorts = "clients.count=12", "clients.per_round=5", "sampler.name=poisson"
    trace = simulate_workload(*SHORT, "data.rows=480", *cohorts)
    asked = {
        step: sorted((m.round, m.client) for m in trace.messages if m.step == step)
        for step in ("tally", "train")
    }
    assert asked["tally"] == asked["train"] and len(asked["train"]) > 6

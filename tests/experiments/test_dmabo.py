import itertools
import math

import numpy as np
import pandas as pd
import pytest
from kit import model_bytes
from scipy.optimize import brentq
from sites import Sites
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF

import fedlab
from fedlab.core import InputError, RunError
from fedlab.experiments.dmabo import Problem
from fedlab.experiments.dmabo.posterior import posterior
from fedlab.experiments.dmabo.regret import optima
from fedlab.protocol.config import load_experiment

SAMPLED = "problem.name=sampled"
GRID = np.linspace(-1, 1, 101)[:, None]


def decisions(results):
    return pd.read_csv(results.folder / "decisions.csv")


def reference(x, y):
    """scikit-learn's mean and deviation on the grid, with a column for each function."""
    if not len(x):
        return np.zeros((101, y.shape[1])), np.ones((101, y.shape[1]))
    process = GaussianProcessRegressor(RBF(0.3), alpha=1e-3, optimizer=None).fit(x, y)
    return (found.reshape(101, -1) for found in process.predict(GRID, return_std=True))


def test_the_posterior_is_scikit_learns_also_with_repeated_points():
    rng = np.random.default_rng(0)
    chosen, values = rng.choice(range(0, 101, 9), 40), rng.standard_normal((40, 2))
    found, (mean, deviation) = (
        posterior(GRID / 0.3, chosen, values, 1e-3),
        reference(GRID[chosen], values),
    )
    np.testing.assert_allclose(found.mean, mean, atol=1e-8)
    np.testing.assert_allclose(found.deviation[:, 0], deviation[:, 0], atol=1e-8)
    gain = np.linalg.slogdet(np.eye(40) + RBF(0.3)(GRID[chosen]) / 1e-3)[1] / 2
    assert found.information_gain == pytest.approx(gain)


@pytest.mark.parametrize("bound", [None, 1.5])
def test_one_unconstrained_agent_is_gp_lcb(run, bound):
    rule = ["dmabo.beta=theory", f"dmabo.bound={bound}"] if bound else []
    results = run("dmabo", SAMPLED, "problem.agents=1", "problem.constraints=0", "rounds=25", *rule)
    x, y = (decisions(results)[[name]].to_numpy() for name in ("x_1", "cost"))
    for t in range(25):
        mean, deviation = reference(x[:t], y[:t])
        lower = mean - 2 * deviation
        if bound:
            gain = np.linalg.slogdet(np.eye(t) + RBF(0.3)(x)[:t, :t] / 1e-3)[1] / 2
            beta = bound + math.sqrt(1e-3) * math.sqrt(2 * (gain + 1 + math.log(1 / 0.05)))
            lower = np.maximum(mean - beta * deviation, -bound)
        assert x[t, 0] == GRID[lower.argmin(), 0]
    assert len(np.unique(x)) > 5


def test_a_run_with_both_kinds_of_constraint_is_the_plain_loop(run):
    changes = SAMPLED, "problem.instance=1", "problem.totals=[0.4]", "dmabo.drift=0.3", "rounds=16"
    results, problem = run("dmabo", *changes), load_experiment("dmabo", changes).problem
    logs = [own.to_numpy()[:, 2:] for _, own in decisions(results).groupby("agent")]
    lam, mu, truths = np.zeros(2), 0.0, np.zeros((16, 3))
    for t in range(16):
        asked = np.zeros(2)
        for agent, log in enumerate(logs):
            mean, deviation = reference(log[:t, :1], log[:t, 1:])
            lower = mean - 2 * deviation
            best = (lower[:, 0] + lower[:, 1:] @ lam / 4 + GRID[:, 0] * mu / 4).argmin()
            assert log[t, 0] == GRID[best, 0]
            asked += lower[best, 1:]
            truths[t] += problem.truth(agent, GRID[[best]])[0]
        lam, mu = np.maximum(0, lam + asked + 0.3), mu + sum(log[t, 0] for log in logs) - 0.4
    assert lam.any() and mu
    np.testing.assert_allclose(results.state_dict()["lambda"], lam, atol=1e-6)
    expected = {
        "mean_cost": truths[:, 0].mean(),
        "mean_violation": np.linalg.norm(truths[:, 1:].mean(0).clip(0)),
        "mean_strong_violation": np.linalg.norm(truths[:, 1:].clip(0).mean(0)),
        "mean_shift": abs(mu) / 16,
    }
    assert {name: results.metrics[name] for name in expected} == pytest.approx(expected)


def water_filling(gains, budget):
    level = brentq(lambda level: (level - 1 / gains).clip(0, 2).sum() - budget, 0, 100)
    return (level - 1 / gains).clip(0, 2), 1 / level


def test_power_approaches_water_filling_and_the_price_adds_up_the_shift(run):
    gains = np.array([0.4, 1.0, 2.0, 4.0])
    power, price = water_filling(gains, 2)
    shifts, errors = [], []
    for rounds in (50, 200):
        results = run("dmabo", f"problem.gains={gains.tolist()}", f"rounds={rounds}")
        chosen = decisions(results).pivot(index="round", columns="agent", values="x_1").to_numpy()
        assert results.state_dict()["mu"].item() == pytest.approx((chosen.sum(1) - 2).sum())
        shifts.append(results.metrics["mean_shift"])
        errors.append(np.abs(chosen.mean(0) - power).max())
    assert shifts[1] < 0.7 * shifts[0] and errors[1] < min(errors[0], 0.1)
    late = np.mean([line["total_price_1"] for line in results.history[100:]])
    assert late == pytest.approx(price, abs=0.05)
    optimum = results.metrics["mean_cost"] - results.metrics["mean_regret"]
    assert optimum == pytest.approx(-np.log1p(gains * power).sum(), abs=1e-3)


def test_the_optimum_is_that_of_brute_force():
    gaps = []
    for instance in range(5):
        changes = SAMPLED, "problem.points=12", f"problem.instance={instance}"
        problem = load_experiment("dmabo", changes).problem
        truths = (problem.truth(agent, problem.candidates(agent)) for agent in range(3))
        sums = np.array([*itertools.product(*truths)]).sum(1)
        assert (sums[:, 1:].max(1) <= -0.5 + 1e-9).any()
        found = optima(problem)
        assert found["mean_regret"] == pytest.approx(sums[sums[:, 1:].max(1) <= 0, 0].min())
        gaps.append(found["mean_regret"] - found["mean_regret_to_mix"])
    assert min(gaps) > -1e-9 and max(gaps) > 0.01


def test_resume_and_workers_change_nothing(run):
    changes = SAMPLED, "problem.totals=[0.0]", "dmabo.eta=0.2"
    whole = run("dmabo", *changes, "rounds=12")
    parts = fedlab.resume(run("dmabo", *changes, "rounds=5").folder, "rounds=12", quiet=True)
    assert parts.history == whole.history and model_bytes(parts) == model_bytes(whole)
    assert decisions(parts).equals(decisions(whole))
    assert decisions(run("dmabo", *changes, "rounds=12", workers=2)).equals(decisions(whole))
    assert "mean_strong_violation" in (parts.folder / "report.html").read_text("utf-8")


def test_extending_a_run_keeps_its_eta(run):
    extended = fedlab.resume(run("dmabo", "rounds=4").folder, "rounds=6", quiet=True)
    assert extended.config["dmabo"]["eta"] == 0.5


def bowl(agent, x):
    return (x[0] - 0.3 * agent) ** 2 + (x[1] - 0.5) ** 2, x[1] - 0.2


def test_a_function_of_two_variables_finds_the_constrained_optimum(run):
    problem = {"function": bowl, "bounds": [[-1, 1]] * 2, "constraints": 1, "totals": [0.0]}
    results = run("dmabo", {"problem": problem}, "dmabo.lengthscale=1", "rounds=120")
    late = decisions(results).query("round > 60").groupby("agent")[["x_1", "x_2"]].mean()
    np.testing.assert_allclose(late, [[-0.3, 0.2], [0, 0.2], [0.3, 0.2]], atol=0.08)
    assert "mean_regret" not in results.metrics


class Plants(Problem):
    """The same plants in any units. The second is twice as large."""

    unit: float = 1.0

    def box(self, agent):
        return np.array([[0, (1 + agent) * self.unit]])

    def measure(self, agent, x, rng):
        x = x[0] / self.unit
        return [self.unit * (5 + math.sin(3 * x + agent)), self.unit * (0.5 - x * x)]


def test_scales_make_a_run_independent_of_units(run):
    def plants(unit, **scales):
        problem = {"name": Plants, "agents": 2, "constraints": 1, "totals": [unit], "unit": unit}
        return run("dmabo", "rounds=20", {"problem": problem | scales})

    small = plants(1.0, cost_offset=5.0)
    large = plants(1024.0, cost_offset=5120.0, cost_scale=1024.0, constraint_scale=1024.0)
    assert np.allclose(decisions(large).x_1 / 1024, decisions(small).x_1)
    for price in ("total_price_1", "constraint_price_1"):
        assert [line[price] for line in large.history] == [line[price] for line in small.history]
    assert not large.summary["notes"] and len(plants(1024.0).summary["notes"]) == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("problem.totals=[9.0]", "adds up to between 0 and 8"),
        ("problem.gains=[1,2] problem.agents=3", "each of the 3 agents"),
        ("problem.bounds=[[2,1]]", "low below high"),
        ("problem.usage=[[1,1]]", "each of the 1 variables"),
        ("problem.name=sampled problem.totals=[0,1]", "between 0 and 0"),
        ("problem.name=sampled problem.totals=[3.0] problem.constraints=20", "no mix"),
        ("problem.name=pwer", "Did you mean 'power'"),
        ("problem.function=measure", "file.py:function"),
        ("problem.function=posixpath:basename", r"function of \(agent, x\)"),
        ("problem.name=fedlab.experiments.dmabo:Problem", "needs a method measure"),
        ("dmabo.beta=theory", "Set dmabo.bound"),
    ],
)
def test_bad_settings_are_refused(run, changes, message):
    with pytest.raises(InputError, match=message):
        run("dmabo", "rounds=2", *changes.split())


@pytest.mark.parametrize(
    ("answer", "message"),
    [((1, 2), "returned 2 numbers"), (math.nan, "no finite number"), (None, "no finite number")],
)
def test_a_bad_measurement_stops_the_run_and_names_the_agent(run, answer, message):
    with pytest.raises(RunError, match=f"client 1: .*{message}"):
        run("dmabo", {"problem.function": lambda agent, x: answer if agent == 1 else 0.0})


def test_real_sites_keep_their_measurements(run, tmp_path):
    sites, changes = Sites(tmp_path), (SAMPLED, "rounds=6", "problem.totals=[0.0]")
    real, simulated = sites.run("dmabo", *changes), run("dmabo", *changes)
    assert model_bytes(real) == model_bytes(simulated)
    assert not any("cost" in name or "violation" in name for name in real.metrics)
    assert not (real.folder / "decisions.csv").exists()
    kept = [next(kit.state.rglob("decisions.csv")) for kit in sites.kits.values()]
    joined = pd.concat(pd.read_csv(file) for file in kept)
    assert joined.reset_index(drop=True).equals(decisions(simulated))

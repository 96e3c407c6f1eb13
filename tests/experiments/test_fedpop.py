import math

import numpy as np
import pandas as pd
import pytest
from kit import FEDLAB, assert_same_models, last_checkpoint, model_bytes
from processes import call
from sites import scaffold
from sklearn.datasets import load_digits

import fedlab
from fedlab import InputError, RunError
from fedlab.core import generator
from fedlab.experiments.fedpop.evolution import Breeder, recent_loss, successions
from fedlab.experiments.fedpop.space import Space
from fedlab.protocol import checkpoint

SMALL = "fedpop", "rounds=6", "clients.per_round=3", "model.hidden=[8]", "space.epochs=[1,2]"


def members(results):
    return last_checkpoint(results).state["members"]


def test_without_evolution_and_radius_it_is_random_search(run):
    still, random = (
        run(*SMALL, "tune.evolve=none", "tune.radius=0"),
        run(*SMALL, "tune.method=random"),
    )
    assert model_bytes(still) == model_bytes(random) and still.history == random.history


def test_random_search_picks_the_best_of_plain_runs_by_validation(run):
    tuned = run(*SMALL, "tune.method=random")
    alone = run(tuned.folder / "best.toml")
    assert alone.config["workload"] == "supervised"
    assert_same_models(alone, tuned, 1e-5)
    losses = pd.read_csv(tuned.folder / "members.csv").validation_loss
    assert losses.nunique() == 5
    assert tuned.metrics["validation_loss"] == pytest.approx(losses.min())
    for name in ("validation_loss", "test_accuracy"):
        assert alone.metrics[name] == pytest.approx(tuned.metrics[name], rel=1e-4)


def test_mutations_stay_in_bounds_on_their_levels_and_in_the_ball():
    space = Space(epochs=[1, 21])
    breeder = Breeder(space, np.random.default_rng(0), reach=0.1, radius=0.12)
    discrete, point, moved = space.steps() > 0, breeder.drawn(), np.zeros(9)
    for _ in range(300):
        before, point = point, breeder.mutated(point)
        moved = np.maximum(moved, np.abs(point - before))
        nearby = [*breeder.around(point, 2), breeder.inside(breeder.drawn(), point)]
        for one in nearby:
            assert np.abs(one - point).max() <= 0.12 + 1e-12
            assert (one == point)[~space.of_clients()].all()
        for one in [point, *nearby]:
            places = (one * space.steps())[discrete]
            np.testing.assert_allclose(places, places.round(), atol=1e-9)
            assert all(a.low <= space.values(one)[a.name] <= a.high for a in space.axes())
    np.testing.assert_allclose(moved, [0.1] * 8 + [0.25], atol=0.005)


def test_rates_are_drawn_on_a_logarithmic_scale():
    values = Space().values(np.full(9, 0.5))
    assert (values["lr"], values["server_lr"]) == pytest.approx((0.01, 1))
    assert (values["epochs"], values["batch_size"], values["momentum"]) == (3, 32, 0.45)


def test_the_worst_third_and_the_diverged_follow_the_best_third():
    rng, losses = np.random.default_rng(0), np.array([5, 1, 4, 0, 3, 2.0])
    pairs = successions(losses, 3, rng)
    assert {*pairs} == {0, 2} and {*pairs.values()} <= {1, 3}
    assert successions(np.array([math.inf] * 3 + [1.0]), 3, rng) == {0: 3, 1: 3, 2: 3}
    assert recent_loss([6, 4, 1]) == pytest.approx((6 / 3 + 4 / 2 + 1) / (1 / 3 + 1 / 2 + 1))


def test_a_global_step_leaves_the_best_alone_and_copies_weights_and_momentum(run):
    """The checkpoint before the last round shows the population after round 2."""
    settings = *SMALL, "rounds=3", "tune.interval=2", "tune.radius=0", "checkpoint_seconds=0"
    found = []
    for evolve in ("none", "global"):
        results = run(*settings, f"tune.evolve={evolve}")
        loaded = checkpoint.load_all(results.folder / "checkpoint")
        found.append(next(one for _, one in loaded if one.round == 2).state)
    (before, after), history = (own["members"] for own in found), found[0]["history"]
    best, *middle, worst = sorted(before, key=lambda n: history[0][n] / 2 + history[1][n])
    for number in (best, *middle):
        np.testing.assert_equal(after[number]["point"], before[number]["point"])
    for part in ("model", "optimizer"):
        parent, child = before[best]["state"][part], after[worst]["state"][part]
        assert parent and all(child[name].equal(tensor) for name, tensor in parent.items())
    assert (after[worst]["point"] != before[best]["point"]).any()


def test_local_evolution_moves_the_clients_toward_the_better_rate(run):
    """All rates here are too small, so a larger one always does better."""
    only_lr = {f"space.{name}": [] for name in Space.model_fields} | {"space.lr": [1e-3, 0.1]}
    settings = *SMALL, only_lr, "rounds=15", "tune.members=3", "tune.radius=0.4", "tune.reach=0.3"
    cohort = "clients.partition=iid", "clients.count=6", "clients.per_round=6", "train.batch_size=8"
    still, moved = (members(run(*settings, *cohort, f"tune.evolve={e}")) for e in ("none", "local"))
    assert np.mean([moved[n]["points"].mean() - still[n]["points"].mean() for n in still]) > 0.1


def test_a_divergent_member_is_replaced_at_the_first_global_step(run, monkeypatch):
    values = Space.values
    first = Breeder(Space(epochs=[1, 2]), generator(0, "tune start", 1, 0)).drawn()

    def wild(self, point):
        return values(self, point) | ({"lr": 1e30} if point[0] == first[0] else {})

    monkeypatch.setattr(Space, "values", wild)
    history = last_checkpoint(run(*SMALL, "tune.interval=2")).state["history"]
    assert [math.isinf(line[1]) for line in history] == [True, True, False, False, False, False]


@pytest.mark.parametrize(
    ("method", "spent"),
    [("fedpop", 5 * 6), ("halving", (9 + 3) * 2 + 2), ("fedpop-halving", (9 + 3) * 2 + 2)],
)
def test_a_run_keeps_to_its_budget_and_resumes(run, method, spent):
    settings = *SMALL, f"tune.method={method}", "tune.rungs=2", "tune.horizon=6"
    whole = run(*settings)
    assert whole.metrics["member_rounds"] == spent and whole.summary["client_updates"] == 3 * spent
    resumed = fedlab.resume(run(*settings, "rounds=3").folder, "rounds=6", quiet=True)
    assert model_bytes(resumed) == model_bytes(whole) and resumed.history == whole.history


def test_dropout_other_optimizers_and_local_scores_can_be_tuned(run):
    changes = "model.dropout=0.1 space.dropout=[0.2,0.3] strategy.name=fedadam tune.score=local"
    tuned = run(*SMALL, "rounds=2", "train.optimizer=adam", *changes.split())
    best = run(tuned.folder / "best.toml").config
    assert best["model"]["dropout"] == tuned.metrics["best_dropout"] >= 0.2
    assert best["server_optimizer"]["lr"] == tuned.metrics["best_server_lr"]


def test_the_command_tunes_any_supervised_experiment(tmp_path):
    done = call(
        *FEDLAB, "tune", "supervised", "rounds=2", "tune.members=2", "--out", tmp_path / "a"
    )
    assert done.returncode == 0 and "best.toml" in done.stdout + done.stderr
    assert "Validation loss by member" in (tmp_path / "a/report.html").read_text()
    assert len(fedlab.predict(tmp_path / "a", load_digits(as_frame=True).data[:3])) == 3
    assert "needs a supervised experiment" in call(*FEDLAB, "tune", "bandit").stderr


def test_real_sites_tune_as_the_simulation_does(run, sites):
    changes = "workload=fedpop", "strategy.name=fedprox", "data.validation_fraction=0.3"
    settings = scaffold(sites.data), *changes
    assert model_bytes(sites.run(*settings)) == model_bytes(run(*settings, workers=3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("strategy.name=scaffold", "each client keeps variables"),
        ("strategy.name=fedrep", "ranks global models"),
        ("privacy.epsilon=1.0", "losses steer the tuning"),
        ("sampler.name=uniform", "all members must train one cohort"),
        ("data.validation_fraction=0", "needs validation rows"),
        ("space.lr=[1,0.1]", r"write \[least, greatest\]"),
        ("space.dropout=[0,0.5]", "no dropout layer"),
        ("tune.method=halving", "does not fit the budget"),
    ],
)
def test_what_cannot_be_tuned_is_refused(run, change, message):
    with pytest.raises(InputError, match=message):
        run(*SMALL, change)


def test_a_run_in_which_all_diverge_says_so(run):
    with pytest.raises(RunError, match="every member has diverged"):
        run(*SMALL, "space.lr=[1e30,1e31]")

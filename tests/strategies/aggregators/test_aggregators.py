"""Each rule against Flower's, a library's, or its formula."""

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Message, Metadata, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower
from kit import SMALL, Awkward, assert_same_models, federation, quadratic, weight
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from sklearn.cluster import HDBSCAN

import fedlab
from fedlab.core import InputError
from fedlab.strategies.aggregators.flame import majority_cluster
from fedlab.testing import Quadratic, simulate

RNG = np.random.default_rng(0)
UPDATES = RNG.normal(1, 1, (10, 6)) * np.array([-6, 9, 1, 1, 1, 1, 1, 1, 1, 1])[:, None]
ROWS = RNG.integers(1, 6, 10)


def aggregated(name, updates=UPDATES, rows=ROWS, **settings):
    """One step of rate 1 takes each client from 0 to its centre."""
    clients = [Quadratic(u.tolist(), rows=int(n)) for u, n in zip(updates, rows, strict=False)]
    trace = simulate("fedavg", clients, "train.lr=1.0", {"aggregator": {"name": name} | settings})
    return np.array(trace.w[-1])


def by_flower(strategy, count):
    replies = [
        Message(
            content=RecordDict(
                {
                    "arrays": ArrayRecord([update]),
                    "metrics": MetricRecord({"num-examples": int(rows)}),
                }
            ),
            metadata=Metadata(1, "reply", node, 0, "request", "", 0.0, 60.0, "train"),
        )
        for node, (update, rows) in enumerate(zip(UPDATES[:count], ROWS, strict=False))
    ]
    return strategy.aggregate_train(1, replies)[0].to_numpy_ndarrays()[0]


@pytest.mark.parametrize("count", [9, 10])
@pytest.mark.parametrize(
    ("name", "settings", "theirs"),
    [
        ("median", {}, lambda: flower.FedMedian()),
        ("trimmed-mean", {"trim": 0.2}, lambda: flower.FedTrimmedAvg(beta=0.2)),
        ("krum", {"faulty": 2}, lambda: flower.Krum(num_malicious_nodes=2)),
        (
            "multi-krum",
            {"faulty": 2, "keep": 5},
            lambda: flower.MultiKrum(num_malicious_nodes=2, num_nodes_to_select=5),
        ),
    ],
)
def test_a_rule_agrees_with_flowers(name, settings, theirs, count):
    ours = aggregated(name, UPDATES[:count], **settings)
    np.testing.assert_allclose(ours, by_flower(theirs(), count), atol=1e-5)


def test_the_geometric_median_has_the_least_weighted_distance():
    best = minimize(lambda z: ROWS @ np.linalg.norm(UPDATES - z, axis=1), np.zeros(6)).x
    np.testing.assert_allclose(aggregated("geometric-median", iterations=200), best, atol=1e-3)


def test_the_norm_bound_shortens_only_long_updates():
    updates = np.array([[3.0, 4.0], [0.0, 1.0], [-20.0, 0.0]])
    assert aggregated("norm-bound", updates, [1, 2, 1], bound=2.5) == pytest.approx([-0.25, 1])
    assert aggregated("norm-bound", updates, [1, 2, 1]) == pytest.approx([-0.5, 1.5])


@pytest.mark.parametrize("seed", range(5))
def test_flame_finds_the_cluster_of_hdbscan(seed):
    points = np.random.default_rng(seed).normal(1, 1, (11 + seed, 5))
    distances = cdist(points, points, "cosine")
    distances = (distances + distances.T) * (1 - np.eye(len(points))) / 2
    settings = {"min_samples": 1, "allow_single_cluster": True, "metric": "precomputed"}
    labels = HDBSCAN(len(points) // 2 + 1, copy=True, **settings).fit_predict(distances)
    assert majority_cluster(distances).tolist() == (labels == 0).tolist()


def test_flame_clips_the_majority_to_the_median_length_and_adds_its_noise():
    updates = np.array([1.0, 2.0, 9.0, -3.0, -4.0])[:, None] * np.ones(400) / 20
    assert aggregated("flame", updates, noise=0.0) == pytest.approx(np.full(400, 2 / 20))
    assert aggregated("flame", updates, noise=0.1).std() == pytest.approx(0.3, rel=0.15)


def test_fltrust_takes_its_direction_and_length_from_the_servers_rows(run, tmp_path):
    """The server's step is (1, 0). Clients step by (4, 0), (3, 4) and (−5, 1)."""
    own = tmp_path / "own.csv"
    own.write_text("x0,x1,y\n1,0,0.5\n1,0,0.5\n")
    problem = federation([[8, 0, 0.25]], [[6, 8, 0.25]], [[-10, 2, 0.25]])
    aggregator = {"name": "fltrust", "data": {"path": str(own)}}
    result = run(problem, {"rounds": 1, "train.lr": 1.0, "aggregator": aggregator})
    expected = (np.array([1, 0]) + 0.6 * np.array([0.6, 0.8])) / 1.6
    assert result.state_dict()["weight"][0].tolist() == pytest.approx(expected, abs=1e-6)
    assert result.metrics["rejected"] == 1


@pytest.mark.parametrize(
    "name", ["median", "trimmed-mean", "krum", "multi-krum", "geometric-median", "norm-bound"]
)
def test_an_enormous_update_does_not_overflow_a_rule(run, name):
    problem = federation(*[[quadratic(1, c)] for c in (1, 1, 1.1, 1.2, 1.3)])
    attack = {"name": "boost", "scale": 1e37}
    result = run(problem, {"rounds": 1, "train.lr": 1.0, "attack": attack, "aggregator.name": name})
    assert 0.99 < weight(result) < 1.31


def test_buffers_get_their_median_and_a_small_cohort_still_counts(run):
    changes = {"model": {"name": Awkward}, "clients.per_round": 1, "train.batch_size": 0}
    problem = SMALL | {"model": {}, "data": SMALL["data"] | {"size_spread": 0.0}}
    assert_same_models(
        run(problem, changes), run(problem, changes, "aggregator.name=multi-krum"), 1e-6
    )


def test_a_run_resumes_between_two_adaptations_of_the_policy(run):
    table = {"name": "meta-stackelberg", "adapt_every": 2}
    whole, half = (run(SMALL, {"aggregator": table, "rounds": rounds}) for rounds in (6, 3))
    resumed = fedlab.resume(half.folder, "rounds=6", quiet=True)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["aggregator.name=krum", "aggregator.faulty=1"], "needs 5 clients in a round"),
        (["aggregator.name=median", "strategy.name=scaffold"], "needs the exact mean"),
        (["aggregator.name=fltrust", "aggregator.data.path=absent.csv"], "aggregator.data: "),
        (["aggregator.name=fedsku", "aggregator.detector.name=median"], "flags nobody"),
        (
            ["aggregator.name=fltrust", "privacy.name=local", "privacy.epsilon=5.0"],
            "borrows clients' rows",
        ),
    ],
)
def test_what_cannot_work_is_refused(run, changes, message):
    with pytest.raises(InputError, match=message):
        run(SMALL, *changes)


def test_on_digits_reversed_updates_break_fedavg_but_not_multi_krum(run):
    def accuracy(*changes):
        return run("supervised", "evaluate_every=50", *changes).metrics["test_accuracy"]

    attack = "attack.name=sign-flip", "attack.scale=4"
    clean = accuracy()
    assert clean > 0.9 and accuracy(*attack) < 0.5
    assert accuracy(*attack, "aggregator.name=multi-krum", "aggregator.faulty=4") > clean - 0.03

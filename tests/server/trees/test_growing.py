"""Edges, splits and whole forests, without a federation."""

from itertools import combinations

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from fedlab.clients.trees.training_rows import TrainingRows
from fedlab.server.trees.edges import agree_on_edges
from fedlab.server.trees.growing import grow
from fedlab.server.trees.splits import best_splits
from fedlab.workloads.trees import derivatives
from fedlab.workloads.trees.bins import Bins
from fedlab.workloads.trees.experiment import Trees


def edges_of(values, bins=255):
    values, asked = np.asarray(values, np.float32), []

    def count(cuts):
        asked.append(cuts[0])
        return [np.bincount(cuts[0].searchsorted(values, "right"), minlength=len(cuts[0]) + 1)]

    (edges,) = agree_on_edges(count, 1, bins)
    return edges, np.bincount(edges.searchsorted(values, "right")), asked


@pytest.mark.parametrize(("shift", "scale"), [(0, 1), (-1e4, 3), (1e-20, 1e-22), (1e30, 1e29)])
def test_bins_hold_about_equal_numbers_of_rows_at_any_scale(shift, scale):
    values = shift + scale * np.random.default_rng(0).lognormal(size=20_000)
    edges, rows, asked = edges_of(values, bins=50)
    assert 45 <= len(edges) <= 49 and (np.diff(edges) > 0).all()
    assert rows.min() > 0 and rows.max() < 2 * 400 and len(asked) <= 7


def test_a_common_value_takes_one_bin_and_leaves_the_others_to_the_rest():
    rng = np.random.default_rng(0)
    _, rows, _ = edges_of([*np.zeros(9000), *rng.uniform(1, 2, 1000)], bins=21)
    assert rows[0] == 9000 and len(rows) == 21 and rows[1:].max() < 100
    edges, _, _ = edges_of(np.repeat([-3, 0, 1, 2, 10], 40))
    assert edges == pytest.approx([-1.5, 0.5, 1.5, 6], abs=1e-5)


def test_cuts_do_not_close_in_on_the_values_of_single_rows():
    values = np.random.default_rng(0).normal(50, 10, 500).astype(np.float32)
    edges, _, asked = edges_of(values)
    cuts = np.concatenate([edges, *asked])
    assert len(edges) > 100 and not (cuts[cuts > 16] % (1 / 16)).any()


@pytest.mark.parametrize("values", [[], [7] * 50, [3.4e38] * 50, [-0.0, 0.0] * 25])
def test_a_column_without_two_values_has_no_edge(values):
    assert len(edges_of(values)[0]) == 0


def merit(sums):
    gradients, hessians = np.split(sums[1:], 2)
    return (gradients**2 / (hessians + 1e-6)).sum()


@pytest.mark.parametrize(("categorical", "outputs"), [(False, 1), (False, 3), (True, 1)])
def test_the_split_is_the_best_of_all_that_are_allowed(categorical, outputs):
    rng = np.random.default_rng(1)
    for _ in range(20):
        rows = rng.integers(10, 30, (7, 1))
        drawn = rng.normal(size=(7, outputs)), rng.uniform(0.1, 1, (7, outputs))
        histogram = np.hstack([rows, *(rows * own for own in drawn)])
        if categorical:
            sides = [[*own] for size in range(1, 7) for own in combinations(range(7), size)]
        else:
            sides = [[*range(first, end)] for first in (0, 1) for end in range(2, 7 + first)]
        total = histogram.sum(0)
        best = max(merit(left := histogram[own].sum(0)) + merit(total - left) for own in sides)
        bins = Bins.of([np.arange(5)], [categorical])
        found = best_splits(histogram[None], bins, Trees(l2=1e-6, min_leaf_rows=1))
        assert found.gain[0] == pytest.approx(best - merit(total))
        assert merit(found.left[0]) + merit(total - found.left[0]) == pytest.approx(best)
        assert found.left[0] == pytest.approx(histogram[found.goes_left[0, :7]].sum(0))


@pytest.mark.parametrize("subtract", [True, False])
@pytest.mark.parametrize("classify", [True, False])
def test_trees_equal_those_of_scikit_learn_on_the_same_bins(classify, subtract):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 30, (3000, 4)).astype(np.float32)
    y = np.sin(x[:, 0] / 4) + (x[:, 1] > 10) * x[:, 2] / 20 + rng.normal(0, 0.5, 3000)
    x[(rng.random(3000) < 0.2) & (y > 0), 3] = np.nan
    y = (y > 0.5) * 1.0 if classify else y
    kind = HistGradientBoostingClassifier if classify else HistGradientBoostingRegressor
    reference = kind(
        max_iter=8, max_depth=4, max_leaf_nodes=None, l2_regularization=1, early_stopping=False
    ).fit(x, y)
    bins = Bins.of([np.arange(29) + 0.5] * 4, [False] * 4)
    binned = bins.assign(x)
    kernel = derivatives.logistic if classify else derivatives.squared_error
    margins = np.full((3000, 1), np.log(y.mean() / (1 - y.mean())) if classify else y.mean())
    rows = TrainingRows(binned, bins)
    for _ in range(8):
        rows.start_tree(kernel(margins, y[:, None].astype(np.float32), np.ones((1, 2)))[0])
        grow(rows.histograms, bins, 1, Trees(depth=4), subtract)[0].add_to(margins, binned)
    expected = reference.decision_function(x) if classify else reference.predict(x)
    np.testing.assert_allclose(margins[:, 0], expected, atol=1e-5)

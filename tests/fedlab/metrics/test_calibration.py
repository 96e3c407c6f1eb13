import numpy as np
import pytest
import torch
from scipy.stats import norm

from fedlab.metrics.calibration import SmoothECE, error_at, histograms, residuals_of


def tables(predictions, outcomes):
    return histograms(torch.tensor(predictions).double(), torch.tensor(outcomes) > 0)


def scores(predictions, outcomes):
    return SmoothECE().pooled(tables(predictions, outcomes))


def reflected(t, f, sigma):
    images = [side * f + shift for side in (-1, 1) for shift in (-4, -2, 0, 2, 4)]
    return sum(norm.pdf(t[:, None], image, sigma) for image in images)


def test_a_constant_prediction_is_off_by_its_bias():
    assert scores([0.7, 0.7], [0, 1])["smooth_ece"] == pytest.approx(0.2, abs=1e-3)
    assert scores([0.0, 1.0], [1, 0])["smooth_ece"] > 0.45  # no mass is lost at the ends
    assert scores([1.0, 1.0], [0, 1])["smooth_ece"] == pytest.approx(0.5, abs=1e-3)


def test_it_does_not_jump_at_a_bins_edge():
    found = scores([0.499, 0.501], [0, 1])
    assert found["smooth_ece"] == pytest.approx(0.02, abs=0.005)
    assert found["binned_ece"] == pytest.approx(0.499, abs=1e-3)


def test_the_number_and_the_diagram_are_those_of_the_definition():
    rng = np.random.default_rng(0)
    f = rng.beta(0.5, 0.5, 300)
    y = (rng.random(300) < f**2).astype(float)
    sigma, t = scores(f, y)["smooth_ece"], (np.arange(500) + 0.5) / 500
    assert np.abs(reflected(t, f, sigma) @ (y - f)).mean() / 300 == pytest.approx(sigma, abs=5e-4)
    diagram, density = (plot.lines[0] for plot in SmoothECE().plots(tables(f, y)))
    kernel = reflected(np.array(diagram.x), f, sigma)
    assert diagram.y == pytest.approx(kernel @ y / kernel.sum(1), abs=1e-3)
    assert density.y == pytest.approx(kernel.mean(1), abs=1e-2)
    assert (np.array(diagram.low) < diagram.y).all() and (np.array(diagram.high) > diagram.y).all()


@pytest.mark.parametrize(("rows", "expected"), [(1000, 0.03), (10_000, 0.014), (100_000, 0.007)])
def test_calibrated_predictions_score_less_with_more_rows(rows, expected):
    draws = np.random.default_rng(0).random((8, 2, rows))
    found = np.mean([scores(f, chance < f)["smooth_ece"] for f, chance in draws])
    assert found == pytest.approx(expected, rel=0.2)
    residuals = residuals_of(tables(draws[0, 0], draws[0, 1] < draws[0, 0])["counts"].numpy())
    assert (np.diff(error_at(residuals, np.geomspace(0.002, 1, 30))) < 1e-12).all()


def test_clients_that_err_in_opposite_ways_are_calibrated_together():
    clients = [tables([0.5] * 10, np.arange(10) < positives) for positives in (3, 7)]
    for own in clients:
        assert SmoothECE().pooled(own)["smooth_ece"] == pytest.approx(0.2, abs=1e-3)
    both = {"counts": clients[0]["counts"] + clients[1]["counts"]}
    assert SmoothECE().pooled(both)["smooth_ece"] < 1e-3
    assert "not resolved" in SmoothECE().plots(both)[0].caption

"""Estimates from sums, against references that see every row."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import expit
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score
from statsmodels.stats.meta_analysis import combine_effects

from fedlab.core import Schema
from fedlab.protocol.disclosure import Disclosure
from fedlab.workloads.validation.estimates import normal, random_effects
from fedlab.workloads.validation.findings import measure
from fedlab.workloads.validation.predictor import Predictions
from fedlab.workloads.validation.sums import Validation, added

TWO = Schema("classification", ["no", "yes"], ())


def drawn(rows, seed, mean=0.0, spread=2.0, slope=1.0, intercept=0.0):
    rng = np.random.default_rng(seed)
    scores = rng.normal(mean, spread, rows)
    return scores, rng.random(rows) < expit(intercept + slope * scores)


def estimates(outputs, targets, schema=TWO, sites=1, min_count=1):
    validation, rules = Validation(schema), Disclosure(min_count=min_count)
    parts = zip(np.array_split(outputs, sites), np.array_split(targets, sites), strict=True)
    total = added(validation.sums(Predictions(*own), rules) for own in parts)
    found, calibration = measure(schema, validation.task.scored_labels(schema), total)
    return {one.metric: one.found for one in reversed(found)} | {"plot": calibration}


def delong(scores, events):
    """From every pair of rows."""
    wins = (np.sign(scores[events, None] - scores[~events]) + 1) / 2
    variance = sum(wins.mean(axis).var(ddof=1) / wins.shape[1 - axis] for axis in (0, 1))
    return wins.mean(), np.sqrt(variance)


def recalibrated(scores, events):
    line = sm.GLM(events, sm.add_constant(scores), sm.families.Binomial()).fit()
    shift = sm.GLM(events, np.ones(len(scores)), sm.families.Binomial(), offset=scores).fit()
    return (line.params[1], line.bse[1]), (shift.params[0], shift.bse[0])


def pair(estimate):
    return estimate.estimate, estimate.std_error


@pytest.mark.parametrize(("rows", "digits"), [(100, 9), (2000, 9), (300, 0)])
def test_sums_over_sites_give_the_estimates_of_the_pooled_rows(rows, digits):
    scores, events = drawn(rows, rows, mean=-0.5, slope=0.7, intercept=0.4)
    scores = scores.round(digits) + 0.01
    found = estimates(scores, events, sites=4)
    assert found["auroc"].estimate == pytest.approx(roc_auc_score(events, scores), abs=5e-4)
    assert found["auroc"].std_error == pytest.approx(delong(scores, events)[1], rel=5e-3)
    slope, intercept = recalibrated(scores, events)
    assert pair(found["calibration_slope"]) == pytest.approx(slope, abs=2e-3)
    assert pair(found["calibration_intercept"]) == pytest.approx(intercept, abs=2e-3)
    right = (scores > 0) == events
    for name, hits in (
        ("accuracy", right),
        ("sensitivity", right[events]),
        ("specificity", right[~events]),
    ):
        wilson = binomtest(int(hits.sum()), len(hits)).proportion_ci(method="wilson")
        assert (found[name].low, found[name].high) == pytest.approx(tuple(wilson))


def test_the_event_is_the_class_that_means_yes():
    scores, events = drawn(200, 0, intercept=1.0)
    swapped = estimates(-scores, ~events, Schema("classification", ["yes", "zero"], ()))
    expected = recalibrated(scores, events)[1][0]
    assert swapped["calibration_intercept"].estimate == pytest.approx(expected, abs=2e-3)


def test_the_curve_follows_a_miscalibration_that_bends():
    rng = np.random.default_rng(0)
    scores = rng.normal(0, 1.5, 20_000)
    found = estimates(scores, rng.random(20_000) < expit(scores + 0.1 * scores**2))["plot"]
    risk, observed, low, high = np.array(found.curve)
    log_odds = np.log(risk / (1 - risk))
    assert observed == pytest.approx(expit(log_odds + 0.1 * log_odds**2), abs=0.02)
    assert (low < observed).all() and (observed < high).all()
    assert [group["rows"] for group in found.groups] == pytest.approx([2000] * 10, abs=30)


def test_numbers_are_calibrated_by_least_squares():
    rng = np.random.default_rng(0)
    predicted = rng.normal(130, 10, 300)
    observed = 20 + 0.8 * predicted + rng.normal(0, 5, 300)
    schema = Schema("regression", ["pressure"], (), target_mean=[120.0], target_scale=[12.0])
    line = sm.OLS(observed, sm.add_constant(predicted)).fit()
    shift = sm.OLS(observed - predicted, np.ones(300)).fit()
    for min_count in (1, 5):
        found = estimates(predicted, observed, schema, sites=3, min_count=min_count)
        assert pair(found["calibration_slope"]) == pytest.approx((line.params[1], line.bse[1]))
        assert pair(found["calibration_intercept"]) == pytest.approx((*shift.params, *shift.bse))
        groups = found["plot"].groups
        assert sum(own["rows"] * own["observed"] for own in groups) == pytest.approx(observed.sum())


def test_of_many_classes_the_error_of_the_mean_is_an_upper_bound():
    rng, schema = np.random.default_rng(0), Schema("classification", ["a", "b", "c"], ())
    classes = rng.integers(3, size=(40, 150))
    logits = rng.normal(size=(40, 150, 3)) + np.eye(3)[classes]
    found = [estimates(*own, schema)["auroc"] for own in zip(logits, classes, strict=True)]
    chances = np.exp(logits[0]) / np.exp(logits[0]).sum(1, keepdims=True)
    exact = roc_auc_score(classes[0], chances, multi_class="ovr")
    assert found[0].estimate == pytest.approx(exact, abs=5e-4)
    assert 1 < found[0].std_error / np.std([one.estimate for one in found]) < 1.8


@pytest.mark.parametrize(
    ("scores", "events"),
    [([-2, -1, 1, 2], [0, 0, 1, 1]), ([1, 1, 1, 1], [0, 1, 0, 1]), ([-1, 1, 2], [1, 1, 1])],
    ids=["separated", "constant", "one outcome"],
)
def test_what_the_rows_do_not_tell_is_undefined(scores, events):
    found = estimates(np.array(scores, float), np.array(events))
    assert np.isnan(found["calibration_slope"].estimate) and np.isnan(found["auroc"].low)


def test_the_mean_of_sites_is_that_of_statsmodels():
    values, errors = np.array([0.2, 0.9, 1.4, 0.5]), np.array([0.1, 0.2, 0.15, 0.3])
    found = random_effects([*map(normal, values, errors)], bounded=False)
    expected = combine_effects(values, errors**2, method_re="dl", use_t=True)
    error = max(expected.sd_eff_w_re, expected.sd_eff_w_re_hksj)
    assert pair(found) == pytest.approx((expected.mean_effect_re, error))
    assert found.high - found.estimate == pytest.approx(3.182446 * error)


def test_a_threshold_of_5_moves_the_estimates_of_100_rows_little():
    errors = []
    for seed in range(30):
        rows = drawn(100, seed)
        exact, pooled = estimates(*rows), estimates(*rows, min_count=5)
        names = "auroc", "calibration_slope", "calibration_intercept", "accuracy"
        errors.append([abs(pooled[name].estimate - exact[name].estimate) for name in names])
    assert np.max(errors) > 0 and (np.max(errors, 0) < [0.01, 0.08, 0.02, 1e-9]).all()


@pytest.mark.long
@pytest.mark.parametrize("min_count", [1, 5])
def test_the_intervals_cover_the_truth(min_count):
    scores, events = drawn(1_000_000, 12345, slope=0.8)
    truth = {"auroc": roc_auc_score(events, scores), "accuracy": np.mean((scores > 0) == events)}
    truth |= {"calibration_slope": 0.8}
    found = [estimates(*drawn(100, seed, slope=0.8), min_count=min_count) for seed in range(600)]
    for name, value in truth.items():
        assert 0.925 < np.mean([own[name].low < value < own[name].high for own in found]) < 0.975

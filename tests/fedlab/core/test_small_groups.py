"""No count that leaves a site rests on 1 to min_count − 1 people, and none does by subtraction."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedlab.core import Schema
from fedlab.core.small_groups import least_rows
from fedlab.protocol.disclosure import Disclosure
from fedlab.workloads.validation.predictor import Predictions
from fedlab.workloads.validation.sums import Validation

RULES = Disclosure(min_count=5)
TWO = Validation(Schema("classification", ["no", "yes"], ()))


def assert_none_is_small(*counts, least=5):
    counts = np.concatenate([np.ravel(own) for own in counts])
    assert not ((counts != 0) & (counts < least)).any(), counts[counts != 0]


@given(st.integers(0, 80), st.floats(-3, 3), st.floats(0, 4), st.integers(0, 999))
def test_two_classes(rows, mean, signal, seed):
    rng = np.random.default_rng(seed)
    events = rng.random(rows) < rng.random()
    scores = rng.normal(mean + signal * (events - 0.5))
    scores = scores.round(seed % 4)  # with ties, and scores of exactly 0
    sent = TWO.sums(Predictions(scores, events), RULES)
    n, histograms = sent["scored:rows"], sent["scores"][0]
    assert_none_is_small(n, histograms, n - histograms.sum(1))
    assert not sent["spread"][sent["scores"] == 0].any()
    assert sent["withheld:scores"] == (
        rows >= 5 and any(0 < (events == y).sum() < 5 for y in (0, 1))
    )
    if n and not sent["withheld:outcomes"]:
        cells = [(events == y) & ((scores > 0) == said) for y in (0, 1) for said in (0, 1)]
        # Each cell of the confusion matrix is made of whole groups, so it cuts none.
        assert histograms.reshape(4, -1).sum(1).tolist() == [own.sum() for own in cells]
        assert_none_is_small(sent["outcomes"], n - sent["outcomes"].sum())
    else:
        assert not sent["outcomes"].any()


def test_the_margins_of_three_classes_do_not_give_a_cell_back():
    validation = Validation(Schema("classification", ["a", "b", "c"], ()))

    def withheld(confusion):
        actual, said = np.divmod(np.repeat(np.arange(9), np.ravel(confusion)), 3)
        return validation.sums(Predictions(np.eye(3)[said], actual), RULES)["withheld:outcomes"]

    # Nobody of class a is missed, so b taken for a is b's misses less c's false alarms: 2.
    assert withheld([[20, 0, 0], [2, 20, 6], [6, 6, 20]])
    assert not withheld([[20, 3, 3], [2, 20, 6], [6, 6, 20]])


@given(st.integers(0, 60), st.integers(0, 999))
def test_numbers(rows, seed):
    predicted, actual = np.random.default_rng(seed).normal(size=(2, rows))
    sent = Validation(Schema("regression", ["y"], ())).sums(Predictions(predicted, actual), RULES)
    assert_none_is_small(sent["predictions"])
    assert not sent["prediction_sums"][sent["predictions"] == 0].any()
    sums = [predicted.sum(), actual.sum()] if rows >= 5 else [0, 0]
    assert sent["prediction_sums"].sum(0) == pytest.approx(sums)


def test_the_threshold_counts_people():
    people = np.repeat(np.arange(60), 3)
    scores, events = people / 10 - 3.01, people % 2 == 0
    assert least_rows(people, 5) == 13
    assert_none_is_small(TWO.sums(Predictions(scores, events, people), RULES)["scores"], least=13)
    few = TWO.sums(Predictions(scores, people < 4, people), RULES)  # twelve rows of four people
    assert few["withheld:scores"] and not few["scores"].any()
    nothing = TWO.sums(Predictions(scores[:12], events[:12], people[:12]), RULES)
    assert not any(own.any() for own in nothing.values())


@pytest.mark.parametrize("errors", [0, 1, 3, 8])
def test_a_threshold_leaves_the_accuracy_exact(errors):
    events = np.arange(8) % 2 == 0
    scores = np.where(events ^ (np.arange(8) < errors), 2.0, -2.0)
    assert TWO.sums(Predictions(scores, events), RULES)["mean:accuracy"] == 8 - errors

"""Cox's partial likelihood of one stratum, with Efron's ties, and Harrell's concordance.

With r = exp(η), the k-th of d events at one time has the denominator
    Σ r over the rows at risk − (k / d) Σ r over those d events,   k = 0, …, d − 1.
"""

import numpy as np

from ..glm.families import Likelihood
from ..glm.newton import Sums

_SMALLEST_LOG = -600.0


class Cox(Likelihood):
    """The outcomes are the time and the event. Each client is a stratum."""

    ratio = "hazard_ratio"

    def sums(self, outcomes: np.ndarray, x: np.ndarray, eta: np.ndarray) -> Sums:
        # A shift changes nothing, and this one makes a column that is constant here exactly 0.
        centred = x - np.median(x, axis=0) if len(x) else x
        return partial_likelihood(outcomes[:, 0], outcomes[:, 1], centred, eta)

    def weight(self, eta: np.ndarray) -> np.ndarray:
        return np.exp(eta - eta.max(initial=-np.inf))

    def is_informative(self, outcomes: np.ndarray) -> bool:
        return bool(outcomes[:, 1].any())

    def totals(self, outcomes: np.ndarray, offset: np.ndarray) -> np.ndarray:
        return np.array([outcomes[:, 1].sum(), 0])


def partial_likelihood(time: np.ndarray, event: np.ndarray, x: np.ndarray, eta: np.ndarray) -> Sums:
    """Its negative logarithm, with the derivatives by the coefficients of `x`."""
    if not event.any():
        return Sums(0.0, np.zeros(x.shape[1]), np.zeros((x.shape[1],) * 2))
    order = np.argsort(-time, kind="stable")  # the latest first, so that a risk set is a prefix
    time, x, eta = time[order], x[order], np.maximum(eta[order] - eta.max(), _SMALLEST_LOG)
    events = np.flatnonzero(event[order])
    last_at_risk = np.searchsorted(-time, -time[events], side="right") - 1
    _, first, tie, size = np.unique(last_at_risk, True, True, True)
    share = (np.arange(len(events)) - first[tie]) / size[tie]

    risk = np.exp(eta)
    moments = risk[:, None] * np.column_stack([np.ones(len(x)), x])
    tied = np.add.reduceat(moments[events], first)[tie]
    totals = np.cumsum(moments, axis=0)[last_at_risk] - share[:, None] * tied
    denominator, means = totals[:, 0], totals[:, 1:] / totals[:, :1]

    # A row's share of each denominator that it is in, added up: its expected number of events.
    hazard = np.cumsum(np.bincount(last_at_risk, 1 / denominator, len(x))[::-1])[::-1]
    hazard[events] -= np.add.reduceat(share / denominator, first)[tie]
    expected = risk * hazard
    return Sums(
        float((np.log(denominator) - eta[events]).sum()),
        (means - x[events]).sum(0),
        x.T * expected @ x - means.T @ means,
    )


def concordant_pairs(time: np.ndarray, event: np.ndarray, eta: np.ndarray) -> tuple[float, int]:
    """Of the pairs in which one row is known to fail first: those in which it has the higher η,
    with half of those that tie, and all of them."""
    order = np.lexsort((event, -time))  # a row censored at an event's time outlived it
    time, event = time[order], event[order] > 0
    rank = np.unique(eta[order], return_inverse=True)[1]
    begins = np.r_[True, (np.diff(time) != 0) | (event[1:] != event[:-1])][: len(time)]
    outlived_by = np.maximum.accumulate(np.arange(len(time)) * begins)[event]

    def count(keys: np.ndarray, wanted: np.ndarray, ends: np.ndarray) -> int:
        """For each wanted key, the rows before its end that have it."""
        rows = np.sort(keys * len(keys) + np.arange(len(keys)))
        starts = wanted * len(keys)
        return int((np.searchsorted(rows, starts + ends) - np.searchsorted(rows, starts)).sum())

    own, lower = rank[event], 0
    # A lower rank first differs at a bit where it has 0, and the event's rank has 1.
    for bit in range(int(rank.max(initial=0)).bit_length()):
        has_bit = (own >> bit) % 2 == 1
        lower += count(rank >> bit, (own[has_bit] >> bit) - 1, outlived_by[has_bit])
    return lower + count(rank, own, outlived_by) / 2, int(outlived_by.sum())

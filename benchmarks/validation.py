"""How far validation from sums is from that of the rows, and how often its intervals are right.

    python benchmarks/validation.py [SAMPLES]

One site has log-odds from a normal distribution, and outcomes that follow them.
"""

import sys

import numpy as np
import statsmodels.api as sm
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from fedlab.core import Schema
from fedlab.protocol.disclosure import Disclosure
from fedlab.workloads.validation.findings import measure
from fedlab.workloads.validation.predictor import Predictions
from fedlab.workloads.validation.sums import Validation

SCHEMA = Schema("classification", ["no", "yes"], ())
METRICS = "auroc", "accuracy", "calibration_slope", "calibration_intercept"
CASES = (100, 0.0, 2.0), (100, -2.0, 1.5), (100, 0.0, 5.0), (1000, 0.0, 2.0)
"""The rows, and the mean and standard deviation of their log-odds."""


def drawn(rows: int, mean: float, spread: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    scores = rng.normal(mean, spread, rows)
    return scores, rng.random(rows) < expit(scores)


def from_rows(scores: np.ndarray, events: np.ndarray) -> list[float]:
    binomial = sm.families.Binomial()
    slope = sm.GLM(events, sm.add_constant(scores), binomial).fit().params[1]
    intercept = sm.GLM(events, np.ones(len(scores)), binomial, offset=scores).fit().params[0]
    return [roc_auc_score(events, scores), np.mean((scores > 0) == events), slope, intercept]


def from_sums(scores: np.ndarray, events: np.ndarray, min_count: int) -> np.ndarray:
    """By metric: the estimate and the ends of its interval."""
    sums = Validation(SCHEMA).sums(Predictions(scores, events), Disclosure(min_count))
    found = {one.metric: one.found for one in measure(SCHEMA, ["yes"], sums, drawn=False)[0]}
    return np.array([[found[m].estimate, found[m].low, found[m].high] for m in METRICS])


def main(samples: int) -> None:
    print("For", ", ".join(METRICS))
    for rows, mean, spread in CASES:
        scores, events = drawn(1_000_000, mean, spread, seed=samples)
        truth = np.array([roc_auc_score(events, scores), np.mean((scores > 0) == events), 1, 0])
        print(f"\n{rows} rows, {events.mean():.0%} events, AUROC {truth[0]:.2f}")
        cohorts = [drawn(rows, mean, spread, seed) for seed in range(samples)]
        exact = np.array([from_rows(*cohort) for cohort in cohorts])
        print("  standard deviation between samples", exact.std(0).round(3))
        for min_count in (1, 5):
            found = np.array([from_sums(*cohort, min_count) for cohort in cohorts])
            errors = found[..., 0] - exact
            print(f"  min_count {min_count}")
            print("    median error      ", np.nanmedian(errors, 0).round(4))
            print("    95% of errors under", np.nanquantile(np.abs(errors), 0.95, axis=0).round(4))
            print("    largest error     ", np.nanmax(np.abs(errors), 0).round(4))
            print("    no interval       ", np.isnan(found[..., 1]).sum(0))
            print(
                "    coverage          ",
                ((found[..., 1] < truth) & (truth < found[..., 2])).mean(0),
            )


if __name__ == "__main__":
    np.set_printoptions(suppress=True)
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)

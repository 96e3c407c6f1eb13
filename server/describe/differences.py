"""Standardized differences. They come from the published figures alone, and so add to no leak."""

from itertools import combinations

import numpy as np

from .cohort import OTHER, Cohort, Variable

AT_LEAST, ABOUT = "≥", "≈"


def largest_difference(cohort: Cohort, variable: Variable, kind: str) -> tuple[float, str]:
    """Over all pairs of groups, or of sites, with a sign for it unless it is exact."""
    strata = [at for at in cohort.shown(variable) if cohort.kinds[at] == kind]
    if variable.is_numeric:
        strata = [at for at in strata if variable.counts[at, -1] != cohort.rows[at]]
        mean, sd = variable.mean, variable.sd
        found = [of_means(mean[[*pair]], sd[[*pair]]) for pair in combinations(strata, 2)]
        partial, rough = np.isnan(found).any(), variable.rough[strata].any()
    else:
        counts, rows, rough = variable.counts, cohort.rows, variable.unsure[strata].any()
        if rough and variable.levels[-1:] == [OTHER]:  # thresholds fill it more in small strata
            counts, rows = np.delete(counts, -2, 1), rows - np.nan_to_num(counts[:, -2])
        shares = counts / np.where(rows, rows, np.nan)[:, None]
        found = [of_shares(shares[[*pair]]) for pair in combinations(strata, 2)]
        partial = np.isnan(shares[strata]).any()
    return float(np.fmax.reduce(found, initial=np.nan)), ABOUT if rough else AT_LEAST * bool(
        partial
    )


def of_means(mean: np.ndarray, sd: np.ndarray) -> float:
    """|m₁ − m₂| / √((s₁² + s₂²) / 2)"""
    distance, spread = abs(mean[0] - mean[1]), np.sqrt(np.square(sd).mean())
    if spread == 0:
        return np.inf if distance else 0.0
    return float(distance / spread)


def of_shares(shares: np.ndarray) -> float:
    """The Mahalanobis distance of Yang and Dalton 2012. Hidden levels count as one.

    With d = p − q and χ = Σ d² / ((p + q) / 2), its square comes to χ / (1 − χ / 4).
    """
    known = shares[:, ~np.isnan(shares).any(0)]
    if known.shape != shares.shape and not known.any():
        return np.nan
    p, q = np.column_stack([known, (1 - known.sum(1)).round(12)])
    used = p + q > 0
    chi = (2 * np.square(p - q)[used] / (p + q)[used]).sum()
    return np.inf if chi > 4 - 1e-9 else float(np.sqrt(chi / (1 - chi / 4)))

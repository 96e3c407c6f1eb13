"""The random-effects summary of the sites' own estimates, by DerSimonian and Laird's method."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class RandomEffects:
    estimate: float
    std_error: float
    tau_squared: float
    """The variance of the true effect between sites."""
    i_squared: float
    """The share of the estimates' spread that chance does not explain."""
    weights: np.ndarray
    """They add up to 1."""


def random_effects(estimates: np.ndarray, std_errors: np.ndarray) -> RandomEffects:
    """Of two sites or more."""
    fixed = std_errors**-2.0
    q = float(fixed @ (estimates - np.average(estimates, weights=fixed)) ** 2)
    excess = max(q - (len(estimates) - 1), 0.0)
    tau_squared = excess / float(fixed.sum() - fixed @ fixed / fixed.sum())
    weights = 1 / (std_errors**2 + tau_squared)
    return RandomEffects(
        float(np.average(estimates, weights=weights)),
        float(weights.sum() ** -0.5),
        tau_squared,
        excess / q if excess else 0.0,
        weights / weights.sum(),
    )

"""ε of repeated Gaussian mechanisms on Poisson samples, by `dp-accounting`'s Rényi accountant.

A multiplier here is the noise's standard deviation over the sensitivity.
"""

import json
import logging
from functools import lru_cache
from pathlib import Path

import numpy as np

from fedlab.base.errors import RunError
from fedlab.protocol.run_folder import write_atomically

ORDERS = (
    *(1 + quarter / 4 for quarter in range(1, 20)),
    *range(6, 33),
    *(36, 40, 48, 56, 64, 80, 96, 128, 192, 256, 512, 1024),
)
LEDGER_FILE = "privacy.json"


def epsilon(multiplier: float, rate: float, count: int, delta: float) -> float:
    from dp_accounting.rdp import compute_epsilon  # it takes a second to import

    return float(compute_epsilon(ORDERS, count * divergences(multiplier, rate), delta)[0])


@lru_cache
def calibrate(target: float, rate: float, count: int, delta: float) -> float:
    """The least multiplier, to 0.1%, with which `count` releases stay within the target."""
    from scipy.optimize import brentq

    def excess(exponent: float) -> float:
        return epsilon(2.0**exponent, rate, count, delta) - target

    high = 0
    while excess(high) > 0:
        high += 2
    low = high - 2
    while excess(low) <= 0:
        low -= 2
    found = brentq(excess, low, high, xtol=5e-4)
    while excess(found) > 0:
        found += 5e-4
    return float(2.0**found)


@lru_cache
def divergences(multiplier: float, rate: float) -> np.ndarray:
    """The Rényi divergence of one release, at each of `ORDERS`."""
    import dp_accounting as dp

    accountant, log = dp.rdp.RdpAccountant(ORDERS), logging.getLogger("absl")
    level, quiet = log.level, logging.NullHandler()
    logging.root.addHandler(quiet)  # or absl adds one of its own, which prints Flower's debugging
    log.setLevel(logging.ERROR)  # it warns of each order that it skips, which only raises ε
    try:
        accountant.compose(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(multiplier)))
    finally:
        log.setLevel(level)
        logging.root.removeHandler(quiet)
    # Rounding can give a divergence just below 0, which would read as ε = 0 for any count.
    return np.maximum(accountant.rdp, 1e-18)


def recorded_releases(folder: Path) -> int:
    path = folder / LEDGER_FILE
    try:
        return int(json.loads(path.read_bytes())["releases"]) if path.exists() else 0
    except (ValueError, LookupError, TypeError):
        raise RunError(f"{path} is damaged, so the ε that was spent is not known.") from None


def record_release(folder: Path, releases: int, spent: float, delta: float) -> None:
    """On real machines a round that fails has still shown its noise, so this comes first."""
    entry = {"releases": releases, "epsilon": spent, "delta": delta}
    write_atomically(folder / LEDGER_FILE, json.dumps(entry).encode())

"""Stages 2 and 3 on the server: whitening, pseudo pairs, and the loss of the metric M."""

import math

import numpy as np

from fedlab.core.trust_region import Loss
from fedlab.workloads.matching.search import Candidates

MIN_MARGIN = 1e-3


def whitener(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """(Σ + 0.01 I)^−½ for the pooled covariance. It turns with the key, so distances do not."""
    values, vectors = np.linalg.eigh(np.cov(np.vstack([x, y]), rowvar=False))
    return (vectors / np.sqrt(np.maximum(values, 0) + 0.01)) @ vectors.T


def pseudo_pairs(found: Candidates) -> tuple[np.ndarray, np.ndarray]:
    """The mutual nearest neighbours that no other row or column comes close to."""
    rows = np.flatnonzero(found.columns[:, 0] >= 0)
    rows = rows[found.margins(rows, np.zeros_like(rows)) > MIN_MARGIN]
    return rows, found.columns[rows, 0]


def scatter(differences: np.ndarray) -> np.ndarray:
    """C: how the two sides of the pairs differ, shrunk toward I and scaled to the trace of I."""
    width = differences.shape[1]
    raw = differences.T @ differences / max(len(differences), 1)
    shrunk = raw + (0.1 * np.trace(raw) / width + 1e-6) * np.eye(width)
    return shrunk * (width / np.trace(shrunk))


def metric_loss(c: np.ndarray) -> Loss:
    """L(M) = ½ tr(Mᵀ C M) − log det M, which is least where M Mᵀ = C⁻¹."""

    def loss(m: np.ndarray) -> tuple[float, np.ndarray]:
        sign, log_determinant = np.linalg.slogdet(m)
        if sign <= 0:
            return math.inf, np.zeros_like(m)
        pulled = c @ m
        return float(np.vdot(m, pulled) / 2 - log_determinant), pulled - np.linalg.inv(m).T

    return loss

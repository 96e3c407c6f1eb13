from collections.abc import Mapping
from typing import Self

import numpy as np
import torch
from pydantic import PrivateAttr
from scipy.fft import dct, idct
from torch import Tensor

from fedlab.core import Line, Metric, Multilabel, Plot, Rows, Schema, Task, generator
from fedlab.core.metric import classifying
from fedlab.core.small_groups import merge_bins

BINS, RESAMPLES = 2000, 200
CENTRES = (np.arange(BINS) + 0.5) / BINS
RESOLUTION = 3 / BINS
_HALVINGS = 14  # to within 10⁻⁴
_SHOWN = np.linspace(0, BINS - 1, 201).round().astype(int)


class SmoothECE(Metric):
    """The calibration error without bins to choose, and its reliability diagram.

        smECE_σ = ∫ |mean of K_σ(t, f) (y − f)| dt,   reported at the σ where smECE_σ = σ

    K is a Gaussian, reflected at 0 and 1. Of two classes, f is the positive one's probability; of
    more, the likeliest one's. Of labels, every row and label counts.

    Błasiok and Nakkiran 2024, "Smooth ECE: Principled Reliability Diagrams via Kernel Smoothing".
    """

    _positive: int | None = PrivateAttr(1)

    def fitted(self, schema: Schema, task: Task) -> Self:
        metric, labels = self.model_copy(), isinstance(task, Multilabel)
        metric._positive = None if labels else classifying(task, "smooth-ece").positive_class
        return metric

    def statistics(self, outputs: Tensor, rows: Rows) -> dict[str, Tensor]:
        outputs = outputs.double()
        if self._positive is None:
            return histograms(outputs.sigmoid(), rows.targets > 0)
        if outputs.shape[1] == 2:
            return histograms(outputs.softmax(1)[:, self._positive], rows.targets == self._positive)
        confidence, chosen = outputs.softmax(1).max(1)
        return histograms(confidence, chosen == rows.targets)

    def coarsened(self, statistics: Mapping[str, Tensor], least: int) -> dict[str, Tensor]:
        return {"counts": merge_bins(statistics["counts"], least, by_half=True)}

    def pooled(self, totals: Mapping[str, Tensor]) -> dict[str, float]:
        residuals = residuals_of(totals["counts"].numpy())
        binned = np.abs(residuals.reshape(10, -1).sum(1)).sum()
        return {"smooth_ece": float(fixed_point(residuals)), "binned_ece": float(binned)}

    def plots(self, totals: Mapping[str, Tensor]) -> list[Plot]:
        counts = totals["counts"].numpy()
        rows, sigma = counts.sum(), fixed_point(residuals_of(counts))
        draws = generator(0, "bootstrap").multinomial(rows, counts.ravel() / rows, RESAMPLES)
        draws = draws.reshape(RESAMPLES, *counts.shape)
        width = np.maximum(sigma, RESOLUTION)
        smooth, again = (smoothed(own, width)[..., _SHOWN] for own in (counts, draws))
        density, t = smooth.sum(0) * BINS / rows, CENTRES[_SHOWN].tolist()
        rate = np.where(density > 1e-3, _rate(smooth), np.nan)  # elsewhere no row tells it
        low, high = np.quantile(_rate(again), [0.025, 0.975], axis=0).tolist()
        caption = (
            f"smECE {sigma:.3f} ± {1.96 * fixed_point(residuals_of(draws)).std():.3f}. The band "
            f"and ± cover 95% of {RESAMPLES} resamples of the rows; not always the truth."
        )
        if sigma < RESOLUTION:
            caption += f" A value under {RESOLUTION} is not resolved."
        lines = [Line("observed", t, rate.tolist(), low, high), Line("calibrated", [0, 1], [0, 1])]
        across = "predicted probability"
        return [
            Plot("Reliability", across, lines, caption=caption),
            Plot("Density of predictions", across, [Line("", t, density.clip(0).tolist())]),
        ]


def histograms(predictions: Tensor, outcomes: Tensor) -> dict[str, Tensor]:
    """Of the predictions whose outcome was 0, and of those whose outcome was 1."""
    cells = outcomes * BINS + (predictions * BINS).long().clamp(0, BINS - 1)
    return {"counts": torch.bincount(cells.flatten(), minlength=2 * BINS).view(2, BINS)}


def residuals_of(counts: np.ndarray) -> np.ndarray:
    """Each bin's Σ (y − f), over the number of all rows."""
    return (counts[..., 1, :] - counts.sum(-2) * CENTRES) / counts.sum((-2, -1))[..., None]


def smoothed(values: np.ndarray, sigma: np.ndarray | float) -> np.ndarray:
    """Cosines are reflected at both ends already, and a Gaussian only damps each of them."""
    damping = np.exp(-0.5 * np.square(np.pi * np.multiply.outer(sigma, np.arange(BINS))))
    return idct(dct(values.astype(np.float64)) * damping)


def error_at(residuals: np.ndarray, sigma: np.ndarray | float) -> np.ndarray:
    return np.abs(smoothed(residuals, sigma)).sum(-1)


def fixed_point(residuals: np.ndarray) -> np.ndarray:
    """By bisection, since the error never rises with σ."""
    sigma = np.full(residuals.shape[:-1], 0.5)
    for halving in range(_HALVINGS):
        sigma = sigma + np.where(error_at(residuals, sigma) < sigma, -1, 1) / 2 ** (halving + 2)
    return sigma


def _rate(counts: np.ndarray) -> np.ndarray:
    return (counts[..., 1, :] / counts.sum(-2).clip(1e-12)).clip(0, 1)

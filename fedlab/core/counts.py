"""Tables of counts that add up over clients, and the metrics that follow from their sums."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

MAX_BINS, MIN_BINS, MAX_CELLS = 4096, 128, 1 << 19
_REACH = math.asinh(40)  # of the log-odds; float32 cannot tell such a probability from 1
NUMBER_BINS, _NUMBER_REACH = 1024, math.asinh(1e6)


def bin_of(values: Tensor, bins: int, reach: float = _REACH) -> Tensor:
    """Bins are narrow near 0, where most scores lie, and wider in the tails."""
    return ((values.asinh() / reach + 1) * (bins / 2)).clamp(0, bins - 1).long()


def bin_centres(bins: int) -> np.ndarray:
    """The log-odds in the middle of each bin."""
    return np.sinh(((np.arange(bins) + 0.5) / (bins / 2) - 1) * _REACH)


def count_labels(log_odds: Tensor, predicted: Tensor, actual: Tensor) -> dict[str, Tensor]:
    """From three arrays of rows by labels.

    `outcomes` has each label's true positives, false positives and false negatives. `scores` has
    each label's histograms of the log-odds, for its negative rows and for its positive rows.
    """
    cases = predicted & actual, predicted & ~actual, ~predicted & actual
    tables = {"outcomes": torch.stack([case.sum(0) for case in cases])}
    labels = actual.shape[1]
    if (bins := min(MAX_BINS, MAX_CELLS // labels)) >= MIN_BINS:
        cells = (torch.arange(labels) * 2 + actual) * bins + bin_of(log_odds, bins)
        counts = cells.flatten().bincount(minlength=labels * 2 * bins)
        tables["scores"] = counts.view(labels, 2, bins)
    return tables


def count_numbers(predicted: Tensor, actual: Tensor) -> dict[str, Tensor]:
    """From two numbers for each row, p and y.

    `predictions` is a histogram of p, and `prediction_sums` has Σp and Σy of each of its bins.
    `products` has Σp², Σpy and Σy² of all rows.
    """
    p, y = predicted.double(), actual.double()
    bins = bin_of(p.nan_to_num(), NUMBER_BINS, _NUMBER_REACH)
    sums = p.new_zeros(NUMBER_BINS, 2).index_add(0, bins, torch.stack([p, y], 1))
    return {
        "predictions": bins.bincount(minlength=NUMBER_BINS),
        "prediction_sums": sums,
        "products": torch.stack([p @ p, p @ y, y @ y]),
    }


def score_histograms(totals: Mapping[str, Tensor]) -> np.ndarray:
    """`scores`, with each group that a site has pooled spread out again, evenly about its mean."""
    counts = totals["scores"].numpy()
    if "spread" not in totals or not totals["spread"].any():
        return counts
    spread, centres = totals["spread"].numpy(), bin_centres(counts.shape[-1])
    *line, place = pooled = np.nonzero((spread > 0) & (counts > 0))
    reach = math.sqrt(3) * spread[pooled] / counts[pooled]
    ends = torch.from_numpy(centres[place] + np.outer([-1, 1], reach))
    low, high = bin_of(ends, len(centres)).numpy()
    widths = np.gradient(centres)
    covered = np.concatenate([[0], widths.cumsum()])
    density = counts[pooled] / (covered[high + 1] - covered[low])
    steps = np.zeros((*counts.shape[:-1], len(centres) + 1))
    np.add.at(steps, (*line, low), density)
    np.add.at(steps, (*line, high + 1), -density)
    spread_out = steps.cumsum(-1)[..., :-1] * widths
    return np.where(spread > 0, 0, counts) + np.where(spread_out > 1e-9, spread_out, 0)


def label_metrics(totals: Mapping[str, Tensor]) -> dict[str, float]:
    """Each is a mean over the labels for which it is defined."""
    metrics = {}
    if "scores" in totals:
        histograms = score_histograms(totals)
        used = np.flatnonzero(histograms.any((0, 1)))[::-1]  # from the highest score down
        negative, positive = histograms[:, :, used].transpose(1, 0, 2).astype(np.float64)
        hits, misses = positive.cumsum(1), negative.cumsum(1)
        # Rows in one bin count as tied.
        ordered = (negative * (hits - positive / 2)).sum(1)
        precision = (positive * hits / np.maximum(hits + misses, 1e-9)).sum(1)
        metrics["auroc"] = _mean_ratio(ordered, positive.sum(1) * negative.sum(1))
        metrics["auprc"] = _mean_ratio(precision, positive.sum(1))
    if "outcomes" in totals:
        metrics["f1"] = f1(totals["outcomes"])
    return metrics


def f1(outcomes: Tensor) -> float:
    true_positives, false_positives, false_negatives = outcomes.numpy()
    return _mean_ratio(2 * true_positives, 2 * true_positives + false_positives + false_negatives)


def _mean_ratio(above: np.ndarray, below: np.ndarray) -> float:
    defined = below > 0
    return float((above[defined] / below[defined]).mean()) if defined.any() else math.nan

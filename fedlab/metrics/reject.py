import math
from collections.abc import Mapping
from typing import Annotated, Literal, Self

import numpy as np
import torch
from pydantic import Field, PrivateAttr
from torch import Tensor

from fedlab.core import InputError, Line, Metric, Plot, Rows, Schema, Task, suggest
from fedlab.core.metric import classifying
from fedlab.core.small_groups import merge_bins

THRESHOLDS = torch.linspace(-3, 4, 2047, dtype=torch.float64).sinh().sigmoid()
"""The same for all clients, and closer together near 0 and 1, where certainties crowd."""
MAX_CLASSES = 256
_PLOTTED_CLASSES = 8


class RejectCurves(Metric):
    """Accuracy, precision and recall on the rows that a classifier is most certain of.

    Fischer and Wollstadt 2023, "Precision and Recall Reject Curves for Classification".
    """

    certainty: Literal["confidence", "relsim"] = "confidence"
    """The highest probability, or (d⁻ − d⁺) / (d⁻ + d⁺) for a model whose outputs are −log d."""
    positive: str | None = None
    """The class that precision and recall concern. By default task.positive, or else the rarest."""
    accepting: list[Annotated[int, Field(ge=1, le=100)]] = [80, 100]  # noqa: RUF012
    """The percentages of accepted rows at which the curves are reported as numbers."""

    _classes: list[str] = PrivateAttr(default_factory=list)
    _positive: int | None = PrivateAttr(None)

    def fitted(self, schema: Schema, task: Task) -> Self:
        metric, names, counts = self.model_copy(), schema.outputs, np.array(schema.class_counts)
        by_task = classifying(task, "reject-curves").positive
        if len(names) > MAX_CLASSES:
            raise InputError(f"reject-curves takes {MAX_CLASSES} classes, not {len(names)}.")
        if (name := self.positive or by_task) is None:
            metric._positive = _rarest(counts) if counts.any() else None
        elif name in names:
            metric._positive = names.index(name)
        else:
            raise InputError(f"reject-curves: there is no class '{name}'. {suggest(name, names)}")
        metric._classes = names
        return metric

    def statistics(self, outputs: Tensor, rows: Rows) -> dict[str, Tensor]:
        outputs = outputs.double()
        if self.certainty == "confidence":
            certainty = outputs.softmax(1).amax(1)
        else:
            best, second = outputs.topk(2).values.T
            certainty = ((best - second) / 2).tanh()
        return {"counts": confusion(certainty, outputs.argmax(1), rows.targets, outputs.shape[1])}

    def coarsened(self, statistics: Mapping[str, Tensor], least: int) -> dict[str, Tensor]:
        return {"counts": merge_bins(statistics["counts"], least)}

    def pooled(self, totals: Mapping[str, Tensor]) -> dict[str, float]:
        """At the highest threshold that accepts at least the share."""
        found = curves(totals["counts"], self._positive_in(totals["counts"]))
        return {
            f"{name}_accepting_{percent}": float(
                values[(found["accepted"] >= percent / 100).argmax()]
            )
            for percent in self.accepting
            for name, values in found.items()
            if name in ("accuracy", "precision", "recall")
        }

    def plots(self, totals: Mapping[str, Tensor]) -> list[Plot]:
        positive = self._positive_in(totals["counts"])
        found, across = curves(totals["counts"], positive), "share of rows accepted"
        x, shares = found.pop("accepted").tolist(), found.pop("by_class")
        quality = [Line(name, x, values.tolist()) for name, values in found.items()]
        shown = [*dict.fromkeys([positive, *range(len(shares))])][:_PLOTTED_CLASSES]
        by_class = [Line(self._classes[place], x, shares[place].tolist()) for place in shown]
        about = f"By {self.certainty}. Precision and recall concern '{self._classes[positive]}'."
        hidden = "The share of each class that is accepted. Recall ignores the rejected rows."
        return [
            Plot("Reject curves", across, quality, caption=about),
            Plot("Acceptance by class", across, by_class, caption=hidden),
        ]

    def _positive_in(self, counts: Tensor) -> int:
        held_out = (counts[0] + counts[2]).sum(1).numpy()
        return _rarest(held_out) if self._positive is None else self._positive


def confusion(certainty: Tensor, chosen: Tensor, actual: Tensor, classes: int) -> Tensor:
    """Each class's true positives, false positives and false negatives between the thresholds."""
    place, right = torch.bucketize(certainty, THRESHOLDS, right=True), chosen == actual
    bins = len(THRESHOLDS) + 1
    cases = (actual, right), (chosen, ~right), (actual, ~right)
    counts = [(own * bins + place)[kept].bincount(minlength=classes * bins) for own, kept in cases]
    return torch.stack(counts).view(3, classes, bins)


def curves(counts: Tensor, positive: int) -> dict[str, np.ndarray]:
    """A point for each threshold that accepts more rows, from the highest down. 0 / 0 is NaN."""
    table = counts.numpy()
    hits, alarms, misses = table[..., np.flatnonzero(table.any((0, 1)))[::-1]].cumsum(-1)
    actual = hits + misses
    accepted = actual.sum(0)
    with np.errstate(invalid="ignore"):
        return {
            "accepted": accepted / accepted[-1],
            "by_class": actual / actual[:, -1:],
            "accuracy": hits.sum(0) / accepted,
            "precision": hits[positive] / (hits + alarms)[positive],
            "recall": hits[positive] / actual[positive],
        }


def _rarest(counts: np.ndarray) -> int:
    return int(np.where(counts > 0, counts, math.inf).argmin())

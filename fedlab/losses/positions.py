"""Tasks with a class for each position of a row: each pixel, or each token."""

import math
from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedlab.core import Schema, Task
from fedlab.core.counts import f1
from fedlab.data.rows import IGNORED


class _Positions(Task):
    """A row's loss is its mean cross-entropy. Positions whose target is −100 do not count."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        scores, classes = self._flat(outputs, targets)
        losses = -scores.log_softmax(1).gather(1, classes.clamp(min=0)[:, None])[:, 0]
        return _row_means(losses, classes)

    def metrics(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        scores, classes = self._flat(outputs, targets)
        return {"row_accuracy": _row_means((scores.argmax(1) == classes).float(), classes)}

    def statistics(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Each class's true positives, false positives and false negatives."""
        scores, classes = self._flat(outputs, targets)
        counted, size = classes != IGNORED, scores.shape[1]
        chosen, actual = scores.argmax(1)[counted], classes[counted]
        right = chosen == actual
        cases = actual[right], chosen[~right], actual[~right]
        return {"outcomes": torch.stack([case.bincount(minlength=size) for case in cases])}

    def pooled(self, totals: Mapping[str, Tensor]) -> dict[str, float]:
        hits, _, misses = totals["outcomes"].sum(1).tolist()
        return {"accuracy": hits / (hits + misses) if hits + misses else math.nan}

    def predictions(self, outputs: Tensor, schema: Schema) -> dict[str, np.ndarray]:
        """The class numbers of a row's positions, with spaces between them."""
        chosen = self._scores(outputs).flatten(2).argmax(1).tolist()
        return {"prediction": np.array([" ".join(map(str, row)) for row in chosen], object)}

    def _classes_second(self, outputs: Tensor) -> Tensor:
        raise NotImplementedError

    def _scores(self, outputs: Tensor) -> Tensor:
        """A single score is the log-odds of class 1."""
        scores = self._classes_second(outputs)
        return (
            F.pad(scores.movedim(1, -1), (1, 0)).movedim(-1, 1) if scores.shape[1] == 1 else scores
        )

    def _flat(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Scores by (row, class, position), and classes by (row, position)."""
        if outputs.ndim < 3 or (scores := self._scores(outputs)).shape[2:] != targets.shape[1:]:
            raise ValueError(
                f"outputs of the shape {tuple(outputs.shape)} do not have a score for each class "
                f"and each position of targets of the shape {tuple(targets.shape)}"
            )
        return scores.flatten(2), targets.flatten(1).long()


class Segmentation(_Positions):
    """A class for each pixel or voxel, from outputs of rows × classes × height × width."""

    def pooled(self, totals: Mapping[str, Tensor]) -> dict[str, float]:
        """Means over the classes that occur or are predicted. Class 0 is the background."""
        outcomes = totals["outcomes"]
        return super().pooled(totals) | {
            "dice": f1(outcomes),
            "iou": _iou(outcomes),
            "foreground_dice": f1(outcomes[:, 1:]),
            "foreground_iou": _iou(outcomes[:, 1:]),
        }

    def _classes_second(self, outputs: Tensor) -> Tensor:
        return outputs


class Tagging(_Positions):
    """A class for each token, from outputs of rows × tokens × classes."""

    def pooled(self, totals: Mapping[str, Tensor]) -> dict[str, float]:
        return super().pooled(totals) | {"f1": f1(totals["outcomes"])}

    def _classes_second(self, outputs: Tensor) -> Tensor:
        return outputs.movedim(-1, 1)


def _row_means(values: Tensor, classes: Tensor) -> Tensor:
    counted = classes != IGNORED
    return values.where(counted, 0).sum(1) / counted.sum(1).clamp(min=1)


def _iou(outcomes: Tensor) -> float:
    unions = outcomes.sum(0).double()
    return float((outcomes[0] / unions)[unions > 0].mean())

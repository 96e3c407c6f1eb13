"""Sums over held-out rows on the clients, and what the server makes of their total."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedlab.core import Metric, Metrics, Plot, Reply, Rows, Schema, Task, find, scoring
from fedlab.core.scoring import Scores
from fedlab.core.small_groups import least_rows
from fedlab.data.sensitive import groups_of
from fedlab.protocol.disclosure import Disclosure
from fedlab.protocol.findings import Finding

from ..supervised.scorer import Scorer
from .findings import MEAN, POOLING, ROWS, SITES, WITHHELD, Sums, findings
from .predictor import Predictions


class Validation:
    """Both halves make one from the same schema: its `task` and `outputs`, and for numbers maybe
    `target_mean` and `target_scale`, which place the bins of the calibration plot."""

    def __init__(
        self, schema: Schema, task: Task | None = None, metrics: Sequence[Metric] = ()
    ) -> None:
        self.schema = schema
        self.task = task or find("task", schema.task)(name=schema.task).fitted(schema)
        self._scorer = Scorer(self.task, metrics, schema)

    @torch.no_grad()
    def sums(
        self, predictions: Predictions, rules: Disclosure, pooled: bool = True
    ) -> dict[str, np.ndarray]:
        """Arrays that add up over clients, and that obey the site's rules. Too few people give
        zeros. A site's `min_count` must apply to all that it sends, so send no other scores.

        Without `pooled` there are only the means over rows, which are cheap enough for each round.
        """
        outputs, targets = self._encoded(predictions)
        people, groups, rows = predictions.people, predictions.sensitive, len(targets)
        if rules.too_few(rows if people is None else len(np.unique(people))):
            outputs, targets, people, rows = outputs[:0], targets[:0], None, 0
        if not rows:
            groups = torch.zeros(0, len(groups_of(self.schema.sensitive)))
        if not outputs.isfinite().all():
            raise FloatingPointError("its predictions are not finite")
        tables, withheld = {}, []
        if pooled:
            tables = self._scorer.statistics(outputs, Rows(None, targets, sensitive=groups))
            withheld = self._scorer.coarsen(tables, least_rows(people, rules.min_count))
        means = self.task.metrics(outputs, targets) | {"loss": self.task.loss(outputs, targets)}
        sums: dict[str, Any] = {ROWS: rows, SITES: rows > 0}
        sums[POOLING] = rows > 0 and rules.min_count > 1
        for name, values in means.items():
            sums[MEAN + name] = values.double().sum()
        for name, table in tables.items():
            sums[name], sums[WITHHELD + name] = table.numpy(), rows > 0 and name in withheld
        return {name: np.asarray(own, np.float64) for name, own in sums.items()}

    def shapes(self, pooled: bool = True) -> dict[str, list[int]]:
        """Those of `sums`."""
        nothing = self.sums(Predictions.none(self.schema), Disclosure(), pooled)
        return {name: [*own.shape] for name, own in nothing.items()}

    def names(self, pooled: bool = True) -> list[str]:
        """Those of the metrics, without a prefix."""
        nothing = self.sums(Predictions.none(self.schema), Disclosure(), pooled)
        means = [name.removeprefix(MEAN) for name in nothing if name.startswith(MEAN)]
        return [*means, *self._numbers(nothing)]

    def metrics(self, total: Sums, prefix: str = "test_") -> Metrics:
        """Those that rest on all scored rows, as a supervised run names them."""
        if not total[ROWS]:
            return {}
        means = [name for name in total if name.startswith(MEAN)]
        found = {name.removeprefix(MEAN): float(total[name] / total[ROWS]) for name in means}
        found |= self._numbers(total)
        return {prefix + name: float(own) for name, own in found.items() if math.isfinite(own)}

    def findings(
        self, total: Sums, by_site: Mapping[str, Sums] | None = None, figure: bool = True
    ) -> list[Finding]:
        """The table of estimates and the calibration plot, for `write_findings`.

        Without `figure` the plot is only on the report's page, which saves loading Matplotlib.
        """
        labels = self.task.scored_labels(self.schema)
        return findings(self.schema, labels, total, by_site or {}, figure)

    def plots(self, total: Sums) -> list[Plot]:
        """Those of the further metrics, for `write_plots`."""
        return self._scorer.plots({f"/{n}": own for n, own in _whole(total).items()}, ())

    def _numbers(self, total: Sums) -> Metrics:
        whole, sent = _whole(total), sum(WITHHELD + name in total for name in total)
        return self._scorer.numbers(whole, complete=len(whole) == sent) if sent else {}

    def _encoded(self, predictions: Predictions) -> tuple[Tensor, Tensor]:
        outputs, targets = map(torch.as_tensor, (predictions.outputs, predictions.targets))
        outputs, schema = outputs.double(), self.schema
        if schema.task == "classification":
            if outputs.ndim == 1:
                outputs = torch.stack([torch.zeros_like(outputs), outputs], 1)
            return outputs, targets.long()
        outputs, targets = (t[:, None] if t.ndim == 1 else t for t in (outputs, targets.double()))
        if not schema.target_scale:
            return outputs, targets
        mean, scale = map(outputs.new_tensor, (schema.target_mean, schema.target_scale))
        return (outputs - mean) / scale, (targets - mean) / scale


def _whole(total: Sums) -> dict[str, Tensor]:
    """The tables that no site has withheld."""
    sent = [name for name in total if WITHHELD + name in total]
    return {name: torch.as_tensor(total[name]) for name in sent if not total[WITHHELD + name]}


def added(each: Iterable[Sums]) -> dict[str, np.ndarray]:
    first, *others = each
    return {name: sum((other[name] for other in others), own) for name, own in first.items()}


def sums_in(reply: Reply, prefix: str) -> dict[str, np.ndarray]:
    """Those of the metrics with this prefix, in the reply to a supervised run's scoring call."""
    scores = Scores.of(reply.metrics)
    sums: dict[str, Any] = {ROWS: reply.weight, SITES: len(reply.accepted)}
    sums[POOLING] = scores.counts.get(scoring.POOLING, 0)
    for mark, start, named in (
        (MEAN, prefix, scores.sums),
        ("", f"{prefix}/", reply.total),
        (WITHHELD, f"{prefix}/", scores.withheld),
    ):
        own = [name for name in named if name.startswith(start)]
        sums |= {mark + name.removeprefix(start): named[name] for name in own}
    return {name: np.asarray(own) for name, own in sums.items()}

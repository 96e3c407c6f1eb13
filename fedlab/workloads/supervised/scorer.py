"""A task and an experiment's metrics, as one set of tables that add up over clients."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fedlab.core import Groups, Metric, Metrics, Plot, Rows, Schema, Task
from fedlab.core.small_groups import to_withhold


class Scorer:
    """The tables of the first metric are named "0:NAME", and so on. The task's keep their names."""

    def __init__(self, task: Task, metrics: Sequence[Metric], schema: Schema) -> None:
        self._task = task
        self._metrics = {f"{place}:": one.fitted(schema, task) for place, one in enumerate(metrics)}

    def statistics(self, outputs: Any, rows: Rows) -> dict[str, Tensor]:
        tables = dict(self._task.statistics(outputs, rows.targets))
        for mark, metric in self._metrics.items():
            tables |= {mark + name: t for name, t in metric.statistics(outputs, rows).items()}
        return tables

    def coarsen(self, tables: dict[str, Tensor], least: int) -> list[str]:
        """Apply a site's threshold in place. Those that it names are withheld, and now zeros."""
        exact = self._of_task(tables)
        tables |= (pooled := self._task.coarsened(exact, least))
        if least == 1:  # its tables must still add up with those of the other sites
            return []
        withheld = to_withhold(exact, pooled, least)
        for mark, metric, own in self._of_metrics(tables):
            pooled = metric.coarsened(own, least)
            tables |= {mark + name: table for name, table in pooled.items()}
            if to_withhold(own, pooled, least):
                withheld += [mark + name for name in own | pooled]
        tables |= {name: torch.zeros_like(tables[name]) for name in withheld}
        return withheld

    def numbers(self, tables: Mapping[str, Tensor], complete: bool = True) -> Metrics:
        """From the tables of one prefix. NaN stands for what is not defined."""
        try:
            found = dict(self._task.pooled(self._of_task(tables)))
        except KeyError:
            if complete:
                raise
            found = {}
        for mark, metric, own in self._of_metrics(tables):
            for name, value in metric.pooled(own).items():
                found[f"{name}_{int(mark[:-1]) + 1}" if name in found else name] = value
        return found

    def pooled(self, totals: Mapping[str, Tensor], withheld: Collection[str]) -> Metrics:
        """From tables named PREFIX/NAME. A table that lacks some client's rows is not used."""
        return {
            prefix + name: float(value)
            for prefix, tables in _whole(totals, withheld).items()
            for name, value in self.numbers(tables, complete=not withheld).items()
            if math.isfinite(value)
        }

    def plots(self, totals: Mapping[str, Tensor], withheld: Collection[str]) -> list[Plot]:
        return [
            replace(plot, title=plot.title + " (global model)" * prefix.startswith("global"))
            for prefix, tables in _whole(totals, withheld).items()
            for _, metric, own in self._of_metrics(tables)
            for plot in metric.plots(own)
        ]

    def _of_task(self, tables: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: t for name, t in tables.items() if not name.startswith((*self._metrics,))}

    def _of_metrics(
        self, tables: Mapping[str, Tensor]
    ) -> Iterator[tuple[str, Metric, dict[str, Tensor]]]:
        for mark, metric in self._metrics.items():
            if own := {n.removeprefix(mark): t for n, t in tables.items() if n.startswith(mark)}:
                yield mark, metric, own


def _whole(totals: Mapping[str, Tensor], withheld: Collection[str]) -> Groups:
    return Groups.from_flat({name: t for name, t in totals.items() if name not in withheld})

"""The server half of `survival`. Round 1 counts the events, and later rounds fit Cox's model."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fedlab.core import Federation, InputError, Metrics, Schema, Tree
from fedlab.data.table import DATES, find_names
from fedlab.data.wording import counted
from fedlab.protocol.findings import write_findings
from fedlab.workloads.glm.newton import Newton
from fedlab.workloads.survival import grid
from fedlab.workloads.survival.experiment import SurvivalExperiment

from ..glm.levels import joint_levels
from ..glm.regression import RegressionServer, rows_used
from .findings import curve_findings

MAX_GROUPS = 20


class SurvivalServer(RegressionServer[SurvivalExperiment]):
    """The state also holds the `curves`: the sum of the clients' counts, and their `times`."""

    def agree(self, descriptions: list[Tree]) -> Tree:
        agreed, by = super().agree(descriptions), self.experiment.groups
        schema = Schema.from_tree(agreed["schema"])
        dates = [column.name for column in schema.columns if column.notation in DATES]
        if find_names([time := self.experiment.survival.time], dates) != [-1]:
            raise InputError(
                f"survival.time: '{time}' holds dates. Give the time since each row's start, as "
                f'in "I({time} - enrolled)".'
            )
        groups = joint_levels(by, (node["groups"] for node in descriptions), schema) if by else []
        if by and len(groups) > MAX_GROUPS:
            raise InputError(
                f"survival.by: '{by.name}' has more than {MAX_GROUPS} values. Make groups with a "
                'condition, as in "I(age >= 65)".'
            )
        self._times = descriptions[0].get("times")  # each node of a simulation has all rows
        return agreed | {"groups": groups}

    def prepare(self, agreed: Tree) -> None:
        super().prepare(agreed)
        self._groups = agreed["groups"]

    def round(self, state: Tree, federation: Federation) -> tuple[Tree, Metrics]:
        if "curves" not in state:
            state = {"curves": self._count(federation)}
        return super().round(state, federation) if len(self.design) else (state, {})

    def progress(self, fit: Newton) -> Metrics:
        return {"log_likelihood": -fit.loss}

    def events(self, totals: Mapping[str, np.ndarray]) -> float:
        return float(totals["outcomes"][0])

    def is_done(self, state: Tree) -> bool:
        return super().is_done(state) if len(self.design) else "curves" in state

    def finish(self, state: Tree, federation: Federation, folder: Path) -> Metrics:
        findings, metrics = curve_findings(state["curves"], self._groups, self.experiment)
        if len(self.design):
            found = self.coefficients(state, self.converged(state).covariance())
            pairs = self.sum(
                federation, "concordance", {"train": [2], "test": [2]}, found.estimates
            )
            for name, part in (("concordance", "train"), ("test_concordance", "test")):
                if pairs[part][1]:
                    metrics[name] = float(pairs[part][0] / pairs[part][1])
            rows, events = int(state["totals"]["rows"]), int(self.events(state["totals"]))
            metrics |= {"cox_rows": rows, "cox_events": events}
            remarks = [
                f"Cox regression of {counted(events, 'event')}, with Efron's method for ties and "
                "a baseline hazard for each site.",
                rows_used(rows, state["totals"]),
            ]
            findings += self.findings(state, federation, found, remarks)
        write_findings(folder, findings)
        return metrics

    def _count(self, federation: Federation) -> Tree:
        times, size = self._grid(federation), max(len(self._groups), 1)
        shapes = {"counts": [2, size, len(times)], "excess": [size], "covariance": [size, size]}
        shapes |= {name: [] for name in ("batched", "rounded", "left_out", "hidden")}
        total = self.with_unlabelled(self.sum(federation, "counts", shapes, times))
        if not (used := total["counts"].any((0, 1))).any():
            raise InputError("every row misses survival.time, survival.event or survival.by.")
        return total | {"counts": total["counts"][..., used], "times": times[used]}

    def _grid(self, federation: Federation) -> np.ndarray:
        chosen = self.experiment.survival.step
        if self._times is not None and not (chosen or self.experiment.secure_aggregation):
            return self._times
        needed = self.sum(federation, "horizon", {"steps": [len(grid.STEPS)]})["steps"]
        finest = grid.STEPS[np.flatnonzero(needed).max()]
        if chosen and chosen < finest:
            raise InputError(f"survival.step is too small for these times. Set {finest:g} or more.")
        return grid.regular_grid(chosen or finest, finest * grid.MAX_TIMES)

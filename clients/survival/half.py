"""The client half of `survival`: counts by group and time, and the steps of Cox's model."""

from typing import Any

import numpy as np

from fedlab.core import Client, InputError, Node, Tree
from fedlab.data.partition import rows_by_value
from fedlab.data.splits import TEST, TRAIN
from fedlab.protocol.disclosure import SiteRule
from fedlab.workloads.glm.frame import Frame
from fedlab.workloads.survival import grid
from fedlab.workloads.survival.cox import concordant_pairs
from fedlab.workloads.survival.curves import log_rank_sums
from fedlab.workloads.survival.experiment import SurvivalExperiment

from ..glm.regression import RegressionClients
from ..glm.rules import Rules
from ..tabular.half import summed


class SurvivalClients(RegressionClients[SurvivalExperiment]):
    def __init__(self, experiment: SurvivalExperiment, node: Node) -> None:
        super().__init__(experiment, node)
        self._read_curves()

    def read_outcomes(self, frame: Frame) -> np.ndarray:
        settings = self.experiment.survival
        time, event = map(frame.numbers, self.experiment.outcomes)
        if not ((time >= 0) & (time <= grid.LONGEST)).all():
            raise SiteRule(
                f"survival.time: '{settings.time}' has a value below 0 or above "
                f"{grid.LONGEST:.0e}. Correct it, or list its code for a missing value in "
                "data.missing."
            )
        if not np.isin(event, (0, 1)).all():
            raise SiteRule(
                f"survival.event: '{settings.event}' holds other values than 0 and 1. Say which "
                f'one is the event, as in "I({settings.event} == 2)".'
            )
        return np.column_stack([time, event])

    def describe(self, shard: range) -> Tree:
        by, found = self.experiment.groups, super().describe(shard)
        found["groups"] = self.levels(self._frame, [by])[by.name] if by else []
        # Real rows keep their times, so only a simulation's grid can be the times themselves.
        if self.node.simulated and len(times := np.unique(self._time)) <= grid.MAX_TIMES:
            found["times"] = times
        return found

    def prepare(self, agreed: Tree) -> None:
        super().prepare(agreed)
        self._read_curves()
        by, self._size = self.experiment.groups, max(len(agreed["groups"]), 1)
        self._group = self._frame.codes(by, agreed["groups"]) if by else self._time.astype(int) * 0
        if (self._group < 0).any():
            raise InputError("its rows have a group that the clients did not agree on.")
        owners = self.data.owners[TRAIN][self._frame.rows]
        self._owned = {int(owners[rows[0]]): rows for rows in rows_by_value(owners)}
        self._reported, people = self._time.copy(), self.people(self._frame)
        for rows in rows_by_value(2 * self._group + self._event):  # a real site has one client
            own = None if people is None else people[rows]
            least = self.node.disclosure.min_count
            self._reported[rows] = grid.in_batches(self._time[rows], own, least)

    @summed
    def horizon(self, client: Client) -> dict[str, Any]:
        """Which of a few round numbers is the first to exceed its times."""
        needed = grid.step_for(self._reported[self._own(client)])
        return {"steps": np.arange(len(grid.STEPS)) == needed}

    @summed
    def counts(self, client: Client) -> dict[str, Any]:
        own, times = self._own(client), client.payload
        places = grid.places_on(times, self._reported[own])
        # The site's own log-rank sums take its true times.
        distinct, exact = np.unique(self._time[own], return_inverse=True)
        excess, covariance = log_rank_sums(*self._counted(own, exact, len(distinct)))
        return {
            "counts": self._counted(own, places, len(times)),
            "batched": self.node.disclosure.min_count > 1,
            "rounded": (times[places] != self._reported[own]).any(),
            "left_out": self.data.sizes(np.array([client.id]))[0] - len(own),
            "hidden": self._hides_left_out,
            "excess": excess,
            "covariance": covariance,
        }

    @summed
    def concordance(self, client: Client) -> dict[str, Any]:
        pairs = {}
        for name, part in (("train", TRAIN), ("test", TEST)):
            rows = self.rows(client.id, part)
            time, event = rows.outcomes.T
            # Not by a matrix product, whose rounding can tell equal rows apart.
            eta = (rows.x * client.payload).sum(1) + rows.offset
            events = event.sum() if rows.people is None else len(np.unique(rows.people[event > 0]))
            is_told = not self.node.disclosure.too_few(events)
            pairs[name] = concordant_pairs(time, event, eta) if is_told else (0, 0)
        return pairs

    def _read_curves(self) -> None:
        by, disclosure = self.experiment.groups, self.node.disclosure
        self._frame = self.frame(self.experiment.always_needed)
        self._time, event = self.read_outcomes(self._frame).T
        self._event = event.astype(int)
        if disclosure.min_count == 1:
            return
        self.levels(self._frame, [*filter(None, [by])])
        rules = Rules(disclosure, self._frame, self.people(self._frame))
        rules.check_terms([(factor,) for factor in self.experiment.always_needed])
        if by and rules.has_few(2 * self._frame.factors[by].values + event):
            raise SiteRule(
                f"a group of '{by.name}' has some events or censored rows, but of fewer than "
                f"{disclosure.min_count} people. Merge groups with I(), remove survival.by, or "
                "run without this site."
            )

    def _own(self, client: Client) -> np.ndarray:
        return self._owned.get(client.id, np.empty(0, np.int64))

    def _counted(self, rows: np.ndarray, places: np.ndarray, size: int) -> np.ndarray:
        """The events and the censored rows, by group and time."""
        counts = np.zeros((2, self._size, size))
        np.add.at(counts, (1 - self._event[rows], self._group[rows], places), 1)
        return counts

"""Yin et al. 2018, "Byzantine-Robust Distributed Learning: Towards Optimal Statistical Rates"."""

from pydantic import Field
from torch import Tensor

from fedlab.core import Turn

from .rule import Cohort, RobustAggregator, median, trimmed_mean


class Median(RobustAggregator):
    """The median of each coordinate. Clients count alike."""

    def rule(self, cohort: Cohort, turn: Turn) -> Tensor:
        return median(cohort.updates)


class TrimmedMean(RobustAggregator):
    """The mean of each coordinate, without its largest and smallest values. Clients count alike."""

    trim: float = Field(0.2, ge=0, lt=0.5)
    """The share of clients to cut at each end, rounded down: β."""

    def rule(self, cohort: Cohort, turn: Turn) -> Tensor:
        return trimmed_mean(cohort.updates, int(self.trim * len(cohort.updates)))

"""What may be published of the sums: NaN stands wherever a figure is hidden or does not exist."""

from dataclasses import asdict, dataclass, field
from typing import Self

import numpy as np

from fedlab.core import Tree
from fedlab.workloads.describe.experiment import Describe

from .quantiles import multiples, round_step
from .suppression import hidden_counts, hidden_sums, strata

OVERALL, GROUP, SITE = "overall", "group", "site"
OTHER, MISSING = "(other)", "(missing)"
QUARTILES = [0.25, 0.5, 0.75]


def _none() -> np.ndarray:
    return np.empty(0)


@dataclass
class Variable:
    """Each array has a row for each stratum."""

    name: str
    levels: list[str]
    """The levels, or the bins of a histogram."""
    counts: np.ndarray
    """For each level, and then for the missing values."""
    unsure: np.ndarray
    """Which counts a site's threshold may have changed."""
    is_date: bool = False
    edges: np.ndarray = field(default_factory=_none)
    mean: np.ndarray = field(default_factory=_none)
    sd: np.ndarray = field(default_factory=_none)
    rough: np.ndarray = field(default_factory=_none)
    """Where the mean and the deviation are rounded, or rest on values that a site changed."""
    quantiles: np.ndarray = field(default_factory=_none)

    @property
    def is_numeric(self) -> bool:
        return bool(len(self.mean))


@dataclass
class Cohort:
    kinds: list[str]
    """Of each stratum: the whole cohort, then the groups, then the sites."""
    names: list[str]
    rows: np.ndarray
    by: str | None
    shares: list[float]
    """Those of the quantiles."""
    variables: list[Variable]
    remarks: list[str]
    coarse: bool = False
    """Whether a site has a threshold, so that quantiles and histograms are approximate."""

    def to_tree(self) -> Tree:
        return asdict(self)

    @classmethod
    def from_tree(cls, tree: Tree) -> Self:
        return cls(**tree | {"variables": [Variable(**one) for one in tree["variables"]]})

    def of_kind(self, kind: str) -> list[int]:
        return [at for at, own in enumerate(self.kinds) if own == kind]

    def shown(self, variable: Variable) -> list[int]:
        """The strata, less a lone group or site, and less the groups for `by` itself."""
        kinds = [GROUP, SITE] if variable.name != self.by else [SITE]
        return [
            0,
            *(at for kind in kinds if len(self.of_kind(kind)) > 1 for at in self.of_kind(kind)),
        ]

    def heading(self, stratum: int) -> str:
        name = self.names[stratum]
        return {OVERALL: "Overall", GROUP: f"{self.by} = {name}", SITE: name}[self.kinds[stratum]]


def categorical(
    name: str, levels: list[str], blocks: np.ndarray, unsure: np.ndarray, settings: Describe
) -> Variable:
    """`blocks` and `unsure` are by site, group and slot."""
    hidden = hidden_counts(blocks, settings.min_count, settings.hide_missing)
    counts, unsure = _published(blocks, hidden, unsure)
    if blocks[..., -2].any():
        return Variable(name, [*levels, OTHER], counts, unsure)
    return Variable(name, levels, np.delete(counts, -2, 1), np.delete(unsure, -2, 1))


def groups_by_site(name: str, levels: list[str], rows: np.ndarray, least: int) -> Variable:
    """The groups' sizes are published above their columns, so only those at sites can hide."""
    sites, groups = rows.shape
    blocks = np.concatenate([rows, np.zeros((sites, 1))], 1)[:, None]
    hidden = hidden_counts(blocks, least, keep_overall=True)
    overall, _, *by_site = np.where(hidden, np.nan, strata(blocks))
    counts = np.stack([overall, *np.full((groups, groups + 1), np.nan), *by_site])
    return Variable(name, levels, counts, np.zeros(counts.shape, bool))


def numeric(
    name: str, blocks: np.ndarray, changed: np.ndarray, moments: np.ndarray, settings: Describe
) -> Variable:
    """`blocks` are by site, group, and bin or missing. `moments` has the mean and the deviation."""
    least, unsure = settings.min_count, np.zeros(blocks.shape)
    unsure[..., -1] = changed
    suppressed = hidden_counts(blocks, least, settings.hide_missing)
    counts, unsure = _published(blocks, suppressed, unsure)
    sizes, groups = strata(blocks[..., :-1].sum(2)), blocks.shape[1]
    parts = np.split(sizes, [1, 1 + groups])
    hidden = np.concatenate([hidden_sums(own, least) for own in parts])
    mean, sd = np.where(hidden, np.nan, moments)
    # With all their digits, the means of the parts and of the whole would tell the parts' sizes.
    rounded = suppressed[:, -1] & ~np.isnan(mean)
    for at in np.flatnonzero(rounded):
        if (spread := np.fmax(sd[at], moments[1, 0])) > 0:
            step = round_step(least * spread / sizes[at])
            steps = np.round(mean[at] / step), max(np.round(sd[at] / step), sd[at] > 0)
            mean[at], sd[at] = multiples(np.array(steps), step)
    return Variable(name, [], counts, unsure, mean=mean, sd=sd, rough=rounded | unsure[:, -1])


def _published(
    blocks: np.ndarray, hidden: np.ndarray, unsure: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A site's 0 may stand for a few."""
    counts, unsure = strata(blocks), strata(unsure) > 0
    return np.where(hidden | (unsure & (counts == 0)), np.nan, counts), unsure

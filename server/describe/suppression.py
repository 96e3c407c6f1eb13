"""Which counts of a published table to hide, so that its totals do not give the small ones back.

For each small count, a linear program finds the cheapest other table that has the same totals, and
in which that count is not small. Every count in which the two tables differ is hidden, so a reader
cannot tell them apart. This is the sequential heuristic for complementary cell suppression.
"""

from functools import lru_cache

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

_MISSING_COST, _OVERALL_COST, _ZERO_COST = 5.0, 20.0, 50.0
_HIDDEN_COST, _NOTHING = 1e-3, 1e-6
_PARTNERS = 5


def strata(blocks: np.ndarray) -> np.ndarray:
    """From sums by site and group, those of the table's columns: overall, groups, and sites."""
    return np.concatenate([blocks.sum((0, 1))[None], blocks.sum(0), blocks.sum(1)])


def hidden_counts(
    blocks: np.ndarray, least: int, hide_missing: bool = True, keep_overall: bool = False
) -> np.ndarray:
    """Which of `strata(blocks)` to hide, for counts by site, group, and level or else missing.

    The reader may know the rows of each site in each group. No site or group may have from 1 to
    `least` − 1 rows.
    """
    counts = strata(blocks)
    hidden = (counts > 0) & (counts < least)
    hidden[:, -1] &= hide_missing
    if not hidden.any():
        return hidden
    used = counts[0] > 0  # a level that nobody has is known to be empty
    costs = (1 + np.log1p(counts)) * np.where(counts, 1, _ZERO_COST)
    costs[:, -1] *= _MISSING_COST
    costs[0] *= _OVERALL_COST
    search = _OtherTables(blocks[..., used], costs[:, used], hidden[:, used], keep_overall)
    for stratum, level in np.argwhere(hidden[:, used]):
        search.protect(stratum, level, least)
    hidden[:, used] = search.hidden
    return hidden


def hidden_sums(sizes: np.ndarray, least: int) -> np.ndarray:
    """Among parts of a published whole: those too small, and enough more to cover them."""
    hidden = (sizes > 0) & (sizes < least)
    covers = np.where(sizes >= least, sizes, np.inf)
    if 0 < sizes[hidden].sum() < least and np.isfinite(covers).any():
        hidden[covers.argmin()] = True
    return hidden


class _OtherTables:
    def __init__(
        self, blocks: np.ndarray, costs: np.ndarray, hidden: np.ndarray, keep_overall: bool
    ) -> None:
        self.hidden, self._costs = hidden.copy(), costs
        self._blocks, self._counts = blocks, strata(blocks)
        self._free = np.ones(hidden.shape, bool)
        self._free[0] = not keep_overall

    def protect(self, stratum: int, level: int, least: int) -> None:
        every = np.arange(self._counts.shape[1])
        # A reader may take a hidden count to be at least 1, so no count should have to vanish.
        for levels, floor in ((self._partners(stratum, level, least), 1), (every, 1), (every, 0)):
            target = stratum, levels.tolist().index(level)
            if (changed := self._changes(levels, target, least, floor)) is not None:
                self.hidden[:, levels] |= changed
                self.hidden[stratum] |= floor == 0
                return
        raise AssertionError("a stratum has `least` rows, and all of them may take one level")

    def _partners(self, stratum: int, level: int, least: int) -> np.ndarray:
        """The level, and a few that could give it rows cheaply: a program over all is slow."""
        spare, hidden = np.minimum(self._counts[stratum] - 1, least), self.hidden[stratum]
        is_free, elsewhere = hidden & (spare > 0), self.hidden.sum(0)
        best = np.lexsort((self._costs[stratum], -elsewhere, ~self.hidden[0], -spare, ~is_free))
        return np.union1d(best[:_PARTNERS], [level])

    def _changes(
        self, levels: np.ndarray, target: tuple[int, int], least: int, floor: int
    ) -> np.ndarray | None:
        """The unknowns: each block's change, then each published count's rise, then its fall."""
        blocks, counts, free = (
            own[..., levels] for own in (self._blocks, self._counts, self._free)
        )
        least_rise, most_rise = np.zeros(counts.shape), np.where(free, least, 0.0)
        most_fall = np.maximum(counts - floor, 0) * free
        least_rise[target], most_fall[target] = least - counts[target], 0
        bounds = Bounds(
            np.concatenate([-blocks, least_rise, np.zeros(counts.shape)], axis=None),
            np.concatenate([np.full(blocks.shape, least), most_rise, most_fall], axis=None),
        )
        costs = np.where(self.hidden, _HIDDEN_COST, self._costs)[:, levels]
        costs = np.concatenate([np.zeros(blocks.shape), costs, costs], axis=None)
        program = {"constraints": _totals(*blocks.shape), "bounds": bounds}
        for whole in (0, 1):  # the quicker program nearly always moves whole rows anyway
            found = milp(costs, integrality=whole, options={"mip_rel_gap": 0.5}, **program).x
            if found is None:
                return None
            if np.abs(found - found.round()).max() < _NOTHING:
                break
        rise, fall = found[blocks.size :].reshape(2, *counts.shape)
        return np.abs(rise - fall) > _NOTHING


@lru_cache(8)
def _totals(sites: int, groups: int, levels: int) -> LinearConstraint:
    """Blocks add up to the published counts, and each site keeps its rows in each group."""
    adding = strata(np.eye(sites * groups).reshape(sites, groups, -1))
    published = sparse.kron(adding, sparse.eye_array(levels))
    sizes = sparse.kron(sparse.eye_array(sites * groups), np.ones((1, levels)))
    same = sparse.eye_array(len(adding) * levels)
    equations = sparse.block_array([[published, -same, same], [sizes, None, None]], format="csc")
    equations.eliminate_zeros()
    return LinearConstraint(equations, 0, 0)

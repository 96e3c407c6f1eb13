"""Changes a site's values until each is shared by as many people as its threshold asks.

All answers are then computed from the changed values, so no choice of questions, and no difference
between answers, rests on fewer people.
"""

from dataclasses import dataclass

import numpy as np

from fedlab.protocol.disclosure import Disclosure, headcount


@dataclass
class Numbers:
    """One column of one group of rows, without what is missing."""

    values: np.ndarray
    """For means and deviations."""
    ranked: np.ndarray
    """For quantiles and histograms: sorted, with rare values as the mean of their run."""
    changed: bool = False
    """Whether `values` differ from the file's."""


def pool_rare(
    slots: np.ndarray, size: int, people: np.ndarray, rules: Disclosure
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's slot, with the rare ones as "other". Also the rows for which even that is rare."""
    other, rare = size - 2, rules.too_few(headcount(slots, size, people))
    pooled = np.where(rare[slots], other, slots)
    return pooled, (pooled == other) & _too_few(people[pooled == other], rules)


def level_counts(
    slots: np.ndarray, size: int, people: np.ndarray, rules: Disclosure
) -> tuple[np.ndarray, np.ndarray]:
    """The rows in each slot, and which of these counts may differ from the file's."""
    if rules.min_count == 1:
        return np.bincount(slots, minlength=size), np.zeros(size, bool)
    pooled, too_rare = pool_rare(slots, size, people, rules)
    counts = np.bincount(pooled[~too_rare], minlength=size)
    # Every 0 is in doubt alike, or the doubt would name the rare level.
    unsure = (counts == 0) & ((pooled != slots).any() | too_rare.any())
    if too_rare.any():  # left out, they would be the total less the rest
        unsure[counts.argmax()] = True
        counts[counts.argmax()] += too_rare.sum()
    return counts, unsure


def coarse_numbers(values: np.ndarray, people: np.ndarray, rules: Disclosure) -> Numbers:
    present = ~np.isnan(values)
    if rules.min_count == 1 or not present.any():
        return Numbers(values[present], np.sort(values[present]))
    if _too_few(people[present], rules):
        return Numbers(values[:0], values[:0], changed=True)
    found = _with_shared_values(values[present], people[present], rules)
    if not _too_few(people[~present], rules):
        return found
    filled = np.full((~present).sum(), found.ranked[len(found.ranked) // 2])
    return Numbers(np.append(found.values, filled), np.sort(np.append(found.ranked, filled)), True)


def _with_shared_values(values: np.ndarray, people: np.ndarray, rules: Disclosure) -> Numbers:
    distinct, place = np.unique(values, return_inverse=True)
    is_rare = rules.too_few(headcount(place, len(distinct), people))
    rare, ranked = np.flatnonzero(is_rare[place]), values.copy()
    if _too_few(people[rare], rules):  # the sum less all shared values would be theirs
        shared = distinct[~is_rare]
        ranked[rare] = shared[np.searchsorted((shared[1:] + shared[:-1]) / 2, values[rare])]
        return Numbers(ranked, np.sort(ranked), changed=True)
    rare = rare[np.argsort(values[rare], kind="stable")]
    runs = _runs(values[rare], people[rare], rules.min_count)
    ranked[rare] = (np.bincount(runs, values[rare]) / np.bincount(runs))[runs]
    return Numbers(values, np.sort(ranked))


def _runs(values: np.ndarray, people: np.ndarray, least: int) -> np.ndarray:
    """Of sorted values: runs of `least` people that keep ties whole. The rest join the last."""
    runs, run, members = [], 0, set()
    may_end = np.append(values[1:] > values[:-1], True)
    for person, is_last in zip(people.tolist(), may_end.tolist(), strict=False):
        runs.append(run)
        members.add(person)
        if is_last and len(members) >= least:
            run, members = run + 1, set()
    return np.minimum(np.array(runs, np.int64), run - 1)


def _too_few(people: np.ndarray, rules: Disclosure) -> bool:
    return bool(rules.too_few(len(np.unique(people))))

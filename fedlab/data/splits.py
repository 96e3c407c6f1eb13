"""Which rows train, validate and test: at random, by group or by date."""

import numpy as np
from scipy.sparse import coo_array

TRAIN, VALIDATION, TEST = range(3)


def at_random(rows: int, validation: float, test: float, rng: np.random.Generator) -> np.ndarray:
    return _cut(np.argsort(rng.permutation(rows)), validation, test)


def by_group(
    groups: np.ndarray, validation: float, test: float, rng: np.random.Generator
) -> np.ndarray:
    """Whole groups, drawn at random. How the groups are numbered does not matter."""
    _, first, group = np.unique(groups, return_index=True, return_inverse=True)
    return _cut(rng.permutation(len(first))[first.argsort().argsort()][group], validation, test)


def by_date(dates: np.ndarray, validation: float, test: float) -> np.ndarray:
    """The latest rows test, and those before them validate. Equal dates stay together."""
    return _cut(np.unique(-dates, return_inverse=True)[1], validation, test)


def joint_groups(groups: np.ndarray, people: np.ndarray) -> np.ndarray:
    """Groups that share a person become one."""
    from scipy.sparse.csgraph import connected_components  # it loads all of scipy.linalg

    first, second = (np.unique(own, return_inverse=True)[1] for own in (groups, people))
    size = 2 * len(first)
    links = coo_array((np.ones(len(first)), (first, len(first) + second)), (size, size))
    return connected_components(links, directed=False)[1][first]


def last_dates(dates: np.ndarray, people: np.ndarray) -> np.ndarray:
    """For each row, the date of its person's last row. So no training row is after the cut."""
    distinct, person = np.unique(people, return_inverse=True)
    last = np.full(len(distinct), -np.inf)
    np.maximum.at(last, person, dates)
    return last[person]


def _cut(ranks: np.ndarray, validation: float, test: float) -> np.ndarray:
    """The part of each row. The lowest ranks test, the next validate, and the last always trains.

    Each cut falls between two ranks, as near to its fraction of the rows as it can.
    """
    below = np.concatenate([[0], np.cumsum(np.bincount(ranks))[:-1]])
    wanted = round(test * len(ranks)), round(validation * len(ranks))
    tested = _nearest(below, wanted[0])
    validated = tested + _nearest(below[tested:] - below[tested], wanted[1])
    return np.select([ranks < tested, ranks < validated], [TEST, VALIDATION], TRAIN)


def _nearest(below: np.ndarray, rows: int) -> int:
    """At least one rank if any row is wanted and a rank can be spared."""
    return max(int(np.abs(below - rows).argmin()), int(rows > 0 and len(below) > 1))

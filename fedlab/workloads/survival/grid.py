"""The times at which events are counted, and how a site keeps each count above its threshold."""

import numpy as np

MAX_TIMES = 10_000
STEPS = np.array([float(f"{digit}e{power}") for power in range(-12, 13) for digit in (1, 2, 5)])
"""The grid's step is the smallest of these with which MAX_TIMES steps reach the last time."""
LONGEST = MAX_TIMES * STEPS[-1]


def step_for(times: np.ndarray) -> int:
    """A place in STEPS."""
    return int(np.searchsorted(STEPS * MAX_TIMES, times.max(initial=0)))


def regular_grid(step: float, horizon: float) -> np.ndarray:
    """From 0, and free of the rounding that would put 3 × 0.1 beside 0.3."""
    return np.array([float(f"{step * at:.12g}") for at in range(int(np.ceil(horizon / step)) + 1)])


def places_on(grid: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The first time of the grid that is not before each of these."""
    return np.minimum(np.searchsorted(grid, times), len(grid) - 1)


def in_batches(times: np.ndarray, people: np.ndarray | None, least: int) -> np.ndarray:
    """Each time replaced by that of its batch: neighbours in time, of at least `least` people.

    A batch stands at the mean of its times, or at a time that `least` people share.
    """
    if least == 1 or not len(times):
        return times
    people = np.arange(len(times)) if people is None else people
    order = np.argsort(times, kind="stable")
    batches: list[list[np.ndarray]] = [[]]
    waiting: set[int] = set()
    for tie in np.split(order, np.flatnonzero(np.diff(times[order])) + 1):
        batches[-1].append(tie)
        waiting |= {*people[tie].tolist()}
        if len(waiting) >= least:
            batches.append([])
            waiting = set()
    if len(batches) > 1:  # the last few join the batch before them
        rest = batches.pop()
        batches[-1] += rest
    moved = np.empty(len(times))
    for ties in batches:
        rows, largest = np.concatenate(ties), max(ties, key=len)
        is_shared = len({*people[largest].tolist()}) >= least
        moved[rows] = times[largest[0]] if is_shared else times[rows].mean()
    return moved

"""A node's logged events, read from its files or made from labelled rows."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.special import softmax
from torch import Tensor

from fedlab.core import InputError, Pool, Rows, generator
from fedlab.data.rows import select
from fedlab.data.spelling import recode
from fedlab.data.table import require_room
from fedlab.workloads.bandit import exploration
from fedlab.workloads.bandit.log import Outcomes
from fedlab.workloads.bandit.offline import Logger

MAX_GENERATED = 100_000_000


@dataclass
class Events:
    pool: Pool
    """The contexts, with the played arms as their targets."""
    probabilities: np.ndarray
    rewards: np.ndarray

    def with_targets(self, targets: Tensor, observed: Tensor | None = None) -> Pool:
        return replace(self.pool, rows=Rows(self.pool.rows.inputs, targets, observed))

    def available(self, events: np.ndarray) -> np.ndarray:
        """Which arms each of these events could have played, or True if all."""
        return np.array(True)

    def all_rewards(self, events: np.ndarray) -> np.ndarray | None:
        """Those of the arms that were not played too, if they are known."""
        return None


class RecordedEvents(Events):
    def __init__(self, pool: Pool, outcomes: Outcomes, arms: list[str]) -> None:
        super().__init__(pool, outcomes.probabilities, outcomes.rewards)
        sets, self._offers = outcomes.arm_sets, outcomes.offers
        require_room((len(sets), len(arms)), "the log's sets of arms")
        names = sorted({name for own in sets for name in own})
        places = recode(np.arange(len(names), dtype=float), names, arms)
        place = dict(zip(names, places.tolist(), strict=True))
        # An arm that nobody ever played is none of the policy's. It lands in the last column.
        self._sets = np.zeros((len(sets), len(arms) + 1), bool)
        for row, own in enumerate(sets):
            self._sets[row, [place[name] for name in own] or slice(None)] = True

    def available(self, events: np.ndarray) -> np.ndarray:
        return self._sets[self._offers[events], :-1]


class GeneratedEvents(Events):
    """Event e shows row e // repeats, and earns 1 if the row has the played label."""

    def __init__(self, pool: Pool, arms: int, logger: Logger, seed: int, part: int) -> None:
        inputs, times = pool.rows.inputs, logger.repeats
        if not isinstance(inputs, Tensor | csr_array):
            raise InputError("data.name: logs are made only from rows that are arrays of numbers.")
        if len(pool.rows) * times > MAX_GENERATED:
            raise InputError(f"logger.repeats: that is past the limit of {MAX_GENERATED:,} events.")
        labels = pool.rows.targets.numpy()
        self._labels = labels if labels.ndim == 2 else labels[:, None] == np.arange(arms)
        self._times = times
        odds = _logging_policy(inputs, arms, logger.skew, seed)
        rng = generator(seed, "logged arms", part)
        played = np.stack([exploration.draw(odds, rng) for _ in range(times)], 1).ravel()
        cells = np.arange(len(played)) // times, played
        rows = Rows(_Repeated(inputs, times), torch.from_numpy(played))
        members = (pool.members[:, None] * times + np.arange(times)).ravel()
        events = Pool(rows, members, pool.starts * times, pool.sizes * times)
        super().__init__(events, odds[cells], self._labels[cells].astype(np.float64))

    def all_rewards(self, events: np.ndarray) -> np.ndarray:
        return self._labels[events // self._times]


def _logging_policy(inputs: Tensor | csr_array, arms: int, skew: float, seed: int) -> np.ndarray:
    width = math.prod(inputs.shape[1:])
    flat = inputs.reshape(-1, width).numpy() if isinstance(inputs, Tensor) else inputs
    scores = flat @ generator(seed, "logging policy").standard_normal((width, arms))
    return softmax(skew * scores / scores.std(1, keepdims=True).clip(1e-12), axis=1)


@dataclass
class _Repeated:
    inputs: Any
    times: int

    def __getitem__(self, index: np.ndarray) -> Any:
        return select(self.inputs, torch.from_numpy(index // self.times))

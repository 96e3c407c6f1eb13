"""Picks clients that are online, and works out how their local work will end.

That depends on no model. So it is known before anyone trains, and only the clients whose update
will count are ever asked to: the others cost nothing, and their state cannot change.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from fedlab.base import randomness
from fedlab.core import LearningExperiment
from fedlab.core.clock import Clock

from .devices import Devices, ticks

REPORTS, LATE, DROPS_OUT = range(3)
_BYTES_PER_MBIT = 125_000


class ClientJob(NamedTuple):
    """One client's download, training and upload. Jobs sort by their end."""

    end: int
    lot: float
    """Breaks ties, which would otherwise favour low ids."""
    client: int
    round: int
    """The round whose model it has downloaded."""
    fate: int
    work: float
    """The share of its steps that it takes."""


class Dispatcher:
    """Serves one round. Row c mod n of `message_bytes` is what client c downloads and uploads."""

    def __init__(
        self,
        experiment: LearningExperiment,
        devices: Devices,
        sizes: np.ndarray,
        round: int,
        cohort: Sequence[int],
        message_bytes: np.ndarray,
    ) -> None:
        assert experiment.clock is not None
        self.clock: Clock = experiment.clock
        self.round, self.cohort, self.sent = round, cohort, 0
        self._train, self._seed = experiment.train, experiment.seed
        self._devices, self._sizes, self._bytes = devices, sizes, message_bytes
        self._rng = randomness.generator(self._seed, "dispatch", round)

    def start(
        self, wanted: int, now: int, busy: Collection[int] = ()
    ) -> tuple[list[ClientJob], int]:
        """Send out as many as are online and free. If too few, also say when the next one is."""
        count = len(self._sizes)
        wanted = min(wanted, count - len(busy))
        if wanted <= 0:
            return [], 0
        # While nobody is absent, these are the clients of a run without a clock.
        usual = wanted == len(self.cohort) and not self.sent
        drawn = np.array(self.cohort) if usual else self._rng.choice(count, wanted, replace=False)
        while True:
            free = drawn[np.array([client not in busy for client in drawn.tolist()])]
            waits, stays = self._devices.window(free, now)
            online = np.flatnonzero(waits == 0)[:wanted]
            if len(online) == wanted or len(drawn) == count:
                break
            drawn = self._rng.choice(count, min(4 * len(drawn), count), replace=False)
        jobs = self._jobs(free[online], now, stays[online])
        return jobs, now + int(waits[waits > 0].min()) if len(online) < wanted else 0

    def _jobs(self, clients: np.ndarray, now: int, stays: np.ndarray) -> list[ClientJob]:
        clock, (down, up) = self.clock, self._bytes.take(clients, axis=0, mode="wrap").T
        luck = randomness.streams(self._seed, "luck", clients, self.round, self.sent)
        lot, reach, dropout, moment = randomness.uniform(luck[:, None], np.arange(1, 5)).T
        self.sent += len(clients)
        speed, download, upload = self._devices.rates(clients)
        steps, rows = self._effort(self._sizes[clients])
        transfer = (down / download + up / upload) / _BYTES_PER_MBIT
        compute = rows / speed * np.exp(clock.jitter * randomness.normal(luck, 1)[:, 0])
        work, limit = np.ones(len(clients)), clock.deadline or math.inf
        if clock.stragglers:
            share = int(clock.stragglers * len(clients) + self._rng.random())  # right on average
            slow = self._rng.permutation(len(clients)) < share
            compute = np.maximum(compute, slow * (limit - transfer) / np.maximum(reach, 1e-9))
        if clock.partial_work:
            fitting = np.floor(steps * (limit - transfer) / np.maximum(compute, 1e-12) + 1e-9)
            work = np.clip(fitting, 1, steps) / steps
        takes = np.maximum(ticks(transfer + work * compute), 1)
        allowed = max(int(ticks(limit)), 1)
        fate, takes = np.where(takes > allowed, LATE, REPORTS), np.minimum(takes, allowed)
        vanishes = np.where(dropout < clock.dropout, (moment * takes).astype(np.int64), takes)
        lasts = np.minimum(vanishes, stays)
        fate[lasts < takes] = DROPS_OUT
        columns = lasts, lot, clients, fate, work
        return [
            ClientJob(now + lasted, lot, client, self.round, fate, work)
            for lasted, lot, client, fate, work in zip(*(c.tolist() for c in columns), strict=True)
        ]

    def _effort(self, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The steps and the rows of each client's whole local work."""
        train = self._train
        width = np.minimum(sizes, train.step_rows) if train.step_rows else sizes
        if train.steps:
            return np.full(len(sizes), train.steps), train.steps * width
        batches = -(-sizes // np.maximum(width, 1))
        return train.epochs * np.maximum(batches, 1), train.epochs * sizes


class Outcome(NamedTuple):
    """What became of a round."""

    end: int
    reports: list[ClientJob]
    lost: list[ClientJob]
    under_way: list[ClientJob]

"""Each client's speed, bandwidth and hours. They are keyed, so only a cohort's are worked out.

Times are whole microseconds: sums are exact, and so are ties.
"""

import zlib
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from fedlab.base import randomness
from fedlab.core import InputError
from fedlab.core.clock import MAX_SECONDS, Clock

from .trace import RATES, Trace, devices_of, read_trace

SECOND = 1_000_000
DAY = 86_400
_FOREVER = 1 << 52


def ticks(seconds: ArrayLike) -> np.ndarray:
    return np.rint(np.minimum(seconds, MAX_SECONDS) * SECOND).astype(np.int64)


class Devices:
    def __init__(self, clock: Clock, seed: int, names: list[str]) -> None:
        self._clock, self._seed = clock, seed
        blank = Trace([""], np.full((len(RATES), 1), np.nan), np.empty((0, 3)))
        self.trace = trace = read_trace(Path(clock.trace)) if clock.trace else blank
        self._device = devices_of(trace, names)
        length = trace.windows[:, 2].max(initial=0)
        self._period = max(int(ticks(clock.period or length or DAY)), 1)
        if ticks(length) > self._period:
            raise InputError(
                f"clock.period is {clock.period:g} s, but clock.trace spans {length:g} s. "
                "Raise it, or remove it."
            )
        self.always_online = clock.availability == 1 and not length
        # A device without windows has the distribution's one, at each client's own hour.
        self._shifted = np.ones(len(trace.names), bool)
        self._shifted[trace.windows[:, 0].astype(int)] = False
        share = max(round(clock.availability * self._period), 1)
        windows = [[device, 0, share] for device in np.flatnonzero(self._shifted).tolist()]
        listed = np.column_stack([trace.windows[:, 0].astype(int), ticks(trace.windows[:, 1:])])
        device, self._starts, self._ends = _joined(windows + listed.tolist(), self._period).T
        self._order = device + 1j * self._ends  # complex numbers sort as pairs do

    def rates(self, clients: np.ndarray) -> np.ndarray:
        """The speed, the download and the upload of each client, as three rows."""
        clock = self._clock
        compute, link = randomness.normal(self._streams(clients), 2).T.astype(np.float64)
        link = np.exp(clock.bandwidth_spread * link)
        speed = clock.speed * np.exp(clock.speed_spread * compute)
        given = self.trace.rates[:, self._device.take(clients, mode="wrap")]
        return np.where(np.isnan(given), [speed, clock.download * link, clock.upload * link], given)

    def digest(self) -> str:
        """Of the trace, so that a run does not resume with another."""
        return str(zlib.crc32(self.trace.rates.tobytes() + self.trace.windows.tobytes()))

    def window(self, clients: np.ndarray, now: int) -> tuple[np.ndarray, np.ndarray]:
        """How long until each client is online, which may be 0, and until it then goes offline."""
        if self.always_online:
            return np.zeros(len(clients), np.int64), np.full(len(clients), _FOREVER)
        device = self._device.take(clients, mode="wrap")
        hour = (randomness.uniform(self._streams(clients), 1) * self._period).astype(np.int64)
        local = (now % self._period + hour * self._shifted[device]) % self._period
        place = np.searchsorted(self._order, device + 1j * local, side="right")
        return np.maximum(self._starts[place] - local, 0), self._ends[place] - local

    def _streams(self, clients: np.ndarray) -> np.ndarray:
        return randomness.streams(self._seed, "device", clients)


def _joined(windows: list[list[int]], period: int) -> np.ndarray:
    """Two periods' windows in order, with those that touch made one."""
    later = [[device, start + period, end + period] for device, start, end in windows]
    joined: list[list[int]] = []
    for device, start, end in sorted(windows + later):
        if joined and joined[-1][0] == device and start <= joined[-1][2]:
            joined[-1][2] = max(joined[-1][2], end)
        else:
            joined.append([device, start, end])
        if joined[-1][2] - joined[-1][1] >= period:
            joined[-1][2] = _FOREVER
    return np.array(joined)

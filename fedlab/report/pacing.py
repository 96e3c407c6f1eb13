"""Spaces out work that follows a run, so that it takes a bounded share of the time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

LEAST_PAUSE_S = 3.0
_SHARE = 0.02


class Pace:
    def __init__(self) -> None:
        self._due = time.monotonic() + LEAST_PAUSE_S

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    @contextmanager
    def timed(self) -> Iterator[None]:
        """The longer the work takes, the later it is due again."""
        started = time.monotonic()
        yield
        ended = time.monotonic()
        self._due = ended + max(LEAST_PAUSE_S, (ended - started) / _SHARE)

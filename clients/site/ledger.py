"""What a site has spent of an ε that is a total over all runs.

The operator picks each run's noise after seeing the earlier runs. Rényi divergences still add up
then, but only at one order that was fixed beforehand (Feldman and Zrnic, "Individual Privacy
Accounting via a Rényi Filter"). So the first upload fixes the order, and the ledger is one sum.
"""

import fcntl
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import BaseModel, Field, ValidationError, model_validator

from fedlab.core import SiteRule
from fedlab.core.accounting import ORDERS
from fedlab.protocol.run_folder import write_atomically


class Spent(BaseModel):
    uploads: int = Field(ge=0)
    divergence: float = Field(ge=0, allow_inf_nan=False)


class _Entries(BaseModel):
    order: float
    runs: dict[str, Spent]

    @model_validator(mode="after")
    def _has_a_known_order(self) -> Self:
        ORDERS.index(self.order)
        return self


class Ledger:
    """`divergences` are those of one upload, at each of `ORDERS`. The whole budget is 1."""

    def __init__(self, path: Path, epsilon: float, delta: float) -> None:
        self._path = path
        # The conversion that `accounting.epsilon` applies, solved for the divergence.
        orders = np.array(ORDERS, float)
        self._allowed = epsilon - np.log1p(-1 / orders) + np.log(delta * orders) / (orders - 1)

    def shares(self) -> dict[str, float]:
        """The part of the budget that each run has spent."""
        if (entries := self._read()) is None:
            return {}
        return {run: self._share(own.divergence, entries) for run, own in entries.runs.items()}

    def still_needed(self, run: str, divergences: np.ndarray, uploads: int) -> float:
        """The part of the budget that takes this run to so many uploads."""
        entries = self._read() or self._opened(divergences)
        done = entries.runs[run].uploads if run in entries.runs else 0
        if uploads <= done:
            return 0.0
        return self._share((uploads - done) * divergences[ORDERS.index(entries.order)], entries)

    def spend(self, run: str, divergences: np.ndarray) -> bool:
        """Put one upload on disk, and say so, if the budget has room for it."""
        with self._locked():
            entries = self._read() or self._opened(divergences)
            cost = float(divergences[ORDERS.index(entries.order)])
            total = cost + math.fsum(own.divergence for own in entries.runs.values())
            if not self._share(total, entries) <= 1:
                return False
            own = entries.runs.setdefault(run, Spent(uploads=0, divergence=0))
            own.uploads, own.divergence = own.uploads + 1, own.divergence + cost
            write_atomically(self._path, entries.model_dump_json(indent=2).encode())
        return True

    def _share(self, divergence: float, entries: _Entries) -> float:
        allowed = self._allowed[ORDERS.index(entries.order)]
        return float(divergence / allowed) if allowed > 0 else math.inf

    def _opened(self, divergences: np.ndarray) -> _Entries:
        """With the order at which the budget holds the most uploads like the first."""
        return _Entries(order=ORDERS[int(np.argmax(self._allowed / divergences))], runs={})

    def _read(self) -> _Entries | None:
        try:
            return _Entries.model_validate_json(self._path.read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, ValidationError):
            raise SiteRule(
                f"its {self._path.name} is damaged, so the ε that it has spent is not known."
            ) from None

    @contextmanager
    def _locked(self) -> Iterator[None]:
        folder = os.open(self._path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield
            os.fsync(folder)  # or a power cut could bring the old file back
        finally:
            os.close(folder)

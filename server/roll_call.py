"""Before a run on real machines: which sites have answered, and how long to wait for the rest."""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence

from fedlab.core import RunError, Tree
from fedlab.protocol import wire

from .nodes import Failure
from .transport import INTERRUPTED

WAIT_TO_CONNECT_S = 300.0
WAIT_FOR_APPROVAL_S = 86_400.0
WAIT_AFTER_REFUSAL_S = 30.0  # for the others, so that the operator can mend all at once
WAIT_ON_RESUME_S = 30.0  # for all sites; after that a quorum will do


class RollCall:
    """`enough` sites let a resumed run go on without those that are not connected."""

    def __init__(
        self, names: Sequence[str], asked: Iterable[int], wait_s: float | None, enough: int | None
    ) -> None:
        self._names, self._enough = names, enough
        self._connect_s = wait_s or WAIT_TO_CONNECT_S
        self._approve_s = wait_s or WAIT_FOR_APPROVAL_S
        self._started, self._first_refusal = time.monotonic(), 0.0
        self._deciding: set[int] = set()
        self.missing = {*asked}
        self.heard: dict[int, Tree] = {}
        self.refused: dict[int, Failure] = {}

    def waited(self) -> float:
        return time.monotonic() - self._started

    def record(self, answers: Mapping[int, Tree | Failure]) -> None:
        for site, answer in answers.items():
            if not isinstance(answer, Failure):
                self.heard[site] = answer["description"]
            elif answer.code == wire.PENDING:
                self._deciding.add(site)
            elif answer.reason not in INTERRUPTED:
                self._first_refusal = self._first_refusal or self.waited()
                self.refused[site] = answer
        self.missing -= {*self.heard, *self.refused}
        self._deciding &= self.missing

    def is_over(self) -> bool:
        """Raises RunError if a site has kept the others waiting for too long."""
        waited, absent = self.waited(), self.missing - self._deciding
        if not self.missing:
            return True
        if self.refused:
            return waited > min(self._first_refusal + WAIT_AFTER_REFUSAL_S, self._approve_s)
        goes_on = self._enough is not None and len(self.heard) >= self._enough
        if goes_on and not self._deciding and waited > WAIT_ON_RESUME_S:
            return True
        if self._deciding and waited > self._approve_s:
            raise RunError(
                f"{self._list(self._deciding)} did not approve the run within "
                f"{self._approve_s:g} s. The request still stands there: try again once it is "
                "approved, or raise wait_for_sites_seconds."
            )
        # Those that are deciding may yet make up a resumed run's quorum.
        if absent and waited > self._connect_s and not (self._enough and self._deciding):
            raise RunError(
                f"{self._list(absent)} did not connect within {self._connect_s:g} s. "
                "`fedlab deploy check` on a site's machine tells why. To wait longer, set "
                "wait_for_sites_seconds."
            )
        return False

    def awaited(self) -> str:
        """As in "east to connect, and north to approve the run"."""
        groups = (self.missing - self._deciding, "connect"), (self._deciding, "approve the run")
        return ", and ".join(f"{self._list(sites)} to {what}" for sites, what in groups if sites)

    def _list(self, sites: Collection[int]) -> str:
        return ", ".join(self._names[site] for site in sorted(sites))

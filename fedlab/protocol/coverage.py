"""Whose rows the final scores rest on. A run that lost its hardest site would score better."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from .updates import Reply

MAX_NAMED = 20
NO_ROWS = "it reports on no held-out rows"


@dataclass(frozen=True)
class Coverage:
    """`scored` in summary.json."""

    unit: str
    """On real machines "site", and in a simulation "client"."""
    counted: int
    of: int
    rows: int | None
    """None if the answers do not tell."""
    missing: dict[str, str]
    """The first of those that should have counted, each with the reason why it did not."""

    @classmethod
    def of_reply(
        cls, reply: Reply, rows: float, population: int, sites: Sequence[str]
    ) -> "Coverage":
        """Every real site should count. Among simulated clients, many may hold no test row."""
        counted = set(reply.accepted)
        absent = (c for c in range(population) if c not in counted) if sites else reply.dropped
        missing = {
            sites[client] if sites else str(client): _last_line(reply.dropped.get(client, NO_ROWS))
            for client in islice(sorted(absent), MAX_NAMED)
        }
        unit = "site" if sites else "client"
        return cls(unit, len(counted), population, round(rows) or None, missing)

    @property
    def share(self) -> str:
        return f"{self.counted:,} of {self.of:,} {self.unit}{'s' * (self.of != 1)}"

    def sentence(self) -> str:
        rows = f", on {self.rows:,} held-out row{'s' * (self.rows != 1)}" if self.rows else ""
        return f"Scored at {self.share}{rows}."

    def warning(self) -> str:
        """Empty if nobody is missing."""
        if not self.missing:
            return ""
        who = "; ".join(f"{self.unit} {name}: {reason}" for name, reason in self.missing.items())
        return (
            f"Warning: the final scores are those of {self.share}, so they cannot be compared "
            f"with those of a run in which all counted. Left out: {who}."
        )


def _last_line(reason: str) -> str:
    return (reason.strip().splitlines() or [""])[-1].rstrip(".")

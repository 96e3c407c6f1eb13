"""What the ServerApp is asked to do, and who watches it."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fedlab.core import Experiment, Metrics, Overview
from fedlab.protocol.checkpoint import Origin
from fedlab.protocol.run_folder import RunFolder


class Observer:
    """Follows a run. It changes nothing."""

    def on_start(self, experiment: Experiment, folder: Path, round: int, rounds: int) -> None:
        """Set-up is over, and `round` of `rounds` are already done. 0 rounds means unknown."""

    def on_data(self, overview: Overview) -> None:
        """Before round 1: what the data was taken to be."""

    def on_round(self, line: Metrics) -> None:
        """A line of metrics.jsonl is complete."""

    def on_note(self, text: str) -> None:
        """Something that the user should know."""

    def on_end(self, folder: Path) -> None:
        """The summary is written, whatever its status."""


@dataclass
class Job:
    experiment: Experiment
    folder: RunFolder
    resuming: bool = False
    observers: Sequence[Observer] = ()
    engine: str = "flower"
    persist_clients: Callable[[Mapping[int, int]], None] = lambda versions: None
    """Runs before each checkpoint, for an engine whose client state is in memory."""
    prune_clients: Callable[[Sequence[Mapping[int, int]]], None] = lambda checkpoints: None
    """Runs after each checkpoint, with the versions of those that are kept."""
    sites: Sequence[str] = ()
    """On real machines: the names of the sites, in order of client."""
    chosen_sites: Sequence[str] = ()
    """Those of them that a new run is among, if not all."""
    is_revoked: Callable[[str], bool] = lambda site: False
    """Asked while the run goes on, as revoking takes effect at once."""
    ends_early: Callable[[], bool] = lambda: False
    """Asked after each round, by a rehearsal that need not play them all."""
    origin: Origin | None = None
    """For a resumed run: what its rounds so far were played with, if that is known."""
    started: float = field(default_factory=time.perf_counter)

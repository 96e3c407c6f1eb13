"""Starts a ServerApp for each run, and another when one is lost. Flower's SuperExec would not."""

import os
import subprocess
from collections.abc import Callable
from pathlib import Path

from .flower.state import State
from .journal import Journal
from .kits import ServerKit
from .supervisor import say

MAX_RESUMES = 3
"""In a row, with no round completed in between."""

Process = subprocess.Popen[bytes]


class Launcher:
    def __init__(self, state: State, journal: Journal, spawn: Callable[[Path], Process]) -> None:
        self._state, self._journal, self._spawn = state, journal, spawn
        self._processes: dict[int, Process] = {}

    def tend(self) -> None:
        self._processes = {run: p for run, p in self._processes.items() if p.poll() is None}
        for run in self._state.open_runs():
            if run not in self._processes:
                try:
                    self._start(run)
                except OSError as error:
                    self._state.fail(run, f"the server cannot start a ServerApp: {error}")

    def _start(self, run: int) -> None:
        lost = self._journal.count_start(run)
        if lost and not self._journal.can_resume(run):
            self._state.fail(run, "the ServerApp was lost.")
        elif lost > MAX_RESUMES:
            reason = f"the ServerApp was lost {lost} times in a row, with no round in between."
            self._state.fail(run, f"{reason} The server may be short of memory.")
        elif token := self._state.claim(run):
            if lost:
                self._state.tell(run, "The ServerApp was lost. Starting it again.")
            self._processes[run] = process = self._spawn(self._journal.write_token(run, token))
            say(f"Started ServerApp, process {process.pid}, for run {run}.")


def spawn_serverapp(kit: ServerKit, token: Path) -> Process:
    command = (
        *("flwr-serverapp", "--runtime-api-address", kit.control, "--token-file", token),
        *("--root-certificates", kit.authority, "--parent-pid", os.getpid()),
    )
    # Its output holds what sites have said. It goes to `submit`, and not to the server's log.
    return subprocess.Popen([str(word) for word in command], stdout=subprocess.DEVNULL)

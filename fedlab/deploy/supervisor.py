"""Keeps groups of processes running, and takes them along when it ends, however it ends."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from fedlab.base.terminal import say as say

FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.5, 15.0
_HEALTHY_S = 30.0
_GRACE_S = 8.0
_PR_SET_PDEATHSIG = 1


class NotYet(Exception):
    """A service cannot start now, and is tried again."""


class Service:
    """Processes that are of use only together: when one ends, all start again."""

    def __init__(
        self,
        start: Callable[["Service"], None],
        folder: Path,
        environment: Mapping[str, str],
    ) -> None:
        self._start, self._folder, self._environment = start, folder, environment
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._pause, self._due, self._started = FIRST_PAUSE_S, 0.0, 0.0
        self._obstacle = ""

    def spawn(self, name: str, *command: object) -> subprocess.Popen[bytes]:
        self._processes[name] = process = subprocess.Popen(
            [str(word) for word in command],
            cwd=self._folder,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=_end_with_parent,
        )
        say(f"Started {name}, process {process.pid}.")
        return process

    def tend(self) -> None:
        ended = {name: p.returncode for name, p in self._processes.items() if p.poll() is not None}
        for name, status in ended.items():
            say(f"{name} ended with status {status}. Starting it again.")
        if ended:
            self._back_off()
        elif not self._processes and time.monotonic() >= self._due:
            self._started = time.monotonic()
            try:
                self._start(self)
                self._obstacle = ""
            except NotYet as obstacle:
                if str(obstacle) not in ("", self._obstacle):
                    say(f"Waiting: {obstacle}")
                self._obstacle = str(obstacle)
                self._back_off()

    def stop(self) -> None:
        for process in self._processes.values():
            _signal_group(process, signal.SIGTERM)
        for process in self._processes.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_S)
            _signal_group(process, signal.SIGKILL)
            process.wait()
        self._processes = {}

    def _back_off(self) -> None:
        self.stop()
        healthy = time.monotonic() - self._started > _HEALTHY_S
        self._pause = FIRST_PAUSE_S if healthy else min(2 * self._pause, LONGEST_PAUSE_S)
        self._due = time.monotonic() + self._pause


def supervise(services: Sequence[Service]) -> None:
    """Until SIGINT or SIGTERM."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while True:
            for service in services:
                service.tend()
            time.sleep(0.25)
    except KeyboardInterrupt:
        say("Stopping.")
    finally:
        for service in reversed(services):
            service.stop()


def _signal_group(process: subprocess.Popen[bytes], number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)


def _end_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)

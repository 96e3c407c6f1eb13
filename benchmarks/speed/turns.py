"""Contenders run in processes of their own, and take turns round by round.

So other load on the machine slows all alike, and none gains from a heap that another has grown.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
from work import Outcome, Weights

EndRound = Callable[[int], None]
"""A contender calls it after each round, with the round's number of client updates."""
Contender = Callable[[Path, EndRound], Weights]
Command = Sequence[str | Path]


def take_turns(commands: Sequence[Command], wall: bool = False) -> list[Outcome]:
    """Each command is a script that calls `serve`, and the file with its work."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        files = [folder / f"{place}.pt" for place in range(len(commands))]
        waiting = []
        for command, file in zip(commands, files, strict=True):
            process = subprocess.Popen(
                [*command, file, "wall" if wall else "cpu"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
            )
            stack.enter_context(process)
            if _awaits_turn(process):
                waiting.append(process)
        while waiting:
            process = waiting.pop(0)
            process.stdin.write(b"\n")
            if _awaits_turn(process):
                waiting.append(process)
        return [Outcome.load(file) for file in files]


def _awaits_turn(process: subprocess.Popen) -> bool:
    if process.stdout.readline():
        return True
    if process.wait():
        sys.exit(f"{Path(process.args[1]).name} failed.")
    return False


def serve(contender: Contender) -> None:
    """The other side of `take_turns`. The first round holds the set-up, and is not timed."""
    source, out, clock = sys.argv[-3:]
    signals = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # what a library prints must not pass for the end of a round
    torch.set_num_threads(1)
    speeds, started = [], None

    def now() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() if clock == "wall" else time.process_time()

    def end_round(updates: int) -> None:
        nonlocal started
        ended = now()
        if started is not None:
            speeds.append(updates / (ended - started))
        signals.write(b"\n")
        if not sys.stdin.readline():
            sys.exit(1)  # the benchmark has stopped
        started = now()

    weights = contender(Path(source), end_round)
    kilobytes = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    Outcome(speeds, weights, int(kilobytes) * 1024 / 1e6).save(out)

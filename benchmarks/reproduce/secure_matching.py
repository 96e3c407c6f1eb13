"""Secure matching: python benchmarks/reproduce/secure_matching.py DATA [PART]...

The parts are accuracy, known, masks and scale; by default, all. DATA is as for matching.py.
"""

import os
import subprocess
import sys
import time
from typing import Any
from unittest.mock import patch

import numpy as np
from _common import header, mean, over_seeds, row, spread
from _graphs import GraphPair, public, shuffled

import fedlab
from fedlab.clients.matching.secure import scores

SEEDS = range(5)
SECURE = "matching.mode=secure"


def runs_of(pair: GraphPair, *overrides: Any, known: float = 0.0) -> list[fedlab.Results]:
    runs = []
    for seed in SEEDS:
        with shuffled(pair, seed, known) as experiment:
            runs += over_seeds(experiment, *overrides, seeds=[seed])
    return runs


def gigabytes(runs: list[fedlab.Results]) -> str:
    return f"{np.mean([r.summary['bytes_up'] + r.summary['bytes_down'] for r in runs]) / 1e9:.2f}"


def leak(runs: list[fedlab.Results]) -> str:
    found, chance = mean(runs, "edge_recovery"), mean(runs, "edge_recovery_chance")
    return f"{found:.4f} ({chance:.4f}, ratio {found / chance:.2f})"


def accuracy() -> None:
    header("Pair", "match_accuracy", "edge_recovery (chance)", "Exchanges", "GB", "CPU s")
    for title in ("yeast 0 and 5", "yeast 0 and 25", "arenas5"):
        if pair := public(title):
            started = time.process_time()
            runs = runs_of(pair, SECURE)
            seconds = (time.process_time() - started) / len(runs)
            cost = f"{mean(runs, 'exchanges'):.0f}", gigabytes(runs), f"{seconds:.0f}"
            row(title, spread(runs, "match_accuracy"), leak(runs), *cost)


def known() -> None:
    header("With 10% of the pairs known", "match_accuracy on the rest")
    if pair := public("Douban"):
        row("Douban", spread(runs_of(pair, SECURE, known=0.1), "match_accuracy"))


def masks() -> None:
    """The audit must find the edges once Ra and Rb are 0, or its finding nothing means nothing."""
    header("With the masks off", "edge_recovery (chance)")
    real = scores.mask
    if pair := public("yeast 0 and 25"):
        with patch.object(scores, "mask", lambda *given: 0 * real(*given)):
            row("yeast 0 and 25", leak(runs_of(pair, SECURE)))


def scale() -> None:
    """One seed, as a process of its own, with start-up and the audit."""
    header(
        "Pair", "match_accuracy", "edge_recovery (chance)", "Exchanges", "GB", "CPU s", "Peak GB"
    )
    if not (pair := public(title := "ACM-DBLP with attributes")):
        return
    with shuffled(pair, seed=0) as experiment:
        files = experiment["matching"]
        out = files["truth"].with_name("run")
        words = [sys.executable, "-m", "fedlab", "match", "--secure", *files["graphs"]]
        words += [f"--attributes={table}" for table in files["attributes"]]
        words += [f"--truth={files['truth']}", f"--out={out}"]
        usage = os.wait4(subprocess.Popen(words, stdout=sys.stderr).pid, 0)[2]
        runs = [fedlab.load(out)]
    cost = f"{usage.ru_utime + usage.ru_stime:.0f}", f"{usage.ru_maxrss * 1024 / 1e9:.2f}"
    found = f"{mean(runs, 'match_accuracy'):.3f}", leak(runs), runs[0].metrics["exchanges"]
    row(title, *found, gigabytes(runs), *cost)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (accuracy, known, masks, scale)}
    for name in sys.argv[2:] or parts:
        parts[name]()

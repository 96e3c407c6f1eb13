"""Boosted trees against scikit-learn's HistGradientBoosting, on one thread and with their defaults.

The rows are generated, with the size and the kinds of columns of Adult. For a file of your own with
two classes, run `python benchmarks/speed/boosting.py FILE LABEL`.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from table import Table

ROWS, TEST_ROWS, FACTORS, REPEATS = 32_561, 16_281, (1, 3, 10), 3
LEVELS = 9, 16, 7, 15, 6, 5, 2, 42


def against_scikit_learn(table: Table) -> None:
    for factor in FACTORS:
        with tempfile.TemporaryDirectory() as folder:
            rows, path = generated(factor * (ROWS + TEST_ROWS)), Path(folder, "rows.csv")
            rows.to_csv(path, index=False)
            _measure(table, path, "label")


def generated(rows: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    numbers = {
        "age": rng.gamma(4, 6, rows).round() + 17,
        "weight": rng.lognormal(12, 0.6, rows).round(),
        "years": rng.binomial(16, 0.6, rows),
        "gain": (rng.random(rows) < 0.08) * rng.integers(1, 120, rows) * 250,
        "loss": (rng.random(rows) < 0.05) * rng.integers(1, 90, rows) * 50,
        "hours": np.where(rng.random(rows) < 0.5, 40, rng.integers(1, 99, rows)),
    }
    codes = [(rng.geometric(min(4 / levels, 0.6), rows) - 1) % levels for levels in LEVELS]
    effects = [rng.normal(0, 0.7, levels)[own] for levels, own in zip(LEVELS, codes, strict=True)]
    log_odds = sum(effects) + effects[0] * effects[2] - np.abs(numbers["age"] - 50) / 10
    log_odds += 0.3 * numbers["years"] + numbers["hours"] / 40 + 3 * (numbers["gain"] > 7000)
    is_high = log_odds + rng.logistic(size=rows) > np.quantile(log_odds, 0.8)
    names = {f"kind{at}": np.char.add("level ", own.astype(str)) for at, own in enumerate(codes)}
    return pd.DataFrame(numbers | names | {"label": np.where(is_high, "yes", "no")})


def _measure(table: Table, path: Path, label: str) -> None:
    script = Path(__file__).with_name("with_trees.py")
    share = TEST_ROWS / (ROWS + TEST_ROWS)
    printed = subprocess.check_output(
        [sys.executable, script, path, label, f"{share}", f"{REPEATS}"]
    )
    found = json.loads(printed)
    ours, theirs = found["fedlab_s"], found["reference_s"]
    ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
    table.row(
        {
            "Training rows": f"{found['rows']:,}",
            "fedlab, CPU s": f"{statistics.median(ours):.2f}",
            "scikit-learn, CPU s": f"{statistics.median(theirs):.2f}",
            "Ratio": f"**{ratio:.2f}**",
            "With reading and the report": f"{statistics.median(found['whole_s']):.2f}",
            "fedlab's memory, MB": f"{found['megabytes']:.0f}",
            "AUROC": f"{found['fedlab_auroc']:.4f}",
            "scikit-learn's AUROC": f"{found['reference_auroc']:.4f}",
        }
    )


if __name__ == "__main__":
    _measure(Table(), Path(sys.argv[1]), sys.argv[2])

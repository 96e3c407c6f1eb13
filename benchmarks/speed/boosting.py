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

ROWS, TEST_ROWS = 32_561, 16_281
REPEATS = {1: 5, 3: 3, 10: 1}
"""For each multiple of those rows."""
LEVELS = 9, 16, 7, 15, 6, 5, 2, 42


def against_scikit_learn(table: Table) -> None:
    for factor, repeats in REPEATS.items():
        with tempfile.TemporaryDirectory() as folder:
            rows, path = generated(factor * (ROWS + TEST_ROWS)), Path(folder, "rows.csv")
            rows.to_csv(path, index=False)
            _measure(table, path, "label", repeats)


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


def _measure(table: Table, path: Path, label: str, repeats: int) -> None:
    script = Path(__file__).with_name("with_trees.py")
    share = TEST_ROWS / (ROWS + TEST_ROWS)
    printed = subprocess.check_output(
        [sys.executable, script, path, label, f"{share}", f"{repeats}"]
    )
    found = json.loads(printed)

    def seconds(key: str) -> str:
        return f"{statistics.median(found[key]):.2f}"

    def ratio(key: str) -> str:
        return f"{np.median(np.divide(found[key], found['reference_s'])):.2f}"

    table.row(
        {
            "Training rows": f"{found['rows']:,}",
            "fedlab, CPU s": seconds("fedlab_s"),
            "scikit-learn, CPU s": seconds("reference_s"),
            "Ratio": f"**{ratio('fedlab_s')}**",
            "With scores after every tree": ratio("scoring_s"),
            "Reading and the report, CPU s": seconds("rest_s"),
            "fedlab's memory, MB": f"{found['megabytes']:.0f}",
            "AUROC": f"{found['fedlab_auroc']:.4f}",
            "scikit-learn's AUROC": f"{found['reference_auroc']:.4f}",
        }
    )


if __name__ == "__main__":
    _measure(Table(), Path(sys.argv[1]), sys.argv[2], REPEATS[1])

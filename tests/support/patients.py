"""A table with numbers, dates, categories and missing values, and three things to predict."""

import numpy as np
import pandas as pd

LABELS = "ill", "stage", "days"


def patients(rows=900, seed=0):
    rng = np.random.default_rng(seed)
    age, dose = rng.integers(20, 90, rows), rng.lognormal(size=rows)
    ward = rng.choice([*"abcdefg"], rows, p=[0.3, 0.2, 0.2, 0.1, 0.1, 0.08, 0.02])
    is_missing = rng.random(rows) < 0.2
    risk = (age > 60) + 1.5 * np.isin(ward, [*"bde"]) + np.where(is_missing, 2, -np.log(dose))
    risk += rng.normal(0, 0.5, rows)
    seen = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 900, rows), "D")
    return pd.DataFrame(
        {
            "age": age,
            "dose [mg]": np.where(is_missing, np.nan, dose.round(4)),
            "ward": np.where(rng.random(rows) < 0.05, None, ward),
            "seen": seen.strftime("%Y-%m-%d"),
            "ill": np.where(risk > 1.5, "yes", "no"),
            "stage": np.array(["I", "II", "III"])[np.digitize(risk, [0.7, 2])],
            "days": (20 + 4 * risk).round(2),
        }
    )


def boosting(path, label="ill", **more):
    data = {"path": str(path), "label": label, "ignore": [own for own in LABELS if own != label]}
    return {"workload": "trees", "rounds": 10, "data": data, "clients": {"count": 3}, **more}

"""A cohort with known columns, and the results of a regression as data frames."""

import numpy as np
import pandas as pd
import pytest
from sites import NAMES

import fedlab
from fedlab.protocol.findings import ResultFigure

MASKED = {"secure_aggregation.name": "bonawitz"}


def cohort(rows=360, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.normal(60, 10, rows).round(1),
            "dose": rng.gamma(2, 2, rows).round(2) + 0.1,
            "sex": rng.integers(2, size=rows),
            "stage": rng.integers(1, 4, size=rows),
            "ward": rng.choice(["a", "b", "c"], rows),
            "years": rng.uniform(0.5, 3, rows).round(2),
            "hospital": np.resize(NAMES, rows),
        }
    )
    eta = (frame.age - 60) / 20 + 0.6 * frame.sex - 0.5 * (frame.ward == "b")
    event, end = rng.exponential(np.exp(-eta) * 300), rng.uniform(0, 900, rows)
    return frame.assign(
        level=(eta + rng.normal(size=rows) * (1 + frame.sex)).round(3),
        ill=(rng.logistic(size=rows) < eta).astype(int),
        falls=rng.poisson(np.exp(eta) * frame.years),
        days=np.ceil(np.minimum(event, end)),
        died=(event < end).astype(int),
    )


def write_sites(frame, folder):
    folder.mkdir(exist_ok=True)
    for name, own in frame.groupby("hospital"):
        own.drop(columns="hospital").to_csv(folder / f"{name}.csv", index=False)
    return {"data.path": str(folder)}


def table(results, name="coefficients"):
    found = pd.read_csv(results.folder / f"{name}.csv")
    return found.set_index(found.columns[0])


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing takes longer than the rest of a run."""
    monkeypatch.setattr(ResultFigure, "write", lambda *_: {"files": []})


@pytest.fixture
def fit(tmp_path, no_figures):
    """Runs an experiment on a data frame. By default its `hospital` names the clients."""

    def run(frame, experiment, *overrides):
        number = len([*tmp_path.glob("rows*.csv")])
        frame.to_csv(path := tmp_path / f"rows{number}.csv", index=False)
        given = {"data": {"path": str(path)}, "clients": {"column": "hospital"}} | experiment
        return fedlab.run(given, *overrides, out=tmp_path / f"run{number}", quiet=True)

    return run

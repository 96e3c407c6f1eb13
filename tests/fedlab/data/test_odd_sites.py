"""Sites with a planted fault are named, and sites that only differ are not."""

import numpy as np
import pandas as pd
import pytest

from fedlab.base.codec import pack, unpack
from fedlab.core import Node, overview_of
from fedlab.data.census import take_census
from fedlab.data.odd_sites import odd_sites
from fedlab.data.site_statistics import of_censuses, of_rows
from fedlab.data.table import Column, Table
from fedlab.protocol.config import load_experiment


def patients(rng, rows):
    """One hospital's rows. Its patients are older, heavier or more ill than another's."""
    shift = rng.uniform(-0.6, 0.6, 4)
    return pd.DataFrame(
        {
            "age": rng.normal(60 + 12 * shift[0], 12, rows).round(),
            "weight": rng.normal(75 + 8 * shift[1], 14, rows).round(1),
            "chol": rng.normal(240 + 30 * shift[2], 50, rows).round(),
            "crp": rng.lognormal(1 + shift[3] / 2, 1, rows).round(1),
            "change": rng.normal(0, 1 + shift[0] / 2, rows),
            "visits": rng.poisson(1 + shift[1], rows),
            "smoker": (rng.random(rows) < 0.15 + shift[2] / 5) * 1,
            "stage": rng.choice([1, 2, 3, 4], rows, p=rng.dirichlet([20, 15, 8, 2])),
            "pulse": np.where(
                rng.random(rows) < 0.15 + shift[3] / 5, np.nan, rng.normal(70, 9, rows)
            ),
            "sex": np.where(rng.random(rows) < 0.5 + shift[0] / 3, "Male", "Female"),
            "job": rng.choice([*"abcdefghijkl"], rows, p=rng.dirichlet(np.full(12, 5))),
            "died": np.where(rng.random(rows) < 0.3 + shift[3] / 4, "died", "lived"),
        }
    )


def table_of(frame, source=""):
    columns, values = [], []
    for name, own in frame.items():
        if pd.api.types.is_numeric_dtype(own):
            columns.append(Column(name))
            values.append(own.to_numpy(float))
        else:
            codes, names = pd.factorize(own)
            columns.append(Column(name, tuple(names)))
            values.append(codes)
    return Table(np.stack(values, axis=1), columns, ["died"], source=source)


def simulated(frames):
    table = table_of(pd.concat(frames))
    groups = np.split(np.arange(len(table)), np.cumsum([*map(len, frames)])[:-1])
    return odd_sites(
        of_rows([(table, groups)], [f"<{n}>" for n in range(len(frames))], table.names)
    )


def real(frames):
    censuses = [take_census(table_of(own, f"<{n}>"), True) for n, own in enumerate(frames)]
    return odd_sites(of_censuses(censuses, [*frames[0]][:-1], ["died"]))


def every(step, value):
    return lambda own: own.mask(np.arange(len(own)) % step == 0, value)


FAULTS = {
    "pounds": ("weight", lambda own: own * 2.2),
    "millimoles": ("chol", lambda own: own / 38.7),
    "months": ("age", lambda own: own * 12),
    "skewed times 100": ("crp", lambda own: own * 100),
    "centred times 100": ("change", lambda own: own * 100),
    "999": ("age", every(10, 999)),
    "999 in counts": ("visits", every(10, 999)),
    "zeros": ("chol", every(3, 0)),
    "all zeros": ("chol", lambda own: own * 0),
    "initials": ("sex", lambda own: own.str[0]),
    "another class": ("died", lambda own: own.replace("died", "deceased")),
    "not measured": ("weight", lambda own: own * np.nan),
}
SHAPES = [(2, 300), (3, 60), (30, 100)]


@pytest.mark.parametrize("compare", [simulated, real])
@pytest.mark.parametrize(("sites", "rows"), SHAPES)
def test_a_fault_at_one_site_is_named(compare, sites, rows):
    rng = np.random.default_rng(0)
    clean, missed = [patients(rng, rows) for _ in range(sites)], []
    for fault, (name, spoil) in FAULTS.items():
        frames = [clean[0], clean[1].assign(**{name: spoil(clean[1][name])}), *clean[2:]]
        found = compare(frames)
        assert all(text.startswith(f"'{name}'") and "data." in text for text in found)
        if not any("<1>" in text for text in found):
            missed.append(fault)
    assert missed == []


@pytest.mark.parametrize("compare", [simulated, real])
@pytest.mark.parametrize(("sites", "rows"), [*SHAPES, (2, 12), (4, 2000), (30, 15)])
def test_ordinary_differences_draw_no_warning(compare, sites, rows):
    rng = np.random.default_rng(1)
    for _ in range(3):
        assert compare([patients(rng, rows) for _ in range(sites)]) == []


def warnings_of(data, **clients):
    experiment = load_experiment({"data": data, "clients": clients})
    held = experiment.data.open(experiment.clients, 0, Node({}, True))
    count = experiment.clients.count
    return overview_of([unpack(pack(held.census(range(count))))], count).warnings


def test_a_client_column_and_a_test_file_are_compared(tmp_path):
    rng = np.random.default_rng(2)
    rows = pd.concat(patients(rng, 100).assign(ward=ward) for ward in "abc")
    rows.loc[rows.ward == "b", "age"] *= 12
    rows.to_csv(tmp_path / "rows.csv", index=False)
    data = {"path": str(tmp_path / "rows.csv"), "label": "died"}
    (text,) = warnings_of(data, column="ward")
    assert text.startswith("'age' is ") and text.index("site 'b'") < text.index(", but")
    assert warnings_of(data, partition="dirichlet", alpha=0.05) == []
    test = rows.assign(sex=rows.sex.str[0])
    test.to_csv(tmp_path / "later.csv", index=False)
    (text,) = warnings_of(data | {"test_path": str(tmp_path / "later.csv")})
    assert "'M'" in text and "'Male'" in text and "the test file later.csv" in text


ROWS = 200
_RNG = np.random.default_rng(3)
ODD_COLUMNS = {
    "number": (_RNG.permutation(ROWS) + 5000, "identifier"),
    "patientID": (_RNG.integers(1, 90, ROWS), "identifier"),
    "phone": (_RNG.integers(10**9, 10**10, ROWS), "identifier"),
    "area": (_RNG.choice(["02134", "94110", "10001"], ROWS), "postal"),
    "Zip Code": (_RNG.choice([94110, 10001], ROWS), "postal"),
    "height": ([f"{n}cm" for n in _RNG.integers(150, 190, ROWS)], "numbers such as"),
    "psa": ([f"{n / 10}" if n > 9 else "< 1" for n in _RNG.integers(0, 22, ROWS)], "'< 1'"),
}
PLAIN_COLUMNS = {
    "income": _RNG.integers(10_000, 900_000, ROWS),
    "month": [f"{n:02}" for n in _RNG.integers(1, 13, ROWS)],
    "price": [f"{n}.00" for n in _RNG.integers(900, 1100, ROWS)],
    "band": _RNG.choice(["<20", "20-29", "30-39", "40-49", "50-59", ">59"], ROWS),
    "grade": _RNG.choice(["1st", "2nd", "3rd", "4th", "5th", "6th"], ROWS),
    "has id": _RNG.integers(0, 2, ROWS),
    "day": pd.date_range("2020-01-01", periods=ROWS),
    "y": _RNG.choice(["no", "yes"], ROWS),
}


def test_columns_that_look_like_something_else(tmp_path):
    columns = {name: values for name, (values, _) in ODD_COLUMNS.items()}
    pd.DataFrame(columns | PLAIN_COLUMNS).to_csv(tmp_path / "rows.csv", index=False)
    data = {"path": str(tmp_path / "rows.csv")}
    found = warnings_of(data)
    for text, (name, (_, words)) in zip(found, ODD_COLUMNS.items(), strict=True):
        assert text.startswith(f"'{name}'") and words in text
    names = [*ODD_COLUMNS]
    assert warnings_of(data | {"ignore": names[:3], "categorical": names[3:]}) == []


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        (["well", "ill"] * 20 + ["il"], "1 class of one row: 'il'"),
        ([f"case {n}" for n in range(41)], "No two rows have the same 'y'"),
        (range(100, 141), "No two rows have the same 'y'"),
    ],
)
def test_labels_that_cannot_be_learnt(labels, words, tmp_path):
    pd.DataFrame({"x": np.arange(41) / 7, "y": labels}).to_csv(tmp_path / "rows.csv", index=False)
    (text,) = warnings_of({"path": str(tmp_path / "rows.csv")})
    assert words in text

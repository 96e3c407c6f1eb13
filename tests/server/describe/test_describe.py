"""The cohort table against pandas, and against a reader who solves for what it hides."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy.optimize import linprog
from sites import NAMES, Sites

import fedlab
from fedlab import InputError, RunError
from fedlab.base.codec import leaves
from fedlab.protocol import wire
from fedlab.protocol.findings import ResultFigure

QUICK, EXACT = {"describe.figures": False}, {"describe.min_count": 1}
NUMBERS, LEVELS = ["age", "crp", "tiny", "stamp"], ["stage", "smoker"]


def patients(rows=260, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "site": rng.choice(NAMES, rows, p=[0.15, 0.35, 0.5]),
            "arm": rng.choice(["drug", "placebo"], rows, p=[0.3, 0.7]),
            "age": rng.normal(60, 11, rows).round(),
            "crp": rng.lognormal(1, 1.5, rows),
            "tiny": rng.normal(0, 1e-5, rows),
            "stamp": 1.7e9 + rng.integers(0, 1000, rows),
            "stage": rng.choice(["I", "II", "III", "IV"], rows, p=[0.5, 0.35, 0.11, 0.04]),
            "smoker": (rng.random(rows) < 0.06).astype(float),
        }
    )
    for name, share in (("age", 0.02), ("crp", 0.3), ("stage", 0.03)):
        frame[name] = frame[name].mask(rng.random(rows) < share)
    return frame


def written(frame, folder):
    folder.mkdir(exist_ok=True)
    for name, own in frame.groupby("site"):
        own.drop(columns="site").to_csv(folder / f"{name}.csv", index=False)
    return {"workload": "describe", "data.path": str(folder), "describe.by": "arm"} | QUICK


def read(results, name="cohort"):
    texts = ("name", "level", "note")
    table = pd.read_csv(results.folder / f"{name}.csv", dtype=dict.fromkeys(texts, str))
    return table.fillna(dict.fromkeys(texts, ""))


def rows_of(frame, record):
    column = {"group": "arm", "site": "site"}.get(record.stratum)
    return frame if column is None else frame[frame[column].isin(record.name.split(" + "))]


def level_of(values):
    return values.map(lambda value: f"{value:g}" if isinstance(value, float) else value)


@pytest.mark.parametrize("masks", [{}, {"secure_aggregation": {}}])
def test_every_figure_is_that_of_pandas(run, tmp_path, masks):
    frame = patients()
    results = run(written(frame, tmp_path / "d"), EXACT, masks, "describe.quantiles=[0.1,0.975]")
    table = read(results)
    assert {*table.stratum} == {"overall", "group"} | (set() if masks else {"site"})
    assert {*table.variable} == {"arm", *NUMBERS, *LEVELS}
    for record in table.itertuples():
        values = rows_of(frame, record)[record.variable]
        assert (record.rows, record.missing) == (len(values), values.isna().sum())
        if record.level:
            assert record.count == (level_of(values) == record.level).sum()
            continue
        close = {"rel": 1e-15, "abs": 1e-6 * values.std()}
        expected = [values.mean(), values.std(), *values.quantile([0.1, 0.25, 0.5, 0.75])]
        found = [record.mean, record.sd, record.p10, record.p25, record.p50, record.p75]
        assert found == pytest.approx(expected, **close)
    for record in read(results, "histograms").fillna({"from": -np.inf, "to": np.inf}).itertuples():
        values = rows_of(frame, record)[record.variable]
        assert record.count == values.between(record[4], record.to, "left").sum()


def test_an_outlier_costs_the_other_figures_no_precision(run, tmp_path):
    frame = patients()[["site", "arm", "tiny", "age"]]
    frame.loc[0, ["tiny", "age"]] = 1e15
    for record in (
        read(run(written(frame, tmp_path / "d"), EXACT)).query("level == ''").itertuples()
    ):
        values = rows_of(frame, record)[record.variable]
        expected = values.quantile([0.25, 0.5, 0.75]).tolist()
        assert record.sd == pytest.approx(values.std(), rel=1e-9)
        assert [record.p25, record.p50, record.p75] == pytest.approx(expected, abs=1e-11)


def test_standardized_differences_follow_their_definitions(run, tmp_path):
    frame = patients()
    table = read(run(written(frame, tmp_path / "d"), EXACT))
    found = table.groupby(["variable", "stratum"]).smd.first()
    age = frame.groupby("site").age.agg(["mean", "var"])
    pairs = product(age.itertuples(), repeat=2)
    largest = max((a.mean - b.mean) / ((a.var + b.var) / 2) ** 0.5 for a, b in pairs)
    assert found["age", "site"] == pytest.approx(largest)
    p, q = pd.crosstab(frame.arm, frame.stage.fillna("?"), normalize="index").to_numpy()[:, 1:]
    covariance = (np.diag(p) - np.outer(p, p) + np.diag(q) - np.outer(q, q)) / 2
    distance = ((p - q) @ np.linalg.solve(covariance, p - q)) ** 0.5
    assert found["stage", "group"] == pytest.approx(distance)


def test_the_partition_and_the_workers_change_no_pooled_figure(run, tmp_path):
    patients().to_csv(path := tmp_path / "all.csv", index=False)
    settings = {"workload": "describe", "data.path": str(path), "describe.by": "smoker"} | QUICK
    first, *others = (
        read(run(settings, EXACT, f"clients.count={count}", workers=workers))
        .query("stratum != 'site'")
        .reset_index(drop=True)
        for count, workers in ((1, 1), (5, 2), (25, 1))
    )
    for other in others:
        pd.testing.assert_frame_equal(other, first, rtol=1e-6, atol=0)


def published_counts(results):
    """Each variable's counts by stratum and cell, as the two CSV files show them."""
    table, bins = read(results), read(results, "histograms")
    keys, found = ["variable", "stratum", "name"], {}
    for (variable, *stratum), own in table.groupby(keys):
        cells = own if own.level.iloc[0] else bins.groupby(keys).get_group((variable, *stratum))
        found.setdefault(variable, {})[*stratum] = [*cells["count"], own.missing.iloc[0]]
    return found


def true_cells(frame, results, variable):
    edges = read(results, "histograms").query("variable == @variable and stratum == 'overall'").to
    if len(edges):
        cells = np.searchsorted(edges.dropna(), frame[variable], "right")
    else:
        levels = read(results).query("variable == @variable and stratum == 'overall'").level
        cells = pd.Index(levels).get_indexer(level_of(frame[variable]))
    return np.where(frame[variable].isna(), len(edges) or len(levels), cells)


def largest_possible(frame, results, variable, counts):
    """For each small count, the most that it could be, given all that is published.

    The unknowns are the rows by site, group and cell. The reader also knows the rows by site and
    group, unless that is the table in question, and which hidden counts are not 0.
    """
    cells, size = true_cells(frame, results, variable), len(counts["overall", ""])
    grid = pd.DataFrame(
        product(NAMES, frame.arm.unique(), range(size)), columns=["site", "arm", "cell"]
    )
    known, at_least, small = [], [], []
    for (stratum, name), shown in counts.items():
        record = pd.Series({"stratum": stratum}, name=name)
        inside, rows = (own.index.isin(rows_of(own, record).index) for own in (grid, frame))
        known.append((inside, rows.sum()))
        for cell, count in enumerate(shown):
            truth, adds = (rows & (cells == cell)).sum(), inside & (grid.cell == cell)
            if np.isnan(count):
                at_least.append((adds, min(truth, 1)))
                small += [adds] * bool(0 < truth < 5)
            else:
                assert count == truth and not 0 < count < 5
                known.append((adds, count))
    if variable != "arm":
        for (site, arm), own in frame.groupby(["site", "arm"]):
            known.append(((grid.site == site) & (grid.arm == arm), len(own)))
    (a_eq, b_eq), (a_ub, b_ub) = (zip(*own, strict=True) for own in (known, at_least or known))
    limits = -np.array(a_ub, float), -np.array(b_ub), np.array(a_eq, float), b_eq
    return [-linprog(-np.array(adds, float), *limits, integrality=1).fun for adds in small]


@pytest.mark.parametrize(("rows", "seed"), [(260, 0), (260, 1), (90, 2)])
def test_no_solver_can_tell_that_a_hidden_count_is_small(run, tmp_path, rows, seed):
    frame = patients(rows, seed)
    results = run(written(frame, tmp_path / "d"), 'describe.columns=["age","stage","smoker"]')
    published = published_counts(results)
    largest = [one for pair in published.items() for one in largest_possible(frame, results, *pair)]
    assert len(largest) > 10 and min(largest) > 5 - 1e-6
    assert not np.isnan(published["smoker"]["overall", ""]).any() or frame.smoker.sum() < 10


def test_the_solver_does_find_counts_that_are_hidden_alone(run, tmp_path):
    frame = patients()
    results = run(written(frame, tmp_path / "d"), EXACT, 'describe.columns=["age","stage"]')
    counts = published_counts(results)["stage"]
    blanked = {key: [np.nan if 0 < n < 5 else n for n in own] for key, own in counts.items()}
    assert min(largest_possible(frame, results, "stage", blanked)) < 5


def test_means_do_not_give_hidden_sizes_or_sums_back(run, tmp_path):
    frame = patients().assign(age=lambda own: own.age.fillna(60))
    east, north = (frame.index[frame.site == name] for name in NAMES[:2])
    frame.loc[east[:2], "age"] = frame.loc[north[:1], "age"] = frame.loc[east[3:], "crp"] = np.nan
    table = read(run(written(frame, tmp_path / "d"))).query("stratum == 'site'")
    crp, age = (table[table.variable == name].set_index("name") for name in ("crp", "age"))
    assert crp["mean"].isna().sum() == 2 and np.isnan(crp["mean"]["east"])
    assert np.isnan(age.missing["east"]) and "approximate" in age.note["east"]
    mean = age["mean"]["east"]
    assert mean == round(mean) == pytest.approx(frame.age[east].mean(), abs=1)


def test_small_counts_of_missing_values_may_be_shown(run, tmp_path):
    frame = patients()
    table = read(run(written(frame, tmp_path / "d"), "describe.hide_missing=false"))
    assert table.missing.between(1, 4).any() and not table["count"].between(1, 4).any()


@pytest.mark.parametrize("least", [1, 5])
def test_no_file_holds_a_minimum_or_a_maximum(run, tmp_path, least):
    frame = patients(40)[["site", "arm", "crp"]].assign(crp=np.arange(40) * 2.0 + 137)
    changes = f"describe.min_count={least}", "describe.quantiles=[0.01,0.99]"
    results = run(written(frame, tmp_path / "d"), *changes)
    table, edges = read(results), read(results, "histograms").to.dropna()
    assert table.p1.isna().all() and table.p99.isna().all() and table.p50.notna().any()
    for record in table[table.variable == "crp"].itertuples():
        ends = rows_of(frame, record).crp.agg(["min", "max"])
        assert not np.isin([record.p25, record.p50, record.p75], ends).any()
    assert frame.crp[1] < edges.min() <= edges.max() <= frame.crp[38]


def test_small_sites_and_groups_get_no_column(run, tmp_path):
    frame = patients()
    frame.loc[:2, "site"], frame.loc[10:11, "arm"] = "annex", ["rare", None]
    results = run(written(frame, tmp_path / "d"))
    sizes = read(results).groupby("name").rows.first()
    assert [*sizes.index] == ["", "annex + east", "drug", "north", "placebo", "west"]
    assert sizes[""] == 258 and "rows are left out" in (results.folder / "cohort.md").read_text()
    frame.loc[12:14, "arm"] = None
    assert read(run(written(frame, tmp_path / "d"))).groupby("name").rows.first()["(other)"] == 5


def test_a_difference_of_rounded_means_is_drawn_as_approximate(run, tmp_path, monkeypatch):
    drawn = {}

    def keep(finding, folder):
        drawn[finding.name] = finding
        return {"files": []}

    monkeypatch.setattr(ResultFigure, "write", keep)
    results = run(written(patients(), tmp_path / "d"), "describe.figures=true")
    table = read(results)
    rough = table[table.note.str.contains("smd approximate")].smd.unique()
    drawn["differences"].draw(figure := Figure())
    hollow = [line.get_xdata() for line in figure.axes[0].lines if line.get_mfc() == "none"]
    assert len(rough) and sorted(np.concatenate(hollow)) == pytest.approx(sorted(rough))


def test_odd_columns_and_names_come_out_as_text_in_every_form(run, tmp_path, capsys):
    frame = patients()[["site", "arm", "age"]].assign(same=7.5, empty=np.nan)
    frame["seen"] = pd.date_range("2024-01-01", periods=len(frame)).strftime("%Y-%m-%d")
    frame["=a_$b$<i>"] = np.where(frame.index % 2, r"_\frac{", "@x|y")
    results = run(written(frame, tmp_path / "d"), "describe.figures=true", quiet=False)
    texts = {kind: (results.folder / f"cohort.{kind}").read_text() for kind in ("csv", "md", "tex")}
    assert "\n'=a_$b$<i>," in texts["csv"] and r"\@x\|y" in texts["md"]
    assert r"\textbackslash{}frac\{" in texts["tex"] and r"$\approx$60" in texts["tex"]
    page, shown = (results.folder / "report.html").read_text(), capsys.readouterr().out
    assert "<i>" not in page and page.count("data:image/png") == 5
    assert "2024-05-09 [2024-03-06, 2024-07-13]" in shown and "same = 7.5" in shown


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("describe.by=arms", "describe.by: there is no column 'arms'.*'arm'"),
        ("describe.by=age", "'age' must have from 1 to 12 values"),
        ("describe.columns=weight", "describe.columns: there is no column 'weight'"),
        ("describe.quantiles=[0.0]", "describe.quantiles"),
    ],
)
def test_bad_settings_are_refused(run, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        run(written(patients(), tmp_path / "d"), change)


def test_too_few_rows_give_no_table(run, tmp_path):
    with pytest.raises(RunError, match=r"fewer rows than describe\.min_count"):
        run(written(patients(), tmp_path / "d"), "describe.min_count=300")


def test_real_sites_without_a_threshold_give_the_simulated_table_also_after_a_resume(run, sites):
    settings = written(patients(), sites.data) | {"describe.columns": ["age", "stage"]}
    sites.faults["north", 4] = lambda sites, name, _: sites.offline.add(name) or []
    with pytest.raises(RunError, match="north"):
        sites.run(settings)
    sites.offline.clear()
    real, simulated = sites.resume(), run(settings)
    pd.testing.assert_frame_equal(read(real), read(simulated))
    (simulated.folder / "cohort.csv").unlink()
    pd.testing.assert_frame_equal(read(real), read(fedlab.resume(simulated.folder, quiet=True)))


def answers(sites, site, key):
    for reply in sites.replies[site]:
        for answer in body if isinstance(body := wire.read(reply)["body"], list) else ():
            if key in (values := answer["each"][NAMES.index(site)]["values"]):
                yield values[key].numpy()


@pytest.mark.parametrize("visits", [1, 6])
def test_a_site_sends_no_count_of_few_people_and_the_table_stays_close(sites, tmp_path, visits):
    sites, frame = Sites(tmp_path / "as-written", as_written=True), patients(500)
    repeated = frame.loc[frame.index.repeat(visits)].rename_axis("patient").reset_index()
    for name in NAMES:
        sites.configure(name, person='"patient"')
    table = read(sites.run(written(repeated, sites.data), 'describe.columns=["age","crp","stage"]'))
    for site in NAMES:
        (present,), (rows,) = (answers(sites, site, key) for key in ("present", "rows"))
        (levels,), below = (
            answers(sites, site, "levels/5"),
            [*answers(sites, site, "at_points")][1:],
        )
        steps = np.diff(np.sort(np.concatenate(below, 2)), prepend=0, append=present[..., None])
        counts = np.concatenate(
            [*map(np.ravel, (rows, rows[:, None] - present, levels[:, 0], steps))]
        )
        assert counts[counts != 0].min() >= 5 * visits and (levels[:, 0].sum(1) == rows).all()
        described = leaves(wire.read(sites.replies[site][0])["body"]["description"]["census"])
        assert all(np.max(own, initial=0) <= 1 for own in described if isinstance(own, np.ndarray))
    overall = table[table.stratum == "overall"].set_index(["variable", "level"])
    age = overall.loc["age", ""]
    assert [age["mean"], age.sd] == pytest.approx([frame.age.mean(), frame.age.std()], abs=0.3)
    assert age.p50 == pytest.approx(frame.age.median(), abs=1)
    first = overall.loc["stage", "I"]
    assert 0 <= first["count"] / visits - (frame.stage == "I").sum() <= 4 * 6
    assert "approximate" in first.note

"""`glm` and `survival` at real sites, whose kits have the threshold of 5."""

import re

import numpy as np
import pytest
from lifelines import KaplanMeierFitter
from regressions import MASKED, cohort, table, write_sites
from regressions import no_figures as no_figures
from sites import Sites

import fedlab
from fedlab.core import InputError, RunError
from fedlab.deploy.fitting import fit_to_sites
from fedlab.protocol import wire
from fedlab.workloads.survival.grid import in_batches

pytestmark = pytest.mark.usefixtures("no_figures")
ROWS = cohort(600)
EAST = ROWS.index[ROWS.hospital == "east"]
ROWS = ROWS.assign(
    number=ROWS.index,
    rare=ROWS.index.isin(EAST[:4]).astype(int),
    seldom=np.where(ROWS.index.isin(EAST[:3]), ROWS.dose, 0),
    overlap=(ROWS.index < 100) & (ROWS.sex == 0) | ROWS.index.isin(EAST[ROWS.sex[EAST] == 1][:2]),
).astype({"overlap": int})
GLM = {"workload": "glm", "glm": {"family": "binomial", "formula": "ill ~ age + sex + ward + site"}}
CURVES = {"time": "days", "event": "died", "by": "sex", "formula": "age + sex + ward"}
SURVIVAL = {"workload": "survival", "survival": CURVES}


@pytest.fixture
def kits(sites, tmp_path):
    kits = Sites(tmp_path / "as-written", as_written=True)
    for name in kits.kits:
        kits.configure(name, small_updates="false")
    return kits


def run(kits, experiment, *overrides, rows=ROWS):
    return kits.run(experiment | write_sites(rows, kits.data), *overrides)


def simulated(kits, experiment):
    return fedlab.run(
        experiment | {"data.path": str(kits.data)}, out=kits.folder / "sim", quiet=True
    )


@pytest.mark.parametrize("masks", [{}, MASKED])
@pytest.mark.parametrize("experiment", [GLM, SURVIVAL])
def test_sites_give_the_coefficients_of_a_simulation(kits, experiment, masks):
    found, wanted = run(kits, experiment, masks), simulated(kits, experiment)
    np.testing.assert_allclose(table(found), table(wanted), 1e-9, 1e-12)
    assert (found.folder / "site_estimates.csv").exists() != bool(masks)
    for name in {"concordance", "stratified_log_rank_chi2"} & wanted.metrics.keys():
        assert found.metrics[name] == pytest.approx(wanted.metrics[name])


def test_new_kits_fit_a_level_of_three_people_behind_masks_but_never_name_it(sites, tmp_path):
    kits = Sites(tmp_path / "new", as_written=True)

    def fit(level, at_east, elsewhere):
        chosen = [*EAST[:at_east], *ROWS.index.difference(EAST)[:elsewhere]]
        rows = ROWS.assign(ward=ROWS.ward.mask(ROWS.index.isin(chosen), level))
        experiment = GLM | write_sites(rows, kits.data)
        return kits.run(experiment, *fit_to_sites(experiment, (), 3))

    found = fit("icu", 3, 60)
    np.testing.assert_allclose(table(found), table(simulated(kits, GLM)), 1e-9, 1e-12)
    assert found.config["secure_aggregation"] and (found.folder / "site_estimates.csv").exists()
    assert "icu" not in str(wire.read(kits.replies["east"][0]))
    with pytest.raises(InputError, match="'ward' has a level or a value that fewer than 3"):
        fit("icu", 2, 60)
    with pytest.raises(InputError, match="too rare for any site to name"):
        fit("hospice", 4, 0)
    assert not any("hospice" in str(wire.read(r)) for r in kits.replies["east"] if r.has_content())


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("age + rare", "'rare' has a level or a value that fewer than 5"),
        ("age + I(number == 3)", "'I(number == 3)' has a level"),
        ("sex:overlap", "'sex:overlap' has a level"),
        ("seldom", "'seldom' sets fewer than 5"),
        ("age + offset(50 * rare)", "'offset(50 * rare)' has a level"),
        ("I(age + 0.001 * (number == 3))", "sets fewer than 5"),
        ("I(1 / (number - 3.0001))", "'I(1 / (number - 3.0001))' sets fewer"),
        ("age + I(age + exp(-1e6 * (number - 3) ** 2))", "'I(age + exp(-1e6"),
        (
            " + ".join(f"abs(number - {9 * n})" for n in range(1, 66)) + " + age",
            "3 people for each",
        ),
    ],
    ids=lambda text: text[:25],
)
def test_a_site_refuses_terms_that_tell_of_few_people(kits, terms, message):
    with pytest.raises(InputError, match=re.escape(message)):
        run(kits, GLM, f"glm.formula=ill ~ {terms}", MASKED)


def test_a_small_cell_of_two_terms_needs_masks(kits):
    formula = "glm.formula=ill ~ sex + overlap"
    with pytest.raises(InputError, match="combination of 'sex' and 'overlap'"):
        run(kits, GLM, formula)
    assert run(kits, GLM, formula, MASKED).status == "finished"


def test_a_site_keeps_an_own_estimate_whose_table_has_a_small_cell(kits):
    changes = "glm.formula=overlap ~ sex + age", "glm.site_estimates=true", "glm.ridge=1"
    found = table(run(kits, GLM, *changes, MASKED), "site_estimates").query("site == 'east'")
    assert [*found.index] == ["age"]


def test_an_offset_cannot_put_the_weight_on_one_person(kits):
    with pytest.raises(RunError, match="extreme offset"):
        run(kits, GLM, "glm.family=poisson", "glm.formula=falls ~ age + offset(-2 * sqrt(number))")


def test_thresholds_count_people(kits):
    rows = ROWS.assign(patient=ROWS.number // 15, early=(ROWS.number < 45).astype(int))
    assert run(kits, GLM, "glm.formula=ill ~ early", MASKED, rows=rows).status == "finished"
    kits.configure("east", person='"patient"')
    with pytest.raises(InputError, match="'early' has a level"):
        run(kits, GLM, "glm.formula=ill ~ early", MASKED, rows=rows)


def test_a_site_tells_nothing_of_unused_columns_or_of_a_few_incomplete_rows(kits):
    rows = ROWS.assign(age=ROWS.age.mask((ROWS.rare == 1) | (ROWS.index % 60 == 1)))
    results = run(kits, GLM, rows=rows)
    assert (results.metrics["rows"], results.metrics["rows_left_out"]) == (586, 10)
    assert "below the threshold at 1 site" in (results.folder / "coefficients.md").read_text()
    described = str(wire.read(kits.replies["east"][0]))
    assert "'rows': 196" in described and "dose" not in described


def test_curves_rest_on_batches_and_stay_close(kits):
    found = table(run(kits, SURVIVAL, "survival.by=site"), "kaplan_meier")
    counts = found[["events", "censored"]].to_numpy()
    assert counts.sum() == len(ROWS) and counts[counts > 0].min() >= 5
    for name, own in ROWS.groupby("hospital"):
        curve = found.loc[name].query("at_risk >= 50")
        exact = KaplanMeierFitter().fit(own.days, own.died).predict(curve.time)
        np.testing.assert_allclose(curve.survival, exact, atol=0.03)


def test_a_group_with_few_events_is_refused(kits):
    rows = ROWS.assign(died=np.where(ROWS.overlap, ROWS.rare, ROWS.died))
    with pytest.raises(InputError, match="a group of 'overlap' has some events"):
        run(kits, SURVIVAL, "survival.by=overlap", MASKED, rows=rows)


def test_batches_count_people_and_keep_a_common_time():
    times = np.array([1.0, 2, 3, 4, 5, 6, 8, 9, 9, 9, 10])
    assert [*in_batches(times, None, 3)] == [2, 2, 2, 5, 5, 5, 9, 9, 9, 9, 9]
    people = np.array([0, 0, 0, 1, 2, 3, 4, 5, 5, 5, 5])
    assert [*in_batches(times, people, 3)] == [3] * 5 + [8.5] * 6


def test_a_fit_waits_for_a_site_that_dropped_out(kits):
    kits.faults["north", 4] = lambda sites, name, _: sites.offline.add(name) or []
    with pytest.raises(RunError):
        run(kits, GLM, "deadline_seconds=0.5")
    kits.offline.clear()
    found = table(kits.resume("deadline_seconds=60"))
    np.testing.assert_allclose(found, table(simulated(kits, GLM)), 1e-9, 1e-12)


def test_a_curve_that_only_its_last_batch_ends_keeps_the_upper_end_of_its_interval(kits):
    late = ROWS.index >= 585  # at each site five events, whose mean is after that of the censored
    rows = ROWS.assign(days=np.where(late, 1000, ROWS.index + 1), died=late * 1)
    rows.loc[570:572, "days"] = 2000  # one at each site outlives them
    results = run(
        kits, {"workload": "survival", "survival": {"time": "days", "event": "died"}}, rows=rows
    )
    last = table(results, "kaplan_meier").iloc[-1]
    true = KaplanMeierFitter().fit(rows.days, rows.died).survival_function_.iloc[-1, 0]
    assert last.survival == 0 < true < last.ci_high
    assert np.isnan(table(results, "survival").median_high).all()

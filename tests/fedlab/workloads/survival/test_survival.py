"""Survival analysis in a simulation, against lifelines on the pooled rows of its own data sets."""

import re

import numpy as np
import pytest
from kit import model_bytes
from lifelines import CoxPHFitter, KaplanMeierFitter, datasets
from lifelines.statistics import multivariate_logrank_test
from lifelines.utils import concordance_index, median_survival_times
from regressions import MASKED, cohort, table, write_sites
from statsmodels.duration.survfunc import survdiff

import fedlab
from fedlab.core import InputError, RunError
from fedlab.workloads.survival.cox import concordant_pairs

pytestmark = pytest.mark.filterwarnings("ignore:Starting with pandas version 4")  # in lifelines
ROWS = cohort()
STUDIES = {
    "rossi": ("week", "arrest", "fin", "fin + age + race + wexp + mar + paro + prio"),
    "lung": ("time", "status", "sex", "age + sex + ph_karno + wt_loss"),
    "gbsg2": ("time", "cens", "tgrade", "horTh + tgrade + age + tsize + pnodes + progrec"),
    "leukemia": ("t", "status", "Rx", "sex + logWBC * Rx"),
    "regression_dataset": ("T", "E", None, "var1 + var2 + var3"),
    "kidney_transplant": ("time", "death", "black_male", "age + black_male + white_male"),
}


def survival(time="days", event="died", by=None, formula=None, **more):
    settings = {"time": time, "event": event, "by": by, "formula": formula, **more}
    return {"workload": "survival", "survival": {k: v for k, v in settings.items() if v}}


def study(name, sites):
    rows = getattr(datasets, f"load_{name}")().rename(columns=lambda c: c.replace(".", "_"))
    shares = np.arange(1, sites + 1) / np.arange(1, sites + 1).sum()
    return rows.assign(hospital=np.random.default_rng(0).choice(sites, len(rows), p=shares))


def cox(rows, time, event, formula):
    rows = rows[[time, event, "hospital", *dict.fromkeys(re.findall(r"\w+", formula))]].dropna()
    exact = {"precision": 1e-13, "r_precision": 1e-16, "step_size": 1.0}
    return CoxPHFitter().fit(
        rows, time, event, strata=["hospital"], formula=formula, fit_options=exact
    )


@pytest.mark.parametrize(
    ("name", "sites", "masks"),
    [
        *((name, 3, {}) for name in STUDIES),
        ("rossi", 1, {}),
        pytest.param("rossi", 25, {}, marks=pytest.mark.long),
        ("lung", 2, MASKED),
    ],
)
def test_curves_tests_and_cox_are_those_of_lifelines(fit, name, sites, masks):
    rows, (time, event, by, formula) = study(name, sites), STUDIES[name]
    results = fit(rows, survival(*STUDIES[name]), masks)

    wanted = cox(rows, time, event, formula)
    columns = "coef", "se(coef)", "p", "exp(coef)", "exp(coef) lower 95%", "exp(coef) upper 95%"
    names = ["estimate", "std_error", "p_value", "hazard_ratio"]
    found = table(results)[[*names, "hazard_ratio_low", "hazard_ratio_high"]]
    np.testing.assert_allclose(found, wanted.summary.loc[found.index, columns], 1e-7, 1e-7)
    assert len(found) == len(wanted.summary)
    assert results.metrics["log_likelihood"] == pytest.approx(wanted.log_likelihood_, abs=1e-7)
    assert results.metrics["concordance"] == pytest.approx(wanted.concordance_index_, abs=1e-9)

    curves, medians = table(results, "kaplan_meier"), table(results, "survival").fillna(np.inf)
    for group, own in rows.groupby(by) if by else [("all", rows)]:
        curve, found = KaplanMeierFitter().fit(own[time], own[event]), curves.loc[group]
        frames = curve.survival_function_, curve.confidence_interval_, curve.event_table.at_risk
        numbers = np.column_stack(frames)[-len(found) :]
        np.testing.assert_allclose(found.time, curve.timeline[-len(found) :])
        columns = ["survival", "ci_low", "ci_high", "at_risk"]
        np.testing.assert_allclose(found[columns], numbers, atol=1e-9)
        ends = median_survival_times(curve.confidence_interval_).iloc[0]
        assert [*medians.loc[group]][-3:] == pytest.approx([curve.median_survival_time_, *ends])
    if by:
        test = multivariate_logrank_test(rows[time], rows[by], rows[event])
        assert results.metrics["log_rank_chi2"] == pytest.approx(test.test_statistic, abs=1e-9)
        assert results.metrics["log_rank_p"] == pytest.approx(test.p_value, abs=1e-9)
    if by and sites == 3:
        statistic, _ = survdiff(rows[time], rows[event], rows[by], strata=rows.hospital)
        assert results.metrics["stratified_log_rank_chi2"] == pytest.approx(statistic, abs=1e-9)


@pytest.mark.parametrize("seed", range(5))
def test_concordance_counts_every_kind_of_tie(seed):
    time, event, eta = np.random.default_rng(seed).integers([6, 2, 3 + 9 * seed], size=(40, 3)).T
    right, pairs = concordant_pairs(time, event, eta)
    assert right / pairs == pytest.approx(concordance_index(time, -eta, event))


def test_one_file_is_one_stratum(tmp_path, no_figures):
    (rows := study("rossi", 1)).to_csv(path := tmp_path / "rossi.csv", index=False)
    given = survival("week", "arrest", formula="fin + age")["survival"]
    overrides = {"data.path": str(path), "survival": given}
    results = fedlab.run("survival", overrides, out=tmp_path / "run", quiet=True)
    wanted = cox(rows, "week", "arrest", "fin + age").params_
    assert table(results).estimate.to_dict() == pytest.approx(wanted.to_dict(), abs=1e-7)
    assert not (results.folder / "site_estimates.csv").exists()


def test_a_site_without_censored_rows_has_an_estimate_of_its_own(fit):
    rows = ROWS.assign(died=ROWS.died.mask(ROWS.hospital == "east", 1))
    rows = rows.assign(died=rows.died.mask(rows.hospital == "west", 0))
    found = table(fit(rows, survival(formula="age")), "site_estimates").set_index("site")
    wanted = cox(rows[rows.hospital == "east"], "days", "died", "age")
    assert found.estimate["east"] == pytest.approx(wanted.params_["age"], abs=1e-7)
    assert "west" not in found.index


def test_a_step_rounds_times_up_and_curves_need_no_formula(fit):
    results = fit(ROWS, survival(event="I(died == 1)", by="site", step=30.0))
    east = ROWS[ROWS.hospital == "east"]
    wanted = KaplanMeierFitter().fit(np.ceil(east.days / 30) * 30, east.died).survival_function_
    found = table(results, "kaplan_meier").loc["east"]
    np.testing.assert_allclose(found[["time", "survival"]], wanted.reset_index()[1:])
    assert results.summary["rounds"] == 1 and "stratified_log_rank_p" not in results.metrics


@pytest.mark.parametrize("by", ["sex", "site"])
def test_the_log_rank_table_says_which_test_has_rounded_times(fit, by):
    text = (fit(ROWS, survival(by=by, step=30)).folder / "log_rank.md").read_text()
    assert "rounded up" in text and ("stratified test is exact" in text) == (by == "sex")


def test_a_row_that_misses_a_term_stays_in_the_curves(fit):
    rows = ROWS.assign(age=ROWS.age.mask(ROWS.index < 7), days=ROWS.days.mask(ROWS.index > 356))
    found = fit(rows, survival(formula="age")).metrics
    assert (found["rows"], found["rows_left_out"], found["cox_rows"]) == (357, 3, 350)


def test_held_out_rows_get_a_concordance_of_their_own(fit):
    results = fit(ROWS, survival(formula="age + sex"), "data.test_clients=['west']")
    west = ROWS[ROWS.hospital == "west"]
    risk = cox(ROWS.drop(west.index), "days", "died", "age + sex").predict_partial_hazard(west)
    wanted = concordance_index(west.days, -risk[west.index], west.died)
    assert results.metrics["test_concordance"] == pytest.approx(wanted)


TROUBLED = ROWS.assign(
    safe=(1 - ROWS.died) * (ROWS.dose > 6),
    beds=ROWS.hospital.map({"east": 0.1, "north": 0.7, "west": 0.3}),
    status=ROWS.died + 1,
    seen="2024-01-05",
)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"formula": "age + safe"}, RunError, "perfectly by 'safe', so"),
        ({"formula": "sex + log(days)"}, RunError, "'log(days)'"),
        ({"formula": "age + beds"}, InputError, "'beds' does not vary"),
        ({"formula": "sex + I(1 - sex)"}, InputError, "'I(1 - sex)' is collinear with 'sex'"),
        ({"formula": "age + site"}, InputError, "baseline hazard of its own"),
        ({"formula": "Surv(days, died) ~ age"}, InputError, "write only the terms"),
        ({"formula": "age", "event": "I(died > 1)"}, InputError, "nothing to fit"),
        ({"event": "status"}, InputError, 'as in "I(status == 2)"'),
        ({"time": "level"}, InputError, "below 0"),
        ({"time": "seen"}, InputError, "holds dates"),
        ({"by": "age"}, InputError, "more than 20 values"),
        ({"step": 1e-4}, InputError, "too small"),
    ],
)
def test_what_cannot_be_fitted_is_named(fit, settings, error, message):
    with pytest.raises(error, match=re.escape(message)):
        fit(TROUBLED, survival(**settings))


def test_a_run_resumes_to_the_same_bits(fit, tmp_path):
    experiment = survival(by="sex", formula="age + ward")
    with pytest.raises(RunError, match="has not converged"):
        fit(ROWS, experiment, "rounds=2")
    resumed = fedlab.resume(tmp_path / "run0", "rounds=20", quiet=True)
    whole = fit(ROWS, experiment)
    assert model_bytes(resumed) == model_bytes(whole)
    assert table(resumed, "kaplan_meier").equals(table(whole, "kaplan_meier"))


def test_the_report_shows_the_curves(tmp_path):
    experiment = survival(by="ward") | write_sites(ROWS, tmp_path / "data")
    page = (
        fedlab.run(experiment, out=tmp_path / "run", quiet=True).folder / "report.html"
    ).read_text()
    assert "data:image/png" in page and "Log-rank test of ward" in page

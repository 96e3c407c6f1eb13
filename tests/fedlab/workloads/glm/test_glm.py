"""Regression in a simulation, against statsmodels and scikit-learn on the pooled rows."""

import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from kit import model_bytes, shared
from regressions import MASKED, cohort, table, write_sites
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from statsmodels.stats.meta_analysis import combine_effects

import fedlab
from fedlab.core import InputError, RunError

ROWS = cohort()
FAMILIES = {"binomial": sm.families.Binomial(), "poisson": sm.families.Poisson()}
HEART = "age + sex + C(cp) + thalach + exang + oldpeak"


def glm(formula, family="binomial", **more):
    return {"workload": "glm", "glm": {"formula": formula, "family": family, **more}}


def pooled(formula, rows, family="binomial", robust=False, **more):
    errors = {"cov_type": "HC0"} if robust else {}
    if family == "gaussian":
        return smf.ols(formula, rows).fit(**errors)
    return smf.glm(formula, rows, family=FAMILIES[family], **more).fit(tol=1e-13, **errors)


def assert_equal(results, wanted):
    found = table(results).loc[[name.replace(".0]", "]") for name in wanted.params.index]]
    assert len(found) == len(table(results))
    columns = ["estimate", "std_error", "ci_low", "ci_high", "p_value"]
    numbers = np.column_stack([wanted.params, wanted.bse, wanted.conf_int(), wanted.pvalues])
    np.testing.assert_allclose(found[columns], numbers, rtol=0, atol=1e-7)
    assert results.metrics["rows"] == wanted.nobs
    assert results.metrics["aic"] == pytest.approx(wanted.aic, abs=1e-6)


@pytest.fixture
def heart():
    files = sorted(shared("data/heart").glob("*.csv"))
    rows = pd.concat(pd.read_csv(file, na_values="?").assign(site=file.stem) for file in files)
    return rows.assign(disease=(rows.target > 0).astype(int)).reset_index(drop=True)


def test_the_four_hospitals(heart, tmp_path, no_figures):
    experiment = glm(f"I(target > 0) ~ {HEART} + site") | {"data.path": str(shared("data/heart"))}
    results = fedlab.run(experiment, out=tmp_path / "run", quiet=True)
    assert_equal(results, pooled(f"disease ~ {HEART} + site", heart))
    assert (results.metrics["rows"], results.metrics["rows_left_out"]) == (857, 63)
    found = table(results).loc[["sex", "oldpeak"], ["estimate", "std_error"]].round(4)
    assert found.to_numpy().tolist() == [[1.2501, 0.2516], [0.6532, 0.1091]]
    # Every woman in Switzerland had the disease, which leaves its other terms their estimates.
    own = table(results, "site_estimates").query("site == 'switzerland'")
    assert "sex" not in own.index and "age" in own.index


@pytest.mark.parametrize(
    "changes",
    [
        "clients.count=1",
        "clients.count=300",
        "clients.partition=dirichlet clients.alpha=0.1 clients.count=4 data.label=disease",
        "secure_aggregation={} clients.count=3",
    ],
)
def test_any_partition_gives_the_pooled_fit(heart, fit, changes):
    results = fit(heart, glm(f"disease ~ {HEART}") | {"clients": {}}, *changes.split())
    assert_equal(results, pooled(f"disease ~ {HEART}", heart))


@pytest.mark.parametrize("robust", [False, True])
@pytest.mark.parametrize(
    ("family", "outcome"), [("gaussian", "level"), ("binomial", "ill"), ("poisson", "falls")]
)
def test_each_family_with_either_kind_of_error(fit, family, outcome, robust):
    rows = ROWS.assign(age=ROWS.age.mask(ROWS.index % 17 == 0), ward=ROWS.ward.mask(ROWS.dose > 9))
    formula = f"{outcome} ~ age * sex + np.log(dose) + ward * C(stage) + hospital"
    results = fit(rows, glm(formula, family, robust=robust))
    assert_equal(results, pooled(formula, rows, family, robust))
    assert results.metrics["rows_left_out"] == len(rows) - len(rows.dropna())


@pytest.mark.parametrize("terms", ["age + ward", "0 + ward + age", "1"])
def test_an_offset_gives_rate_ratios(fit, terms):
    results = fit(ROWS, glm(f"falls ~ {terms} + offset(log(years))", "poisson"))
    wanted = pooled(f"falls ~ {terms}", ROWS, "poisson", offset=np.log(ROWS.years))
    assert_equal(results, wanted)
    ratios = table(results).loc[wanted.params.index, ["rate_ratio_low", "rate_ratio_high"]]
    np.testing.assert_allclose(ratios, np.exp(wanted.conf_int()))


@pytest.mark.parametrize("masks", [{}, MASKED])
def test_a_year_beside_its_square_costs_no_accuracy(fit, masks):
    rows = ROWS.assign(year=2020 + ROWS.stage + ROWS.sex, tiny=ROWS.age * 1e-7)
    found = table(fit(rows, glm("ill ~ year + I(year ** 2) + tiny"), masks))
    wanted = pooled("ill ~ I(year - 2022) + I((year - 2022) ** 2) + age", rows)
    for name, at, unit in (("I(year ** 2)", 2, 1), ("tiny", 3, 1e7)):
        assert found.estimate[name] == pytest.approx(wanted.params.iloc[at] * unit, rel=1e-7)
        assert found.std_error[name] == pytest.approx(wanted.bse.iloc[at] * unit, rel=1e-7)


def test_a_step_that_overshoots_is_taken_back(fit):
    rows = ROWS.assign(
        rare=(ROWS.index < 2).astype(int), falls=ROWS.falls + 9000 * (ROWS.index < 2)
    )
    results = fit(rows, glm("falls ~ rare + age", "poisson"))
    assert_equal(results, pooled("falls ~ rare + age", rows, "poisson"))
    assert results.history[1]["deviance"] == results.history[0]["deviance"]


@pytest.mark.parametrize(
    ("family", "outcome", "model"),
    [
        ("binomial", "ill", LogisticRegression(C=1 / 5, solver="newton-cholesky", tol=1e-12)),
        ("gaussian", "level", Ridge(alpha=5)),
    ],
)
def test_ridge_fits_even_separating_and_collinear_terms(fit, family, outcome, model):
    rows = ROWS.assign(again=ROWS.ill, male=1 - ROWS.sex)
    found = table(fit(rows, glm(f"{outcome} ~ age + again + sex + male", family, ridge=5.0)))
    model.fit(rows[["age", "again", "sex", "male"]], rows[outcome])
    np.testing.assert_allclose(found.estimate, np.r_[model.intercept_, model.coef_.ravel()], 1e-7)


def test_the_sites_own_fits_and_their_summary(fit):
    rows = ROWS.assign(level=ROWS.level + 2 * ROWS.sex * (ROWS.hospital == "east"))
    rows = rows[(rows.hospital != "west") | (rows.ward != "a")]
    results = fit(rows, glm("level ~ sex + ward + site", "gaussian"))
    own = [pooled("level ~ sex + ward", part, "gaussian") for _, part in rows.groupby("hospital")]
    estimates, errors = np.array([[one.params["sex"], one.bse["sex"]] for one in own]).T
    found = table(results, "site_estimates")
    np.testing.assert_allclose(found.loc["sex", ["estimate", "std_error"]].T, [estimates, errors])
    assert [*found.site["ward[T.c]"]] == ["east", "north"]  # west lacks the reference level
    wanted, summary = combine_effects(estimates, errors**2, "dl"), table(results, "random_effects")
    assert wanted.tau2 > 0
    np.testing.assert_allclose(
        summary.loc["sex", ["estimate", "std_error", "tau_squared", "i_squared"]],
        [wanted.mean_effect_re, wanted.sd_eff_w_re, wanted.tau2, wanted.i2],
    )


TROUBLED = ROWS.assign(
    sure=ROWS.ill * (ROWS.dose > 6),
    score=ROWS.ill * 10 + ROWS.years,
    never=(ROWS.falls == 0) & (ROWS.dose > 6),
    male=1 - ROWS.sex,
    same=0.1,
    empty=np.nan,
    answer=np.where(ROWS.ill, "ill", "well"),
)


@pytest.mark.parametrize(
    ("formula", "family", "message"),
    [
        ("ill ~ age + sure + sex", "binomial", "perfectly by 'sure', so"),
        ("ill ~ age + score", "binomial", "perfectly by 'score'"),
        ("falls ~ age + I(never == 'True')", "poisson", "perfectly by 'I(never == 'True')', so"),
    ],
)
def test_separation_fails_the_run_and_names_the_term(fit, tmp_path, formula, family, message):
    with pytest.raises(RunError, match=re.escape(message)):
        fit(TROUBLED, glm(formula, family))
    assert fedlab.load(tmp_path / "run0").status == "failed"
    assert not (tmp_path / "run0" / "coefficients.csv").exists()


@pytest.mark.parametrize(
    ("formula", "rows", "message"),
    [
        ("ill ~ sex + age + male", 360, "'male' is collinear with 'sex', so"),
        (
            "ill ~ age + dose + I(age - dose)",
            360,
            "'I(age - dose)' is collinear with 'age', 'dose'",
        ),
        ("ill ~ age + same", 360, "'same' is the same in every row"),
        ("ill ~ age + C(same)", 360, "'C(same)' has only one level"),
        ("ill ~ age + dose + years + level", 4, "none is left for 'years', 'level'"),
        ("ill ~ age + empty", 360, "every row misses a column"),
        ("I(age > 0) ~ dose", 360, "'I(age > 0)' is the same in every row"),
        ("falls ~ age", 360, "binomial takes 0 and 1"),
        ("answer ~ age", 360, "say which value counts as 1"),
        ("ill ~ I(ward == 'a' | ward == 'bb')", 360, "no row has the value 'bb'"),
        ("ill ~ aeg", 360, "Did you mean 'age'"),
        ("age + sex", 360, "glm.formula"),
    ],
)
def test_what_cannot_be_fitted_is_named(fit, formula, rows, message):
    with pytest.raises(InputError, match=re.escape(message)):
        fit(TROUBLED[:rows], glm(formula))


def test_rows_that_miss_the_label_count_as_left_out(fit):
    rows = ROWS.assign(ill=ROWS.ill.mask(ROWS.index < 7), age=ROWS.age.mask(ROWS.index > 355))
    metrics = fit(rows, glm("ill ~ age"), "data.label=ill").metrics
    assert (metrics["rows"], metrics["rows_left_out"]) == (349, 11)
    curves = {"workload": "survival", "survival": {"time": "days", "event": "ill"}}
    assert fit(rows, curves, "data.label=ill").metrics["rows_left_out"] == 7


def test_no_rows_are_set_aside_for_nothing(fit):
    with pytest.raises(InputError, match="no use for validation rows"):
        fit(ROWS, glm("ill ~ age"), "data.validation_fraction=0.2")


def test_an_offset_must_be_a_logarithm(fit):
    with pytest.raises(InputError, match=re.escape("write offset(log(")):
        fit(ROWS, glm("falls ~ age + offset(days)", "poisson"))


def test_a_fit_that_has_not_converged_fails_and_resumes_to_the_same_bits(fit, tmp_path):
    with pytest.raises(RunError, match="has not converged after 3 rounds"):
        fit(ROWS, glm("ill ~ age + ward"), "rounds=3")
    assert fedlab.load(tmp_path / "run0").status == "failed"
    resumed = fedlab.resume(tmp_path / "run0", "rounds=20", quiet=True)
    whole = fit(ROWS, glm("ill ~ age + ward"))
    assert model_bytes(resumed) == model_bytes(whole)
    assert table(resumed).equals(table(whole))


@pytest.mark.parametrize(
    ("formula", "family", "warning"),
    [
        ("I(dose > 11) ~ age + sex", "binomial", "are few for"),
        ("days ~ age", "poisson", "robust"),
        ("I(age / 3) ~ age", "gaussian", "exactly"),
    ],
)
def test_doubtful_intervals_get_a_warning(fit, formula, family, warning):
    assert warning in " ".join(fit(ROWS, glm(formula, family)).summary["notes"])


@pytest.mark.parametrize(("condition", "rarer"), [("<", "9 events"), (">=", "9 non-events")])
def test_a_warning_of_few_events_names_the_rarer_outcome(fit, condition, rarer):
    results = fit(ROWS.assign(rank=ROWS.index), glm(f"I(rank {condition} 9) ~ age"))
    assert f"{rarer} are few" in (results.folder / "report.html").read_text()


def test_text_is_one_level_however_each_site_spells_it(tmp_path, no_figures):
    east = ROWS.hospital == "east"
    answers = np.where(east, np.where(ROWS.ill, "Y", "N"), np.where(ROWS.ill, "yes", "no"))
    rows = ROWS.assign(ward=ROWS.ward.mask(east, ROWS.ward.str.upper()), ill=answers)
    experiment = glm("ill ~ ward + age") | write_sites(rows, tmp_path / "data")
    results = fedlab.run(experiment, out=tmp_path / "run", quiet=True)
    assert_equal(results, pooled("ill ~ ward + age", ROWS))


def test_held_out_rows_are_scored_and_not_fitted(fit):
    results = fit(ROWS, glm("ill ~ age + sex + ward"), "data.test_clients=['west']")
    test, wanted = ROWS[ROWS.hospital == "west"], ROWS[ROWS.hospital != "west"]
    assert_equal(results, wanted := pooled("ill ~ age + sex + ward", wanted))
    risk = wanted.predict(test)
    assert results.metrics["test_accuracy"] == pytest.approx(((risk > 0.5) == test.ill).mean())
    assert results.metrics["test_auroc"] == pytest.approx(roc_auc_score(test.ill, risk), abs=2e-3)


def test_the_run_says_if_held_out_rows_cannot_be_scored(fit):
    held_out = glm("ill ~ age"), "data.test_fraction=0.3"
    for rows, is_told in ((ROWS, False), (ROWS.assign(age=ROWS.age.mask(ROWS.index < 40)), True)):
        page = (fit(rows, *held_out).folder / "report.html").read_text()
        assert ("are not scored" in page) == is_told


def test_the_report_shows_the_table_and_both_figures(tmp_path):
    rows = ROWS.rename(columns={"age": "=<b>$age_$"})  # no formula that Matplotlib could parse
    experiment = glm("ill ~ `=<b>$age_$`") | write_sites(rows, tmp_path / "data")
    results = fedlab.run(experiment, out=tmp_path / "run", quiet=True)
    page = (results.folder / "report.html").read_text()
    assert page.count("data:image/png") == 2 and "odds ratio (95% CI)" in page
    assert "<b>$age" not in page and "360 rows used, and 0 left out" in page


def test_compare_says_how_a_regression_is_validated():
    with pytest.raises(InputError, match="add --leave-one-site-out"):
        fedlab.compare(glm("ill ~ age"))

"""A finished run of `glm` on new rows, against statsmodels."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
from regressions import cohort, table, write_sites
from regressions import fit as fit
from regressions import no_figures as no_figures
from sites import Sites

import fedlab
from fedlab.core import InputError
from fedlab.deploy.evaluation import settings_for
from fedlab.results.evaluation import evaluate

ROWS, NEW = cohort(), cohort(90, seed=1)
TERMS = "age * sex + C(stage) + ward"


def glm(formula, family="binomial"):
    return {"workload": "glm", "glm": {"formula": formula, "family": family}}


def test_risks_at_a_named_site(fit):
    run = fit(ROWS, glm(f"ill ~ {TERMS} + site")).folder
    wanted = smf.logit(f"ill ~ {TERMS} + hospital", ROWS).fit(disp=False)
    found = fedlab.predict(run, NEW[["ward", "stage", "sex", "age"]], client="north", keep=["age"])
    np.testing.assert_allclose(found["p(1)"], wanted.predict(NEW.assign(hospital="north")))
    assert (found.prediction == "1").equals(found["p(1)"] > 0.5) and "age" in found
    with pytest.raises(InputError, match="--client"):
        fedlab.predict(run, NEW)
    with pytest.raises(InputError, match="a new site lacks"):
        settings_for(run, ["south"])


def test_counts_with_an_offset_and_rows_without_a_prediction(fit, tmp_path):
    run = fit(ROWS, glm(f"falls ~ {TERMS} + offset(log(years))", "poisson")).folder
    model = smf.poisson(f"falls ~ {TERMS}", ROWS, offset=np.log(ROWS.years)).fit(disp=False)
    wanted = model.predict(NEW, offset=np.log(NEW.years)).mask(NEW.index < 3)
    odd = NEW.copy()
    odd.loc[0, "age"], odd.loc[1, "stage"], odd.loc[2, "ward"] = np.nan, 4, "d"
    odd.to_csv(file := tmp_path / "new.csv", index=False)
    with pytest.warns(UserWarning) as warned:
        np.testing.assert_allclose(fedlab.predict(run, file).falls, wanted)
    assert "3 of 90 rows have no prediction" in str(warned[-1].message)
    metrics, rows = evaluate(run, file, None, lambda _: None)
    assert rows == 87
    assert metrics["test_rmse"] == pytest.approx(((wanted - NEW.falls) ** 2).mean() ** 0.5)


@pytest.mark.long
def test_a_site_that_did_not_train_scores_as_when_it_is_left_out(tmp_path, no_figures):
    sites = Sites(tmp_path)
    experiment = glm(f"ill ~ {TERMS}") | write_sites(ROWS, sites.data)
    left_out = fedlab.compare(
        experiment, out=tmp_path / "study", leave_one_site_out=True, jobs=1, quiet=True
    )
    trained = sites.run(experiment, "clients.count=2", among=["east", "north"])
    scored = sites.run(settings_for(trained.folder, ["west"]), among=["west"])
    wanted = left_out.table().query("site == 'west'").set_index("metric").estimate
    assert scored.metrics["test_auroc"] == pytest.approx(wanted["auroc"])
    assert wanted["auroc"] > 0.6 and len(table(trained)) == 8

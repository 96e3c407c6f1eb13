"""The server half of `glm`."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fedlab.core import Federation, Metrics, Tree
from fedlab.protocol.findings import Finding, write_findings
from fedlab.protocol.run_folder import write_atomically
from fedlab.workloads.glm.experiment import MAX_FITTED_SITES, GlmExperiment
from fedlab.workloads.glm.model import DESIGN_FILE, outcome_schema
from fedlab.workloads.glm.newton import Newton
from fedlab.workloads.validation.sums import Validation, added

from ..tabular.half import Arrays
from .regression import RegressionServer, rows_used

OVERDISPERSED = 1.5


class GlmServer(RegressionServer[GlmExperiment]):
    files_for_sites = (*RegressionServer.files_for_sites, DESIGN_FILE)

    def progress(self, fit: Newton) -> Metrics:
        return {"deviance": 2 * fit.loss}

    def events(self, totals: Mapping[str, np.ndarray]) -> float | None:
        return self.experiment.likelihood.events(float(totals["outcomes"][0]), int(totals["rows"]))

    def finish(self, state: Tree, federation: Federation, folder: Path) -> Metrics:
        fit, totals, family = self.converged(state), state["totals"], self.experiment.likelihood
        rows, mean = int(totals["rows"]), float(totals["outcomes"][0] / totals["rows"])
        sums = self._residuals(state, federation, mean)
        deviance, terms = 2 * fit.loss, fit.effective_terms()
        covariance, freedom = fit.covariance(sums.get("meat")), max(rows - terms, 1e-6)
        if family.quadratic and not self.experiment.robust:
            found = self.coefficients(state, covariance * deviance / freedom, freedom)
        else:
            found = self.coefficients(state, covariance)

        log_likelihood = float(family.log_likelihood(deviance, float(sums["saturated"]), rows))
        metrics: Metrics = {"rows": rows, "rows_left_out": int(totals["left_out"])}
        metrics |= {"log_likelihood": log_likelihood, "aic": 2 * (terms - log_likelihood)}
        if "pearson" in sums:
            metrics["dispersion"] = dispersion = float(sums["pearson"]) / freedom
            if dispersion > OVERDISPERSED:
                federation.note(
                    f"Warning: the counts vary {dispersion:.1f} times as much as Poisson's model "
                    "allows, so the intervals are too narrow. Set glm.robust=true."
                )
        if family.quadratic and deviance <= 1e-20 * (sums["spread"] + rows * mean**2 / 1e6):
            federation.note(
                "Warning: the terms give the outcome exactly, so the errors and p-values mean "
                "nothing. Check that no term is computed from the outcome."
            )
        findings = self.findings(state, federation, found, self._remarks(totals))
        outcome = {"mean": mean, "scale": math.sqrt(sums["spread"] / rows) or 1.0}
        if self.testers:
            scores, validated = self._validate(federation, found.estimates, outcome)
            metrics, findings = metrics | scores, findings + validated
        design = {"levels": self.levels, "schema": self.schema.to_tree(), **outcome}
        write_atomically(folder / DESIGN_FILE, json.dumps(design).encode())
        self.schema.save(folder)
        write_findings(folder, findings)
        return {name: value for name, value in metrics.items() if math.isfinite(value)}

    def _residuals(self, state: Tree, federation: Federation, mean: float) -> Arrays:
        fit = Newton(**state["fit"])
        shapes: dict[str, list[int]] = {"saturated": [], "spread": []}
        if self.experiment.robust:
            shapes["meat"] = [len(self.design)] * 2
        elif self.experiment.likelihood.may_overdisperse:
            shapes["pearson"] = []
        payload = {"centre": state["centre"], "basis": fit.basis, "point": fit.point, "mean": mean}
        return self.sum(federation, "residuals", shapes, payload)

    def _remarks(self, totals: Arrays) -> list[str]:
        family, outcome = self.experiment.likelihood, self.experiment.outcomes[0]
        about = family.title.format(outcome=outcome.label, total=float(totals["outcomes"][0]))
        robust = ["The standard errors are robust (HC0)."] * self.experiment.robust
        return [about, rows_used(totals["rows"], totals), *robust]

    def _validate(
        self, federation: Federation, coefficients: np.ndarray, outcome: dict[str, float]
    ) -> tuple[Metrics, list[Finding]]:
        validation = Validation(outcome_schema(self.experiment, **outcome))
        asked = (
            federation,
            "validate",
            validation.shapes(),
            {"coefficients": coefficients, **outcome},
        )
        if self.experiment.secure_aggregation or self.experiment.population > MAX_FITTED_SITES:
            total, by_site = self.sum(*asked), {}
        else:
            by_site = dict(zip(self.names, self.each(*asked), strict=True))
            total = added(by_site.values())
        self.record_scored(total, by_site)
        return validation.metrics(total), validation.findings(total, by_site)

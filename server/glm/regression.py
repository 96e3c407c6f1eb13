"""The rounds of a regression, for `glm` and for Cox's model: each is one Newton step."""

import re
from collections.abc import Mapping
from typing import SupportsInt, TypeVar

import numpy as np
import torch
from torch import Tensor

from fedlab.core import (
    Call,
    Diverged,
    Federation,
    InputError,
    Metrics,
    Overview,
    RunError,
    Schema,
    Tree,
)
from fedlab.data.wording import counted, quoted
from fedlab.protocol.findings import Finding
from fedlab.workloads.glm.design import Design
from fedlab.workloads.glm.experiment import RegressionExperiment
from fedlab.workloads.glm.newton import Newton, Sums, aliased

from ..tabular.half import Arrays, TabularServer
from .coefficients import Coefficients
from .forest import site_findings
from .levels import check_compared_text, joint_levels

R = TypeVar("R", bound=RegressionExperiment)
EVENTS_PER_COEFFICIENT = 10


class NoEstimate(InputError, Diverged):
    """Bad input that only round 1 reveals. Resuming would meet it again."""


class RegressionServer(TabularServer[R]):
    """The state holds the `totals` of round 1, the `centre` of the columns, and the `fit`."""

    def agree(self, descriptions: list[Tree]) -> Tree:
        agreed, experiment = super().agree(descriptions), self.experiment
        schema, levels = Schema.from_tree(agreed["schema"]), {}
        check_compared_text(experiment.factors, schema, experiment.site_names)
        for factor in experiment.formula.factors:
            told = [node["levels"].get(factor.name) for node in descriptions]
            if told != [None] * len(told):
                levels[factor.name] = joint_levels(factor, told, schema)
        return agreed | {"levels": levels}

    def prepare(self, agreed: Tree) -> None:
        super().prepare(agreed)
        self.levels = agreed["levels"]
        self.design = Design(self.experiment.formula, self.levels)
        for factor, levels in self.design.levels.items():
            if len(levels) == 1:
                raise InputError(
                    f"'{factor.name}' has only one level in the complete rows. Take it out."
                )

    def overview(self) -> Overview:
        overview = super().overview()  # it knows of no row that the formula will leave out
        rows = overview.facts["Rows"].replace(", none left out", "", 1)
        overview.facts["Rows"] = re.sub(r"([\d,]+) used", r"up to \1 used", rows, count=1)
        return overview

    def start(self) -> Tree:
        return {}

    def round(self, state: Tree, federation: Federation) -> tuple[Tree, Metrics]:
        if "fit" not in state:
            state = state | self._begin(federation)
            return state, self.progress(Newton(**state["fit"]))
        fit = Newton(**state["fit"])
        sums = self._sums(federation, state["centre"], fit.basis, fit.trial)
        fit = fit.advanced(sums, self.experiment.likelihood.quadratic)
        if fit.status == "unbounded":
            raise Diverged(self._separation(fit))
        return state | {"fit": vars(fit)}, self.progress(fit)

    def progress(self, fit: Newton) -> Metrics:
        raise NotImplementedError

    def events(self, totals: Mapping[str, np.ndarray]) -> float | None:
        """The rows with the rarer outcome, if those and not all rows limit the terms."""
        raise NotImplementedError

    def is_done(self, state: Tree) -> bool:
        return "fit" in state and state["fit"]["status"] == "converged"

    def model(self, state: Tree) -> Mapping[str, Tensor]:
        if "fit" not in state:
            return {}
        coefficients = self._uncentred(state) @ Newton(**state["fit"]).coefficients
        return {"coefficients": torch.from_numpy(coefficients)}

    def converged(self, state: Tree) -> Newton:
        fit = Newton(**state["fit"])
        if fit.status != "converged":
            raise RunError(
                f"the fit has not converged after {counted(self.experiment.rounds, 'round')}: "
                f"{self._moving(fit)} still moved. Resume it with more rounds."
            )
        return fit

    def coefficients(
        self, state: Tree, covariance: np.ndarray, freedom: float = np.inf
    ) -> Coefficients:
        """`covariance` is that of the centred columns, and `freedom` that of Student's t."""
        back = self._uncentred(state)
        errors = np.sqrt(np.abs(np.diag(back @ covariance @ back.T)))
        estimates = self.model(state)["coefficients"].numpy()
        design, ratio = self.design, self.experiment.likelihood.ratio
        return Coefficients(design.names, design.labels, estimates, errors, ratio, freedom)

    def findings(
        self, state: Tree, federation: Federation, found: Coefficients, remarks: list[str]
    ) -> list[Finding]:
        """The coefficients as a table and a figure, and the sites' own estimates."""
        experiment, design = self.experiment, self.design
        if ridge := experiment.regression.ridge:
            remarks = [
                *remarks,
                f"A ridge penalty of {ridge:g} shrinks the estimates. The intervals and p-values "
                "take it for a normal prior, and are not those of a test.",
            ]
        findings = found.findings(remarks, skip=design.formula.has_intercept)
        if experiment.fits_sites and (comparable := design.comparable(experiment.site_names)).any():
            everyone = range(experiment.population)
            shapes = {"estimates": [2, len(design)], "rows": []}
            call = Call("estimates", everyone, gather=True, shapes=shapes, quorum=len(everyone))
            each = federation.call(call).each
            by_site = {self.names[client]: update.values for client, update in each.items()}
            findings += site_findings(found, by_site, np.flatnonzero(comparable))
        return findings

    def with_unlabelled(self, totals: Arrays) -> Arrays:
        """Rows that miss `data.label` go as their file is read. Only a simulation counts them."""
        unread = self.censuses[0].get("profile", {}).get("left_out", {})
        return totals | {"left_out": np.array(totals["left_out"] + unread.get("no label", 0))}

    def _begin(self, federation: Federation) -> Tree:
        likelihood, size = self.experiment.likelihood, len(self.design)
        shapes = {"rows": [], "left_out": [], "hidden": [], "columns": [size], "outcomes": [2]}
        totals = self.with_unlabelled(self.sum(federation, "totals", shapes))
        self._check_rows(totals, federation)
        # With an intercept the columns are centred, which changes only the intercept.
        centre, start = totals["columns"] / totals["rows"], np.zeros(size)
        penalty = np.full(size, self.experiment.regression.ridge)
        if self.design.formula.has_intercept:
            centre[0] = penalty[0] = 0
            start[0] = likelihood.intercept(*totals["outcomes"] / totals["rows"])
        sums = self._sums(federation, centre, np.eye(size), start)
        if collinear := aliased(sums.hessian + np.diag(penalty)):
            raise NoEstimate(self._collinearity(collinear))
        return {"totals": totals, "centre": centre, "fit": vars(Newton.begin(start, sums, penalty))}

    def _sums(
        self, federation: Federation, centre: np.ndarray, basis: np.ndarray, point: np.ndarray
    ) -> Sums:
        shapes = {"loss": [], "gradient": [len(point)], "hessian": [len(point)] * 2}
        payload = {"centre": centre, "basis": basis, "point": point}
        total = self.sum(federation, "derivatives", shapes, payload)
        return Sums(float(total["loss"]), total["gradient"], total["hessian"])

    def _uncentred(self, state: Tree) -> np.ndarray:
        back = np.eye(len(self.design))
        back[0] -= state["centre"]
        return back

    def _check_rows(self, totals: Mapping[str, np.ndarray], federation: Federation) -> None:
        rows, size, names = int(totals["rows"]), len(self.design), self.design.names
        if not rows:
            raise NoEstimate("every row misses a column that the model uses. Take that column out.")
        if rows <= size and not self.experiment.regression.ridge:
            raise NoEstimate(
                f"{counted(rows, 'row')} without a missing value are too few for {size} "
                f"coefficients: none is left for {quoted(names[rows - 1 :])}. Take terms out, "
                "merge levels, or set a ridge penalty."
            )
        if (events := self.events(totals)) == 0:
            outcome = self.experiment.outcomes[-1].name
            raise NoEstimate(f"'{outcome}' is the same in every row, so there is nothing to fit.")
        slopes = size - self.design.formula.has_intercept
        if events is not None and events < EVENTS_PER_COEFFICIENT * slopes:
            rarer = "event" if events == totals["outcomes"][0] else "non-event"
            federation.note(
                f"Warning: {counted(int(events), rarer)} are few for "
                f"{counted(slopes, 'coefficient')}. With under {EVENTS_PER_COEFFICIENT} for each, "
                "estimates tend to be too large."
            )

    def _collinearity(self, collinear: Mapping[int, list[int]]) -> str:
        names, formula = self.design.names, self.design.formula
        column, earlier = next(iter(collinear.items()))
        if others := [names[at] for at in earlier if at or not formula.has_intercept]:
            cause = f"is collinear with {quoted(others, 6)}"
        elif formula.has_baseline:
            cause = "does not vary among the rows at risk within any site"
        else:
            cause = "is the same in every row"
        rest = [names[at] for at in collinear if at != column]
        more = f" Nor can {quoted(rest)} be estimated." if rest else ""
        return (
            f"the term '{names[column]}' {cause}, so it cannot be estimated.{more} Take it out, "
            "merge levels, or set a ridge penalty."
        )

    def _separation(self, fit: Newton) -> str:
        if not fit.is_flat:
            return (
                f"the fit does not converge: {self._moving(fit)} kept growing, as under "
                "separation. Merge levels, take the term out, or set a ridge penalty."
            )
        return (
            f"separation: the outcome of some rows is predicted perfectly by {self._moving(fit)}, "
            "so the estimate is infinite. Merge levels, take the term out, or set a ridge penalty."
        )

    def _moving(self, fit: Newton) -> str:
        drift = fit.drift()
        if self.design.formula.has_intercept and len(drift) > 1:
            drift[0] = 0
        order = np.argsort(-drift, kind="stable")
        return quoted(self.design.names[at] for at in order if drift[at] >= drift.max() / 10)


def rows_used(rows: SupportsInt, totals: Mapping[str, np.ndarray]) -> str:
    """In `totals`, `hidden` counts the sites that left out too few rows to tell how many."""
    left_out = int(totals["left_out"])
    text = f"{counted(int(rows), 'row')} used, and {left_out:,} left out for missing values"
    if hidden := int(totals["hidden"]):
        text += f", plus a number below the threshold at {counted(hidden, 'site')}"
    return text + "."

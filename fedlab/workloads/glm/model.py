"""A fitted generalized linear model, applied to rows that it has not seen."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fedlab.base.errors import reading
from fedlab.core import InputError, Node, Schema, Tree
from fedlab.data.partitioned import TableData
from fedlab.data.splits import TEST
from fedlab.protocol.disclosure import Shareable
from fedlab.protocol.run_folder import RunFolder

from ..validation.predictor import Predictions, Predictor
from .design import Design
from .experiment import GlmExperiment
from .expressions import Variable
from .formula import columns_of
from .frame import frame_of, variables_of

DESIGN_FILE = "design.json"
"""The `levels`, the `schema` of the columns, and the outcome's `mean` and `scale`."""
NOT_SCORED = "Test rows with a missing value or an unknown level are not scored."


def outcome_schema(experiment: GlmExperiment, mean: float, scale: float) -> Schema:
    """What validation needs to know of the outcome."""
    names = [experiment.outcomes[0].name]
    if experiment.likelihood.task == "classification":
        return Schema("classification", ["0", "1"], (), labels=[experiment.outcomes[0].label])
    return Schema("regression", names, (), labels=names, target_mean=[mean], target_scale=[scale])


def read_model(folder: Path, experiment: GlmExperiment) -> Tree:
    coefficients = RunFolder(folder).read_model()
    with reading(folder / DESIGN_FILE):
        model = json.loads((folder / DESIGN_FILE).read_bytes())
        model["coefficients"] = coefficients["coefficients"].numpy()
        FittedModel(experiment, model)
    return model


class FittedModel:
    def __init__(self, experiment: GlmExperiment, model: Tree) -> None:
        self.experiment, self._coefficients = experiment, model["coefficients"]
        self.design = Design(experiment.formula, model["levels"])
        self.schema = Schema.from_tree(model["schema"])
        self.outcome = outcome_schema(experiment, model["mean"], model["scale"])
        if self._coefficients.shape != (len(self.design),):
            raise InputError(
                f"the coefficients do not fit the formula of config.toml and {DESIGN_FILE}. One of "
                "the three was changed. Restore it."
            )

    def linear_predictor(self, variables: Mapping[str, Variable], rows: int) -> np.ndarray:
        """NaN for a row that misses a column, or has a level that the fit did not see."""
        frame, eta = frame_of(variables, self.experiment.inputs, rows), np.full(rows, np.nan)
        eta[frame.rows] = self.design.matrix(frame) @ self._coefficients + self.design.offset(frame)
        return eta

    def scored(self, variables: Mapping[str, Variable], people: np.ndarray | None) -> Predictions:
        """For the rows that have an outcome and a prediction."""
        frame = frame_of(variables, self.experiment.factors)
        eta = self.linear_predictor(frame.columns, len(frame))
        known, outcomes = ~np.isnan(eta), self.experiment.read_outcome(frame)
        people = None if people is None else people[frame.rows[known]]
        return Predictions(self.experiment.likelihood.output(eta[known]), outcomes[known], people)


class GlmPredictor(Predictor[GlmExperiment]):
    def check(self) -> None:
        if {*columns_of(self.experiment.factors)} & {*self.experiment.site_names}:
            raise InputError(
                "glm.formula has a term for the site, whose coefficient a new site lacks. Fit the "
                "model without it to validate it elsewhere."
            )

    def read(self, folder: Path) -> Tree:
        self.check()
        return read_model(folder, self.experiment)

    def schema(self, model: Tree) -> Schema:
        return FittedModel(self.experiment, model).outcome

    def predict(self, model: Tree, node: Node, client: int) -> Predictions:
        experiment, fitted = self.experiment, FittedModel(self.experiment, model)
        data = experiment.source.open(experiment.clients, experiment.seed, node)
        assert isinstance(data, TableData)
        table = data.tables[TEST]
        variables = variables_of(table, columns_of(experiment.factors), fitted.schema.columns)
        found = fitted.scored(variables, table.people)
        if len(found.targets) < len(table):
            node.note(Shareable(NOT_SCORED))
        return found

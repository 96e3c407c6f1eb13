"""The client half of `glm`."""

from typing import Any

import numpy as np

from fedlab.core import Client
from fedlab.data.splits import TEST
from fedlab.workloads.glm.experiment import GlmExperiment
from fedlab.workloads.glm.frame import Frame
from fedlab.workloads.glm.model import outcome_schema
from fedlab.workloads.validation.predictor import Predictions
from fedlab.workloads.validation.sums import Validation

from ..tabular.half import summed
from .regression import RegressionClients


class GlmClients(RegressionClients[GlmExperiment]):
    def read_outcomes(self, frame: Frame) -> np.ndarray:
        return self.experiment.read_outcome(frame)[:, None]

    @summed
    def residuals(self, client: Client) -> dict[str, Any]:
        """What the errors and the measures of fit need, once the fit has converged."""
        family, (outcomes, x, eta) = self.experiment.likelihood, self.at(client)
        squares = (outcomes[:, 0] - family.mean(eta)) ** 2
        sums: dict[str, Any] = {"saturated": family.saturated(outcomes[:, 0])}
        sums["spread"] = ((outcomes - client.payload["mean"]) ** 2).sum()
        if self.experiment.robust:
            sums["meat"] = family.meat(outcomes, x, eta)
        elif family.may_overdisperse:
            sums["pearson"] = (squares / np.maximum(family.weight(eta), 1e-12)).sum()
        return sums

    @summed
    def validate(self, client: Client) -> dict[str, np.ndarray]:
        rows, asked = self.rows(client.id, TEST), client.payload
        outputs = self.experiment.likelihood.output(rows.x @ asked["coefficients"] + rows.offset)
        validation = Validation(outcome_schema(self.experiment, asked["mean"], asked["scale"]))
        found = Predictions(outputs, rows.outcomes[:, 0], rows.people)
        return validation.sums(found, self.node.disclosure)

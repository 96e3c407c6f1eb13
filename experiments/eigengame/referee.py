"""In simulation: the distance from the eigenvectors of the pooled rows."""

import math
from functools import cached_property

import torch
from torch import Tensor

from fedlab.core import Metrics, Node, Referee, Tree, agree_on_schema

from .covariance import Sample
from .workload import PrincipalComponents

MAX_INPUTS, MAX_CLIENTS = 2048, 10_000


def distances(v: Tensor, exact: Tensor) -> Metrics:
    cosines = (v * exact).sum(0)
    angles = torch.atan2((v - cosines * exact).norm(dim=0), cosines.abs())
    shared = (exact.T @ torch.linalg.qr(v).Q).square().sum()
    return {
        "largest_angle": float(angles.max()),
        "streak": int((angles < math.pi / 8).cumprod(0).sum()),
        "subspace_distance": max(1 - float(shared) / v.shape[1], 0.0),
    }


class ExactComponents(Referee[PrincipalComponents]):
    def score(self, state: Tree) -> Metrics:
        if len(state["v"]) > MAX_INPUTS or self.experiment.population > MAX_CLIENTS:
            return {}
        values, vectors = self._spectrum
        count = state["v"].shape[1]
        found = distances(state["v"], vectors[:, :count])
        # Where eigenvalues tie, no one vector is the right one.
        tied = values.diff().abs()[:count] <= 1e-9 * values.max()
        if tied[count - 1 :].any():
            return {}
        return {"subspace_distance": found["subspace_distance"]} if tied.any() else found

    @cached_property
    def _spectrum(self) -> tuple[Tensor, Tensor]:
        experiment, clients = self.experiment, self.experiment.clients
        data = experiment.source.open(clients, experiment.seed, Node({}, simulated=True))
        data.prepare(agree_on_schema([data.census(range(clients.count))]))
        pool = data.train(range(clients.count))
        sample = Sample(pool.rows, torch.from_numpy(pool.row_numbers()).unique().numpy())
        mean = sample.moments()["mean"]
        values, vectors = torch.linalg.eigh(sample.times(torch.eye(len(mean)).to(mean), mean))
        if experiment.eigengame.smallest:
            return values, vectors
        return values.flip(0), vectors.flip(1)

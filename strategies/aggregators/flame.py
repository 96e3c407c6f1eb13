import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedlab.core import Turn

from ..vectors import DELTA, as_vector, clipped, delta_of, directions
from .rule import Cohort, Filter, median, with_noise


class Flame(Filter):
    """Keep the majority's cluster, clip to the median length, and add noise.

        admitted = the densest cluster of more than n / 2 models, by cosine distance
        Δ = mean of u_i · min(1, S / ‖u_i‖) + N(0, λ²S²),   S = the median of all ‖u_i‖

    Nguyen et al. 2022, "FLAME: Taming Backdoors in Federated Learning".
    """

    noise: float = Field(0.001, ge=0)
    """The noise, as a share of the median length: λ."""

    def admits(self, cohort: Cohort, turn: Turn) -> Tensor:
        names = (name.removeprefix(DELTA) for name in delta_of(turn.scene.like))
        models = directions(as_vector(turn.model.only(names)) + cohort.updates)
        return torch.from_numpy(majority_cluster((1 - models @ models.T).clamp(min=0).numpy()))

    def merge(self, cohort: Cohort, admitted: Tensor, turn: Turn) -> Tensor:
        bound = float(median(cohort.updates.norm(dim=1)))
        mean = clipped(cohort.updates[admitted], bound).mean(0)
        return with_noise(mean, self.noise * bound, turn)


def majority_cluster(distances: np.ndarray) -> np.ndarray:
    """The first cluster of single linkage that holds a majority, as a mask.

    That is what the paper's HDBSCAN finds, with min_samples = 1 and so large a least size.
    """
    from scipy.cluster.hierarchy import fcluster, linkage  # slow to import

    if (n := len(distances)) < 3:
        return np.ones(n, bool)
    merges = linkage(distances[np.triu_indices(n, 1)], "single")
    height = merges[merges[:, 3] > n / 2][0, 2]
    clusters = fcluster(merges, height, "distance")
    return clusters == np.bincount(clusters).argmax()

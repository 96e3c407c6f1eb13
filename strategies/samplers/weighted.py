"""Cohorts from any fixed distribution. Weights of 1 / p_i keep the mean unbiased.

Horváth and Richtárik 2021, "A Better Alternative to Error Feedback for Communication-Efficient
Distributed Learning".
"""

import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from fedlab.core import InputError, LearningExperiment, Sampler, Scene, Settings

Probabilities = Annotated[list[Annotated[float, Field(gt=0, le=1)]], Field(min_length=1)]


class Independent(Sampler):
    """Each client independently, with its own probability."""

    probabilities: Probabilities | None = None
    """By client id; a shorter list is repeated. By default clients.per_round / clients.count."""

    def adjust(self, experiment: LearningExperiment) -> dict[str, Settings]:
        if len(self.probabilities or ()) > (count := experiment.clients.count):
            raise InputError(f"sampler.probabilities has more entries than the {count} clients.")
        return {}

    def draw(self, rng: np.random.Generator, scene: Scene) -> list[int]:
        count = scene.experiment.clients.count
        return np.flatnonzero(rng.random(count) < np.resize(self._odds(scene), count)).tolist()

    def inclusion(self, clients: Sequence[int], scene: Scene) -> np.ndarray:
        return self._odds(scene).take(np.asarray(clients, int), mode="wrap")

    def _odds(self, scene: Scene) -> np.ndarray:
        count, per_round = scene.experiment.clients.count, scene.experiment.clients.per_round
        return np.array(self.probabilities or [(per_round or count) / count])


class Cohorts(Sampler):
    """One of the listed cohorts, such as the sites that are awake at the same time."""

    cohorts: Annotated[list[list[int]], Field(min_length=1)] | None = None
    """Lists of client ids, which may overlap. By default, runs of clients.per_round ids."""
    probabilities: Probabilities | None = None
    """One for each cohort. By default they are equal."""

    def adjust(self, experiment: LearningExperiment) -> dict[str, Settings]:
        count, cohorts = experiment.clients.count, self._cohorts(experiment)
        if self.cohorts and (odd := {*range(count)} ^ {c for one in cohorts for c in one}):
            raise InputError(
                f"sampler.cohorts must cover the clients 0 to {count - 1} and no others, "
                f"or the mean would be biased. Check client {min(odd)}."
            )
        odds = self._odds(len(cohorts))
        if len(odds) != len(cohorts) or not math.isclose(sum(self.probabilities or [1]), 1):
            raise InputError(
                f"sampler.probabilities needs {len(cohorts)} numbers that add up to 1."
            )
        return {}

    def draw(self, rng: np.random.Generator, scene: Scene) -> list[int]:
        cohorts = self._cohorts(scene.experiment)
        return sorted({*cohorts[rng.choice(len(cohorts), p=self._odds(len(cohorts)))]})

    def inclusion(self, clients: Sequence[int], scene: Scene) -> np.ndarray:
        cohorts = self._cohorts(scene.experiment)
        if self.cohorts is None:
            return self._odds(len(cohorts))[np.asarray(clients, int) // len(cohorts[0])]
        return self._odds(len(cohorts)) @ np.array([np.isin(clients, one) for one in cohorts])

    def _cohorts(self, experiment: LearningExperiment) -> Sequence[Sequence[int]]:
        count = experiment.clients.count
        size = experiment.clients.per_round or count
        return self.cohorts or [range(count)[at : at + size] for at in range(0, count, size)]

    def _odds(self, cohorts: int) -> np.ndarray:
        return np.array(self.probabilities or [1 / cohorts] * cohorts)

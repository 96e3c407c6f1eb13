"""What every registered sampler must do, and that the suite catches one that does not."""

import numpy as np
import pytest
from contracts import BRIEF, check_runs, example
from kit import SMALL

from fedlab.core import Draw, Sampler, Scene
from fedlab.plugins import registry

COUNT, PER_ROUND, DRAWS = 6, 4, 2000
EXAMPLES = {
    "independent": {"probabilities": [0.9, 0.2, 0.5]},
    "cohorts": {"cohorts": [[0, 1, 2], [2, 3], [3, 4, 5]], "probabilities": [0.5, 0.2, 0.3]},
}
"""Settings that a sampler needs, or under which its clients' chances differ."""
NAMES = registry.names("sampler")
CASES = [{"name": name} | EXAMPLES.get(name, {}) for name in NAMES]


def equal_losses(clients):
    return dict.fromkeys(clients, 1.0)


def check_draws(table):
    """A sampler that states no inclusion must give all clients the same chance."""
    experiment, server = example((SMALL, {"sampler": table}))
    sampler, scene = experiment.sampler, Scene(experiment, server.schema, server.network)

    def cohorts(seed, count):
        rng = np.random.default_rng(seed)
        return [
            sampler.draw_in_round(Draw(scene, 1, rng, None, equal_losses)) for _ in range(count)
        ]

    drawn = cohorts(0, DRAWS)
    assert drawn[:20] == cohorts(0, 20) != cohorts(1, 20), "Its draws must follow the generator."
    assert all(len({*own}) == len(own) and {*own} <= {*range(COUNT)} for own in drawn)
    stated = sampler.inclusion(range(COUNT), scene)
    p = np.full(COUNT, PER_ROUND / COUNT) if stated is None else stated
    seen = np.bincount([client for own in drawn for client in own], minlength=COUNT) / DRAWS
    assert (abs(seen - p) <= 4 * np.sqrt(p * (1 - p) / DRAWS)).all(), f"{seen} is not {p}."


@pytest.mark.parametrize("table", CASES, ids=NAMES)
def test_it_keeps_the_contract(run, table):
    check_draws(table)
    check_runs(run, SMALL, BRIEF, {"sampler": table})


@pytest.mark.parametrize("name", EXAMPLES)
def test_its_defaults_keep_it_too(name):
    check_draws({"name": name})


class Repeats(Sampler):
    def draw(self, rng, scene):
        return rng.integers(COUNT, size=PER_ROUND).tolist()


class Unseeded(Sampler):
    def draw(self, rng, scene):
        return np.random.default_rng().choice(COUNT, PER_ROUND, replace=False).tolist()


class Misstates(Sampler):
    def draw(self, rng, scene):
        return rng.choice(COUNT, PER_ROUND, replace=False).tolist()

    def inclusion(self, clients, scene):
        return np.full(len(clients), 0.6)


@pytest.mark.parametrize("sampler", [Repeats, Unseeded, Misstates])
def test_a_faulty_sampler_is_caught(sampler):
    with pytest.raises(AssertionError):
        check_draws({"name": sampler})

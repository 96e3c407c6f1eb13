import numpy as np
import pytest

from fedlab.server.matching.metric import metric_loss, scatter
from fedlab.strategies.trust_region.separate import Separate


def minimize(region, losses, start):
    weights, memories = [1.0] * len(losses), [None] * len(losses)
    searches = [region.begin(start, losses, weights)]
    while len(searches) <= region.steps and not searches[-1]["done"]:
        answers = [
            region.propose(region.report(searches[-1], c), m) for c, m in enumerate(memories)
        ]
        proposals, memories = zip(*answers, strict=True)
        searches.append(region.judge(searches[-1], proposals, losses, weights))
    return searches


@pytest.mark.parametrize("omega", [0.0, 1.0, 3.0])
def test_it_reaches_the_closed_form_and_never_goes_up(omega):
    c = scatter(np.random.default_rng(0).normal(size=(40, 12)) * np.geomspace(0.05, 5, 12))
    region = Separate(steps=2000, omega=omega, tolerance=1e-6)
    searches = minimize(region, [metric_loss(c)] * 2, np.eye(12))
    m = searches[-1]["point"]
    assert searches[-1]["done"]
    np.testing.assert_allclose(m @ m.T, np.linalg.inv(c), atol=1e-4)
    assert (np.diff([metric_loss(c)(search["point"])[0] for search in searches]) <= 0).all()


def test_on_a_parabola_the_first_step_finds_the_curvature():
    # 4 (w − 0.9)² / 2 from 0: the radius caps the first step at 1, and the second is Newton's.
    def loss(w):
        return float(2 * (w[0] - 0.9) ** 2), 4 * (w - 0.9)

    points = [search["point"][0] for search in minimize(Separate(), [loss], np.zeros(1))]
    assert points == pytest.approx([0, 1, 0.9])


def test_a_step_out_of_the_domain_is_rejected_and_halves_the_radius():
    # From 1, the full step lands on M = 0, and half of it on the optimum for C = 4.
    searches = minimize(Separate(), [metric_loss(np.array([[4.0]]))], np.eye(1))
    assert [search["point"].item() for search in searches] == [1, 1, 0.5]

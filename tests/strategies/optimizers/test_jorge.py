import pytest
import torch
from kit import assert_same_models

from fedlab.strategies.optimizers.jorge import Jorge, next_root


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def inverse_fourth_root(matrix):
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values**-0.25 @ vectors.T


def test_one_steps_error_is_of_third_order():
    def error(size):
        root, gram = torch.tensor([1.0, 0.5]).double().diag(), size * torch.eye(2).double()
        found, beta2 = next_root(root, gram, 0.99)
        exact = inverse_fourth_root(beta2 * root.inverse().matrix_power(4) + (1 - beta2) * gram)
        return (found - exact).norm()

    assert error(2.0) / error(1.0) == pytest.approx(8, rel=0.02)


def test_it_tracks_the_exact_root():
    mixing = torch.eye(8) + 0.2 * normal(8, 8, seed=1)
    root, covariance = torch.eye(8).double() * 1e-6**-0.25, torch.eye(8).double() * 1e-6
    for g in mixing @ normal(1000, 8, 16):
        root, beta2 = next_root(root, g @ g.T, 0.99)
        covariance = beta2 * covariance + (1 - beta2) * g @ g.T
    exact = inverse_fourth_root(covariance)
    assert (root - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize("shape", [(5,), (4, 6), (3, 2, 2, 2)])
def test_its_steps_are_as_long_as_sgds(shape):
    x, y = torch.zeros(shape).double(), torch.zeros(shape).double()
    pair = Jorge([x], lr=0.1), torch.optim.SGD([y], lr=0.1, momentum=0.9)
    for g in normal(30, *shape):
        before, x.grad, y.grad = (x.clone(), y.clone()), g, g.clone()
        for optimizer in pair:
            optimizer.step()
        assert (x - before[0]).norm().item() == pytest.approx((y - before[1]).norm().item())
    assert torch.allclose(x, y) == (len(shape) == 1)


def test_its_decay_is_decoupled_and_tenfold():
    x = torch.ones(2, 2)
    x.grad = torch.zeros(2, 2)
    Jorge([x], lr=0.1, weight_decay=0.01).step()
    assert torch.allclose(x, torch.full((2, 2), 0.99))


def test_a_root_that_overflows_starts_again():
    x = torch.zeros(2, 3)
    optimizer, x.grad = Jorge([x], every=1), torch.ones(2, 3)
    optimizer.step()
    optimizer.state[x]["left"] *= 1e30
    optimizer.step()
    assert x.isfinite().all()
    assert torch.allclose(optimizer.state[x]["left"], torch.eye(2) * 1e-6**-0.25)


@pytest.mark.parametrize("seed", range(3))
def test_it_evens_out_a_gradients_singular_values(seed):
    """For a steady G = U S Vᵀ, Shampoo steps along (G Gᵀ)^(−1/4) G (Gᵀ G)^(−1/4) = U Vᵀ."""
    u, _, vt = torch.linalg.svd(normal(4, 4, seed=seed))
    g, x = u * torch.logspace(0, -0.5, 4).double() @ vt, torch.zeros(4, 4).double()
    optimizer = Jorge([x], lr=1.0, momentum=0.0, every=1)
    for _ in range(100):
        x.zero_().grad = g
        optimizer.step()
    torch.testing.assert_close(-x / g.norm(), u @ vt / 2, rtol=0, atol=1e-4)


def test_in_the_experiment_only_the_preconditioner_parts_it_from_sgd(run):
    short = "jorge", "rounds=1", "data.rows=200", "train.steps=4"
    sgd = run(*short, "train.optimizer=sgd")
    assert_same_models(run(*short, "train.options.max_side=0"), sgd)
    assert (run(*short).state_dict()["weight"] - sgd.state_dict()["weight"]).abs().max() > 1e-3

"""The probabilities nearest to given ones that meet a few linear constraints."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.special import xlogy

_TOLERANCE, _HALVINGS, _LEAST_GIVE = 1e-10, 30, 1e-7


class Divergence(ABC):
    @abstractmethod
    def __call__(self, f: Tensor, h: Tensor) -> Tensor:
        """D(f‖h) for each row."""

    @abstractmethod
    def nearest(self, h: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        """The f in [0, 1] that minimizes D(f‖h) + z f, and how it gives way: −df/dz."""


class KL(Divergence):
    def __call__(self, f: Tensor, h: Tensor) -> Tensor:
        return xlogy(f, f) - f * h.log() + xlogy(1 - f, 1 - f) - (1 - f) * (1 - h).log()

    def nearest(self, h: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        f = (h.logit() - z).sigmoid()
        return f, f * (1 - f)


class JensenShannon(Divergence):
    def __call__(self, f: Tensor, h: Tensor) -> Tensor:
        middle = (f + h) / 2
        return (KL()(f, middle) + KL()(h, middle)) / 2

    def nearest(self, h: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        # logit f − logit (f + h)/2 = −2z is a quadratic. For z < 0 its mirror image is stable.
        own, t = torch.where(z < 0, 1 - h, h), (-2 * z.abs()).exp()
        b = 2 - own - t * (1 - own)
        root = 2 * t * own / (b + (b * b + 4 * (t - 1) * t * own).clamp(0).sqrt())
        f = torch.where(z < 0, 1 - root, root)
        return f, 2 / (1 / (f * (1 - f)) - 2 / ((f + h) * (2 - f - h)))


class Squared(Divergence):
    def __call__(self, f: Tensor, h: Tensor) -> Tensor:
        return 2 * (f - h).square()

    def nearest(self, h: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        free = h - z / 4
        f = free.clamp(0, 1)
        return f, (f == free).to(h.dtype) / 4


def project(h: Tensor, slopes: Tensor, gaps: Tensor, divergence: Divergence, steps: int) -> Tensor:
    """The f with the least mean D(f‖h) such that gaps + mean of (f − h) · slopes = 0.

    It takes damped Newton steps on the dual, which has one variable μ for each constraint.
    """
    scale = slopes.square().mean(0).sqrt()
    slopes, gaps = slopes / scale, gaps / scale

    def at(mu: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        f, give = divergence.nearest(h, slopes @ mu)
        left = gaps + (f - h) @ slopes / len(h)
        return divergence(f, h).mean() + mu @ left, f, give.clamp(_LEAST_GIVE), left

    mu = torch.zeros_like(gaps)
    dual, f, give, left = at(mu)
    for _ in range(steps):
        if left.norm() < _TOLERANCE:
            break
        # Constraints repeat each other, as the groups of any one column add up to everybody.
        curvature = slopes.T * give @ slopes / len(h)
        step = torch.linalg.pinv(curvature, rtol=1e-11, hermitian=True) @ left
        for _ in range(_HALVINGS):
            if (found := at(mu + step))[0] >= dual + step @ left / 10 - 1e-15:
                break
            step = step / 2
        else:
            break
        mu, (dual, f, give, left) = mu + step, found
    return f

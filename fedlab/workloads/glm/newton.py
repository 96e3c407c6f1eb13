"""Newton's method on sums over rows, one evaluation at a time, so that a round can be a step.

It minimizes f(β) + ½ Σ λⱼ βⱼ², where f is the negative log-likelihood. The first Hessian gives a
basis B in which that Hessian is the identity. Later sums are formed in this basis, with β = B θ,
so that terms of very different sizes, or a year beside its square, cost no accuracy.

Progress is the Newton decrement δ = gᵀH⁻¹g, the squared length of the step in standard errors.
Near a minimum δ is squared by each step. If the minimum lies at infinity, as under separation, it
only shrinks by a factor of about e.
"""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
from scipy.linalg import LinAlgError, cho_factor, cho_solve, solve_triangular

CONVERGED = 1e-16
_FLAT = 1e-8
_ALIASED = 1e-11
"""A column is collinear if those before it explain all but this share of it."""
_MAX_RETREATS = 25


@dataclass(frozen=True)
class Sums:
    """f, its gradient and its Hessian at one point."""

    loss: float
    gradient: np.ndarray
    hessian: np.ndarray


@dataclass(frozen=True)
class Newton:
    basis: np.ndarray
    penalty: np.ndarray
    """λ for each coefficient."""
    point: np.ndarray
    """The best θ so far."""
    step: np.ndarray
    information: np.ndarray
    """The Hessian at `point`, with the penalty."""
    loss: float
    """f at `point`, without the penalty."""
    decrement: float = -1.0
    """Negative before the first step."""
    retreats: int = 0
    status: Literal["running", "converged", "unbounded"] = "running"

    @classmethod
    def begin(cls, start: np.ndarray, sums: Sums, penalty: np.ndarray) -> Self:
        """From the sums at β = `start`, in the plain basis. No column may be `aliased`."""
        hessian = sums.hessian + np.diag(penalty)
        scale = np.sqrt(np.diag(hessian))
        upper = np.linalg.cholesky(hessian / np.outer(scale, scale)).T * scale
        # In the layout that a checkpoint gives back, on which the rounding of products depends.
        basis = np.ascontiguousarray(solve_triangular(upper, np.eye(len(start))))
        step = -basis.T @ (sums.gradient + penalty * start)
        return cls(basis, penalty, upper @ start, step, np.eye(len(start)), sums.loss)

    @property
    def trial(self) -> np.ndarray:
        """Where the next sums are wanted."""
        return self.point + self.step

    @property
    def coefficients(self) -> np.ndarray:
        return self.basis @ self.point

    @property
    def is_flat(self) -> bool:
        """Whether the loss no longer falls, at a minimum or far on the way to an infinite one."""
        return self.status == "converged" or 0 <= self.decrement < _FLAT

    def advanced(self, sums: Sums, quadratic: bool = False) -> Self:
        """With the sums at `trial`. A `quadratic` loss is at its minimum after one step."""
        before, after = (
            self._objective(self.point, self.loss),
            self._objective(self.trial, sums.loss),
        )
        if not quadratic and after > before + 1e-9 * (abs(before) + 1):
            if self.retreats == _MAX_RETREATS:
                return replace(self, status="unbounded")
            far_off = after > before + 10 * (abs(before) + 1)
            return replace(self, step=self.step / (8 if far_off else 2), retreats=self.retreats + 1)
        ridge = self.basis.T * self.penalty @ self.basis
        gradient, information = sums.gradient + ridge @ self.trial, sums.hessian + ridge
        try:
            step = -cho_solve(cho_factor(information), gradient)
        except LinAlgError:
            return replace(self, status="unbounded")
        decrement = float(-gradient @ step)
        moved = replace(self, point=self.trial, step=step, information=information, retreats=0)
        moved = replace(moved, loss=sums.loss, decrement=decrement)
        if quadratic:
            return replace(moved, point=moved.trial, status="converged")
        if decrement < CONVERGED:
            return replace(moved, status="converged")
        if 0 < self.decrement / 10 < decrement < _FLAT:
            # Below this, what is left is the rounding of the sums.
            return replace(moved, status="unbounded" if decrement > 1e-13 else "converged")
        return moved

    def covariance(self, meat: np.ndarray | None = None) -> np.ndarray:
        """H⁻¹, or the sandwich H⁻¹ M H⁻¹ for the sum M of the rows' squared gradients."""
        half = cho_solve(cho_factor(self.information), self.basis.T).T
        return half @ self.basis.T if meat is None else half @ meat @ half.T

    def effective_terms(self) -> float:
        """The number of coefficients, less what the penalty takes of their freedom."""
        return float(len(self.point) - self.penalty @ np.diag(self.covariance()))

    def drift(self) -> np.ndarray:
        """How far the next step moves each coefficient, in its standard errors at the start."""
        return np.abs(self.basis @ self.step) / np.linalg.norm(self.basis, axis=1)

    def _objective(self, point: np.ndarray, loss: float) -> float:
        return loss + float(self.penalty @ (self.basis @ point) ** 2) / 2


def aliased(hessian: np.ndarray) -> dict[int, list[int]]:
    """Each column that is a combination of earlier ones, with those. One of zeros has none."""
    scale = np.sqrt(np.maximum(np.diag(hessian), 0))
    unit = hessian / np.outer(*[np.where(scale > 0, scale, 1)] * 2)
    lower, kept, found = np.zeros_like(unit), list[int](), {}
    for column in range(len(unit)):
        size = len(kept)
        row = solve_triangular(lower[:size, :size], unit[kept, column], lower=True)
        if (rest := unit[column, column] - row @ row) > _ALIASED:
            lower[size, :size], lower[size, size] = row, np.sqrt(rest)
            kept.append(column)
        else:
            weights = solve_triangular(lower[:size, :size].T, row)
            found[column] = [kept[at] for at in np.flatnonzero(np.abs(weights) > 1e-5)]
    return found

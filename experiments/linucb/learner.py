"""LinUCB between two synchronizations.

    V = λI + Σ x xᵀ,   θ = V⁻¹ Σ x y,   play argmax ⟨x, θ⟩ + β √(xᵀ V⁻¹ x)

The two sums travel as one vector: the upper triangle of the first, and then the second.
"""

from collections.abc import Callable

import numpy as np

Rewards = Callable[[slice, np.ndarray], np.ndarray]


def terms(features: np.ndarray, rewards: np.ndarray) -> np.ndarray:
    """Each user's part of the two sums. With ‖x‖ ≤ 1 and 0 ≤ y ≤ 1, entries lie in [−1, 1]."""
    rows, columns = np.triu_indices(features.shape[1])
    return np.hstack([features[:, rows] * features[:, columns], features * rewards[:, None]])


def scores(features: np.ndarray, sums: np.ndarray, ridge: float, beta: float) -> np.ndarray:
    d = features.shape[-1]
    upper = np.zeros((d, d))
    upper[np.triu_indices(d)] = sums[:-d]
    values, vectors = np.linalg.eigh(upper, UPLO="U")
    # Noise can push eigenvalues below zero, and seldom below −λ/2.
    root = vectors / np.sqrt(np.maximum(values + ridge, ridge / 2))
    whitened = features @ root
    return whitened @ (sums[-d:] @ root) + beta * np.linalg.norm(whitened, axis=-1)


def play(
    features: np.ndarray,
    reward_of: Rewards,
    sums: np.ndarray,
    ridge: float,
    beta: float,
    eager: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """The arms and the terms of a batch of users. `features` is (users, arms, d).

    A lazy silo acts on the synchronized sums alone, so that no user sways the others of its batch.
    """
    arms, parts, stride = [], [], 1 if eager else len(features)
    for start in range(0, len(features), stride):
        users = slice(start, start + stride)
        played = scores(features[users], sums, ridge, beta).argmax(1)
        rewards = np.clip(reward_of(users, played), 0, 1)
        parts.append(terms(features[users][np.arange(len(played)), played], rewards))
        arms.append(played)
        sums = sums + parts[-1].sum(0)
    return np.concatenate(arms), np.vstack(parts)

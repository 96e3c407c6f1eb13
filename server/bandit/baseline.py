"""What uniform play would earn, and how an environment's contexts are scaled.

Both follow from the agreed schema or from the environment's code, so no site sends anything.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fedlab.core import Environment, Schema, Tree, generator
from fedlab.workloads.bandit.experiment import BanditExperiment

_AGENTS = 256
_CONTEXTS = 8192
_VALUES = 1 << 23

# A step on one row x scales its squared error by (1 − 2 lr (|x|² + 1))², which is at most 1 at the
# default rate while |x|² ≤ 3. The log-loss has bounded gradients, and bears more.
_LONGEST = {"log": 2.5, "squared": math.sqrt(3)}


class UniformPlay(NamedTuple):
    measure: str
    """`reward`, or `regret` where the true means are known."""
    mean: float
    deviation: float
    """Of one interaction."""
    draws: float
    """How many interactions `mean` rests on."""


def context_scaling(environment: Environment, experiment: BanditExperiment) -> Tree:
    """A mean and a scale for each feature. None if all contexts have length 1 already."""
    contexts = np.concatenate([own for _, own, _ in _sample(environment, experiment)])
    if not np.isfinite(contexts).all():
        raise ValueError("a context is not finite")
    if not contexts.size or np.allclose(np.linalg.norm(contexts, axis=1), 1, atol=1e-3):
        return None
    mean = contexts.mean(0, dtype=np.float64)
    centred = contexts - mean
    # By its deviation alone, a rare or heavy-tailed feature would become huge where it occurs.
    spread = np.maximum(centred.std(0), np.abs(centred).max(0) / 4)
    constant = spread <= 1e-7 * np.abs(mean)
    spread[constant] = np.maximum(np.abs(mean[constant]), 1)
    length = math.sqrt(((centred / spread) ** 2).sum(1).max()) or 1.0
    return {"mean": mean, "scale": spread * length / _LONGEST[experiment.bandit.loss]}


def uniform_in_environment(environment: Environment, experiment: BanditExperiment) -> UniformPlay:
    bandit, names = experiment.bandit, [str(arm) for arm in range(environment.arms)]
    measure, outcomes, weights = "reward", [], []
    for agent, contexts, rng in _sample(environment, experiment):
        available = np.flatnonzero(bandit.available_arms(agent, names))
        arms = rng.choice(available, len(contexts))
        if (means := environment.expected_rewards(agent, contexts)) is None:
            outcomes.append(np.asarray(environment.rewards(agent, contexts, arms, rng), float))
        else:
            measure = "regret"
            outcomes.append(means[:, available].max(1) - means[np.arange(len(arms)), arms])
        weights.append(np.full(len(arms), bandit.speed(agent)))
    values = np.concatenate(outcomes)
    mean = float(np.average(values, weights=np.concatenate(weights)))
    return UniformPlay(measure, mean, float(values.std()), len(values))


def uniform_on_labels(schema: Schema, experiment: BanditExperiment) -> UniformPlay | None:
    """None if the data did not count its labels."""
    bandit, arms = experiment.bandit, schema.outputs
    if schema.class_counts and schema.rows:
        shares = np.array(schema.class_counts) / schema.rows
    elif schema.task == "classification" and not bandit.arm_sets:
        shares = np.full(len(arms), 1 / len(arms))
    else:
        return None
    agents = _some_agents(experiment)
    earned = [shares[bandit.available_arms(agent, arms)].mean() for agent in agents]
    mean = float(np.average(earned, weights=[*map(bandit.speed, agents)]))
    return UniformPlay("reward", mean, math.sqrt(max(mean * (1 - mean), 0)), math.inf)


def _some_agents(experiment: BanditExperiment) -> list[int]:
    rng, population = generator(experiment.seed, "sampled agents"), experiment.population
    return sorted(rng.choice(population, min(population, _AGENTS), replace=False).tolist())


def _sample(
    environment: Environment, experiment: BanditExperiment
) -> Iterator[tuple[int, np.ndarray, np.random.Generator]]:
    """Agents, each with contexts that it never plays and the generator that drew them."""
    agents = _some_agents(experiment)
    total = min(_CONTEXTS, _VALUES // max(environment.features, environment.arms, 1))
    count = math.ceil(max(total, 2) / len(agents))
    for agent in agents[: max(total, 2)]:
        rng = generator(experiment.seed, "sampled contexts", agent)
        contexts = np.asarray(environment.contexts(agent, count, rng), np.float32)
        yield agent, contexts.reshape(count, environment.features), rng

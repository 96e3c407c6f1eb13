"""Off-policy estimates of a policy's mean reward, from sums over events.

With w = π(a | x) / p for the logged action a, and a model f of the reward:

    IPS = mean(w r)      SNIPS = Σ w r / Σ w      DR = mean(Σ_b π(b | x) f(x, b) + w (r − f(x, a)))

Dudík, Langford and Li 2011, "Doubly Robust Policy Evaluation and Learning".
"""

import math
from collections.abc import Mapping
from statistics import NormalDist

import numpy as np

from fedlab.core import Metrics

ESTIMATES = {"doubly_robust": "Doubly robust", "snips": "Self-normalized IPS", "ips": "IPS"}


def terms(
    policy: np.ndarray,
    predicted: np.ndarray,
    arms: np.ndarray,
    probabilities: np.ndarray,
    rewards: np.ndarray,
) -> dict[str, np.ndarray]:
    """What each event adds to each sum. The first two arguments are events by arms."""
    played = np.arange(len(arms)), arms
    w = policy[played] / probabilities
    robust = (policy * predicted).sum(1) + w * (rewards - predicted[played])
    means = {"w": w, "ips": w * rewards, "doubly_robust": robust, "gain": robust - rewards}
    squares = {f"{name}_squared": values**2 for name, values in means.items()}
    return means | squares | {"reward": rewards, "w_ips": w * means["ips"]}


def lead_terms(
    policy: np.ndarray,
    available: np.ndarray,
    predicted: np.ndarray,
    arms: np.ndarray,
    probabilities: np.ndarray,
    rewards: np.ndarray,
) -> dict[str, np.ndarray]:
    """How far the policy is ahead of uniform play, by DR, which is linear in the policy."""
    offered = np.broadcast_to(available, policy.shape)
    difference = policy - offered / offered.sum(1, keepdims=True)
    lead = terms(difference, predicted, arms, probabilities, rewards)["doubly_robust"]
    return {"lead": lead, "lead_squared": lead**2}


def lead_over_uniform(sums: Mapping[str, float], events: float) -> tuple[float, float]:
    """The estimate and its standard error."""
    lead = sums["lead"] / events
    variance = (sums["lead_squared"] - events * lead**2) / (events * max(events - 1, 1))
    return lead, math.sqrt(max(variance, 0))


def estimates(sums: Mapping[str, float], events: float, confidence: float) -> Metrics:
    """Each estimate with its normal interval, and what shows whether the log supports it."""
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    centres = {name: sums[name] / events for name in ("doubly_robust", "ips", "gain", "w")}
    variances = {
        name: (sums[f"{name}_squared"] - events * mean**2) / (events * max(events - 1, 1))
        for name, mean in centres.items()
    }
    if sums["w_squared"]:  # by the delta method: Σ w² (r − SNIPS)² / (Σ w)²
        v = centres["snips"] = sums["ips"] / sums["w"]
        spread = sums["ips_squared"] - 2 * v * sums["w_ips"] + v**2 * sums["w_squared"]
        variances["snips"] = spread / sums["w"] ** 2
    found = {}
    for name in filter(centres.__contains__, (*ESTIMATES, "gain", "w")):
        metric = name if name != "w" else "mean_weight"
        reach = z * math.sqrt(max(variances[name], 0))
        found[metric] = centre = centres[name]
        if events > 1:
            found |= {f"{metric}_low": centre - reach, f"{metric}_high": centre + reach}
    return found | {
        "logged_reward": sums["reward"] / events,
        "effective_sample_size": sums["w_squared"] and sums["w"] ** 2 / sums["w_squared"],
        "events": round(events),
    }

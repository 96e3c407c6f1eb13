"""The ε that a real site allows a run to spend, from its node's configuration."""

from collections.abc import Mapping
from typing import Any

from fedlab.core import Node, Property, accounting
from fedlab.core.transform import Privacy

from .confinement import SiteRule

ACCEPTED = "local,dp-sgd,dicesgd"
"""By default, the mechanisms whose noise the site adds itself."""


def check_privacy_limit(experiment: Any, config: Mapping[str, Any]) -> None:
    """Refuse a run that offers less than the site demands, before any data is read."""
    if "max-epsilon" not in config:
        return
    privacy = experiment.parts().get("privacy")
    accepted = str(config.get("privacy", ACCEPTED)).replace(",", " ").lower().split()
    if not isinstance(privacy, Privacy) or privacy.name.lower() not in accepted:
        offered = f"offers {privacy.name}" if isinstance(privacy, Privacy) else "has no [privacy]"
        raise SiteRule(f"{_limit(config)} by {' or '.join(accepted)}, but the run {offered}.")
    if privacy.per_example and (how := experiment.ruled_out(Property.DISTINCT_ROWS)):
        raise SiteRule(f"{_limit(config)} for each row, but {how}. Use privacy.name=local.")
    low, high = 0, experiment.round_limit()
    while low < high:  # the last round that the run's own budget allows
        middle = (low + high + 1) // 2
        low, high = (middle, high) if privacy.affords(experiment, middle) else (low, middle - 1)
    if (spent := privacy.spent(experiment, low, _delta(config))) > config["max-epsilon"]:
        raise SiteRule(f"{_limit(config)}, but the run would spend {spent:.4g}.")


def spend(experiment: Any, node: Node) -> None:
    """Count an upload before it leaves. The server's word on the round is not trusted."""
    if node.simulated or node.folder is None or "max-epsilon" not in node.config:
        return
    releases, delta = accounting.recorded_releases(node.folder) + 1, _delta(node.config)
    spent = experiment.privacy.spent(experiment, releases, delta)
    if spent > node.config["max-epsilon"]:
        raise SiteRule(f"{_limit(node.config)}, and has spent that on this run.")
    accounting.record_release(node.folder, releases, spent, delta)


def shares_scores(config: Mapping[str, Any]) -> bool:
    """Scores carry no noise, so a site with max_epsilon sends none unless it says otherwise."""
    return config.get("share-scores", "max-epsilon" not in config) is True


def _delta(config: Mapping[str, Any]) -> float:
    return float(config.get("max-delta", 1e-5))


def _limit(config: Mapping[str, Any]) -> str:
    return f"it demands ε ≤ {config['max-epsilon']:g} at δ = {_delta(config):g}"

"""Writes what users store with a release, and the list of its public names.

Run it with the release's own code, into a folder whose path may be published:

    python tests/runs/make.py /tmp/release-1

Then copy that folder into tests/runs/. The keys of its kits protect nothing.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np

import fedlab
from fedlab.core import find

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

from interface import public_interface
from sites import Sites, scaffold

CONTEXT = [8.0] * 64


def experiments(table):
    rows = {
        "rounds": 2,
        "data": {"path": str(table), "label": "outcome"},
        "clients": {"count": 3},
        "model": {"name": "mlp", "hidden": [4]},
        "train": {"batch_size": 8},
    }
    classes = {
        "rounds": 2,
        "data": find("data", "digits"),
        "clients": {"partition": find("partitioner", "dirichlet"), "count": 3},
        "model": {"name": find("model", "cnn"), "channels": [2], "hidden": [4]},
        "task": find("task", "glvq"),
        "metrics": [find("metric", "smooth-ece")],
        "train": {"optimizer": find("optimizer", "amsgrad"), "lr": 0.01},
        "strategy": find("strategy", "fedprox"),
        "server_optimizer": find("server_optimizer", "adam"),
        "sampler": find("sampler", "uniform"),
        "attack": find("attack", "sign-flip"),
        "compression": {"name": find("compression", "top-k"), "error_feedback": True},
        "aggregator": find("aggregator", "median"),
    }
    few = "rounds=2", "clients.count=2"
    return {
        "scaffold": (rows, "strategy.name=scaffold"),
        "personal": (rows, "strategy.name=lsgd-pfl"),
        "private": (rows, "privacy.noise_multiplier=0.5", "clients.per_round=2"),
        "fedbuff": (rows, "clock.buffer=2", "clock.speed_spread=1.0"),
        "bandit": ("bandit", *few),
        "logs": ("logs", *few, "logger.repeats=2"),
        "matching": ("graph-matching", "rounds=2", "matching.generate.nodes=30"),
        "gin": ("gin", *few, "data.graphs=20", "model.width=4"),
        "classes": (classes,),
    }


def expectations(name, folder, table):
    """What the release itself makes of a folder."""
    found = {}
    if name in ("scaffold", "personal", "private", "fedbuff"):
        client = 1 if name == "personal" else None
        found["predictions"] = fedlab.predict(folder, table, client=client)["p(ill)"].tolist()[:5]
    if name in ("bandit", "logs"):
        found["probabilities"] = fedlab.load_policy(folder, seed=0).probabilities(CONTEXT).tolist()
    longer = shutil.copytree(folder, folder.with_name("longer"))
    found["resumed"] = outcome(fedlab.resume(longer, "rounds=4", quiet=True))
    shutil.rmtree(longer)
    return found


def outcome(results):
    norms = {name: float(np.linalg.norm(t)) for name, t in results.state_dict().items()}
    return {"history": results.history, "norms": norms}


def main(target):
    sites, expected = Sites(target / "sites"), {}
    table = sites.data / "west.csv"
    for name, settings in experiments(table).items():
        fedlab.run(*settings, out=target / name, quiet=True)
        expected[name] = expectations(name, target / name, table)
    expected["sites"] = {"resumed": outcome(sites.run(scaffold(sites.data)))}
    for folder in (sites.out, *(kit.state for kit in sites.kits.values())):
        shutil.rmtree(folder)
    sites.run(scaffold(sites.data), "rounds=2").folder.rename(sites.folder / "run")
    for report in target.rglob("report.html"):  # large, and made again from the rest
        report.unlink()
    for name, content in (("expected", expected), ("interface", public_interface())):
        (target / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

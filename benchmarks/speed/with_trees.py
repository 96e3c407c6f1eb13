"""For boosting.py: fedlab's trees and scikit-learn's take turns on the same rows."""

import json
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score
from threadpoolctl import threadpool_limits

import fedlab
from fedlab.core import Node
from fedlab.protocol.config import load_experiment
from fedlab.workloads.trees.model import TreeSchema


def megabytes(key: str) -> float:
    return int(Path("/proc/self/status").read_text().split(f"{key}:")[1].split()[0]) * 1024 / 1e6


def main(path: str, label: str, test_share: str, repeats: str, folder: Path) -> dict:
    clients = {"count": 4, "partition": "dirichlet", "alpha": 1.0}
    data = {"path": path, "label": label, "test_fraction": float(test_share)}
    settings = {"workload": "trees", "data": data, "clients": clients}
    # This loads the compiled loops, and the modules that a run imports.
    warm = {"rounds": 2, "data": {"name": "two-gaussians"}, "workload": "trees"}
    fedlab.run(warm, out=folder / "warm", quiet=True)
    before, found = megabytes("VmRSS"), defaultdict(list)
    time.perf_counter = time.process_time  # so that a run's timing counts CPU seconds
    for repeat in range(int(repeats)):
        started = time.process_time()
        run = fedlab.run(settings, "evaluate_every=100", out=folder / f"{repeat}", quiet=True)
        found["fedlab_s"].append(run.summary["timing"]["rounds_s"])
        found["rest_s"].append(time.process_time() - started - found["fedlab_s"][-1])
        if not repeat:
            found["megabytes"] = megabytes("VmHWM") - before
            train, test, categorical = _same_rows(settings, run.folder)
        model = HistGradientBoostingClassifier(
            early_stopping=False, categorical_features=categorical
        )
        started = time.process_time()
        model.fit(train.inputs.numpy(), train.targets.numpy())
        found["reference_s"].append(time.process_time() - started)
        scoring = fedlab.run(settings, out=folder / f"scoring-{repeat}", quiet=True)
        found["scoring_s"].append(scoring.summary["timing"]["rounds_s"])
    auroc = roc_auc_score(test.targets, model.decision_function(test.inputs.numpy()))
    scores = {"fedlab_auroc": run.metrics["test_auroc"], "reference_auroc": auroc}
    return found | scores | {"rows": len(train)}


def _same_rows(settings: dict, folder: Path) -> tuple:
    experiment, schema = load_experiment(settings), TreeSchema.load(folder)
    data = experiment.data.open(experiment.clients, experiment.seed, Node({}, simulated=True))
    data.prepare(schema)
    train, test = (pool.rows for pool in data.whole())
    return train, test, [column.categories is not None for column in schema.columns]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, threadpool_limits(1):
        print(json.dumps(main(*sys.argv[1:], Path(folder))))

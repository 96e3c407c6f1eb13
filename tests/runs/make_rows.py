"""Writes runs of release 1 on data whose rows later releases read or deal differently.

Run it with that release's code, into a folder whose path may be published:

    python tests/runs/make_rows.py /tmp/rows

Then copy that folder into tests/runs/.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np

import fedlab

BY_CLASS = {"count": 3, "partition": "dirichlet"}
SETTINGS = {
    "grand-total": ({}, {"count": 3}),
    "named-sum": ({}, {"count": 3}),
    "years": ({}, {"count": 3}),
    "merged": ({}, BY_CLASS),
    "split": ({"task": "classification"}, BY_CLASS),
    "wards": ({}, {"column": "ward"}),
}
OWNED = """import numpy as np
import torch

from fedlab.core import Examples, ExampleSource


class Owned(ExampleSource):
    def examples(self, node, seed):
        inputs = torch.arange(120.0).reshape(60, 2).sin()
        targets = (inputs[:, 0] > 0).long()
        return Examples(inputs, targets, ["low", "high"], (2,), owners=np.arange(60) % 5)
"""


def write_data(folder):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(1, 9, (2, 40)).round(1)

    def rows(*columns):
        return [",".join(map(str, row)) for row in zip(*columns, strict=True)]

    plain = rows(rng.choice(["min", "max"], 40), x, y)
    files = {
        "grand-total": ["kind,x,y", *plain, f"Grand Total,{x.sum():.1f},{y.sum():.1f}"],
        "named-sum": ["kind,x,y", "sum,2.5,3.5", *plain, "sum,1.5,2.5"],
        "years": ["kind,2019,2020", *plain],
        "merged": ["x,y", *rows(x, rng.choice(["yes", "Y", "no", "N"], 40))],
        "split": ["x,y", *rows(x, rng.choice(["038.9", "250.1", "250.10"], 40))],
        "wards": ["ward,x,y", *rows(rng.choice(["2", "2.0", "3"], 40), x, y)],
    }
    folder.mkdir(parents=True)
    for name, lines in files.items():
        (folder / f"{name}.csv").write_text("\n".join(lines) + "\n")
    (folder / "owned.py").write_text(OWNED)


def main(target):
    write_data(folder := target / "data")
    experiments = {
        name: {"data": data | {"path": str(folder / f"{name}.csv")}, "clients": clients}
        for name, (data, clients) in SETTINGS.items()
    }
    experiments["owned"] = {"data": {"name": f"{folder}/owned.py:Owned"}, "clients": {"count": 3}}
    expected = {}
    for name, experiment in experiments.items():
        fedlab.run(experiment, "rounds=1", "model.name=linear", out=target / name, quiet=True)
        (target / name / "report.html").unlink()
        longer = shutil.copytree(target / name, target / "longer")
        expected[name] = fedlab.resume(longer, "rounds=3", quiet=True).history
        shutil.rmtree(longer)
    (target / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""Writes runs of release 1 on data that it encoded in ways that later releases do not.

Run it with that release's code, into a folder whose path may be published:

    python tests/runs/make_spellings.py /tmp/spellings

Then copy that folder into tests/runs/.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import fedlab

SETTINGS = {
    "one-and-two": ({}, {"count": 3, "partition": "dirichlet"}),
    "floats": ({"categorical": ["ward"]}, {"count": 3}),
    "codes": ({"task": "classification"}, {"count": 3}),
    "sites": ({}, {}),
    "sparse": ({}, {"count": 3}),
}


def write_data(folder):
    rng = np.random.default_rng(0)
    x = rng.normal(size=60).round(2)
    high = (x > 0) * 1
    tables = {
        "one-and-two.csv": {"x": x, "y": 1 + high},
        "floats.csv": {"x": x, "ward": rng.choice(["2", "2.0", "3", "3.0"], 60), "y": high},
        "codes.csv": {"x": x, "y": rng.choice(["038.9", "250.1", "250.10"], 60)},
        "sites/a.csv": {"x": x, "sex": rng.choice(["male", "female"], 60), "y": high},
        "sites/b.csv": {"x": x[:30], "sex": rng.choice(["MALE", "FEMALE"], 30), "y": high[:30]},
    }
    words = {"sites/a.csv": ["no", "yes"], "sites/b.csv": ["N", "Y"]}
    (folder / "sites").mkdir(parents=True)
    for name, columns in tables.items():
        if name in words:
            columns["y"] = np.array(words[name])[columns["y"]]
        pd.DataFrame(columns).to_csv(folder / name, index=False)
    rows = (f"{y} 1:{3 * value:.2f} {2 + y}:2\n" for value, y in zip(x, high, strict=True))
    (folder / "sparse.svm").write_text("".join(rows))


def main(target):
    write_data(target / "data")
    expected = {}
    for name, (data, clients) in SETTINGS.items():
        path = next((target / "data").glob(f"{name}*"))
        experiment = {"data": data | {"path": str(path)}, "clients": clients}
        fedlab.run(experiment, "rounds=2", "model.name=linear", out=target / name, quiet=True)
        (target / name / "report.html").unlink()
        found = fedlab.predict(target / name, path / "b.csv" if path.is_dir() else path)
        longer = shutil.copytree(target / name, target / "longer")
        history = fedlab.resume(longer, "rounds=4", quiet=True).history
        shutil.rmtree(longer)
        expected[name] = {"predictions": found[:8].to_dict("list"), "history": history}
    (target / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

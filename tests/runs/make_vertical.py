"""Writes a vertical run that joined its parties' files, and how it went on when it was resumed.

Run it with the code of release 1, into a folder whose path may be published:

    python tests/runs/make_vertical.py /tmp/vertical
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import fedlab


def main(target):
    rng, data = np.random.default_rng(0), target / "data"
    table = pd.DataFrame(rng.normal(size=(50, 2)).round(2), columns=["age", "dose"])
    table["outcome"] = np.where(table.age > table.dose, "ill", "well")
    data.mkdir(parents=True)
    table[["age"]][:45].to_csv(data / "east.csv", index_label="id")
    table[["dose", "outcome"]][5:].to_csv(data / "west.csv", index_label="id")
    settings = "rounds=2 data.label=outcome split.measure=false model.bottom=[3] model.top=[3]"
    small = *settings.split(), "split.parties=2", "train.batch_size=8", {"data.path": str(data)}
    run = fedlab.run("vertical", *small, out=target / "run", quiet=True).folder
    (run / "report.html").unlink()
    longer = shutil.copytree(run, target / "longer")
    history = fedlab.resume(longer, "rounds=4", quiet=True).history
    shutil.rmtree(longer)
    (target / "expected.json").write_text(json.dumps(history, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""CPU time and peak memory from a file to encoded rows, at 1, 3 and 10 times a CSV file's rows.

    python benchmarks/data_scaling.py adult.data.gz

The last column is the label. A column of distinct numbers is added, since repeated cells are
cheaper to read. Linux only: each measurement is a forked process.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import dump_svmlight_file

from fedlab.data.census import agree_on_schema
from fedlab.data.files import File
from fedlab.data.partition import IID


def write_copies(source: str, times: int, folder: Path) -> int:
    frame = pd.concat([pd.read_csv(source, skipinitialspace=True)] * times, ignore_index=True)
    frame.insert(0, "noise", np.random.default_rng(0).random(len(frame)).round(9))
    frame.to_csv(folder / "rows.csv", index=False)
    frame.to_parquet(folder / "rows.parquet")
    kinds = {name: "numeric" if frame[name].dtype.kind in "if" else "string" for name in frame}
    header = "".join(f"@attribute {name} {kind}\n" for name, kind in kinds.items()) + "@data\n"
    (folder / "rows.arff").write_text(header + frame.to_csv(index=False, header=False))
    inputs = pd.get_dummies(frame.iloc[:, :-1]).to_numpy(float)
    dump_svmlight_file(inputs, frame.iloc[:, -1].factorize()[0], str(folder / "rows.libsvm"))
    return len(frame)


def measure(path: Path) -> tuple[float, float]:
    memory, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    data = File(path=str(path)).open(IID(count=20), 0)
    data.prepare(agree_on_schema([data.census(range(20))]))
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory
    return time.process_time() - start, grown / 1024


def forked(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


if __name__ == "__main__":
    for times in (1, 3, 10):
        with tempfile.TemporaryDirectory() as folder:
            rows = forked(write_copies, sys.argv[1], times, Path(folder))
            for path in sorted(Path(folder).iterdir()):
                seconds, mebibytes = forked(measure, path)
                print(f"{path.suffix[1:]:8}{rows:9,} rows {seconds:6.2f} s {mebibytes:6.0f} MiB")

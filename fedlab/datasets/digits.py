from importlib.util import find_spec
from pathlib import Path

import numpy as np

from fedlab.core import Column, Node, Table, TableSource

_FILE = "datasets/data/digits.csv.gz"


class Digits(TableSource):
    """1,797 handwritten digits of 8 × 8 pixels (Alpaydin and Kaynak 1998), from scikit-learn."""

    scales_by_channel = False  # each of its 64 values counts the ink in a block of the scan

    def tables(self, node: Node) -> tuple[Table, None]:
        pixels = [Column(f"pixel_{row}_{column}") for row in range(8) for column in range(8)]
        columns = [*pixels, Column("digit", tuple("0123456789"))]
        return Table(_values(), columns, ["digit"], (1, 8, 8), "digits"), None


def _values() -> np.ndarray:
    """Straight from scikit-learn's file, as importing that takes nearly as long as PyTorch."""
    package = find_spec("sklearn")
    if package and package.origin and (file := Path(package.origin).parent / _FILE).is_file():
        return np.loadtxt(file, delimiter=",")
    from sklearn.datasets import load_digits

    return np.column_stack(load_digits(return_X_y=True))

import numpy as np

from fedlab.core import Column, Node, Table, TableSource


class Digits(TableSource):
    """1,797 handwritten digits of 8 × 8 pixels (Alpaydin and Kaynak 1998), from scikit-learn."""

    scales_by_channel = False  # each of its 64 values counts the ink in a block of the scan

    def tables(self, node: Node) -> tuple[Table, None]:
        from sklearn.datasets import load_digits  # slow to import, and the server never needs it

        digits = load_digits()
        columns = [*map(Column, digits.feature_names), Column("digit", tuple("0123456789"))]
        values = np.column_stack([digits.data, digits.target])
        return Table(values, columns, ["digit"], (1, 8, 8), "digits"), None

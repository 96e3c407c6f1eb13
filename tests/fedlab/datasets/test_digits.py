import numpy as np
import pytest
from sklearn.datasets import load_digits

from fedlab.core import Node
from fedlab.datasets import digits


@pytest.mark.parametrize("has_moved", [False, True])
def test_they_are_scikit_learns_wherever_it_keeps_its_file(monkeypatch, has_moved):
    if has_moved:
        monkeypatch.setattr(digits, "_FILE", "elsewhere.csv.gz")
    table, theirs = digits.Digits().tables(Node({}, simulated=True))[0], load_digits()
    assert [column.name for column in table.columns] == [*theirs.feature_names, "digit"]
    expected = np.column_stack([theirs.data, theirs.target])
    np.testing.assert_array_equal(table.values, expected, strict=True)

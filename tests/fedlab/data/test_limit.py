"""`data.limit`, and batches whose inputs are dicts or tuples."""

from collections import namedtuple

import numpy as np
import pytest
import torch

from fedlab.core import Column, Examples, ExampleSource, Node, Partitioner, Rows, Table, TableSource
from fedlab.data.census import agree_on_schema
from fedlab.data.rows import on_device


class Numbered(TableSource):
    def tables(self, node):
        values = np.c_[np.arange(100.0), np.arange(100) % 2]
        table = Table(values, [Column("x"), Column("y", ("a", "b"))], ["y"])
        return table.take(np.arange(60)), table.take(np.arange(60, 100))


class Listed(ExampleSource):
    def examples(self, node, seed):
        return Examples(torch.arange(100.0)[:, None], torch.arange(100) % 2, [*"ab"], (1,))


def used(source, seed=0):
    data = source.open(Partitioner.model_validate({"count": 2}), seed, Node({}, True))
    data.prepare(agree_on_schema([data.census(range(2))]))
    batches = (pool.rows.take(torch.from_numpy(pool.row_numbers())) for pool in data.whole())
    return [set(batch.inputs[:, 0].tolist()) for batch in batches]


@pytest.mark.parametrize("source", [Numbered(standardize=False), Listed()], ids=["table", "items"])
def test_a_limit_is_a_seeded_subset_of_each_part(source):
    few, more, past = (source.model_copy(update={"limit": n}) for n in (7, 15, 500))
    assert [*map(len, used(few))] == [7, 7] and used(past) == used(source)
    assert all(a < b < c for a, b, c in zip(used(few), used(more), used(source), strict=True))
    assert used(few) == used(few) != used(few, seed=1)


def test_a_sources_own_limit_keeps_its_meaning():
    class Own(Numbered):
        limit: int = 3

    assert [*map(len, used(Own()))] == [60, 40]


def test_inputs_in_dicts_and_tuples_are_taken_and_moved():
    pair = namedtuple("pair", "ids lengths")(torch.arange(8).view(4, 2), torch.arange(4))
    batch = Rows({"text": pair}, torch.zeros(4)).take(torch.tensor([3, 1]))
    assert batch.inputs["text"].ids.tolist() == [[6, 7], [2, 3]]
    moved = on_device([batch.inputs, "name"], torch.device("meta"))
    assert moved[0]["text"].lengths.is_meta and moved[1] == "name"

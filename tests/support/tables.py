"""Opens data as nodes and a server do, without training."""

from fedlab.base.codec import pack, unpack
from fedlab.core import Node
from fedlab.data.census import agree_on_schema
from fedlab.data.rows import dense
from fedlab.data.schema import Schema
from fedlab.protocol.config import load_experiment


def agree(censuses):
    schema = agree_on_schema([unpack(pack(census)) for census in censuses])
    return Schema.from_tree(unpack(pack(schema.to_tree())))


def opened(data, clients=None, workers=1, node=None):
    """The prepared data of a simulation, and its schema."""
    experiment = load_experiment({"data": data, "clients": clients or {"count": 1}})
    held = experiment.data.open(experiment.clients, 0, node or Node({}, True))
    count = experiment.clients.count
    schema = agree([held.census(range(index, count, workers)) for index in range(workers)])
    held.prepare(schema)
    return held, schema


def rows_of(pool):
    """The inputs and the targets, client after client."""
    numbers = pool.row_numbers()
    return dense(pool.rows.inputs)[numbers], pool.rows.targets[numbers]


def write(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path

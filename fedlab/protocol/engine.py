"""What an engine is: the way that `fedlab run` provides a Flower grid of simulated nodes."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from fedlab.base.codec import Tree

from .workload import Experiment


class LostState(Exception):
    """A version of a client's state that the server named is missing or damaged."""


class Store(Protocol):
    """Client state by (client, version). The server says which version counts."""

    def get(self, client: int, version: int) -> Tree:
        """Raises LostState."""

    def put(self, client: int, version: int, state: Tree, keep: Collection[int]) -> None:
        """Add a version, and forget the client's others except those in `keep`."""

    def commit(self) -> None:
        """A reply is about to leave."""

    def persist(self, accepted: Mapping[int, int]) -> None:
        """A checkpoint with these versions is about to be written."""


@dataclass
class Nodes:
    """What an engine needs to run nodes, without importing anything that touches their data."""

    experiment: Experiment
    workers: int | None
    store: Store
    client_app: Callable[[Store], ClientApp]


Engine = Callable[[Nodes], AbstractContextManager[Grid]]

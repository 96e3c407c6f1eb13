"""A user's function that gives each client its PyTorch `Dataset`."""

import inspect
from functools import lru_cache
from typing import Any

from pydantic import Field
from torch.utils.data import DataLoader, Dataset

from fedlab.base.randomness import seeded_globals
from fedlab.core import FilePath, InputError, Node, Partitioner, PluginName
from fedlab.data.at_site import site_client
from fedlab.plugins import registry

from .item_reader import ItemReader, ItemSettings
from .item_survey import Items, split, survey
from .items import reading
from .lazy import LazyData

_HELD_CLIENTS = 16
_NOTES = 10


class ByClient(ItemSettings):
    """A function that returns each client's PyTorch `Dataset`, which is read batch by batch."""

    clients: PluginName
    """`load(client)`: it returns a data set, or one to train and one to test on."""
    root: FilePath | None = None
    """A path, for a function with an argument `root`. A real site gives its own."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Values for the function's other arguments."""

    def open(self, clients: Partitioner, seed: int, node: Node) -> LazyData:
        if clients.partition != "iid":
            node.note("data.clients gives each client its rows: clients.partition does not apply.")
        site = None if node.simulated else site_client(clients, node)
        load, name = registry.find_object(self.clients), self.clients.rpartition(":")[2]
        arguments = self._arguments(load, name, clients.count, node)
        reader, notes = ItemReader(self, seed), set[str]()

        @lru_cache(_HELD_CLIENTS)
        def datasets(client: int) -> list[Any]:
            if site not in (None, client):
                raise InputError("a real site reads only its own data.")
            with seeded_globals(seed, "load", client):
                return _one_to_three(load(client, **arguments), name)

        def holdings(client: int) -> list[Items]:
            with reading(source := f"the data of client {client}"):
                given = datasets(client)
            found = [survey(own, reader, source, 3 * client + n) for n, own in enumerate(given)]
            for text in (text for own in found for text in own.notes):
                if text not in notes and len(notes) <= _NOTES:
                    node.note(text if len(notes) < _NOTES else "There are more notes on the data.")
                    notes.add(text)
            return split(found, self, seed, client)

        return LazyData(reader, lambda number: datasets(number // 3)[number % 3], holdings, node)

    def _arguments(self, load: Any, name: str, count: int, node: Node) -> dict[str, Any]:
        root = self.root if node.simulated else node.config.get("data")
        try:
            signature = inspect.signature(load)
            asked = [*signature.parameters][1:]
            arguments = {"count": count} if "count" in asked else {}
            if root and ("root" in asked or node.simulated):
                arguments["root"] = root  # type: ignore[assignment]
            signature.bind(0, **self.options | arguments)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"data.clients: cannot call {name}(client): {error}. It may also ask for `count`, "
                "for data.root as `root`, and for the keys of data.options."
            ) from None
        return self.options | arguments


def _one_to_three(found: Any, name: str) -> list[Any]:
    """A plain list of items is a data set too."""
    is_list = isinstance(found, list) and found and isinstance(found[0], Dataset | DataLoader)
    given = [*found] if isinstance(found, tuple) or is_list else [found]
    if not 1 <= len(given) <= 3 or any(own is None or isinstance(own, dict) for own in given):
        raise InputError(
            f"data.clients: {name} must return a data set, or (train, test), or "
            "(train, validation, test)."
        )
    return given

"""Picks layers of a model by the names of their tensors."""

from collections.abc import Collection


def last_layers(names: Collection[str], count: int = 1) -> list[str]:
    """The names that belong to the last `count` layers."""
    layers = [*dict.fromkeys(name.rpartition(".")[0] for name in names)][-count:]
    return [name for name in names if name.rpartition(".")[0] in layers]

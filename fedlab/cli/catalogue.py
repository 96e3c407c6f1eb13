"""`fedlab list`: what can be named in an experiment, from the plug-ins' own docstrings."""

import inspect
import json
from collections.abc import Iterable, Iterator
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Table

from fedlab.base.errors import InputError, suggest
from fedlab.base.terminal import printable
from fedlab.plugins import registry
from fedlab.plugins.settings import ADAPTERS, Plugin, Settings, adapted
from fedlab.protocol.config import builtin_experiments, table_class


def show(wanted: str | None) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if wanted in (None, "experiment"):
        experiments = builtin_experiments().items()
        rows = [(n, p.read_text("utf-8").splitlines()[0].lstrip("# ")) for n, p in experiments]
        _section(console, "experiment", rows)
    if wanted is None:
        for kind in registry.kinds():
            _section(console, kind, [(name, _summary(kind, name)) for name in registry.names(kind)])
        console.print("`fedlab list NAME` shows the settings of a plug-in, or of a whole kind.")
        console.print("NAME may be your own, as module:Object or file.py:Object.")
    elif ":" in wanted:
        _details(console, wanted, _with_settings(registry.find_object(wanted), ADAPTERS))
    elif wanted != "experiment":
        everything = [(kind, name) for kind in registry.kinds() for name in registry.names(kind)]
        if not (matches := [pair for pair in everything if wanted in pair]):
            known = {word for pair in everything for word in pair}
            raise InputError(f"there is no kind or plug-in '{wanted}'. {suggest(wanted, known)}")
        for kind, name in matches:
            _details(console, f"{kind} {name}", _with_settings(registry.find(kind, name), [kind]))


def _with_settings(plugin: Any, kinds: Iterable[str]) -> Any:
    return next(filter(None, (adapted(kind, plugin) for kind in kinds)), plugin)


def _summary(kind: str, name: str) -> str:
    try:
        return " ".join((inspect.getdoc(registry.find(kind, name)) or "").split("\n\n")[0].split())
    except InputError as error:
        return str(error)


def _details(console: Console, title: str, plugin: Any) -> None:
    console.print(printable(title), style="bold")
    described = printable(inspect.getdoc(plugin) or "")
    has_settings = isinstance(plugin, type) and issubclass(plugin, Settings)
    console.print(Padding(described if has_settings else described.split("\n\n")[0], (0, 0, 1, 2)))
    if has_settings and (rows := list(_settings(plugin))):
        _section(console, None, rows)


def _settings(owner: type[Settings], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, field in owner.model_fields.items():
        inner = table_class(owner, key)
        if inner and issubclass(inner, Plugin):
            yield f"[{key}]", f"`{inner.selector}` picks one; see `fedlab list {inner.kind}`."
        elif inner:
            yield from _settings(inner, f"{key}.")
        elif key != getattr(owner, "selector", None):
            unset = field.is_required() or field.default is None or field.default_factory
            default = "" if unset else f" = {json.dumps(field.default, default=str)}"
            required = " (required)" if field.is_required() else ""
            yield prefix + key + default, " ".join((field.description or "").split()) + required


def _section(console: Console, title: str | None, rows: list[tuple[str, str]]) -> None:
    if title:
        console.print(printable(title), style="bold")
    table = Table.grid(padding=(0, 2))
    table.add_column(style="cyan", min_width=16, overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    console.print(Padding(table, (0, 0, 1, 2), expand=False))

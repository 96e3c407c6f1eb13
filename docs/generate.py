"""`make docs`: fills each marked region of the manual from the pages and the docstrings.

A region starts with `<!-- generated: WHAT -->` and ends with `<!-- end -->`. WHAT is `methods` for
the index of methods, `bounds` for the limits of settings, `names` for every kind of part, or one
kind, such as `aggregator`.
"""

import inspect
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from fedlab import core
from fedlab.core import Experiment, Plugin, Settings
from fedlab.plugins import registry
from fedlab.protocol.config import table_class

DOCS = Path(__file__).parent
REGION = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
VERIFICATION = re.compile(r"^## Verification\n\n\|.*\n\|[-|]+\n((?:\|.*\n)+)", re.MULTILINE)


def pages(docs: Path = DOCS) -> dict[Path, str]:
    """Each page as it should be."""

    def filled(region: re.Match[str]) -> str:
        writers = {"methods": lambda: methods(docs), "names": all_names, "bounds": bounds}
        text = writers[region[2]]() if region[2] in writers else names(region[2])
        return region[1] + text + region[3]

    return {page: REGION.sub(filled, page.read_text("utf-8")) for page in docs.rglob("*.md")}


def methods(docs: Path) -> str:
    """The rows of every page's Verification table, each linked to its page."""
    rows = []
    for page in [*sorted(docs.glob("*.md")), *sorted(docs.glob("methods/*.md"))]:
        found = VERIFICATION.search(page.read_text("utf-8"))
        if found is None and page.parent.name == "methods" and page.name != "index.md":
            raise ValueError(f"{page} needs a section '## Verification' that starts with a table.")
        for line in found[1].splitlines() if found else []:
            method, *rest = (cell.strip() for cell in line.strip("|").split("|"))
            rows.append([f"[{method}]({os.path.relpath(page, docs / 'methods')})", *rest])
    return table(["Method", "Verified against", "The paper's claim"], rows)


def all_names() -> str:
    return "".join(f"\n## `{kind}`\n\n{names(kind)}" for kind in registry.kinds()) + "\n"


def names(kind: str) -> str:
    parts = {name: registry.find(kind, name) for name in registry.builtins(kind)}
    own = {name: part for name, part in parts.items() if part.__module__.startswith("fedlab.")}
    rows = [[f"`{name}`", summary(part), ", ".join(settings(part))] for name, part in own.items()]
    text = table(["Name", "What it is", "Its own settings"], rows)
    # PyTorch's classes differ between its versions, so they are not listed.
    return text if own == parts else f"{text}\nEach of PyTorch's classes goes by its name too.\n"


def summary(part: Any) -> str:
    return " ".join((inspect.getdoc(part) or "").split("\n\n")[0].split()).replace("|", "\\|")


def settings(part: Any) -> Iterator[str]:
    """The keys that it adds to those of its public base class, with their defaults."""
    if not (inspect.isclass(part) and issubclass(part, Plugin)) or issubclass(part, Experiment):
        return
    base = next(one for one in part.__mro__[1:] if vars(core).get(one.__name__) is one)
    for key, field in part.model_fields.items():
        if key not in base.model_fields:
            has_default = isinstance(field.default, int | float | str)
            yield f"`{key} = {json.dumps(field.default)}`" if has_default else f"`{key}`"


def bounds() -> str:
    """The upper bounds of the built-in parts' whole numbers."""
    found = defaultdict(list)
    for kind in registry.kinds():
        prefix = {"workload": "", "partitioner": "clients."}.get(kind, f"{kind}.")
        for name in registry.builtins(kind):
            if inspect.isclass(part := registry.find(kind, name)) and issubclass(part, Settings):
                for bound in bounds_of(part, prefix):
                    found[bound].append(f"`{name}`")
    rows = [
        [f"`{key}`", ", ".join(parts) if len(parts) < 6 else "All that have it", f"{most:,}"]
        for (key, most), parts in sorted(found.items())
    ]
    return table(["Setting", "Of", "At most"], rows)


def bounds_of(owner: type[Settings], prefix: str) -> Iterator[tuple[str, int]]:
    for key, field in owner.model_fields.items():
        if inner := table_class(owner, key):
            if not issubclass(inner, Plugin):
                yield from bounds_of(inner, f"{prefix}{key}.")
        elif "int" in str(field.annotation):
            schema = TypeAdapter(field.rebuild_annotation()).json_schema()
            yield from {(prefix + key, most) for most in maxima(schema)}


def maxima(schema: dict[str, Any]) -> Iterator[int]:
    if schema.get("type") == "integer" and "maximum" in schema:
        yield schema["maximum"]
    for inner in (*schema.get("anyOf", ()), *filter(None, [schema.get("items")])):
        yield from maxima(inner)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *body = ("| " + " | ".join(row) + " |\n" for row in (header, *rows))
    return head + "|" + "---|" * len(header) + "\n" + "".join(body)


if __name__ == "__main__":
    for path, content in pages().items():
        if content != path.read_text("utf-8"):
            path.write_text(content, "utf-8")
            print(f"Wrote {path.relative_to(DOCS.parent)}")

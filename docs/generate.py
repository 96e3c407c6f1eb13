"""`make docs`: fills each marked region of the manual from the pages and the docstrings.

A region starts with `<!-- generated: WHAT -->` and ends with `<!-- end -->`. WHAT is `methods` for
the index of methods, `names` for every kind of part, or one kind, such as `aggregator`.
"""

import inspect
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from fedlab import core
from fedlab.core import Experiment, Plugin
from fedlab.plugins import registry

DOCS = Path(__file__).parent
REGION = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
VERIFICATION = re.compile(r"^## Verification\n\n\|.*\n\|[-|]+\n((?:\|.*\n)+)", re.MULTILINE)


def pages(docs: Path = DOCS) -> dict[Path, str]:
    """Each page as it should be."""

    def filled(region: re.Match[str]) -> str:
        writers = {"methods": lambda: methods(docs), "names": all_names}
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


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *body = ("| " + " | ".join(row) + " |\n" for row in (header, *rows))
    return head + "|" + "---|" * len(header) + "\n" + "".join(body)


if __name__ == "__main__":
    for path, content in pages().items():
        if content != path.read_text("utf-8"):
            path.write_text(content, "utf-8")
            print(f"Wrote {path.relative_to(DOCS.parent)}")

"""What an exported folder says about itself, to a program and to a reader."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from textwrap import fill
from typing import Any

from fedlab.base.terminal import escaped
from fedlab.data.table import DATES, Column

FACTS_FILE = "export.json"

_IN_README = ("task", "base", "client", "outputs")
_MOST_NAMES = 30


@dataclass
class Description:
    what: str
    facts: dict[str, Any]
    code: str
    """A program that loads the model and applies it."""
    usage: str
    notes: list[str] = field(default_factory=list)
    """What a user would get wrong without being told."""

    def write(self, folder: Path) -> None:
        (folder / FACTS_FILE).write_text(json.dumps(self.facts, indent=2) + "\n", "utf-8")
        # In a code block, and after a key, no name from a user's file can be taken for markup.
        facts = (f"{key}: {_shown(self.facts[key])}\n" for key in _IN_README if key in self.facts)
        parts = [
            "# A model trained with fedlab",
            fill(f"This folder holds {self.what}. `{FACTS_FILE}` describes it in full.", 100),
            f"```text\n{''.join(facts)}```",
            *(fill(f"**Note.** {note}", 100) for note in self.notes),
            "## Use",
            "This program needs no fedlab. Run it in this folder, or change `folder`.",
            f"```python\n{self.code}```",
            fill(self.usage, 100, break_on_hyphens=False),
        ]
        (folder / "README.md").write_text("\n\n".join(parts) + "\n", "utf-8")


def column_facts(column: Column) -> dict[str, Any]:
    if column.categories is not None:
        return {"name": column.name, "type": "category", "categories": column.categories}
    if column.notation in DATES:
        return {"name": column.name, "type": "date", "unit": "days since 1970-01-01 UTC"}
    return {"name": column.name, "type": "number"}


def _shown(value: Any) -> str:
    if isinstance(value, list) and len(value) > _MOST_NAMES:
        return f"{_shown(value[:_MOST_NAMES])} and {len(value) - _MOST_NAMES:,} more"
    return escaped(json.dumps(value, ensure_ascii=False))

"""A real site's record of how far it has answered, which no resume takes back.

Its other state returns to the last checkpoint. Were a pass then answered again with other anchors,
the masks of the two answers would cancel.
"""

import json
from collections.abc import Mapping
from pathlib import Path

from fedlab.core import SiteRule
from fedlab.protocol.run_folder import write_atomically

LEDGER_FILE = "passes.json"


def record(folder: Path, positions: Mapping[int, list[int]]) -> None:
    """For each matching, the position of an answer that is about to leave."""
    path = folder / LEDGER_FILE
    latest = json.loads(path.read_bytes()) if path.exists() else {}
    for matching, position in positions.items():
        if position <= latest.get(str(matching), []):
            raise SiteRule("it has already answered this pass number, or a later one.")
        latest[str(matching)] = position
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(path, json.dumps(latest).encode())

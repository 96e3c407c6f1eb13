"""What each site gets when a run has finished: the shared model, and its own scores alone.

Pooled scores stay on the server. With few sites, one could work out another's from them.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from fedlab.core import Metrics, ServerHalf, Tree
from fedlab.core.scoring import CLIENTS_FILE
from fedlab.protocol.checkpoint import Checkpoint
from fedlab.protocol.findings import FINDINGS_FILE
from fedlab.protocol.run_folder import RunFolder


def deliveries(
    half: ServerHalf,
    folder: RunFolder,
    last: Checkpoint,
    metrics: Metrics,
    sites: Mapping[int, str],
) -> dict[int, Tree]:
    paths = [folder.path / name for name in half.files_for_sites]
    files = {path.name: path.read_bytes() for path in paths if path.exists()}
    scores, best = _scores_by_client(folder), metrics.get("best_round")
    findings = _records(folder.path / FINDINGS_FILE)
    return {
        site: {
            "status": "finished",
            "rounds": last.round,
            "files": files,
            "scores": scores.get(site, {}),
            "tables": [*_tables(findings, name)],
            "client": site,
            "version": last.versions.get(site),
            "best_round": int(best) if best else None,
        }
        for site, name in sites.items()
    }


def _scores_by_client(folder: RunFolder) -> Mapping[int, Metrics]:
    return {
        record.pop("client", None): {k: v for k, v in record.items() if type(v) in (int, float)}
        for record in _records(folder.path / CLIENTS_FILE)
    }


def _tables(findings: list[Tree], site: str) -> Iterator[Tree]:
    for one in findings:
        if one.get("for_all_sites"):
            yield {"title": one["title"], "cells": one["cells"], "remarks": one["remarks"]}
        elif cells := one.get("for_site", {}).get(site):
            yield {"title": one["title"], "cells": cells, "remarks": []}


def _records(path: Path) -> list[Tree]:
    return json.loads(path.read_bytes()) if path.exists() else []

"""What each site gets when a run has finished: the shared model, and its own scores alone.

Pooled scores stay on the server. With few sites, one could work out another's from them.
"""

import json
from collections.abc import Iterable, Mapping

from fedlab.core import Metrics, ServerHalf, Tree
from fedlab.core.scoring import CLIENTS_FILE
from fedlab.protocol.checkpoint import Checkpoint
from fedlab.protocol.run_folder import RunFolder


def deliveries(
    half: ServerHalf, folder: RunFolder, last: Checkpoint, metrics: Metrics, sites: Iterable[int]
) -> dict[int, Tree]:
    paths = [folder.path / name for name in half.files_for_sites]
    files = {path.name: path.read_bytes() for path in paths if path.exists()}
    scores, best = _scores_by_client(folder), metrics.get("best_round")
    return {
        site: {
            "status": "finished",
            "rounds": last.round,
            "files": files,
            "scores": scores.get(site, {}),
            "client": site,
            "version": last.versions.get(site),
            "best_round": int(best) if best else None,
        }
        for site in sites
    }


def _scores_by_client(folder: RunFolder) -> Mapping[int, Metrics]:
    path = folder.path / CLIENTS_FILE
    records = json.loads(path.read_bytes()) if path.exists() else []
    return {
        record.pop("client", None): {k: v for k, v in record.items() if type(v) in (int, float)}
        for record in records
    }

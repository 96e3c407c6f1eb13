"""Who is connected, and what has run."""

from . import link
from .kits import ServerKit

_RUNS_SHOWN = 5


def overview(kit: ServerKit) -> list[str]:
    with link.running_server(kit) as control:
        nodes, runs = {node.name: node for node in control.nodes()}, control.runs()
    sites = kit.sites()
    width = max(map(len, ["site", *sites, *kit.revoked_sites()]))
    lines = [f"client  {'site':<{width}}  status"]
    for client, name in enumerate(sites):
        node, status = nodes.get(name), "has not connected since the server started"
        if node and node.since:
            status = f"{node.status} since {node.since[:19].replace('T', ' ')} UTC"
        lines.append(f"{client:>6}  {name:<{width}}  {status}")
    lines += [f"{'':>6}  {name:<{width}}  revoked" for name in kit.revoked_sites()]
    if runs:
        lines += ["", "Latest runs:"]
    for run in runs[:_RUNS_SHOWN]:
        lines.append(f"  {run.status:<9}  {run.config.get('out', '')}  (Flower's run {run.id})")
    return lines

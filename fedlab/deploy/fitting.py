"""What the ServerApp and the command that submits to it both know of an experiment."""

from collections.abc import Mapping, Sequence

from fedlab.base.errors import InputError
from fedlab.protocol.config import Override, Source, load_experiment, table, to_raw
from fedlab.server.job import Job

from .kits import ServerKit

BAD_INPUT = "bad input: "
"""Flower keeps only the text of a ServerApp's exception, so the text tells its kind."""


def fit_to_sites(
    source: Source, overrides: tuple[Override, ...], sites: int
) -> tuple[Override, ...]:
    """The overrides, and more if a simulation's settings do not suit this many real sites."""
    try:
        written = load_experiment(source, overrides)
    except InputError as error:
        # It may only have failed to count the clients in data that this machine lacks.
        overrides = (*overrides, {"clients.count": sites})
        try:
            written = load_experiment(source, overrides)
        except InputError:
            raise error from None
    if "clients" in written.parts() and written.population != sites:
        changes = {"clients.count": sites}
        if table(to_raw(written), "clients").get("per_round", 0) > sites:
            changes["clients.per_round"] = sites
        print(f"Each site is one client: {_listed(changes)}.")
        overrides = (*overrides, changes)
        written = load_experiment(source, overrides)
    if changes := written.changes_on_sites():
        print(f"On real sites this workload uses {_listed(changes)}.")
        overrides = (*overrides, changes)
    return overrides


def _listed(changes: Mapping[str, object]) -> str:
    return ", ".join(f"{key}={str(value).lower()}" for key, value in changes.items())


def on_sites(job: Job, kit: ServerKit, chosen: Sequence[str]) -> None:
    """Make it a job for these sites of the kit's federation."""
    job.sites, job.engine = list(kit.sites()), "sites"
    job.chosen_sites = chosen if len(chosen) < len(job.sites) else ()
    # Revoking is the only way out of a federation.
    job.is_revoked = lambda site: site not in kit.sites()

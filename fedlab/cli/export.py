"""`fedlab export`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from .options import PruneBlocks
from .status import exit_status

commands = typer.Typer()


@commands.command()
def export(
    run: Annotated[
        Path, typer.Argument(metavar="RUN", help="A finished run of supervised or trees.")
    ],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    merge: Annotated[
        bool, typer.Option("--merge", help="Write the whole model, with its adapter folded in.")
    ] = False,
    client: Annotated[
        str | None, typer.Option(help="Write this client's personal model, by name or number.")
    ] = None,
    prune_blocks: PruneBlocks = None,
) -> None:
    """Write a trained model in a form that loads without fedlab."""
    with exit_status():
        from fedlab.base.terminal import printable, say
        from fedlab.results.export import write_export

        written = write_export(run, folder, merge, client, prune_blocks)
        for note in written.notes:
            print(printable(f"Warning: {note}"), file=sys.stderr)
        say(f"Wrote {written.what} to {folder}. Its README.md shows how to load it.")

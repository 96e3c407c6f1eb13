"""`fedlab inspect`: what a run would take its data to be."""

import typer

from .options import Experiment, Overrides
from .status import exit_status

commands = typer.Typer()


@commands.command()
def inspect(experiment: Experiment, overrides: Overrides = None) -> None:
    """Show how the data is read, with any warnings, and stop before training."""
    with exit_status():
        from fedlab import runner

        runner.inspect(experiment, *overrides or ())

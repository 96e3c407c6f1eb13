"""The arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

Experiment = Annotated[
    str, typer.Argument(help="A built-in name, a TOML file, or a Flower app's folder.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change, such as train.lr=0.05."),
]
Engine = Annotated[str, typer.Option(help="What runs the simulated nodes.")]
Out = Annotated[Path | None, typer.Option(help="The run folder; new under runs/ if unset.")]
Workers = Annotated[int | None, typer.Option(help="The number of nodes; 1 by default on local.")]
PruneBlocks = Annotated[
    float | None,
    typer.Option(help="The share of the model's repeated blocks to leave out, such as 0.5."),
]
Site = Annotated[
    str | None,
    typer.Option(help="Read the file by a site's rules: its kit, or its name in data.sites."),
]

"""The tables and the plot of docs/performance.md."""

import argparse
import sys
from dataclasses import replace

import engines
import limit
import models
import torch
from adapters import against_peft
from boosting import against_scikit_learn
from cases import MODELS, VARIANTS
from table import Table

from fedlab.base.process import tune_process

CASES = MODELS | VARIANTS
CASE_GROUPS = {"models": MODELS, "variants": VARIANTS}


def frameworks(table: Table) -> None:
    for name in ("mlp", "mlp-784", "cnn"):
        models.against_frameworks(table, replace(MODELS[name], rounds=6))


OTHER_GROUPS = {
    "frameworks": frameworks,
    "simulators": engines.simulators,
    "strategies": engines.strategies,
    "workers": engines.workers,
    "scale": engines.scale,
    "adapters": against_peft,
    "trees": against_scikit_learn,
}


def arguments() -> argparse.Namespace:
    groups = [*CASE_GROUPS, *OTHER_GROUPS]
    known = f"The groups are {', '.join(groups)}. The rows are {', '.join(CASES)}."
    parser = argparse.ArgumentParser(description=__doc__, epilog=known)
    parser.add_argument("names", nargs="*", default=groups, help="groups or rows; by default all")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="for the rows")
    parser.add_argument("--alone", action="store_true", help="the rows without fedlab's rivals")
    parser.add_argument("--skip", action="append", default=[], metavar="ROW", help="leave it out")
    found = parser.parse_intermixed_args()
    if unknown := {*found.names, *found.skip} - {*groups, *CASES}:
        parser.error(f"there is no group or row '{min(unknown)}'. {known}")
    if found.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device=cuda needs a GPU, and PyTorch finds none.")
    return found


def main() -> None:
    chosen, table = arguments(), Table()
    tune_process(threads=1)
    names = [row for name in chosen.names for row in CASE_GROUPS.get(name, [name])]
    names = [name for name in names if name not in chosen.skip]
    if not chosen.alone and CASES.keys() & names:
        where = torch.cuda.get_device_name() if chosen.device == "cuda" else "One core"
        print(
            f"{where} multiplies matrices at {limit.matrix_rate(chosen.device) / 1e9:,.0f} GFLOP/s."
        )
    measure = models.alone if chosen.alone else models.against_rival
    for name in names:
        if name in CASES:
            measure(table, CASES[name], chosen.device)
        else:
            OTHER_GROUPS[name](table)
    if table.disagreements:
        sys.exit(f"These did not reach the same weights: {'; '.join(table.disagreements)}")


if __name__ == "__main__":
    main()

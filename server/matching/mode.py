"""Which mode a run has, and what the operator is told if the server can read the uploads."""

from typing import NamedTuple

from fedlab.core import InputError, Tree
from fedlab.workloads.matching.experiment import Matching
from fedlab.workloads.matching.secure.plan import too_large

_GUESSED = {"refined": "30 to 77%", "features": "16 to 45%"}
"""The audit's `edge_recovery` on real graphs."""


class Mode(NamedTuple):
    is_secure: bool
    warning: str | None = None


def choose_mode(settings: Matching, described: list[Tree]) -> Mode:
    simulated = all(own["digest"] for own in described)
    obstacle = settings.against_secure() or too_large(
        [own["nodes"] for own in described], bool(described[0]["numeric"])
    )
    if obstacle and settings.mode == "secure":
        raise InputError(f"{obstacle}. matching.mode=refined takes them, but hides less.")
    if obstacle and (insisting := [own["name"] for own in described if own["insists"]]):
        raise InputError(f"{insisting[0]} matches graphs in the secure mode only, but {obstacle}.")
    if settings.mode == "secure" or (settings.mode == "auto" and not simulated and not obstacle):
        return Mode(True)
    mode = "features" if settings.mode == "features" else "refined"
    advice = (
        f"{obstacle[0].upper()}{obstacle[1:]}." if obstacle else "matching.mode=secure hides them."
    )
    return Mode(
        False,
        f"in the mode `{mode}` the server sees the distances between nodes, and can guess many "
        f"edges from them: {_GUESSED[mode]} in the real graphs that were tried. {advice}",
    )

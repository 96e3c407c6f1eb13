"""Every private part of Flower that a deployment uses, so that an upgrade changes one folder."""

from .client import Refused, Unreachable, is_outage
from .control import Control, RunStatus, build_bundle
from .fleet import Fleet, Task

__all__ = [
    "Control",
    "Fleet",
    "Refused",
    "RunStatus",
    "Task",
    "Unreachable",
    "build_bundle",
    "is_outage",
]

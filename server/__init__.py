"""The ServerApp, and all that coordinates."""

from .supervised.half import SupervisedServer
from .supervised.nested import NestedServer
from .training.collecting import CollectingServer

__all__ = ["CollectingServer", "NestedServer", "SupervisedServer"]

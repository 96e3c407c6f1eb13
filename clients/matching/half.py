"""The client half of graph matching."""

from .masked import MaskedSteps
from .secure.steps import SecureSteps


class Parties(MaskedSteps, SecureSteps):
    """It has the steps of all modes, and refuses those that are not the run's."""

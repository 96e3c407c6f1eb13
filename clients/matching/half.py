"""The client half of graph matching."""

from .known_steps import KnownSteps
from .masked import MaskedSteps
from .secure.steps import SecureSteps


class Parties(KnownSteps, MaskedSteps, SecureSteps):
    """It has the steps of all modes, and refuses those that are not the run's."""

import torch
from torch import Tensor

from fedlab.core import Turn

from ..attacks.faulty import Faulty
from .rule import Cohort, Filter


class Oracle(Filter):
    """Leave out exactly the clients of [attack]: a yardstick for simulations, and no defence."""

    def admits(self, cohort: Cohort, turn: Turn) -> Tensor:
        attack = turn.scene.experiment.attack
        if not isinstance(attack, Faulty):
            return torch.ones(len(cohort.updates), dtype=torch.bool)
        return torch.from_numpy(~attack.among(cohort.uploads))

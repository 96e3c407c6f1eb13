"""One round of local training, as a strategy's client half sees it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from fedlab.base.tensors import Groups, Tensors

from .train import Train

OFFSET, SUM = "descent.offset", "descent.sum"
"""In `scratch` during a descent, so that they follow a stack from which clients drop off."""

Correction = Callable[[Tensors, "LocalRun"], Tensors]


@dataclass
class Descent:
    """One run of the local optimizer, as a trainer gets it."""

    y: Tensors
    moved: Collection[str]
    times: int
    correction: Correction | None
    averaged: bool
    """Whether the trainer must leave the sum of the minibatch gradients in `scratch`."""

    def is_directed(self, local: "LocalRun") -> bool:
        """Whether `direction` must see each gradient."""
        return bool(self.correction or self.averaged or OFFSET in local.scratch)

    def direction(self, g: Tensors, local: "LocalRun") -> Tensors:
        """What the optimizer follows. It may overwrite the minibatch gradient `g`."""
        if self.averaged:
            if SUM not in local.scratch:
                local.scratch[SUM] = g.zeros_like()
            local.scratch[SUM] += g
        if OFFSET in local.scratch:
            g += local.scratch[OFFSET]
        return self.correction(g, local) if self.correction else g


def _stand_still(local: "LocalRun", descent: Descent) -> None:
    descent.direction(descent.y.zeros_like(), local)


@dataclass
class LocalRun:
    """One round of local training, for a stack of clients. It holds trainable parameters only."""

    clients: Sequence[int]
    x: Tensors
    """The global model's shared parameters. Not stacked."""
    server: Groups
    """The server's variables. Not stacked."""
    y: Tensors
    """Each client's copy of the model, which the optimizer moves."""
    state: Groups
    """What each client remembers between rounds."""
    steps: Tensor
    """How many steps each client takes in a descent."""
    train: Train
    scratch: Groups = field(default_factory=Groups)
    """Stacked tensors that last for this round."""
    _trainer: Callable[["LocalRun", Descent], None] = _stand_still

    def delta(self) -> Tensors:
        """y − x, over the shared parameters."""
        return self.y.only(self.x) - self.x

    def descend(
        self,
        y: Tensors | None = None,
        *,
        only: Collection[str] | None = None,
        times: int = 1,
        offset: Tensors | None = None,
        correction: Correction | None = None,
        averaged: bool = False,
    ) -> Tensors:
        """Run a fresh optimizer over each client's rows, for `times` the work that [train] sets.

        It moves `y` in place (by default `self.y`), or `only` the tensors of these names. A step
        follows `correction(g + offset, local)` for the minibatch gradient g; an offset is the
        faster of the two. If `averaged`, the result is the mean of g over the steps.
        """
        y = self.y if y is None else y
        if offset is not None:
            self.scratch[OFFSET] = offset
        self._trainer(self, Descent(y, y if only is None else only, times, correction, averaged))
        self.scratch.pop(OFFSET, None)
        mean = self.scratch.pop(SUM, Tensors())
        mean /= self.steps * times
        return mean

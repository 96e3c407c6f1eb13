"""The interfaces of strategies and server optimizers."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

from torch import Tensor

from fedlab.base.tensors import Groups, Tensors
from fedlab.plugins.compatibility import Property
from fedlab.plugins.settings import Plugin

from .batch import Batch
from .local_run import LocalRun

_Optional = Literal[
    "gradient", "extra_loss", "adapt", "loss_on_batch", "upload_before_training", "metrics_to_log"
]


class Strategy(Plugin):
    """How local training becomes a shared model. As it stands, this is FedAvg."""

    kind: ClassVar[str] = "strategy"
    server_optimizer: ClassVar[dict[str, Any]] = {"name": "sgd"}
    """Defaults for the experiment's [server_optimizer] table."""
    increments: ClassVar[tuple[str, ...]] = ()
    """Groups of the upload that are the change in the client variable of the same name. If privacy
    alters one, the client's variable moves by what was really sent."""
    unsent: ClassVar[tuple[str, ...]] = ()
    """Variables of the server that clients do not need, and so do not get."""
    proximal_setting: ClassVar[str | None] = None
    """The setting, if any, that is stable only while its product with train.lr stays below 1."""
    linear: ClassVar[bool] = False
    """Whether this class's own `gradient` and `upload` only add up multiples of g, y and x, with
    the same factors for all entries of a tensor. A subclass must say so again for its own."""
    round_option: ClassVar[str | None] = None
    """For a strategy of another library: the server's class that lets it conduct each exchange."""

    name: str = "fedavg"
    weighting: Literal["samples", "uniform"] = "samples"
    """Whether a client counts by its number of rows, or all count alike."""

    # What lives where

    def keeps(self, name: str, names: Sequence[str]) -> bool:
        """Whether a client goes on from its own value of this tensor, among all `names`."""
        return False

    def shares(self, name: str, names: Sequence[str]) -> bool:
        """Whether the server holds this tensor."""
        return not self.keeps(name, names)

    def check(self, names: Sequence[str]) -> list[str] | None:
        """Raise InputError if the settings do not fit a model with these tensors, or give notes."""
        return None

    def server_variables(self, x: Tensors) -> dict[str, Tensors]:
        """The starting values of what the server sends along with the model."""
        return {}

    def client_variables(self, y: Tensors) -> dict[str, Tensors]:
        """The starting values of what each client remembers. Not stacked."""
        return {}

    # The client half

    def rate(self, name: str, names: Sequence[str], lr: float) -> float:
        """The local learning rate of one parameter."""
        return lr

    def upload_before_training(self, local: LocalRun) -> dict[str, Tensors]:
        """What the cohort sends in an exchange of its own, at the start of a round. The weighted
        means become server variables, which the same round's training then gets."""
        raise NotImplementedError

    def begin(self, local: LocalRun) -> None:
        """Runs before the first local step."""

    def train(self, local: LocalRun) -> None:
        """The local work: one descent or several."""
        local.descend(correction=self.gradient if self.corrects_gradient() else None)

    def gradient(self, g: Tensors, local: LocalRun) -> Tensors:
        """What the optimizer follows in place of the minibatch gradient, which it may overwrite."""
        return g

    def corrects_gradient(self) -> bool:
        """If not, the trainer may add the gradient to the weights without ever forming it."""
        return self.has("gradient")

    def loss_on_batch(self, batch: Batch, local: LocalRun) -> Tensor:
        """The loss of a local step. A strategy that has its own trains a client at a time."""
        return batch.loss(batch.outputs())

    def extra_loss(self, z: Tensor, under: Callable[[Tensors], Tensor], local: LocalRun) -> Tensor:
        """A term of a batch's loss. A strategy that has one trains a client at a time.

        `z` is what the model's last linear layer takes in, and `under(weights)` is the same for
        other weights, which are not stacked.
        """
        raise NotImplementedError

    def adapt(self, local: LocalRun) -> None:
        """Local work before a client scores the model. Nothing of it is kept or sent."""
        raise NotImplementedError

    def has(self, method: _Optional) -> bool:
        return getattr(type(self), method) is not getattr(Strategy, method)

    def _is_linear(self) -> bool:
        """Whether its client half gives the same result in any coordinates of the weights."""
        for own in (vars(cls) for cls in type(self).__mro__ if cls is not Strategy):
            if own.keys() & {"begin", "train"}:
                return False
            if own.keys() & {"gradient", "upload"} and not own.get("linear"):
                return False
        return True

    def why_one_at_a_time(self) -> str | None:
        """The reason, if clients cannot train as a stack."""
        if self.has("extra_loss"):
            return "the strategy's extra loss concerns a client's whole batch"
        if self.has("loss_on_batch"):
            return "the strategy's loss concerns a client's whole batch"
        return None

    def upload(self, local: LocalRun) -> dict[str, Tensors]:
        """What each client sends. The server receives the weighted mean."""
        return {"delta": local.delta()}

    # The server half

    def combine(self, mean: Groups, server: Groups, share: float) -> Tensors:
        """The step Δ for the server optimizer. It may assign new values to `server`.

        `share` is the accepted clients' part of the whole population's weight.
        """
        return mean["delta"]

    def metrics_to_log(self, server: Groups) -> dict[str, float]:
        """Numbers for the round's line of metrics, from the server's variables after `combine`."""
        return {}


class ServerOptimizer(Plugin):
    """Turns a strategy's step Δ into the next model, with −Δ in the role of a gradient."""

    kind: ClassVar[str] = "server_optimizer"

    name: str = "sgd"

    def rules_out(self) -> dict[str, str]:
        return {Property.WHOLE_STEP: f"{self.name} rescales the step. Remove [server_optimizer]"}

    def start(self, x: Tensors) -> dict[str, Tensors]:
        """The optimizer's starting state."""
        return {}

    def step(self, x: Tensors, delta: Tensors, state: Groups) -> Tensors:
        """The next model. It may assign new values to `state`, but changes no tensor in place."""
        raise NotImplementedError

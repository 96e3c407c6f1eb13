"""A strategy of Flower's Message API as `strategy.name`: its settings, and its client half."""

import copy
from collections.abc import Mapping
from inspect import Parameter
from typing import Annotated, Any

from flwr.serverapp import strategy as flower
from pydantic import BeforeValidator

from fedlab.base.errors import InputError
from fedlab.base.tensors import Tensors
from fedlab.plugins.compatibility import Property
from fedlab.plugins.signature import Wrapper

from .local_run import LocalRun
from .strategy import Strategy

CLIPS_ON_CLIENTS = (
    "needs clients that clip their own updates with one of Flower's mods, and fedlab's clients "
    "run no mods. Use its ServerSide counterpart."
)
_BOOSTS_TREES = "needs clients that grow XGBoost trees, and fedlab's train PyTorch models."
_LACKING = {
    flower.DifferentialPrivacyClientSideAdaptiveClipping: CLIPS_ON_CLIENTS,
    flower.DifferentialPrivacyClientSideFixedClipping: CLIPS_ON_CLIENTS,
    flower.FedXgbBagging: _BOOSTS_TREES,
    flower.FedXgbCyclic: _BOOSTS_TREES,
}


def adapt(target: Any) -> type[Wrapper] | None:
    cls = target if isinstance(target, type) else type(target)
    if any(base.__module__.startswith("flwr.server.strategy") for base in cls.__mro__):
        raise InputError(
            f"{cls.__name__} is written for Flower's legacy API. "
            "Use a strategy of flwr.serverapp.strategy, or a subclass of one."
        )
    if not issubclass(cls, flower.Strategy):
        return None
    for unsupported, reason in _LACKING.items():
        if issubclass(cls, unsupported):
            raise InputError(f"{cls.__name__} {reason}")
    return FlowerStrategy.around(target, _inner_strategy, is_instance=target is not cls)


def _inner_strategy(parameter: Parameter) -> Any:
    """A wrapper, such as Flower's differential privacy, takes its strategy as a table."""
    kind = parameter.annotation
    is_strategy = isinstance(kind, type) and issubclass(kind, flower.Strategy)
    return (Annotated[Strategy, BeforeValidator(_as_table)], ...) if is_strategy else None


def _as_table(value: Any) -> Any:
    return value if isinstance(value, Mapping | Strategy) else {"name": value}


class FlowerStrategy(Wrapper, Strategy):
    """A strategy of Flower's. Its settings are its constructor's arguments.

    The server hands on what the clients can follow of its config, as the variables `config`.
    """

    round_option = "fedlab.server.training.flower_strategy:FlowerOption"

    def needs(self) -> dict[str, str]:
        return {Property.GATHER: "a Flower strategy reads each client's update"}

    def rules_out(self) -> dict[str, str]:
        return {
            Property.RESUME: "a Flower strategy hides its state, so no checkpoint holds it",
            Property.OWN_ROUND: "a Flower strategy draws its own clients and aggregates by itself",
            Property.MEAN: "a Flower strategy reads each client's update. Use privacy.name=local",
        }

    def instance(self) -> flower.Strategy:
        """A new one for each run, since it keeps its state in itself."""
        if not isinstance(self.target, type):
            return copy.deepcopy(self.target)
        arguments = self.arguments()
        for key, value in arguments.items():
            if isinstance(value, FlowerStrategy):
                arguments[key] = value.instance()
            elif isinstance(value, Strategy):
                raise InputError(
                    f"strategy.{key}.name must be a Flower strategy, "
                    f"such as flwr.serverapp.strategy:FedAvg, but is '{value.name}'."
                )
        return self.construct_target("strategy", arguments)

    def gradient(self, g: Tensors, local: LocalRun) -> Tensors:
        config = local.server["config"]
        if "proximal-mu" in config:
            g = g + float(config["proximal-mu"]) * (local.y - local.x)
        if "lr-factor" in config:
            # SGD starts afresh each round, so scaling all that it follows scales its rate.
            scale = float(config["lr-factor"])
            g = scale * g + (scale - 1) * local.train.weight_decay * local.y
        return g

"""The [model] table, and the view of a network as named tensors."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, ClassVar, Self

import torch
from pydantic import Field, create_model
from torch import Tensor, nn

from fedlab.base.errors import InputError
from fedlab.base.randomness import seeded_torch
from fedlab.base.tensors import Tensors
from fedlab.data.rows import Rows
from fedlab.data.schema import Schema
from fedlab.plugins import registry
from fedlab.plugins.compatibility import Property
from fedlab.plugins.settings import FilePath, Plugin

from .calling import Caller, made_trainable
from .model_size import build_within_limits
from .strategy import Strategy
from .tasks import Task


class Model(Plugin):
    """Builds the network once the shape of the data is known."""

    kind: ClassVar[str] = "model"
    batchable: ClassVar[bool] = True
    """False if its input is no float tensor of the data's shape, but graphs or tokens, say."""
    default_task: ClassVar[str | None] = None
    """The task that suits its outputs, if the one that follows from the labels does not."""
    starts_from_data: ClassVar[bool] = False
    """Whether its first weights depend on the training rows, through the two hooks below."""

    # No setting can start with an underscore, so no argument of a user's module hides these.
    _advice: ClassVar[str] = ""
    """What to do if it cannot take the data's shape."""
    _start_key: ClassVar[str | None] = None

    name: str = "mlp"

    @classmethod
    def chosen_by(cls, table: Mapping[str, Any]) -> tuple[str, type[Self]]:
        """`weights` is added on demand, as a model may have its own. Then ours is `weights_`."""
        name, found = super().chosen_by(table)
        takes_any = found.model_config.get("extra") == "allow"
        is_taken = takes_any or "weights" in found.model_fields or hasattr(found, "weights")
        key = "weights_" if is_taken else "weights"
        if key in table and key not in found.model_fields:
            found = _with_start(found, key)
        return name, found

    def _start_path(self) -> str | None:
        """The run folder or the file that `model.weights` names."""
        return getattr(self, self._start_key) if self._start_key else None

    def _check_outputs(self, outputs: Any, targets: Tensor, schema: Schema) -> None:
        """Raise InputError for outputs of a trial that cannot be meant."""

    def build(self, shape: Sequence[int], outputs: int) -> nn.Module:
        """A module from a batch of inputs of this shape to this many outputs."""
        raise NotImplementedError

    def keeps(self, name: str) -> bool | None:
        """Whether the tensor of this name stays with its client. None leaves it to the strategy.

        No strategy sees a parameter that the model keeps, and the model must not be `batchable`.
        """
        return None

    def start_statistics(self, rows: Rows, outputs: int) -> dict[str, Tensor]:
        """Sums over some training rows. Counts must be integers."""
        raise NotImplementedError

    def apply_start_statistics(self, module: Any, means: Mapping[str, Tensor]) -> None:
        """Set the module's weights, from those sums as means over the first cohort's rows."""
        raise NotImplementedError


@cache
def _with_start(model: type[Model], key: str) -> Any:
    class Started(model):  # type: ignore[valid-type, misc]
        _start_key: ClassVar[str] = key

        def needs(self) -> dict[str, str]:
            why = f"model.{key} starts a supervised model"
            own = (Property.LABELLED_ROWS, Property.TRAINER) if self._start_path() else ()
            return super().needs() | dict.fromkeys(own, why)

    about = "A finished run's folder, or a safetensors file, to start from."
    field: dict[str, Any] = {key: (FilePath | None, Field(None, description=about))}
    return create_model(model.__name__, __base__=Started, __module__=model.__module__, **field)


def is_users(part: Model | Strategy | Task) -> bool:
    """Whether a part comes from outside fedlab, so that no test of ours has tried it."""
    is_listed = part.name in registry.builtins(part.kind)
    return not (is_listed and type(part).__module__.startswith("fedlab."))


def image_shape(shape: Sequence[int], model: str) -> tuple[int, ...]:
    """Channels, height and width. A row whose length is a square counts as a grey image."""
    side = math.isqrt(shape[0])
    image = (1, side, side) if len(shape) == 1 and side * side == shape[0] else tuple(shape)
    if len(image) != 3:
        raise InputError(
            f"model.name: {model} needs images, but each row has the shape {image}. Use mlp."
        )
    return image


class Network:
    """A module with its tensors sorted by what happens to them in a federation.

    Every party builds the same one from the seed, so frozen and private tensors need not travel.
    Tied tensors appear once, under their first name.
    """

    def __init__(self, model: Model, schema: Schema, strategy: Strategy, seed: int) -> None:
        def build() -> nn.Module:
            with seeded_torch(seed, "model"):
                return model.build(schema.shape, len(schema.outputs))

        self.module = made_trainable(build_within_limits(build))
        self.caller = Caller(self.module, spreads_tuples=model.batchable)
        self.device = torch.device("cpu")
        stored = self.module.state_dict(keep_vars=True)
        self._first_name: dict[int, str] = {}
        for name, tensor in stored.items():
            self._first_name.setdefault(id(tensor), name)
        distinct = {name: stored[name] for name in self._first_name.values()}
        self.trained = [name for name, tensor in distinct.items() if tensor.requires_grad]
        self.names = names = [
            name
            for name, t in distinct.items()
            if t.requires_grad or not isinstance(t, nn.Parameter)
        ]
        # What a strategy works on, and what it leaves alone.
        self.parameters = [name for name in self.trained if not model.keeps(name)]
        self.buffers = [name for name in names if name not in self.parameters]
        if model.batchable and self.parameters != self.trained:
            raise InputError(f"model.name: '{model.name}' keeps parameters. Set batchable = False.")
        strategy.check(names)
        ruled = {name: keeps for name in names if (keeps := model.keeps(name)) is not None}
        self.kept = [name for name in names if ruled.get(name, strategy.keeps(name, names))]
        self.shared = [n for n in names if not ruled.get(n, not strategy.shares(n, names))]
        self.shared_parameters = [name for name in self.parameters if name in self.shared]
        self.shared_buffers = [name for name in self.buffers if name in self.shared]
        self.initial = self.read()

    def move_to(self, device: torch.device) -> None:
        self.device = device
        self.module.to(device)
        self.initial = self.initial.to(device)

    def live(self) -> Tensors:
        """The module's own tensors, not copies."""
        stored = self.module.state_dict(keep_vars=True)
        return Tensors({name: stored[name] for name in self.names})

    def read(self) -> Tensors:
        return self.live().map(lambda tensor: tensor.detach().clone())

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Set the module's tensors. Those that `weights` lacks go back to their initial values."""
        for name, tensor in self.live().items():
            tensor.copy_(weights.get(name, self.initial[name]))

    def state_dict(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """What `load_state_dict` takes: with frozen tensors, and tied ones under each name."""
        self.load(weights)
        return {name: tensor.clone() for name, tensor in self.module.state_dict().items()}

    def start_from(self, weights: Mapping[str, Tensor]) -> None:
        """Make these the initial values, also of frozen tensors. One name serves tied ones."""
        stored = self.module.state_dict(keep_vars=True)
        given = {id(stored[name]) for name in weights if name in stored}
        for name, tensor in stored.items():
            if id(tensor) not in given:
                raise ValueError(f"it lacks the model's '{name}'")
            if name in weights and weights[name].shape != tensor.shape:
                found, needed = tuple(weights[name].shape), tuple(tensor.shape)
                raise ValueError(f"its '{name}' has the shape {found}, and the model's {needed}")
        if extra := weights.keys() - stored.keys():
            raise ValueError(f"the model has no place for its '{min(extra)}'")
        with torch.no_grad():
            for name, tensor in weights.items():
                stored[name].copy_(tensor)
        self.initial = self.read()

    def serve(self, task: Task) -> None:
        """A built-in loss on a tensor gets the logits. Any other gets all the module returns."""
        loss = type(task).loss
        is_built_in = loss.__module__.startswith("fedlab.")
        self.caller.logits_only = is_built_in and loss.__annotations__.get("outputs") is Tensor

    def __call__(self, inputs: Any) -> Any:
        return self.caller(inputs, self.device)

    def under(self, weights: Mapping[str, Tensor], inputs: Any) -> Any:
        """The outputs with these tensors in the place of the module's own."""
        return self.caller(inputs, self.device, weights)

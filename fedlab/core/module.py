"""Any `torch.nn.Module` as a model: a class, a function that returns one, or an instance."""

import copy
import math
from collections.abc import Sequence
from inspect import Parameter
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from fedlab.base.errors import InputError
from fedlab.data.schema import Schema
from fedlab.plugins.signature import Wrapper
from fedlab.plugins.user_code import place_of

from .calling import made_trainable
from .model import Model

_CONVENTIONS = {
    "the number of inputs": "in_features input_dim input_size in_dim in_size d_in inputs "
    "n_inputs num_inputs n_features num_features input_features",
    "the first axis of an input": "in_channels input_channels num_channels n_channels in_chans",
    "the shape of an input": "input_shape in_shape",
    "the number of outputs": "out_features output_dim output_size out_dim out_size d_out outputs "
    "n_outputs num_outputs classes n_classes num_classes n_labels num_labels",
}
SIZES = {name: meaning for meaning, names in _CONVENTIONS.items() for name in names.split()}


def adapt(target: Any) -> type[Wrapper] | None:
    if not callable(target) or (isinstance(target, type) and not issubclass(target, nn.Module)):
        return None
    return AnyModule.around(target, _size_field, is_instance=isinstance(target, nn.Module))


def _size_field(parameter: Parameter) -> Any:
    if parameter.name not in SIZES:
        return None
    kind = list[int] if parameter.name.endswith("shape") else int
    return kind | None, Field(None, description=f"By default, {SIZES[parameter.name]}.")


class AnyModule(Wrapper, Model):
    """A PyTorch module. Its settings are the arguments that build it."""

    _advice: ClassVar[str] = (
        " Give it an argument named in_features or in_channels, or a lazy first layer."
    )

    def build(self, shape: Sequence[int], outputs: int) -> nn.Module:
        """The server has no rows, so a batch of ones settles the sizes. Nodes try real ones."""
        seeded, module = torch.get_rng_state(), made_trainable(self._new(shape, outputs))
        misfit, built = _misfit(module, shape, outputs), torch.get_rng_state()
        if misfit and len(shape) > 1:  # images, for a module that takes vectors
            torch.set_rng_state(seeded)
            flat = made_trainable(self._new(shape, outputs))
            flat.register_forward_pre_hook(_flatten, prepend=True)
            if not _misfit(flat, shape, outputs):
                return flat
            torch.set_rng_state(built)
        if _is_lazy(module):
            why = f"cannot take rows of the shape {tuple(shape)}: {misfit}"
            raise InputError(
                f"model.name: '{self.name}' {why if misfit else 'never calls a lazy layer'}. "
                "Give that layer its sizes."
            )
        return module

    def _check_outputs(self, outputs: Any, targets: Tensor, schema: Schema) -> None:
        # A loss would broadcast some wrong shapes, and silently learn nonsense.
        needed = len(targets), len(schema.outputs)
        axes = {"classification": 1, "multilabel": 2, "regression": 2}
        is_by_row = axes.get(schema.task) == targets.ndim
        if is_by_row and isinstance(outputs, Tensor) and outputs.shape != needed:
            raise InputError(
                f"model.name: '{self.name}' gives outputs of the shape {tuple(outputs.shape)} for "
                f"{len(targets)} rows, but this data needs {needed}. Give it an argument named "
                "num_classes or out_features, or subclass fedlab.core.Model for other outputs."
            )

    def _new(self, shape: Sequence[int], outputs: int) -> nn.Module:
        if isinstance(self.target, nn.Module):
            # A lazy buffer cannot copy itself.
            lazy = filter(nn.parameter.is_lazy, self.target.buffers())
            fresh = {id(buffer): nn.UninitializedBuffer().to(buffer.dtype) for buffer in lazy}
            return copy.deepcopy(self.target, fresh)
        module = self.construct_target("model", self._with_sizes(shape, outputs))
        if not isinstance(module, nn.Module):
            raise InputError(
                f"model.name: '{self.name}' returns a {type(module).__name__}, "
                "not a torch.nn.Module."
            )
        return module

    def _with_sizes(self, shape: Sequence[int], outputs: int) -> dict[str, Any]:
        sizes = math.prod(shape), shape[0], tuple(shape), outputs
        meant = dict(zip(_CONVENTIONS, sizes, strict=True))
        arguments = self.arguments()
        for key, parameter in self.parameters.items():
            if parameter.name in SIZES and getattr(self, key) is None:
                arguments[parameter.name] = meant[SIZES[parameter.name]]
        return arguments


def _flatten(_module: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
    # A hook and not a layer, so that the state_dict keeps its names.
    return (inputs[0].flatten(1),)


def _is_lazy(module: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers())))


def _misfit(module: nn.Module, shape: Sequence[int], outputs: int) -> str | None:
    """A first batch gives lazy layers their sizes, and shows whether images need flattening."""
    if len(shape) < 2 and not _is_lazy(module):
        return None
    try:
        with torch.no_grad():
            tried = module if _is_lazy(module) else copy.deepcopy(module)
            found = tried.eval()(torch.ones(2, *shape))
    except Exception as error:  # the user's module may raise anything
        return f"{error}{place_of(error)}"
    if isinstance(found, Tensor) and found.shape != (2, outputs):
        return f"its outputs have the shape {tuple(found.shape)}"
    return None

"""The server half for clients that each hold a part of one model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedlab.base.codec import Tree
from fedlab.base.errors import InputError, RunError
from fedlab.base.tensors import Groups, Tensors
from fedlab.core.models.model import Network
from fedlab.core.transform import Scene
from fedlab.core.updates import Metrics, Reply, Shapes, shapes_of
from fedlab.core.workload import Call, Federation

from .supervised import SupervisedServer


@dataclass
class _Size:
    """The shapes of one submodel's tensors."""

    model: Shapes
    server: Shapes
    """The strategy's variables."""
    sent: Shapes
    """Those of them that clients get."""
    upload: Shapes
    parameters: int


class NestedServer(SupervisedServer):
    """Supervised learning in which client c holds entry c mod n of `experiment.submodels()`.

    A submodel has some of the model's tensors, and of each its leading corner. The strategy treats
    each entry as if the clients that hold it were the whole federation.
    """

    experiment: Any

    def adjust(self, delta: Tensors) -> Tensors:
        """A last change to the strategy's step, which is 0 where no client of the round trained."""
        return delta

    def divide(self, call: Call) -> list[Call]:
        """For `Call.divide`: a call for each size, with its part of the model and the variables."""
        calls = []
        for number, size in enumerate(self._sizes):
            clients = [c for c in call.clients if self._size_of[c % len(self._size_of)] == number]
            payload = call.payload | {
                key: _cut(call.payload[key], shapes)
                for key, shapes in (("model", size.model), ("server", size.sent))
                if key in call.payload
            }
            shapes = size.upload if call.step == "train" else call.shapes
            calls.append(replace(call, clients=clients, payload=payload, shapes=shapes))
        return calls

    def agree(self, descriptions: list[Tree]) -> Tree:
        by_node = (node["weights"] for node in descriptions)
        return super().agree(descriptions) | {"weights": [*map(sum, zip(*by_node, strict=True))]}

    def prepare(self, agreed: Tree) -> None:
        super().prepare(agreed)
        if self._flower or self.network.kept:
            raise InputError(
                f"strategy.name: {self.experiment.strategy.name} cannot train parts of a model. "
                "Use one of fedlab's own that keeps no personal tensors, such as fedavg."
            )
        if hasattr(self.network.module, "start_at"):
            raise InputError(f"model.name: '{self.experiment.model.name}' cannot be split.")
        listed = [self._measure(model) for model in self.experiment.submodels()]
        distinct = [size for place, size in enumerate(listed) if size not in listed[:place]]
        self._sizes = sorted(distinct, key=lambda size: size.parameters)
        self._size_of = [*map(self._sizes.index, listed)]
        _check_nested([size.model for size in self._sizes], shapes_of(self.network.initial))
        weights = list(zip(self._size_of, agreed["weights"], strict=True))
        self._holders = [sum(w for own, w in weights if own >= n) for n in range(len(distinct))]
        if not self._holders[-1]:
            raise InputError("no client with rows holds the whole model. Raise clients.count.")

    def round(self, state: Tree, federation: Federation) -> tuple[Tree, Metrics]:
        counts = ", ".join(f"{size.parameters:,}" for size in self._sizes)
        federation.note(f"The parameters of each size, from size 1: {counts}.")
        return super().round(state, _Dividing(federation, self))

    def train(
        self, state: Tree, federation: Federation, step: str, **extra: Tree
    ) -> tuple[Tree, Reply]:
        payload = {"model": state["model"], "server": state["server"], **extra}
        call = Call(step, self.cohort(federation.round), payload, shapes=self._shapes)
        if not (reply := federation.call(call)).weight:
            raise RunError(f"Round {federation.round}: none of its clients has a row to train on.")
        changes, server = self._combined(reply.parts, state["server"])
        delta = self.adjust(changes["delta"])
        stepped = self._stepped(state, delta, changes["buffers"], federation.round)
        # The momentum of a server optimizer must not move what nobody trained.
        held = [size for size, own in zip(self._sizes, reply.parts, strict=True) if own.weight][-1]
        model = state["model"].map(Tensor.clone)
        _paste(_cut(stepped["model"], held.model), model)
        return state | stepped | {"model": model, "server": server}, reply

    def evaluation(self, state: Tree) -> Call | None:
        call = super().evaluation(state)
        return call and replace(call, divide=self.divide)

    def scores(self, reply: Reply) -> Metrics:
        """Each client is scored with its own part, so the means are also given by size."""
        return super().scores(reply) | {
            f"{name}_size_{number}": total / part.weight
            for number, part in enumerate(reply.parts, 1)
            for name, total in part.metrics.items()
            if name.startswith("test_")
        }

    def finish(self, state: Tree, federation: Federation, folder: Path) -> Metrics:
        return super().finish(state, _Dividing(federation, self), folder)

    def _combined(self, replies: list[Reply], before: Tensors) -> tuple[Groups, Tensors]:
        """The changes to the model, and the strategy's new variables.

        From the largest size down, each has more holders and overwrites its corner of the last.
        """
        zeros = self.network.initial.zeros_like()
        changes = Groups(
            delta=zeros.only(self.network.shared_parameters),
            buffers=zeros.only(self.network.shared_buffers).map(Tensor.double),
        )
        after, holders = before.map(Tensor.clone), Reply()
        for size, reply, everyone in [*zip(self._sizes, replies, self._holders, strict=True)][::-1]:
            holders.total = _cut(holders.total, size.upload) if holders.weight else Tensors()
            holders = Reply.joined([holders, reply], add=True)
            if holders.weight:
                mean = Groups.from_flat(holders.mean)
                server = Groups.from_flat(_cut(before, size.server).map(Tensor.clone))
                delta = self.experiment.strategy.combine(mean, server, holders.weight / everyone)
                _paste(delta, changes["delta"])
                _paste(mean["buffers"], changes["buffers"])
                _paste(server.flat(), after)
        return changes, after

    def _measure(self, model: Any) -> _Size:
        experiment = self.experiment.model_copy(update={"model": model})
        network = Network(model, self.schema, experiment.strategy, experiment.seed)
        whole = dict(self.network.module.named_parameters())
        for name, own in network.module.named_parameters():
            if not (own.requires_grad or (name in whole and torch.equal(own, whole[name]))):
                raise InputError(f"the frozen '{name}' is never sent, so all sizes need the same.")
        x = network.initial.only(network.shared_parameters)
        variables, unsent = experiment.strategy.server_variables(x), experiment.strategy.unsent
        return _Size(
            shapes_of(network.initial),
            shapes_of(Groups(variables).flat()),
            shapes_of(Groups({k: v for k, v in variables.items() if k not in unsent}).flat()),
            shapes_of(Scene(experiment, self.schema, network).like),
            sum(tensor.numel() for tensor in x.values()),
        )


class _Dividing:
    """A federation that divides every call by size."""

    def __init__(self, federation: Federation, server: NestedServer) -> None:
        self._federation, self._server = federation, server

    def call(self, call: Call) -> Reply:
        return self._federation.call(replace(call, divide=self._server.divide))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._federation, name)


def _corner(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor[tuple(map(slice, shape))]


def _cut(tensors: Mapping[str, Tensor], shapes: Shapes) -> Tensors:
    return Tensors({name: _corner(tensors[name], shape) for name, shape in shapes.items()})


def _paste(parts: Mapping[str, Tensor], wholes: Mapping[str, Tensor]) -> None:
    for name, part in parts.items():
        _corner(wholes[name], part.shape).copy_(part)


def _check_nested(sizes: list[Shapes], whole: Shapes) -> None:
    for inner, outer in pairwise([*sizes, whole]):
        for name, shape in inner.items():
            room = outer.get(name)
            if room is None or len(room) != len(shape) or any(map(int.__gt__, shape, room)):
                raise InputError(
                    f"each size must be a part of the next, but one has '{name}' in the shape "
                    f"{shape}, and a larger one {f'in {room}' if room else 'lacks it'}."
                )
    if sizes[-1] != whole:
        raise InputError("no client holds the whole model. Make one size the whole.")

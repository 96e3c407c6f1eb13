"""The client halves of a run's transforms, applied to a trained chunk of clients."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from fedlab.base.codec import Tree
from fedlab.base.errors import InputError
from fedlab.base.tensors import Tensors, is_finite
from fedlab.core import registry
from fedlab.core.data.rows import Pool
from fedlab.core.transform import Scene, Transform, Uploads, checked_transforms, decoded
from fedlab.core.updates import Stack
from fedlab.core.workload import Node, Request

from ..demand import spend
from .stacks import stacked, unstacked

_LOSSY = ("compression", "secure_aggregation")


@dataclass
class Encoded(Stack):
    """Wire forms. Those are what counts as sent, and what travels unless the node sums."""

    decode: Callable[[], Tensors] = Tensors

    def terms(self) -> Stack:
        return Stack(self.clients, self.decode(), self.weights, self.metrics)


class Sender:
    """A client's state for a transform stands under the name of its table."""

    def __init__(self, scene: Scene, node: Node) -> None:
        self.scene, self._node = scene, node
        self.transforms = checked_transforms(scene)
        if "attack" in self.transforms and not node.simulated:
            raise InputError("[attack] is for simulations. Remove it to run on real machines.")
        masking, self.masker = scene.experiment.secure_aggregation, None
        if masking:
            self.masker = registry.load(masking.client_half)(masking, scene, node)
        self._first = {
            key: transform.client_variables(scene).to(scene.network.device)
            for key, transform in self.transforms.items()
        }

    def rows(self, request: Request, clients: list[int], pool: Pool) -> Pool:
        for key, transform in self._applied(request).items():
            pool = transform.rows(pool, self._uploads(request, key, clients))
        return pool

    def send(self, request: Request, stack: Stack) -> Stack:
        clients, values = stack.clients, stack.values
        states = [dict(state) for state in stack.states or [{}] * len(clients)]
        for key, transform in self._applied(request).items():
            # Picking entries or rounding could hide a NaN from the checks that follow.
            if key in _LOSSY and not all(map(is_finite, values.values())):
                raise FloatingPointError("its update is not finite")
            uploads = self._uploads(request, key, clients)
            uploads.values, uploads.weights, uploads.metrics = values, stack.weights, stack.metrics
            transform.send(uploads)
            if key == "privacy":
                spend(self.scene.experiment, self._node)
                self._follow(states, values, uploads.values)
            if uploads.state:
                for state, own in zip(states, unstacked(uploads.state, len(clients)), strict=True):
                    state[key] = own
            values = uploads.values
            stack = Stack(clients, values, uploads.weights, uploads.metrics)
        stack.states = states if states[0] else None
        if self.masker and self._applied(request):
            return self.masker.mask(request, stack)
        if "compression" not in self._applied(request):
            return stack
        sent = replace(uploads, state=Tensors())
        announced = request.payload["announced"]
        return Encoded(**vars(stack), decode=lambda: decoded(self.transforms, sent, announced))

    def _applied(self, request: Request) -> Mapping[str, Transform]:
        if self._node.simulated and request.payload.get("rehearsal"):
            return {}
        return {key: one for key, one in self.transforms.items() if key != "aggregator"}

    def _uploads(self, request: Request, key: str, clients: list[int]) -> Uploads:
        announced = request.payload["announced"].get(key)
        uploads = Uploads(self.scene, clients, request.round, announced)
        uploads.simulated = self._node.simulated
        if first := self._first[key]:
            uploads.state = stacked([request.state_of(c) or {} for c in clients], key, first)
        return uploads

    @torch.no_grad()
    def _follow(self, states: Sequence[Tree], meant: Tensors, sent: Tensors) -> None:
        """Move client variables by what was really sent, so that the server's stay their mean."""
        if sent is meant or not (names := [*filter(self.scene.is_increment, meant)]):
            return
        errors = unstacked(sent.only(names) - meant, len(states))
        for state, error in zip(states, errors, strict=True):
            state["strategy"] = Tensors(state["strategy"] | error + state["strategy"])

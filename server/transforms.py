"""The server halves of a run's transforms, around the exchange in which clients train."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from fedlab.base.codec import Tree, size_in_bytes
from fedlab.base.errors import RunError
from fedlab.base.randomness import generator
from fedlab.base.tensors import Tensors, is_finite
from fedlab.core import registry
from fedlab.core.transform import (
    Aggregate,
    Aggregator,
    Sampler,
    Scene,
    SecureAggregation,
    Transform,
    Turn,
    Uploads,
    checked_transforms,
    decoded,
)
from fedlab.core.updates import Metrics, Reply, Update, shapes_of
from fedlab.core.workload import Call, Federation

_MOST_APART = 32  # clients of one node; past that, handling each costs more than its bytes save


class Receiver:
    def __init__(self, scene: Scene, weight: float, nodes: int) -> None:
        self.scene, self.weight, self.nodes = scene, weight, nodes
        self.transforms = checked_transforms(scene)
        self.scores = any(type(t).score is not Transform.score for t in self.transforms.values())
        self._forms: tuple[Tensors, Tensors] | None = None

    def start(self) -> Tree:
        return {key: one.server_variables(self.scene) for key, one in self.transforms.items()}

    def is_done(self, states: Tree) -> bool:
        return any(one.is_done(states[key], self.scene) for key, one in self.transforms.items())

    def release(self, state: Tree) -> Tensors | None:
        aggregator = self.transforms.get("aggregator")
        if not isinstance(aggregator, Aggregator):
            return None
        return aggregator.release(state["model"], state["transforms"]["aggregator"], self.scene)

    def draw(self, federation: Federation) -> list[int] | None:
        sampler = self.transforms.get("sampler")
        if not isinstance(sampler, Sampler):
            return None
        rng = generator(self.scene.experiment.seed, "cohort", federation.round)
        # Sampling adds privacy only if nobody can work the cohort out.
        secret = "privacy" in self.transforms and not federation.simulated
        return sampler.draw(np.random.default_rng() if secret else rng, self.scene)

    def forms(self, announced: Tree) -> tuple[Tensors, Tensors]:
        """One upload before and after compression, found by sending one of zeros."""
        if self._forms is None:
            forms = [self.scene.like.stacked(1)]
            for key in ("privacy", "compression"):
                forms.append(self._sent(forms[-1], key, announced.get(key)))
            plain, wire = (form.map(lambda t: torch.zeros_like(t[0])) for form in forms[1:])
            self._forms = plain, wire
        return self._forms

    def upload_bytes(self) -> int:
        return size_in_bytes(self._sent(self.scene.like.stacked(1), "compression", None))

    def _sent(self, values: Tensors, key: str, announced: Tree) -> Tensors:
        uploads = Uploads(self.scene, [0], 0, announced, values, torch.ones(1))
        if transform := self.transforms.get(key):
            uploads.state = transform.client_variables(self.scene).stacked(1)
            transform.send(uploads)
        return uploads.values


class TransformedRound:
    """A `Federation` whose training calls return decoded uploads."""

    def __init__(self, receiver: Receiver, federation: Federation, train: Call, state: Tree):
        self.round, self.note = federation.round, federation.note
        self.simulated = federation.simulated
        self._receiver, self._transforms = receiver, receiver.transforms
        self._federation, self._train = federation, train
        self._asked: set[int] = set()
        self._turns = {
            key: Turn(
                receiver.scene,
                federation,
                list(train.clients),
                state["model"],
                state["transforms"][key],
                receiver.weight,
                self._rehearse,
            )
            for key in self._transforms
        }
        self._announced = {key: t.announce(self._turns[key]) for key, t in self._transforms.items()}
        self.cancelled = any(turn.cancelled for turn in self._turns.values())
        self._plain, self._wire = receiver.forms(self._announced)

    def call(self, call: Call) -> Reply:
        if call.step != self._train.step:
            return self._federation.call(call)
        if "privacy" in self._transforms and self._asked & {*call.clients}:
            raise RunError("a client was asked to train twice in a round, which ε does not count.")
        self._asked |= {*call.clients}
        if self.cancelled or not call.clients:
            return Reply()
        payload = call.payload | {"announced": self._announced}
        call = replace(call, payload=payload, shapes=shapes_of(self._plain))
        masking = self._transforms.get("secure_aggregation")
        if isinstance(masking, SecureAggregation):
            exchange = registry.load(masking.server_half)
            return exchange(masking, call, self._plain, self._turns["secure_aggregation"])
        apart = call.gather or "aggregator" in self._transforms
        if call.divide or not (apart or self._smaller_apart(call.clients)):
            return self._federation.call(call)
        reply = self._federation.call(replace(call, gather=True, shapes=shapes_of(self._wire)))
        return self._decoded(reply, apart)

    def aggregate(self, reply: Reply) -> Aggregate:
        aggregator = self._transforms.get("aggregator")
        mean = reply.mean if reply.weight and reply.total else self._plain.zeros_like()
        if isinstance(aggregator, Aggregator) and reply.weight:
            uploads = self._stacked(
                {c: update for c, update in reply.each.items() if update.weight}
            )
            uploads.announced = self._announced["aggregator"]
            mean = aggregator.aggregate(uploads, self._turns["aggregator"])
        aggregate = Aggregate(reply, mean, reply.weight / self._receiver.weight)
        for key, transform in reversed(self._transforms.items()) if not self.cancelled else ():
            transform.receive(aggregate, self._turns[key])
        return aggregate

    def states(self) -> Tree:
        return {key: turn.state for key, turn in self._turns.items()}

    def metrics(self) -> Metrics:
        return {name: v for turn in self._turns.values() for name, v in turn.metrics.items()}

    def _rehearse(self, clients: Sequence[int]) -> Reply:
        payload = self._train.payload | {"rehearsal": True}
        call = replace(self._train, clients=clients, payload=payload, quorum=0, read_only=True)
        return self._federation.call(call) if clients else Reply()

    def _smaller_apart(self, clients: Sequence[int]) -> bool:
        """Whether a node's wire forms take fewer bytes than their decoded sum."""
        if "compression" not in self._transforms:
            return False
        each = -(-len(clients) // self._receiver.nodes)
        return each <= _MOST_APART and each * size_in_bytes(self._wire) < size_in_bytes(self._plain)

    def _decoded(self, sent: Reply, apart: bool) -> Reply:
        reply = Reply(dropped=sent.dropped)
        counted = {client: update for client, update in sent.each.items() if update.weight}
        values = self._decode(counted) if "compression" in self._transforms and counted else {}
        for client, update in sent.each.items():
            own = values.get(client, update.values)
            if own is None:
                reply.dropped[client] = "its update cannot be decoded"
                self.note(f"Round {self.round}: dropped client {client}: {reply.dropped[client]}")
            elif apart:
                reply.add_one(client, replace(update, values=own))
            else:
                reply.add_sum([client], replace(update, values=Tensors(own) * update.weight))
        return reply

    def _decode(self, updates: dict[int, Update]) -> dict[int, Tensors | None]:
        """All at once, or one by one if a wire form is malformed."""
        try:
            values = decoded(self._transforms, self._stacked(updates), self._announced)
            if not all(map(is_finite, values.values())):
                raise ValueError("not finite")
        except (ValueError, IndexError, RuntimeError):
            if len(updates) == 1:
                return dict.fromkeys(updates)
            return {c: self._decode({c: update})[c] for c, update in updates.items()}
        return {
            client: Tensors({name: tensor[row] for name, tensor in values.items()})
            for row, client in enumerate(updates)
        }

    def _stacked(self, updates: dict[int, Update]) -> Uploads:
        each = list(updates.values())
        values = Tensors({n: torch.stack([u.values[n] for u in each]) for n in each[0].values})
        weights = torch.tensor([update.weight for update in each], dtype=torch.float64)
        return Uploads(self._receiver.scene, list(updates), self.round, None, values, weights)

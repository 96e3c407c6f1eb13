"""A strategy's server half: from the clients' mean upload to the next global model."""

from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from torch import Tensor

from fedlab.base.codec import Tree, size_in_bytes
from fedlab.base.errors import RunError
from fedlab.base.randomness import generator
from fedlab.base.tensors import Groups, Tensors, is_finite
from fedlab.core.data.census import agree_on_schema
from fedlab.core.data.schema import Schema
from fedlab.core.learning import LearningExperiment
from fedlab.core.models.model import Network
from fedlab.core.transform import COUNTED, Aggregate, Scene, transforms_of
from fedlab.core.updates import Metrics, Reply, shapes_of
from fedlab.core.workload import Call, Federation, ServerHalf

from .clock.fedbuff import check_strategy
from .clock.rounds import TimedRound, Timekeeper
from .flower_strategy import ClientGrid, flower_rounds
from .transforms import Receiver, TransformedRound

L = TypeVar("L", bound=LearningExperiment)


class LearningServer(ServerHalf[L]):
    """Its state holds the shared tensors, and the variables of the strategy and the optimizer.

    It also holds the states of transforms and of a clock, and their latest metrics as `line`.
    """

    def agree(self, descriptions: list[Tree]) -> Tree:
        self._nodes = len(descriptions)
        schema = agree_on_schema([node["census"] for node in descriptions])
        self._keeper = self.experiment.clock and Timekeeper(
            self.experiment, descriptions, schema.client_names
        )
        return {
            "schema": schema.to_tree(),
            "weight": sum(node["weight"] for node in descriptions),
            "testers": sorted(client for node in descriptions for client in node["testers"]),
        } | ({"trace": self._keeper.digest()} if self._keeper else {})

    def prepare(self, agreed: Tree) -> None:
        experiment = self.experiment
        self.schema = Schema.from_tree(agreed["schema"])
        self.network = Network(experiment.model, self.schema, experiment.strategy, experiment.seed)
        self._weight, self._testers = agreed["weight"], agreed["testers"]
        scene = Scene(experiment, self.schema, self.network)
        self._shapes = shapes_of(scene.like)
        self._receiver = None
        if transforms_of(experiment):
            self._receiver = Receiver(scene, self._weight, self._nodes)
        self._flower = flower_rounds(experiment)
        if experiment.clock:
            sent = self._receiver.upload_bytes() if self._receiver else size_in_bytes(scene.like)
            self._upload_bytes = sent
            if experiment.clock.buffer:
                check_strategy(scene)

    def start(self) -> Tree:
        x = self.network.initial.only(self.network.shared_parameters)
        parts = {"transforms": self._receiver, "clock": self._keeper}
        return {
            "model": self.network.initial.only(self.network.shared),
            "server": Groups(self.experiment.strategy.server_variables(x)).flat(),
            "optimizer": Groups(self.experiment.server_optimizer.start(x)).flat(),
        } | {key: part.start() for key, part in parts.items() if part}

    def train(
        self, state: Tree, federation: Federation, step: str, **extra: Tree
    ) -> tuple[Tree, Reply]:
        """One round of the strategy. The clients' `step` ends in `Learner.train`."""
        server, unsent = Groups.from_flat(state["server"]), self.experiment.strategy.unsent
        sent = Groups({name: group for name, group in server.items() if name not in unsent})
        payload = {"model": state["model"], "server": sent.flat(), **extra}
        drawn = self._receiver.draw(federation) if self._receiver else None
        cohort = self.cohort(federation.round) if drawn is None else drawn
        call = Call(step, cohort, payload, shapes=self._shapes)
        timed = None
        if self._keeper:
            timed = TimedRound(self._keeper, federation, call, state["clock"], self._upload_bytes)
            call = timed.call
        x = state["model"].only(self.network.shared_parameters)
        transformed = self._receiver and TransformedRound(self._receiver, federation, call, state)
        if self._flower:
            scoring = self.evaluation(state), self.scores
            grid = ClientGrid(self.experiment, transformed or federation, x, call, *scoring)
            delta, reply = self._flower.play(grid, x) - x, grid.trained
        elif timed:
            reply = timed.play(transformed or federation)
        else:
            reply = (transformed or federation).call(call)
        may_be_empty = self.experiment.sampler or timed or (transformed and transformed.cancelled)
        if not (reply.weight or may_be_empty):
            raise RunError(f"Round {federation.round}: none of its clients has a row to train on.")
        if transformed:
            found = transformed.aggregate(reply)
            state = state | {"transforms": transformed.states(), "line": transformed.metrics()}
        else:
            found = Aggregate(reply, reply.mean, reply.weight / self._weight)
        if timed:
            line = timed.metrics(clock := timed.state())
            state = state | {"clock": clock, "line": state["line"] | line if transformed else line}
        mean = Groups.from_flat(found.mean)
        if found.share:  # a sampler may draw nobody
            if not self._flower:
                delta = self.experiment.strategy.combine(mean, server, found.share)
            state = state | self._stepped(state, delta, mean["buffers"], federation.round)
            state["server"] = server.flat()
        if self._receiver:
            state = state | {"released": self._receiver.release(state)}
        if scores := self._probe(released(state), federation):
            state["line"] = state["line"] | scores
        return state, reply

    def round_metrics(self, state: Tree, reply: Reply) -> Metrics:
        """What `train` has to report. Privacy may have withheld the loss."""
        loss = reply.metrics.get("train_loss")
        return ({} if loss is None else {"train_loss": loss / reply.weight}) | state.get("line", {})

    def is_done(self, state: Tree) -> bool:
        if self._keeper and self._keeper.is_done(state["clock"]):
            return True
        return self._receiver is not None and self._receiver.is_done(state["transforms"])

    def _stepped(self, state: Tree, delta: Tensors, changes: Tensors, round: int) -> Tree:
        x = state["model"].only(self.network.shared_parameters)
        optimizer = Groups.from_flat(state["optimizer"])
        model = self.experiment.server_optimizer.step(x, delta, optimizer)
        if not all(map(is_finite, model.values())):
            raise RunError(f"Round {round}: the model diverged. Lower the learning rates.")
        # Buffers are statistics, not weights: an optimizer could drive a variance below zero.
        buffers = {name: _moved(state["model"][name], by) for name, by in changes.items()}
        return {"model": Tensors(model | buffers), "optimizer": optimizer.flat()}

    def cohort(self, round: int) -> list[int]:
        clients = self.experiment.clients
        if clients.per_round in (None, clients.count):
            return list(range(clients.count))
        rng = generator(self.experiment.seed, "cohort", round)
        return rng.choice(clients.count, clients.per_round, replace=False).tolist()

    def evaluation(self, state: Tree) -> Call | None:
        payload = {"model": released(state)}
        return Call("evaluate", self._testers, payload, quorum=0) if self._testers else None

    def scores(self, reply: Reply) -> Metrics:
        return {
            name: total / (len(reply.accepted) if name.startswith("client_mean_") else reply.weight)
            for name, total in reply.metrics.items()
        }

    def model(self, state: Tree) -> Mapping[str, Tensor]:
        return self.network.state_dict(released(state))

    def finish(self, state: Tree, federation: Federation, folder: Path) -> Metrics:
        self.schema.save(folder)
        return {}

    def _probe(self, model: Tensors, federation: Federation) -> Metrics:
        """The transforms' own metrics, such as a backdoor's success rate."""
        round = federation.round
        due = round % self.experiment.evaluate_every == 0 or round == self.total_rounds()
        if not (self._receiver and self._receiver.scores and self._testers and due):
            return {}
        call = Call("probe", self._testers, {"model": model}, quorum=0, read_only=True)
        sums = federation.call(call).metrics
        return {
            name.removeprefix("test_"): total / sums[name + COUNTED]
            for name, total in sums.items()
            if name.startswith("test_") and sums.get(name + COUNTED)
        }


def released(state: Tree) -> Tensors:
    """The model to score and save. An aggregator may have repaired it."""
    return state.get("released") or state["model"]


def _moved(buffer: Tensor, change: Tensor) -> Tensor:
    moved = buffer.double() + change
    return (moved if buffer.is_floating_point() else moved.round()).to(buffer.dtype)

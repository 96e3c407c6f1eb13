"""The server half. In a round every member trains the same cohort, and then the search moves."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from torch import Tensor

from fedlab.core import (
    Call,
    Diverged,
    Federation,
    InputError,
    Metrics,
    Overview,
    Reply,
    ServerHalf,
    Tree,
    generator,
)
from fedlab.server import SupervisedServer

from .evolution import Breeder, annealed, recent_loss, successions
from .experiment import FedPop
from .member import MemberRound
from .output import write_results

Members = dict[int, Tree]


class Population(ServerHalf[FedPop]):
    """A member has a supervised `state`, its `point`, its clients' `points` and recent `losses`."""

    last_round_is_partial = True  # it validates on all clients, and replaces nobody

    def __init__(self, experiment: FedPop) -> None:
        super().__init__(experiment)
        self._tune, self._space = experiment.tune, experiment.space
        self._half = SupervisedServer(experiment.with_values({}))
        self._cohort = experiment.clients_in_round()

    def agree(self, descriptions: list[Tree]) -> Tree:
        if not (agreed := self._half.agree(descriptions))["validators"]:
            raise InputError("tuning needs validation rows. Set data.validation_fraction=0.1.")
        return agreed

    def prepare(self, agreed: Tree) -> None:
        self._half.prepare(agreed)
        layers = (type(layer).__name__ for layer in self._half.network.module.modules())
        if self._space.dropout and not any("Dropout" in name for name in layers):
            raise InputError(
                "space.dropout: the model has no dropout layer. Set model.dropout=0.1."
            )

    def overview(self) -> Overview:
        return self._half.overview()

    def start(self) -> Tree:
        members = {}
        for number in range(self._tune.starters):
            breeder = self._breeder("start", number, 0)
            point = breeder.drawn()
            members[number] = self._born(self._half_at(point).start(), point, breeder)
        return {"members": members, "leader": 0, "history": [], "spent": 0}

    def round(self, state: Tree, federation: Federation) -> tuple[Tree, Metrics]:
        tune, round = self._tune, federation.round
        members = {n: self._trained(n, one, federation) for n, one in state["members"].items()}
        latest = {number: member["latest"] for number, member in members.items()}
        if all(map(math.isinf, latest.values())):
            raise Diverged(
                f"Round {round}: every member has diverged, or no client answered. "
                "Lower space.lr or space.server_lr."
            )
        last, spent = round == self.experiment.rounds, state["spent"] + len(members)
        ranks = latest if last else {n: _score(member) for n, member in members.items()}
        leader = min(ranks, key=ranks.__getitem__)
        if not last and tune.halves and len(members) > 1 and round % tune.rung_rounds == 0:
            kept = sorted(ranks, key=ranks.__getitem__)[: len(members) // tune.quantile]
            members = {number: members[number] for number in sorted(kept)}
        interval = tune.rung_rounds or 1
        if tune.evolves("global"):
            interval = tune.interval or max(tune.horizon // 20, 1)
        if not last and round % interval == 0:
            members = self._evolved(members, round)
        values = self._space.values(members[leader]["point"])
        metrics = {"validation_loss": latest[leader]} if math.isfinite(latest[leader]) else {}
        metrics |= {"member_rounds": spent} | {f"best_{k}": v for k, v in values.items()}
        history = [*state["history"], latest]
        return {"members": members, "leader": leader, "history": history, "spent": spent}, metrics

    def evaluation(self, state: Tree) -> Call | None:
        return self._half.evaluation(_leader(state)["state"])

    def scores(self, reply: Reply) -> Metrics:
        return self._half.scores(reply)

    def model(self, state: Tree) -> Mapping[str, Tensor]:
        return self._half.model(_leader(state)["state"])

    def finish(self, state: Tree, federation: Federation, folder: Path) -> Metrics:
        write_results(self.experiment, state, folder)
        federation.note(f"Member {state['leader']} wins. Its last settings are in best.toml.")
        leader = _leader(state)
        return self._half_at(leader["point"]).finish(leader["state"], federation, folder)

    def review(self, history: list[Metrics]) -> list[str]:
        return self._half.review(history[-1:])  # earlier lines may be other members'

    def _trained(self, number: int, member: Tree, federation: Federation) -> Tree:
        if math.isinf(member["latest"]):
            return member
        breeder = self._breeder("local", number, federation.round)
        # Or a point's loss would be that of one client's difficulty.
        points = breeder.rng.permutation(member["points"])
        last = federation.round == self.experiment.rounds
        turn = MemberRound(self.experiment, federation, points, validates_all=last)
        state, loss = turn.play(self._half_at(member["point"]), member["state"])
        scored = np.flatnonzero(~np.isnan(turn.local_losses))
        if self._tune.evolves("local") and len(scored) > 1:
            pairs = successions(turn.local_losses[scored], self._tune.quantile, breeder.rng)
            for loser, parent in pairs.items():
                mutant = breeder.mutated(points[scored[parent]])
                points[scored[loser]] = breeder.inside(mutant, member["point"])
        losses = member["losses"] + ([] if math.isnan(loss) else [loss])
        return member | {"state": state, "points": points, "losses": losses, "latest": loss}

    def _evolved(self, members: Members, round: int) -> Members:
        """A new interval begins. The worst go on from one of the best, server momentum and all."""
        numbers, evolved = list(members), {n: m | {"losses": []} for n, m in members.items()}
        if not self._tune.evolves("global"):
            return evolved
        scores = np.array([*map(_score, members.values())])
        rng = generator(self.experiment.seed, "global", round)
        for loser, best in successions(scores, self._tune.quantile, rng).items():
            breeder, parent = self._breeder("child", loser, round), members[numbers[best]]
            child = self._born(parent["state"], breeder.mutated(parent["point"]), breeder)
            evolved[numbers[loser]] = child
        return evolved

    def _born(self, state: Tree, point: np.ndarray, breeder: Breeder) -> Tree:
        points = breeder.around(point, self._cohort)
        return {"state": state, "point": point, "points": points, "losses": [], "latest": math.nan}

    def _breeder(self, purpose: str, member: int, round: int) -> Breeder:
        tune, rng = self._tune, generator(self.experiment.seed, f"tune {purpose}", member, round)
        reach, redraw = (annealed(v, round, tune.horizon) for v in (tune.reach, tune.redraw))
        spreads = tune.method.startswith("fedpop") and tune.evolve != "global" and self._cohort > 1
        return Breeder(self._space, rng, reach, redraw, tune.radius * spreads)

    def _half_at(self, point: np.ndarray) -> ServerHalf:
        member = self.experiment.with_values(self._space.values(point))
        self._half.experiment = member.model_copy(update={"evaluate_every": 1})
        return self._half


def _leader(state: Tree) -> Tree:
    return state["members"][state["leader"]]


def _score(member: Tree) -> float:
    """A member that nobody has validated ranks below all but those that diverged."""
    return recent_loss(member["losses"]) if member["losses"] else np.finfo(float).max

"""Joins the clock to the call in which a round's clients train."""

import zlib
from collections import defaultdict
from dataclasses import replace

import numpy as np

from fedlab.base.codec import Tree, size_in_bytes
from fedlab.base.errors import InputError
from fedlab.core.learning import LearningExperiment
from fedlab.core.updates import Metrics, Reply, Update
from fedlab.core.workload import Call, Federation

from .devices import SECOND, Devices
from .dispatch import DROPS_OUT, REPORTS, Dispatcher, Errand
from .fedbuff import discounted, fill_buffer
from .synchronous import wait_for_cohort


class Timekeeper:
    """Its state has the time, the errands under way, and the payloads that they have downloaded."""

    def __init__(
        self, experiment: LearningExperiment, descriptions: list[Tree], names: list[str]
    ) -> None:
        assert experiment.clock is not None
        if not all("sizes" in node for node in descriptions):
            raise InputError("[clock] is for simulations. On real machines, use deadline_seconds.")
        self.experiment, self.clock = experiment, experiment.clock
        self.sizes = np.empty(experiment.population, np.int64)
        for index, node in enumerate(descriptions):
            self.sizes[index :: len(descriptions)] = node["sizes"]
        self.devices = Devices(self.clock, experiment.seed, names)

    def digest(self) -> str:
        """Of the trace, so that a run does not resume with another."""
        trace = self.devices.trace
        return str(zlib.crc32(trace.rates.tobytes() + trace.windows.tobytes()))

    def start(self) -> Tree:
        return {"now": 0, "under_way": [], "payloads": {}, "late": 0, "dropouts": 0}

    def is_done(self, state: Tree) -> bool:
        return state["now"] / SECOND >= (self.clock.max_seconds or np.inf)


class TimedRound:
    """`call` is the round's training call, cut down to the clients whose updates will count."""

    def __init__(
        self, keeper: Timekeeper, federation: Federation, call: Call, state: Tree, upload_bytes: int
    ) -> None:
        experiment, clock = keeper.experiment, keeper.clock
        self._clock, self._round, self._before = clock, federation.round, state
        sizes = size_in_bytes(call.payload), upload_bytes
        dispatcher = Dispatcher(
            experiment, keeper.devices, keeper.sizes, self._round, call.clients, sizes
        )
        if clock.buffer:
            under_way = [Errand(*errand) for errand in state["under_way"]]
            self._outcome = fill_buffer(dispatcher, state["now"], under_way)
        else:
            self._outcome = wait_for_cohort(dispatcher, state["now"], experiment.quorum or 1)
        reports = self._outcome.reports
        for text in keeper.devices.trace.notes:
            federation.note(text)
        if call.clients and not reports:
            federation.note("In some rounds too few clients reported in time, so the model stayed.")
        self._payloads = state["payloads"] | {self._round: call.payload}
        self._groups: dict[int, list[int]] = defaultdict(list)
        for errand in sorted(reports, key=lambda errand: errand.round):
            self._groups[errand.round].append(errand.client)
        self.call = replace(
            call,
            clients=[errand.client for errand in reports],
            each={errand.client: {"work": errand.work} for errand in reports if errand.work < 1},
            divide=self._by_model if self._groups.keys() - {self._round} else None,
        )

    def play(self, federation: Federation) -> Reply:
        if not self.call.clients:
            return Reply()
        sent = federation.call(self.call)
        if not self.call.divide:
            return sent
        reply, model = Reply(dropped=sent.dropped), self._payloads[self._round]["model"]
        for round, part in zip(self._groups, sent.parts, strict=True):
            scale = (1 + self._round - round) ** -self._clock.staleness_exponent
            total = discounted(
                part.total, part.weight, scale, self._payloads[round]["model"], model
            )
            reply.add_sum(part.accepted, Update(total, part.weight, part.metrics))
        return reply

    def state(self) -> Tree:
        outcome, before = self._outcome, self._before
        awaited = {errand.round for errand in outcome.under_way if errand.fate == REPORTS}
        dropouts = sum(errand.fate == DROPS_OUT for errand in outcome.lost)
        return {
            "now": outcome.end,
            "under_way": outcome.under_way,
            "payloads": {round: self._payloads[round] for round in sorted(awaited)},
            "late": before["late"] + len(outcome.lost) - dropouts,
            "dropouts": before["dropouts"] + dropouts,
        }

    def metrics(self, state: Tree) -> Metrics:
        outcome, reports = self._outcome, self._outcome.reports
        line = {
            "simulated_seconds": outcome.end / SECOND,
            "late_clients": state["late"],
            "dropouts": state["dropouts"],
        }
        if self._clock.partial_work and reports:
            line["mean_work"] = sum(errand.work for errand in reports) / len(reports)
        if self._clock.buffer:
            line["mean_staleness"] = self._round - sum(e.round for e in reports) / len(reports)
        return line

    def _by_model(self, call: Call) -> list[Call]:
        return [
            replace(
                call, clients=clients, payload=call.payload | self._payloads[round], divide=None
            )
            for round, clients in self._groups.items()
        ]

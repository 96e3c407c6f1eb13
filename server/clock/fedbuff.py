"""FedBuff: clients work all the time, and a round is the next K updates that come in.

    Δ = Σ n_i s(τ_i) Δ_i / Σ n_i,   s(τ) = (1 + τ)^−a

τ_i counts the rounds that have ended since client i downloaded its model.

Nguyen et al. 2022, "Federated Learning with Buffered Asynchronous Aggregation".
"""

import heapq
import math

import torch

from fedlab.base.errors import RunError
from fedlab.base.tensors import Groups, Tensors
from fedlab.core.clock import refusal
from fedlab.core.transform import Scene

from .dispatch import LATE, REPORTS, Dispatcher, Errand, Outcome

_MAX_LOST_PER_PLACE = 1000


def check_strategy(scene: Scene) -> None:
    """The server's variables must not depend on which model an update came from."""
    strategy, network = scene.experiment.strategy, scene.network
    variables = strategy.server_variables(network.initial.only(network.shared_parameters))
    if bound := [name for name in variables if name not in strategy.increments]:
        raise refusal(
            "strategy",
            f"the variable '{bound[0]}' of {strategy.name} assumes that a round's clients start "
            "from one model, but with clock.buffer they do not",
        )
    if network.shared_parameters and not Groups.from_flat(scene.like)["delta"]:
        raise refusal(
            "strategy", f"clock.buffer scales an upload's 'delta', but {strategy.name} sends none"
        )


def fill_buffer(dispatcher: Dispatcher, now: int, under_way: list[Errand]) -> Outcome:
    """A client that has reported is replaced at once, and is free again when the round ends."""
    clock, places = dispatcher.clock, len(dispatcher.cohort)
    assert clock.buffer is not None
    oldest = dispatcher.round - (math.inf if clock.max_staleness is None else clock.max_staleness)
    queue = sorted(e._replace(fate=max(e.fate, LATE)) if e.round < oldest else e for e in under_way)
    busy = {errand.client for errand in queue}
    reports, lost = list[Errand](), list[Errand]()
    while len(reports) < clock.buffer:
        started, next_online = dispatcher.start(places - len(queue), now, busy)
        for errand in started:
            heapq.heappush(queue, errand)
            busy.add(errand.client)
        now = min(next_online or queue[0].end, queue[0].end if queue else next_online)
        while queue and queue[0].end == now and len(reports) < clock.buffer:
            if (errand := heapq.heappop(queue)).fate == REPORTS:
                reports.append(errand)
            else:
                lost.append(errand)
                busy.remove(errand.client)
        if len(lost) > _MAX_LOST_PER_PLACE * max(places, clock.buffer):
            raise RunError(
                f"Round {dispatcher.round}: the buffer does not fill. {len(lost):,} clients were "
                "late or dropped out. Lower clock.buffer, or give them more time."
            )
    return Outcome(now, reports, lost, queue)


def discounted(total: Tensors, weight: float, scale: float, then: Tensors, now: Tensors) -> Tensors:
    """A sum of uploads that were made from the model `then`, as it counts for the model `now`.

    What else a strategy sends is not scaled: SCAFFOLD's c must stay the mean of the c_i.
    """
    groups = Groups.from_flat(total)
    groups["delta"] = groups["delta"] * scale
    # Buffers become the clients' mean. Adding an old change could drive a variance below zero.
    for name, change in groups["buffers"].items():
        moved = torch.where(then[name] == now[name], 0.0, now[name].double() - then[name].double())
        groups["buffers"][name] = change - weight * moved
    return groups.flat()

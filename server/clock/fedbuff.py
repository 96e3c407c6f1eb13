"""FedBuff: clients work all the time, and a round is the next K updates that come in.

    Δ = Σ n_i s(τ_i) Δ_i / Σ n_i,   s(τ) = (1 + τ)^−a

τ_i counts the rounds that have ended since client i downloaded its model.

Nguyen et al. 2022, "Federated Learning with Buffered Asynchronous Aggregation".
"""

import heapq
import math

import torch

from fedlab.base.tensors import corners
from fedlab.core import Groups, RunError, Tensors
from fedlab.protocol.updates import shapes_of

from .dispatch import LATE, REPORTS, ClientJob, Dispatcher, Outcome

_MAX_LOST_PER_PLACE = 1000


def fill_buffer(dispatcher: Dispatcher, now: int, under_way: list[ClientJob]) -> Outcome:
    """A client that has reported is replaced at once, and is free again when the round ends."""
    clock, places = dispatcher.clock, len(dispatcher.cohort)
    assert clock.buffer is not None
    oldest = dispatcher.round - (math.inf if clock.max_staleness is None else clock.max_staleness)
    queue = sorted(e._replace(fate=max(e.fate, LATE)) if e.round < oldest else e for e in under_way)
    busy = {job.client for job in queue}
    reports, lost = list[ClientJob](), list[ClientJob]()
    while len(reports) < clock.buffer:
        started, next_online = dispatcher.start(places - len(queue), now, busy)
        for job in started:
            heapq.heappush(queue, job)
            busy.add(job.client)
        now = min(next_online or queue[0].end, queue[0].end if queue else next_online)
        while queue and queue[0].end == now and len(reports) < clock.buffer:
            if (job := heapq.heappop(queue)).fate == REPORTS:
                reports.append(job)
            else:
                lost.append(job)
                busy.remove(job.client)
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
    then, now = (corners(model, shapes_of(groups["buffers"])) for model in (then, now))
    for name, change in groups["buffers"].items():
        moved = torch.where(then[name] == now[name], 0.0, now[name].double() - then[name].double())
        groups["buffers"][name] = change - weight * moved
    return groups.flat()

"""A node's side of an exchange: run a step for a shard of clients, check each update, and sum."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

from fedlab.base.codec import Tree, size_in_bytes
from fedlab.base.errors import InputError, RunError
from fedlab.base.tensors import Tensors
from fedlab.core.engine import LostState, Store
from fedlab.core.run_folder import is_disk_full
from fedlab.core.updates import Dropped, Reply, Shapes, Stack, Update, shapes_of
from fedlab.core.workload import Client, Experiment, Node, Request

_AGREEMENT = -1, 0  # its place in the store, beside the clients' states

T = TypeVar("T")

logger = logging.getLogger("fedlab")


class Host:
    def __init__(self, experiment: Experiment, node: Node, store: Store) -> None:
        self.experiment, self.node, self.store = experiment, node, store
        self._half = experiment.open_clients(node)
        self._prepared = False

    def describe(self, index: int, nodes: int) -> Tree:
        return self._half.describe(range(index, self.experiment.population, nodes))

    def prepare(self, agreed: Tree, versions: Mapping[int, int]) -> None:
        """Get ready for the first round, or for the one after a checkpoint with these versions."""
        for client, version in versions.items():
            self.store.get(client, version)
        # The next message may reach another process, which finds the agreement in the store.
        self.store.put(*_AGREEMENT, agreed, keep=())
        self.store.commit()
        self._half.prepare(agreed)
        self._prepared = True

    def exchange(self, message: Tree) -> list[Tree]:
        if not self._prepared:
            self._half.prepare(self.store.get(*_AGREEMENT))
            self._prepared = True
        answers = [self._answer(call, message["exchange"]) for call in message["calls"]]
        self.store.commit()
        return answers

    def take_notes(self) -> list[str]:
        notes, self.node.notes = self.node.notes, []
        return notes

    def _answer(self, call: Tree, version: int) -> Tree:
        versions: Mapping[int, Sequence[int]] = call["versions"]

        def state_of(client: int) -> Tree:
            current = versions[client][0] if client in versions else 0
            return self.store.get(client, current) if current else None

        def remember(client: int, state: Tree) -> None:
            self.store.put(client, version, state, keep=versions.get(client, ()))

        request = Request(call["round"], call["clients"], call["payload"], call["each"], state_of)
        tally = _Tally(call["gather"], call["shapes"], None if call["read_only"] else remember)
        method = getattr(self._half, call["step"], None)
        serves = getattr(method, "serves", None)
        if method is None or serves is None:
            raise RunError(f"{type(self._half).__name__} has no step '{call['step']}'")
        if serves == "client":
            for client in request.clients:
                self._serve_one(method, request, client, tally)
        else:
            for outcome in method(request):
                tally.add(outcome)
        return tally.to_tree()

    def _serve_one(
        self, method: Callable[[Client], Update], request: Request, client: int, tally: "_Tally"
    ) -> None:
        state, own = request.state_of(client), request.each.get(client)
        view = Client(client, request.round, request.payload, own, state, self.experiment.seed)
        try:
            update = method(view)
        except Exception as error:
            tally.add(failure(client, error))
        else:
            changed = None if view.state is state else view.state
            tally.add_one(client, update, changed, size_in_bytes(update.values))


def failure(client: int, error: Exception) -> Dropped:
    """One client's exception drops that client. Those that concern the whole run go on up."""
    if isinstance(error, InputError | LostState) or is_disk_full(error):
        raise error
    logger.debug("client %d failed", client, exc_info=error)
    return Dropped(client, f"{type(error).__name__}: {error}")


def in_chunks(work: Callable[[list[int]], T], chunks: Iterator[list[int]]) -> Iterator[T | Dropped]:
    """A chunk that raises is redone client by client, so the culprit's shard-mates still count."""
    for chunk in chunks:
        try:
            result = work(chunk)
        except Exception as error:
            dropped = failure(chunk[0], error)
            yield from in_chunks(work, ([c] for c in chunk)) if len(chunk) > 1 else [dropped]
        else:
            yield result


class _Tally:
    def __init__(
        self, gather: bool, shapes: Shapes | None, remember: Callable[[int, Tree], None] | None
    ) -> None:
        self._gather, self._shapes, self._remember = gather, shapes, remember
        self._reply = Reply()
        self._changed: list[int] = []
        self._bytes = 0

    def add(self, outcome: Stack | Dropped) -> None:
        if isinstance(outcome, Dropped):
            self._reply.dropped[outcome.client] = outcome.reason
            return
        states = outcome.states or [None] * len(outcome.clients)
        sent, terms = size_in_bytes(outcome.values), outcome if self._gather else outcome.terms()
        if not self._gather and (total := self._clean_total(terms)):
            self._reply.add_sum(outcome.clients, total)
            self._bytes += sent
            for client, state in zip(outcome.clients, outcome.states or (), strict=False):
                self._keep(client, state)
        else:
            for client, update, state in zip(outcome.clients, terms.updates(), states, strict=True):
                self.add_one(client, update, state, sent // len(states))

    def add_one(self, client: int, update: Update, state: Tree, sent: int) -> None:
        fault = update.fault(self._expected(update))
        if not (fault or self._gather):
            update = Update(Tensors(update.values) * update.weight, update.weight, update.metrics)
            fault = update.fault(None)  # its weight may have made it overflow
        if fault:
            self._reply.dropped[client] = fault
            return
        if self._gather:
            self._reply.add_one(client, update)
        else:
            self._reply.add_sum([client], update)
        self._bytes += sent
        self._keep(client, state)

    def to_tree(self) -> Tree:
        each = {client: vars(update) for client, update in self._reply.each.items()}
        return vars(self._reply) | {"each": each, "changed": self._changed, "bytes": self._bytes}

    def _clean_total(self, stack: Stack) -> Update | None:
        """With positive weights, a sum is finite only if every term is: one check serves all."""
        rows = len(stack.clients)
        if any(t.shape[:1] != (rows,) for t in stack.values.values()) or stack.weights.min() <= 0:
            return None
        total = stack.total()
        return None if total.fault(self._expected(total)) else total

    def _expected(self, update: Update) -> Shapes | None:
        if update.weight == 0:
            return None
        if self._shapes is not None or self._gather:
            return self._shapes
        return shapes_of(self._reply.total or update.values)

    def _keep(self, client: int, state: Tree) -> None:
        if state is not None and self._remember is not None:
            self._remember(client, state)
            self._changed.append(client)

"""The trainer for train.function: the user's own loop takes the local steps."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fedlab.base.codec import pack, unpack
from fedlab.base.randomness import seeded_globals
from fedlab.core import InputError, LearningExperiment, LocalRun, Node, Rows, Tensors, Train
from fedlab.core.local_run import Descent
from fedlab.core.network import Network
from fedlab.plugins.functions import UserFunction

from .device import precision
from .loader import Loader, returned_metrics
from .plain import SingleTrainer
from .schedule import Schedule, plan
from .trainer import Chunk

_OF_THE_OPTIMIZER = (
    "optimizer",
    "momentum",
    "weight_decay",
    "options",
    "clip_norm",
    "keep_optimizer",
)
_OF_THE_RATE = ("lr", "schedule", "warmup")
_LATER_PASSES = 1 << 20  # where the keys of their draws start, past those of any descent


@dataclass
class _Counter:
    steps: int = 0


class LoopTrainer(SingleTrainer):
    def __init__(
        self, experiment: LearningExperiment, network: Network, loop: UserFunction, node: Node
    ) -> None:
        super().__init__(experiment, network)
        self._loop, self._node = loop, node
        self.keeps_loop_state = "state" in loop.asks
        self._names: dict[int, set[str]] = {}
        if "optimizer" not in loop.asks:
            for key in (*_OF_THE_OPTIMIZER, *([] if "lr" in loop.asks else _OF_THE_RATE)):
                if getattr(experiment.train, key) != Train.model_fields[key].default:
                    argument = "`lr` or `optimizer`" if key in _OF_THE_RATE else "`optimizer`"
                    node.note(f"train.{key} has no effect: {loop.name} does not take {argument}.")

    def _take_steps(
        self,
        chunk: Chunk,
        local: LocalRun,
        descent: Descent,
        schedule: Schedule,
        optimizer: Optimizer,
    ) -> dict[str, Tensor]:
        network, loop, client = self._network, self._loop, local.clients[0]
        before, counter = network.live(), self._direct(optimizer, local, descent)
        epochs = 1 if local.train.steps else local.train.epochs * descent.times
        state = unpack(pack(chunk.loop_state or {}))  # a copy, with the types of a resumed run
        values = {
            "round": chunk.round,
            "client": client,
            "lr": local.train.lr,
            "epochs": epochs,
            "device": network.device,
            "state": state,
            "optimizer": optimizer,
        }
        loader = self._loader(chunk, schedule, epochs if "epochs" in loop.asks else 1)
        network.module.zero_grad()
        for name in local.y.keys() - descent.moved:
            before[name].requires_grad_(False)
        try:
            with (
                seeded_globals(self._experiment.seed, "train", client, chunk.round),
                torch.enable_grad(),
                precision(local.train, network.device),
            ):
                result = loop(network.module, loader, values)
        finally:
            for name in network.trained:
                before[name].requires_grad_(True)
        self._adopt(before)
        if counter.steps:
            local.steps.fill_(counter.steps)
        elif "optimizer" in loop.asks:
            raise InputError(f"{loop.name} takes `optimizer`, but never called its step().")
        if all(torch.equal(before[name], start[0]) for name, start in descent.y.items()):
            self._node.note(f"Warning: {loop.name} left a model unchanged. It must train in place.")
        if self.keeps_loop_state:
            chunk.loop_state = self._stored(state)
        return self._metrics(result, chunk.round)

    def _loader(self, chunk: Chunk, schedule: Schedule, passes: int) -> Loader:
        """So many passes make up fedlab's own batches. Any further ones are drawn anew."""
        rows, device = chunk.pool.rows.on(self._network.device), self._network.device
        length, descent = -(-len(schedule.counts) // passes), chunk.descents

        def batches(number: int) -> Iterator[Rows]:
            own, (repeat, place) = schedule, divmod(number, passes)
            if repeat:
                keys = self._experiment.seed, chunk.round, None, repeat * _LATER_PASSES + descent
                own = plan(chunk.pool, chunk.clients, chunk.train, *keys)
            for step in range(place * length, min((place + 1) * length, len(schedule.counts))):
                if step < len(own.counts):
                    yield own.batch(rows, step, 1, int(own.counts[step, 0]))

        return Loader(chunk.pool, chunk.train.batch_size, length, batches, device)

    def _direct(self, optimizer: Optimizer, local: LocalRun, descent: Descent) -> _Counter:
        """Make each step follow the strategy's correction, and count the steps."""
        counter, parameters = _Counter(), self._network.live().only(self._network.trained)

        @torch.no_grad()
        def correct() -> None:
            if local.train.clip_norm or descent.is_directed(local):
                g = parameters.map(lambda p: torch.zeros_like(p) if p.grad is None else p.grad)
                self._set_gradients(g, parameters, local, descent)

        def before_step(_: Optimizer, args: tuple, options: dict) -> tuple[tuple, dict] | None:
            counter.steps += 1
            closure: Callable[[], Any] | None = options.get("closure") or [*args, None][1]
            if closure is None:
                return correct()

            def corrected() -> Any:
                loss = closure()
                correct()
                return loss

            return (args[0], corrected), {}

        optimizer.register_step_pre_hook(before_step)
        return counter

    @torch.no_grad()
    def _adopt(self, before: Tensors) -> None:
        """A loop may have put new tensors in the place of the model's own, as `model.to` does."""
        after = self._network.module.state_dict(keep_vars=True)
        for name, tensor in before.items():
            if name not in after or after[name].shape != tensor.shape:
                raise InputError(f"{self._loop.name} removed or resized the model's '{name}'.")
            if after[name] is not tensor:
                tensor.copy_(after[name])

    def _stored(self, state: dict[str, Any]) -> dict[str, Any]:
        try:
            return unpack(pack(state))
        except TypeError as error:
            raise InputError(f"the state of {self._loop.name} cannot be kept: {error}.") from None

    def _metrics(self, result: Any, round: int) -> dict[str, Tensor]:
        found = returned_metrics(self._loop.name, result, "train")
        self._names = {round: self._names.get(round, {*found})}
        if odd := self._names[round] ^ {*found}:
            raise InputError(f"{self._loop.name} returned '{min(odd)}' for only some clients.")
        return {name: torch.tensor([value], dtype=torch.float64) for name, value in found.items()}

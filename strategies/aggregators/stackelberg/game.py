"""Federated training under attack, simulated on the server's own rows."""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.func import grad, vmap

from fedlab.core import Scene

from ...patches import CORNERS, patch, pieces
from ...vectors import as_tensors, as_vector, clipped
from ..server_rows import outputs_of, parameters_of, task_of
from . import reward
from .actions import REPAIRS, defend, observe
from .attackers import Attack, Attacker, backdoor_share, learns
from .policy import Player
from .repair import repaired

_BATCH = 16
_SIDE, _VALUE = 2, 3.0  # of a trigger's patch


class Trigger(NamedTuple):
    mask: Tensor
    target: int


class Losses(NamedTuple):
    """Each by (round, episode), from before the first round."""

    defender: Tensor
    attacker: Tensor


@dataclass
class Game:
    scene: Scene
    inputs: Tensor
    targets: Tensor
    clients: int
    faulty: int
    rounds: int
    episodes: int
    """They are played side by side on the same batches, so only their actions differ."""

    def __post_init__(self) -> None:
        self.scene.network.load({})
        self._like = parameters_of(self.scene.network.initial, self.scene)
        self._task = task_of(self.scene)

    def play(
        self, defender: Player, kind: Attacker, attacker: Player, rng: np.random.Generator
    ) -> Losses:
        w, share = as_vector(self._like).expand(self.episodes, -1), backdoor_share(kind)
        planters = math.ceil(share * self.faulty)
        trigger = self.trigger(rng) if planters else None
        score = vmap(partial(self._losses, trigger=trigger, share=planters / self.faulty))
        losses = [score(w, torch.zeros(self.episodes, 2))]
        for _ in range(self.rounds):
            updates, layer = self.train(w, self.clients, rng), self.last_layer(w)
            honest = updates[:, self.faulty :]
            moves = attacker.act(observe(honest, layer), rng) if learns(kind) else torch.empty(0)
            attack = Attack(kind, honest, moves, rng)
            if planters < self.faulty:
                own = updates[:, planters : self.faulty]
                own[:] = attack.untargeted(own)
            if planters:
                poison = partial(self.train, w, planters, rng, trigger)
                updates[:, :planters] = attack.backdoor(poison)
            actions = defender.act(observe(updates, layer), rng)
            w = w + defend(updates, actions, rng)
            losses.append(score(w, actions[:, REPAIRS]))
        return Losses(*torch.stack(losses).unbind(2))

    def train(
        self,
        w: Tensor,
        clients: int,
        rng: np.random.Generator,
        trigger: Trigger | None = None,
        share: Tensor | None = None,
        split: bool = False,
        radius: Tensor | None = None,
    ) -> Tensor:
        """Updates by (episode, client): an SGD step on a random batch for each step or epoch.

        The arguments after `trigger` are those of `Poisoning`.
        """
        train, updates = self.scene.experiment.train, torch.zeros(())
        for step in range(train.steps or train.epochs):
            rows = torch.from_numpy(rng.integers(len(self.inputs), size=(clients, _BATCH)))
            x, y, at = self.inputs[rows], self.targets[rows], w[:, None] + updates if step else w
            slopes = vmap(vmap(grad(self._loss), (0 if step else None, 0, 0)), (0, None, None))
            slope = slopes(at, x, y)
            if trigger is not None and share is not None:
                masks = pieces(trigger.mask, min(clients, _SIDE**2) if split else 1)
                patched = x.masked_fill(masks[torch.arange(clients) % len(masks), None], _VALUE)
                poisoned = slopes(at, patched, torch.full_like(y, trigger.target))
                slope = slope.lerp(poisoned, share[:, None, None])
            updates = updates - train.lr * slope
            updates = updates if radius is None else clipped(updates, radius)
        return updates

    def trigger(self, rng: np.random.Generator) -> Trigger:
        mask = patch(self.inputs.shape[1:], _SIDE, CORNERS[rng.integers(len(CORNERS))])
        return Trigger(mask, int(rng.integers(len(self.scene.schema.outputs))))

    def last_layer(self, w: Tensor) -> Tensor:
        return w[:, -sum(tensor.numel() for tensor in [*self._like.values()][-2:]) :]

    def _losses(self, w: Tensor, repairs: Tensor, trigger: Trigger | None, share: float) -> Tensor:
        """The defender's and the attacker's, of one model after its repairs."""
        model = repaired(as_tensors(w, self._like), repairs, self.inputs, self.scene)
        clean = reward.clean_loss(model, self.inputs, self.targets, self.scene)
        if trigger is None:
            return torch.stack([clean, -clean])
        patched = self.inputs.masked_fill(trigger.mask, _VALUE)
        triggered = reward.triggered_losses(model, patched, self.scene)
        attacker = reward.attacker_loss(clean, triggered[trigger.target], share)
        return torch.stack([reward.defender_loss(clean, triggered), attacker])

    def _loss(self, w: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
        outputs = outputs_of(as_tensors(w, self._like), inputs, self.scene)
        return self._task.loss(outputs, targets).mean()

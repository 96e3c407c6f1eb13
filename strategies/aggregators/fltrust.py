import numpy as np
import torch
from torch import Tensor

from fedlab.core import Property, Train, Turn, seeded_torch

from ..vectors import as_vector, directions
from .rule import Cohort, weighted_mean
from .server_rows import WithServerRows, parameters_of, task_of


class FLTrust(WithServerRows):
    """Trust an update as far as it points the way of the server's own, u₀.

        trust_i = max(0, cos(u_i, u₀))
        Δ = ‖u₀‖ Σ trust_i · u_i / ‖u_i‖ / Σ trust_i

    Cao et al. 2021, "FLTrust: Byzantine-robust Federated Learning via Trust Bootstrapping".
    """

    def rules_out(self) -> dict[str, str]:
        how = "under FLTrust the server's own training sets the length of each step"
        return super().rules_out() | {Property.OWN_RATE: how}

    def rule(self, cohort: Cohort, turn: Turn) -> Tensor:
        own, units = _server_update(turn).double(), directions(cohort.updates)
        trust = (units @ directions(own)).relu()
        turn.metrics["rejected"] = int((trust == 0).sum())
        return own.norm() * weighted_mean(units, trust)


@torch.enable_grad()
def _server_update(turn: Turn) -> Tensor:
    """The server trains on its rows as [train] tells a client to."""
    scene, inputs, targets = turn.scene, turn.state["inputs"], turn.state["targets"]
    network, task = scene.network, task_of(scene)
    train = scene.experiment.train.by_round()(turn.round)
    network.load(turn.model)
    network.module.train()
    optimizer = train.build_optimizer(parameters_of(network.live(), scene).values())
    with seeded_torch(scene.experiment.seed, "fltrust", turn.round):
        for batch in _batches(len(targets), train, turn.generator("fltrust")):
            task.loss(network(inputs[batch]), targets[batch]).mean().backward()
            for parameter in network.module.parameters():
                if parameter.grad is not None and train.optimizer != "sparseadam":
                    parameter.grad = parameter.grad.to_dense()  # weight decay takes no sparse one
            if train.clip_norm:
                torch.nn.utils.clip_grad_norm_(network.module.parameters(), train.clip_norm)
            optimizer.step()
            optimizer.zero_grad()
    return as_vector(parameters_of(network.read(), scene) - turn.model)


def _batches(rows: int, train: Train, rng: np.random.Generator) -> list[np.ndarray]:
    width = min(train.step_rows or rows, rows)
    if train.steps:
        return [rng.choice(rows, width, replace=False) for _ in range(train.steps)]
    count = min(-(-rows // width), rows // 2)  # BatchNorm cannot train on one row
    return [b for _ in range(train.epochs) for b in np.array_split(rng.permutation(rows), count)]

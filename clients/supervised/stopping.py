"""Checks the metric of early stopping on real rows, which the server does not have."""

from collections.abc import Iterable

import torch

from fedlab.core import InputError, Task, seeded_torch, suggest
from fedlab.core.network import Network
from fedlab.core.scoring import EarlyStopping
from fedlab.workloads.supervised.scorer import Scorer

from ..training.device import on_host
from ..training.trial import Trial


@torch.no_grad()
def require_metric(
    stopping: EarlyStopping, network: Network, task: Task, scorer: Scorer, trials: Iterable[Trial]
) -> None:
    name = stopping.watched.removeprefix("validation_")
    for trial in trials:
        try:
            with seeded_torch(0, "trial"):
                batch = trial.batch()
                network.module.eval()
                outputs = on_host(network(batch.inputs))
                known = ["loss", *task.metrics(outputs, batch.targets)]
                known += scorer.numbers(scorer.statistics(outputs, batch))
        except Exception:  # the rounds report it, with the client
            continue
        finally:
            network.load({})
        if name in known:
            return
        raise InputError(
            f"early_stopping.metric: this task has no '{name}'. {suggest(name, known)}"
        )

"""Writes down what fedlab will do in an experiment, so that its rivals can do the same."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from work import Update, Work

from fedlab.base.randomness import key
from fedlab.clients.training.schedule import plan
from fedlab.core import Node, Rows, Schema, SupervisedExperiment, Task, agree_on_schema
from fedlab.core.network import Network
from fedlab.data.source import ClientData
from fedlab.plugins import registry


def work_of(experiment: SupervisedExperiment, twin: Callable[[], nn.Module] | None) -> Work:
    """`twin` builds a network with the same tensors as the experiment's, in the same order."""
    everyone, train = range(experiment.clients.count), experiment.train
    data = experiment.data.open(experiment.clients, experiment.seed, Node({}, simulated=True))
    data.prepare(schema := agree_on_schema([data.census(everyone)]))
    ours = _initial_network(experiment, schema, data)
    network = twin() if twin else experiment.model.build(schema.shape, len(schema.outputs))
    names = _copy_tensors(ours, network)
    rounds, rows = _rounds(experiment, data)
    work = Work(
        network,
        names,
        torch.cat([part.inputs for part in rows]),
        torch.cat([part.targets for part in rows]).long(),
        rounds,
        len(everyone),
        train.batch_size,
        train.lr,
        registry.find("optimizer", train.optimizer),
        experiment.device,
    )
    if experiment.model.default_task:
        work.loss = partial(_mean_loss, experiment.task_for(schema))
    if experiment.privacy:
        work.clip = experiment.privacy.clip
        work.noise_multiplier = experiment.privacy.noise_multiplier
    return work


def _initial_network(experiment: SupervisedExperiment, schema: Schema, data: ClientData) -> Network:
    network, model = Network.of(experiment, schema), experiment.model
    if model.starts_from_data:
        pool = data.train(experiment.clients.draw_cohort(experiment.seed, 1))
        rows = pool.rows.take(torch.from_numpy(pool.row_numbers()))
        sums = model.start_statistics(rows, len(schema.outputs))
        model.apply_start_statistics(network.module, {n: t / len(rows) for n, t in sums.items()})
    return network


def _copy_tensors(ours: Network, network: nn.Module) -> dict[str, str]:
    """Returns fedlab's name for each weight or statistic that training changes."""
    state = ours.module.state_dict()
    names = dict(zip(network.state_dict(), state, strict=True))
    network.load_state_dict({own: state[name] for own, name in names.items()})
    for own, parameter in network.named_parameters():
        parameter.requires_grad_(names[own] in ours.trained)
    return {
        own: name
        for own, name in names.items()
        if name in ours.shared and state[name].is_floating_point()
    }


def _rounds(
    experiment: SupervisedExperiment, data: ClientData
) -> tuple[list[list[Update]], list[Rows]]:
    """Each round's updates, and its rows in the order in which they train."""
    seed, rounds, rows, end = experiment.seed, [], [], 0
    for round in range(1, experiment.rounds + 1):
        cohort = experiment.clients.draw_cohort(seed, round)
        pool = data.train(cohort)
        schedule = plan(pool, cohort, experiment.train, seed, round)
        is_real = np.arange(schedule.rows.shape[-1]) < schedule.counts.T[..., None]
        rows.append(pool.rows.take(schedule.rows.transpose(0, 1)[torch.from_numpy(is_real)]))
        updates = []
        for client, size, seen in zip(cohort, pool.sizes, schedule.counts.sum(0), strict=True):
            start, end = end, end + int(seen)
            updates.append(Update(slice(start, end), int(size), key(seed, "train", client, round)))
        rounds.append(updates)
    return rounds, rows


def _mean_loss(task: Task, outputs: Tensor, targets: Tensor) -> Tensor:
    return task.loss(outputs, targets).mean()

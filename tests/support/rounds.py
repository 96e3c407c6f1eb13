"""Checks for experiments whose optimizer starts afresh in each round."""

import numpy as np
import torch
from kit import model_bytes

import fedlab
from fedlab.clients.training.schedule import plan
from fedlab.core import Node, Schema, seeded_torch
from fedlab.protocol.config import load_experiment

torch.set_num_threads(1)  # as in a run; on busy cores, tiny tensors crawl with more


def assert_resumes(run, *settings):
    whole = run(*settings, "rounds=2")
    resumed = fedlab.resume(run(*settings, "rounds=1").folder, "rounds=2", quiet=True)
    assert model_bytes(resumed) == model_bytes(whole)
    assert resumed.metrics == whole.metrics
    return whole


def batches(experiment, pool, round):
    """The row numbers of a lone client's batches."""
    schedule = plan(pool, [0], experiment.train, experiment.seed, round)
    return [rows[0, :count] for rows, (count,) in zip(schedule.rows, schedule.counts, strict=True)]


def plain_loop(name, *overrides):
    """The module after an ordinary PyTorch loop over a lone client's batches."""
    experiment = load_experiment(name, overrides)
    data = experiment.data.open(experiment.clients, experiment.seed, Node({}, simulated=True))
    schema, pool = Schema.from_tree(data.census(range(1))["schema"]), data.train([0])
    with seeded_torch(experiment.seed, "model"):
        module = experiment.model.build(schema.shape, len(schema.outputs)).train()
    train, task = experiment.train, experiment.task_for(schema)
    for round, factor in zip(range(1, experiment.rounds + 1), train.rate_factors(), strict=False):
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(
            trained, train.lr * factor, weight_decay=train.weight_decay, **train.options or {}
        )
        for rows in batches(experiment, pool, round):
            optimizer.zero_grad()
            outputs = module(pool.rows.inputs[np.asarray(rows)])
            task.loss(outputs, pool.rows.targets[rows]).mean().backward()
            optimizer.step()
    return module

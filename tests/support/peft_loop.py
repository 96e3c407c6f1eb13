"""Fine-tuning as Transformers and peft have it. It borrows a run's batches, seeds and start."""

import numpy as np
import torch

from fedlab.base.extras import hf_library
from fedlab.clients.training.schedule import plan
from fedlab.core import Pool, Schema, seeded_torch
from fedlab.core.network import Network
from fedlab.protocol.config import load_experiment


def peft_loop(results, model, batch_of, rows, task_type):
    """`batch_of` gives the model's arguments, labels and all, for some of so many rows."""
    peft, experiment = hf_library("peft"), load_experiment(results.folder / "config.toml")
    adapter, train = experiment.adapter, experiment.train
    config = peft.LoraConfig(
        task_type=task_type,
        r=adapter.rank,
        lora_alpha=adapter.alpha or adapter.rank,
        fan_in_fan_out=model.config.model_type == "gpt2",
    )
    model = peft.get_peft_model(model, config).train()
    trained = {_plain(name): p for name, p in model.named_parameters() if p.requires_grad}
    first = Network.of(experiment, Schema.load(results.folder)).initial
    assert first.keys() == trained.keys()
    for name, parameter in trained.items():
        parameter.data.copy_(first[name])
    pool = Pool(None, np.arange(rows), np.array([0]), np.array([rows]))
    for round in range(1, experiment.rounds + 1):
        optimizer = torch.optim.AdamW(trained.values(), train.lr, weight_decay=0)
        batches = plan(pool, [0], train, experiment.seed, round)
        with seeded_torch(experiment.seed, "train", 0, round):
            for numbers, count in zip(batches.rows[:, 0], batches.counts[:, 0], strict=True):
                optimizer.zero_grad()
                model(**batch_of(numbers[:count].tolist())).loss.backward()
                optimizer.step()
    assert all((trained[name] - first[name]).abs().max() > 1e-3 for name in first)
    torch.testing.assert_close(results.state_dict(), trained, rtol=0, atol=1e-4)
    return model.eval()


def _plain(name):
    return name.removeprefix("base_model.model.").replace(".modules_to_save.default", "")

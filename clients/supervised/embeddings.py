"""Tells token ids from integers that are amounts, by the model that gets them."""

from torch import nn

from fedlab.core import Schema, SupervisedExperiment
from fedlab.core.model import Network


def embeds(experiment: SupervisedExperiment, shape: tuple[int, ...]) -> bool:
    """Whether the model has an embedding. The classes are not agreed yet, so it gets two."""
    schema = Schema("classification", ["0", "1"], shape)
    try:
        network = Network(experiment.model, schema, experiment.strategy, experiment.seed)
    except Exception:  # a user's module may raise anything; building it in earnest reports that
        return False
    return any(isinstance(one, nn.Embedding | nn.EmbeddingBag) for one in network.module.modules())

"""The layers of one party's part of a split network."""

from itertools import pairwise

from torch import nn

from fedlab.core import Schema

from .experiment import Vertical

PART_FILE, PARTIES_FILE = "part.safetensors", "parties.json"


def party_network(experiment: Vertical, schema: Schema, has_labels: bool) -> nn.ModuleDict:
    network, model = nn.ModuleDict(), experiment.model
    if schema.columns:
        network["bottom"] = _layers(schema.shape[0], *model.bottom)
    if has_labels:
        received = (experiment.population - (not schema.columns)) * model.bottom[-1]
        network["top"] = _layers(received, *model.top, len(schema.outputs))[:-1]
    return network


def _layers(*widths: int) -> nn.Sequential:
    pairs = ((nn.Linear(*pair), nn.ReLU()) for pair in pairwise(widths))
    return nn.Sequential(*(layer for pair in pairs for layer in pair))

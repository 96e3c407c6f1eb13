"""The models of the benchmark, by the names that pick them on the command line."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import networks
from generated import Arrays, Play
from torch import nn

from fedlab.core import SupervisedExperiment
from fedlab.protocol.config import load_experiment

NEVER = 10**9


@dataclass(frozen=True)
class Case:
    title: str
    model: dict[str, Any]
    twin: Callable[[], nn.Module] | None
    """The same network for the rivals. With none they borrow fedlab's built-in module."""
    data: Arrays | Play
    rounds: int
    clients: int = 8
    per_round: int = 8
    batch_size: int = 10
    lr: float = 0.001
    """At 0.01, rounding alone takes two plain loops on a CNN 4% apart in these few rounds."""
    more: dict[str, Any] = field(default_factory=dict)
    """Other settings of the experiment."""
    rival: str = "loop"

    def experiment(self, folder: Path, device: str = "cpu") -> SupervisedExperiment:
        """Its data goes into the folder. No round evaluates or writes a checkpoint."""
        settings = {
            "rounds": self.rounds,
            "evaluate_every": NEVER,
            "checkpoint_seconds": NEVER,
            "device": device,
            "clients": {"count": self.clients, "per_round": self.per_round},
            "model": self.model,
            "train": {"lr": self.lr, "batch_size": self.batch_size},
        }
        return load_experiment(settings, [self.data.write(folder, self.clients), self.more])

    def without_noise(self) -> "Case":
        """A short run of DP-SGD that draws nothing, so that a rival can repeat it."""
        privacy = self.more["privacy"] | {"noise_multiplier": 0.0, "batch_fraction": 1.0}
        more = self.more | {"privacy": privacy, "train.epochs": 2}
        data = replace(self.data, rows=self.batch_size)
        return replace(self, data=data, rounds=1, clients=2, per_round=2, more=more)


def users(name: str, **arguments: Any) -> tuple[dict[str, Any], Callable[[], nn.Module]]:
    """A class of networks.py, as fedlab's [model] and as the rivals' network."""
    model = {"name": f"{networks.__file__}:{name}", **arguments}
    return model, partial(getattr(networks, name), **arguments)


def perceptron(*widths: int) -> tuple[dict[str, Any], Callable[[], nn.Module]]:
    return {"name": "mlp", "hidden": [*widths[1:-1]]}, partial(networks.perceptron, *widths)


DIGIT, PHOTO = (1, 28, 28), (3, 32, 32)
small = partial(Case, data=Arrays((64,), 50), rounds=12, clients=200, per_round=100, lr=0.1)
MLP = small("MLP 64-128-10", *perceptron(64, 128, 10))
WIDE = small("MLP 784-200-200-10", *perceptron(784, 200, 200, 10), data=Arrays((784,), 50), lr=0.05)
PRIVATE = Case(
    "FedAvg's CNN under DP-SGD, against the loop without privacy",
    *users("CNN"),
    Arrays(DIGIT, 64),
    rounds=3,
    batch_size=32,
    lr=0.05,
    more={"privacy": {"name": "dp-sgd", "noise_multiplier": 1.0, "batch_fraction": 0.5}},
)

MODELS = {
    "mlp": MLP,
    "own-mlp": small("MLP 64-128-10, a user's module", *users("MLP"), rounds=8),
    "dropout": small(
        "MLP 64-128-10 with dropout",
        MLP.model | {"dropout": 0.1},
        partial(networks.MLP, dropout=0.1),
        rounds=6,
    ),
    "own-dropout": small(
        "MLP 64-128-10 with dropout, a user's module", *users("MLP", dropout=0.1), rounds=6
    ),
    "unequal": replace(
        MLP, title="MLP 64-128-10, log-normal sizes (σ = 1)", data=Arrays((64,), 50, spread=1.0)
    ),
    "mlp-784": replace(WIDE, rounds=7),
    "adam": replace(
        WIDE,
        title="MLP 784-200-200-10 with Adam",
        rounds=5,
        clients=100,
        per_round=50,
        lr=0.001,
        more={"train.optimizer": "adam"},
    ),
    "large-mlp": Case(
        "MLP 784-3200-3200-10, 12.8M weights",
        *perceptron(784, 3200, 3200, 10),
        Arrays((784,), 10),
        rounds=4,
    ),
    "lenet": Case("LeNet", {"name": "cnn"}, networks.lenet, Arrays(DIGIT, 50), 5, 40, 20, lr=0.05),
    "leaf-cnn": Case(
        "LEAF's CNN with dropout, 6.5M weights",
        *users("CNN", hidden=2048, dropout=0.5, num_classes=62),
        Arrays(DIGIT, 50, classes=62),
        rounds=4,
    ),
    "cnn": Case(
        "FedAvg's CNN with dropout, 1.7M weights",
        *users("CNN", dropout=0.5),
        Arrays(DIGIT, 50),
        rounds=4,
    ),
    "dp-sgd": PRIVATE,
    "opacus": replace(
        PRIVATE, title="FedAvg's CNN under DP-SGD, against Opacus's ghost clipping", rival="opacus"
    ),
    "resnet-20": Case(
        "ResNet-20 with BatchNorm",
        {"name": "resnet", "blocks": [3, 3, 3], "width": 16, "norm": "batch"},
        None,
        Arrays(PHOTO, 32),
        rounds=4,
        batch_size=16,
    ),
    "resnet-18": Case("ResNet-18 with GroupNorm", {"name": "resnet"}, None, Arrays(PHOTO, 10), 3),
    "lstm": Case("Character LSTM", {"name": "lstm"}, None, Play(20), rounds=4, lr=0.5),
    "lora": Case(
        "LoRA on a transformer, 4 layers of 256, 32 tokens",
        users("Transformer")[0],
        partial(networks.transformer_with_lora, rank=8),
        Arrays((32,), 20, tokens=True),
        rounds=4,
        lr=0.1,
        more={"adapter": {"name": "lora", "rank": 8, "targets": ["query", "value"]}},
    ),
    "head": Case(
        "A new head on a frozen ResNet-18",
        {"name": "resnet"},
        None,
        Arrays(PHOTO, 20),
        rounds=3,
        more={"adapter": {"name": "head"}},
    ),
}

VARIANTS = {
    "linear": small("Linear", {"name": "linear"}, partial(networks.perceptron, 64, 10)),
    "gmlvq": small("GMLVQ", {"name": "gmlvq"}, None, rounds=5),
    "lgmlvq": small("LGMLVQ", {"name": "lgmlvq"}, None, rounds=5),
    "rslvq": small("RSLVQ", {"name": "rslvq"}, None, rounds=5),
}

"""The interfaces of transforms: steps on the clients' uploads that combine with any strategy.

An upload is a flat `Tensors` named "group/tensor": "delta/…" for the model's change, "buffers/…",
and whatever else the strategy sends. Clients run `send` in the order of `ORDER`; the receiver runs
`decode`, takes the mean or asks the aggregator, and runs `receive`, in the opposite order.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from fedlab.base import randomness
from fedlab.base.codec import Tree
from fedlab.base.errors import InputError
from fedlab.base.tensors import Groups, Tensors

from .data.rows import Pool, Rows
from .data.schema import Schema
from .local_run import LocalRun
from .models.model import Network
from .settings import Plugin, Settings
from .updates import Metrics, Reply
from .workload import Federation

if TYPE_CHECKING:
    from .learning import LearningExperiment

ORDER = ("sampler", "attack", "privacy", "compression", "secure_aggregation", "aggregator")
"""The tables of an experiment that hold transforms."""
COUNTED = ":counted"


@dataclass
class Scene:
    """What the server and every node know of a run before round 1."""

    experiment: "LearningExperiment"
    schema: Schema
    network: Network
    """This party's own copy, for scratch work: load weights before using it."""
    like: Tensors = field(init=False)
    """One client's upload as the strategy makes it, in zeros. Not stacked."""

    def __post_init__(self) -> None:
        # Found by running the strategy on a client that stands still.
        network, strategy = self.network, self.experiment.strategy
        initial = network.initial.to("cpu")
        x, y = initial.only(network.shared_parameters), initial.only(network.parameters)
        state = Groups({key: own.stacked(1) for key, own in strategy.client_variables(y).items()})
        server = Groups(strategy.server_variables(x))
        local = LocalRun([-1], x, server, y.stacked(1), state, torch.ones(1), self.experiment.train)
        strategy.begin(local)
        strategy.train(local)
        upload = Groups(strategy.upload(local))
        upload["buffers"] = initial.only(network.shared_buffers).map(Tensor.double).stacked(1)
        self.like = upload.flat().map(lambda tensor: torch.zeros_like(tensor[0]))

    def is_increment(self, name: str) -> bool:
        """Whether this part of an upload is the change in a client variable, such as SCAFFOLD's
        c_i. The server adds those up over the rounds, so an error in one never fades."""
        return name.partition("/")[0] in self.experiment.strategy.increments


@dataclass
class Uploads:
    """What a stack of clients sends in one round. A transform may assign to any field."""

    scene: Scene
    clients: list[int]
    round: int
    announced: Tree
    """What this transform's `announce` returned."""
    values: Tensors = field(default_factory=Tensors)
    """Stacked. They may be views of the clients' state, so do not change them in place."""
    weights: Tensor = field(default_factory=lambda: torch.ones(0))
    metrics: dict[str, Tensor] = field(default_factory=dict)
    state: Tensors = field(default_factory=Tensors)
    """What each client remembers for this transform, stacked. Only in `rows` and `send`."""
    simulated: bool = True

    def streams(self, purpose: str) -> np.ndarray:
        """One keyed stream for each client. The server can repeat them, so they hide nothing."""
        return randomness.streams(self.scene.experiment.seed, purpose, self.clients, self.round)


@dataclass
class Turn:
    """One round, as one transform's server half sees it."""

    scene: Scene
    federation: Federation
    cohort: list[int]
    model: Tensors
    """The global model that the round starts from."""
    state: Tree
    """This transform's server state. Assign a new value to remember something."""
    population_weight: float
    rehearse: Callable[[Sequence[int]], Reply]
    """In simulation: the sum of what these clients would upload without any transform."""
    metrics: Metrics = field(default_factory=dict)
    """Added to the round's line."""
    cancelled: bool = False
    """Set it in `announce` to ask no client and leave the model as it is."""

    @property
    def round(self) -> int:
        return self.federation.round

    @property
    def simulated(self) -> bool:
        return self.federation.simulated

    def generator(self, purpose: str) -> np.random.Generator:
        return randomness.generator(self.scene.experiment.seed, purpose, self.round)


@dataclass
class Aggregate:
    """What the strategy's `combine` is about to get."""

    reply: Reply
    mean: Tensors
    """Zeros if no client counted."""
    share: float


class Transform(Plugin):
    """Its settings are frozen: all that changes is in `Uploads.state` and `Turn.state`."""

    needs_uploads: ClassVar[bool] = True
    """Whether to refuse a strategy that shares nothing."""

    name: str = ""

    def adjust(self, experiment: "LearningExperiment") -> dict[str, Settings]:
        """Tables to replace, once the experiment is valid. Raise InputError to refuse it."""
        return {}

    def check(self, scene: Scene) -> None:
        """Raise InputError if the settings do not fit this data, model or upload."""

    # The client half

    def client_variables(self, scene: Scene) -> Tensors:
        """The starting values of what each client remembers. Not stacked."""
        return Tensors()

    def rows(self, pool: Pool, uploads: Uploads) -> Pool:
        """The rows that `uploads.clients` train on. It must not change `pool` in place."""
        return pool

    def send(self, uploads: Uploads) -> None:
        """Assign what the clients send in place of `uploads.values`."""

    def score(self, scene: Scene, rows: Rows) -> dict[str, Tensor]:
        """More metrics of `scene.network` on test rows: a float for each row, NaN to skip it."""
        return {}

    # The server half

    def server_variables(self, scene: Scene) -> Tree:
        """The starting value of `Turn.state`."""
        return None

    def announce(self, turn: Turn) -> Tree:
        """What the round's clients get as `Uploads.announced`."""
        return None

    def decode(self, uploads: Uploads) -> None:
        """Assign the values that a wire form stands for. A node does it if it sums its clients."""

    def receive(self, aggregate: Aggregate, turn: Turn) -> None:
        """Assign to `aggregate` or `turn`, before the strategy gets the mean."""

    def is_done(self, state: Tree, scene: Scene) -> bool:
        """Whether the run must stop here."""
        return False


class Sampler(Transform):
    """Draws each round's cohort."""

    kind: ClassVar[str] = "sampler"
    needs_uploads = False

    name: str = "uniform"

    def draw(self, rng: np.random.Generator, scene: Scene) -> list[int]:
        """The cohort. It may be empty, and then the model stays."""
        raise NotImplementedError

    def inclusion(self, clients: Sequence[int], scene: Scene) -> np.ndarray | None:
        """Each one's probability p_i of being drawn. If given, the mean is the unbiased
        Σ n_i u_i / p_i over the whole population's Σ n, and not the cohort's own mean."""
        return None

    def check(self, scene: Scene) -> None:
        experiment = scene.experiment
        if "gather" in experiment.strategy.needs():
            raise InputError(
                "[sampler] and [strategy] cannot work together: a Flower strategy draws its own."
            )
        if (why := experiment.strategy.needs().get("exact mean")) and self.inclusion([0], scene):
            raise InputError(
                f"[sampler] and [strategy] cannot work together: {why}, but {self.name} weights "
                "them by chance."
            )
        if experiment.aggregator and self.inclusion([0], scene) is not None:
            raise InputError(
                "[sampler] and [aggregator] cannot work together: weights of 1/p make a mean "
                "unbiased, but an aggregator takes the place of the mean."
            )

    def send(self, uploads: Uploads) -> None:
        if (found := self.inclusion(uploads.clients, uploads.scene)) is None:
            return
        p = torch.from_numpy(found).double()
        uploads.weights = uploads.weights / p
        uploads.metrics["train_loss"] = uploads.metrics["train_loss"] / p
        increments = uploads.values.only(filter(uploads.scene.is_increment, uploads.values))
        uploads.values = Tensors(uploads.values | increments * p)  # their sum stays exact

    def receive(self, aggregate: Aggregate, turn: Turn) -> None:
        if self.inclusion(turn.cohort, turn.scene) is not None:
            # Buffers are statistics: they keep a mean whose weights add up to 1.
            steps = [name for name in aggregate.mean if not name.startswith("buffers/")]
            aggregate.mean = Tensors(aggregate.mean | aggregate.mean.only(steps) * aggregate.share)
            aggregate.share = 1.0


class Attack(Transform):
    """Makes some simulated clients faulty. Real sites refuse it."""

    kind: ClassVar[str] = "attack"


class Privacy(Transform):
    """Clips and adds noise, and accounts for ε."""

    kind: ClassVar[str] = "privacy"

    name: str = "central"


class Compression(Transform):
    """`send` assigns a wire form, and `decode` turns it back into tensors like the upload's.

    A wire form is stacked tensors of any names and types, with the same shapes in every round.
    """

    kind: ClassVar[str] = "compression"

    def needs(self) -> dict[str, str]:
        return {"gather": "a compressed update is decoded before it is summed"}

    def rules_out(self) -> dict[str, str]:
        return {"exact mean": "compression alters what is sent"}


class SecureAggregation(Transform):
    """Lets the server learn only the sum. It takes several exchanges, so it names two halves."""

    kind: ClassVar[str] = "secure_aggregation"
    server_half: ClassVar[str]
    client_half: ClassVar[str]

    name: str = "bonawitz"

    def rules_out(self) -> dict[str, str]:
        return {"gather": "secure aggregation shows the server only the sum"}


class Aggregator(Transform):
    """Takes the place of the weighted mean."""

    kind: ClassVar[str] = "aggregator"

    def needs(self) -> dict[str, str]:
        return {"gather": "an aggregator reads each client's update"}

    def rules_out(self) -> dict[str, str]:
        return dict.fromkeys(("mean", "exact mean"), "an aggregator takes the place of the mean")

    def adjust(self, experiment: "LearningExperiment") -> dict[str, Settings]:
        if "gather" in experiment.strategy.needs():
            raise InputError(
                "[aggregator] and [strategy] cannot work together: a Flower strategy aggregates "
                "by itself."
            )
        return {}

    def aggregate(self, uploads: Uploads, turn: Turn) -> Tensors:
        """From the decoded uploads of the round, in order of client, to one like them."""
        raise NotImplementedError

    def release(self, model: Tensors, state: Tree, scene: Scene) -> Tensors | None:
        """A model to score and save in place of this one, from which training still goes on."""
        return None


def transforms_of(experiment: Any) -> dict[str, Transform]:
    """An experiment's transforms by table, in the order in which clients apply them."""
    return {key: part for key in ORDER if (part := getattr(experiment, key, None)) is not None}


def checked_transforms(scene: Scene) -> dict[str, Transform]:
    transforms = transforms_of(scene.experiment)
    for key, transform in transforms.items():
        if transform.needs_uploads and not scene.like:
            raise InputError(
                f"[{key}] and [strategy] cannot work together: {transform.name} works on uploads, "
                f"but {scene.experiment.strategy.name} shares nothing."
            )
        transform.check(scene)
    return transforms


def decoded(transforms: Mapping[str, Transform], sent: Uploads, announced: Tree) -> Tensors:
    for key, transform in reversed([*transforms.items()]):
        sent = replace(sent, announced=announced.get(key))
        transform.decode(sent)
    return sent.values

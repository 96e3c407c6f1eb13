"""Tries a model and a task on a few of a client's own rows, before round 1."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fedlab.base.codec import leaves
from fedlab.base.randomness import key, seeded_globals
from fedlab.core import (
    InputError,
    LearningExperiment,
    Node,
    Pool,
    Rows,
    Schema,
    Task,
    Tensors,
    dense,
    seeded_torch,
)
from fedlab.core.calling import LOOKUPS, is_half
from fedlab.core.model import is_users
from fedlab.core.network import Network
from fedlab.core.stacked import formed
from fedlab.data.source import ClientData
from fedlab.plugins import registry
from fedlab.plugins.user_code import place_of

from .dropout import Masks
from .gradients import StackedGradients

ROWS = 4
_CLIENTS = 3
"""So many are tried before a refusal, since one client's bad rows must not stop a run."""
_SEARCHED_AT_ONCE = 1024


@dataclass
class Trial:
    """Four rows of one client, some of them twice if it has fewer."""

    rows: Rows
    numbers: np.ndarray

    def batch(self, places: Iterable[int] = range(ROWS)) -> Rows:
        with seeded_globals(0, "trial"):  # a lazy data set draws its transforms
            batch = self.rows.take(torch.from_numpy(self.numbers[[*places]]))
        batch.inputs = dense(batch.inputs)
        return batch

    def two_clients(self) -> Pool:
        return Pool(self.rows, self.numbers, np.array([0, 3]), np.array([3, 1]))


def real_trials(data: ClientData, population: int, node: Node) -> Iterator[Trial]:
    """Simulated nodes all try the same clients, and so choose the same trainer."""
    own = int(node.config.get("partition-id", 0))
    clients = range(population) if node.simulated else range(own, own + 1)
    for client in islice(_with_rows(data, clients), _CLIENTS):
        pool = data.train([client])
        places = np.linspace(0, pool.sizes[0] - 1, ROWS).round().astype(np.int64)
        yield Trial(pool.rows, pool.members[pool.starts[0] + places])


def _with_rows(data: ClientData, clients: range) -> Iterator[int]:
    start = 0
    while start < len(clients):  # few at first, since lazy data is read to tell its size
        some = np.array(clients[start : start + min(start + 1, _SEARCHED_AT_ONCE)])
        yield from some[data.sizes(some) > 0].tolist()
        start += len(some)


def stand_in(schema: Schema, seed: int) -> Trial:
    """For a workload whose rows only arise in its rounds, as a bandit's do."""
    one_class = schema.task == "classification"
    targets = torch.zeros(ROWS).long() if one_class else torch.zeros(ROWS, len(schema.outputs))
    with seeded_torch(seed, "trial"):
        return Trial(Rows(torch.randn(ROWS, *schema.shape), targets), np.arange(ROWS))


def first_that_fits(
    trials: Iterable[Trial],
    experiment: LearningExperiment,
    network: Network,
    task: Task,
    schema: Schema,
    node: Node,
) -> Trial | None:
    """None on a node without rows. If the model or the task fails on all, the run is refused."""
    refusals = []
    for trial in trials:
        try:
            outputs = _fit(trial, experiment, network, task, schema)
        except InputError as error:
            refusals.append(error)
            continue
        if is_users(experiment.model) and network.caller.logits_only:
            _tell_of_probabilities(outputs, schema, node)
        if experiment.adapter:
            _require_adapter_in_use(network, task, trial, node)
        return trial
    if refusals:
        raise refusals[0]
    return None


def _fit(
    trial: Trial, experiment: LearningExperiment, network: Network, task: Task, schema: Schema
) -> Any:
    model, batch = experiment.model, trial.batch()
    problem = f"model.name: '{model.name}' cannot take rows of the shape {tuple(schema.shape)}"
    advice = model._advice
    model._check_inputs(batch.inputs)
    try:
        with seeded_globals(experiment.seed, "trial"), torch.set_grad_enabled(is_users(model)):
            network.module.eval()
            outputs = network(batch.inputs)
            model._check_outputs(outputs, batch.targets, schema)
            problem = (
                f"task.name: '{task.name}', with the model '{model.name}', does not fit this "
                f"{schema.task} data, whose inputs have the shape {schema.shape}"
            )
            advice = ""
            if task.loss(outputs, batch.targets).shape != (ROWS,) and model.batchable:
                raise ValueError("the loss must have one value for each row")
    except InputError:
        raise
    except Exception as error:  # a user's module may raise anything
        advice *= "shape" in str(error) or "channels" in str(error)
        raise InputError(
            f"{problem}: {str(error).rstrip('.')}{place_of(error)}.{advice}"
        ) from error
    finally:
        network.load({})
    return outputs


def _require_adapter_in_use(network: Network, task: Task, trial: Trial, node: Node) -> None:
    """A model may read a layer's weight without calling the layer, and so pass its adapter by."""
    parameters, batch = network.live().only(network.trained), trial.batch([0, 1])
    with torch.enable_grad(), seeded_torch(0, "trial"):
        loss = task.loss(network(batch.inputs), batch.targets).sum()
    if not loss.requires_grad:
        raise InputError("adapter: the loss depends on nothing that trains. Set adapter.head.")
    found = torch.autograd.grad(loss, [*parameters.values()], allow_unused=True)
    if unused := [name for name, g in zip(parameters, found, strict=True) if g is None]:
        node.note(
            f"Warning: the loss of a first batch did not depend on {len(unused)} of the tensors "
            f"that train, such as '{unused[0]}'. Check adapter.targets and adapter.head."
        )


def _tell_of_probabilities(outputs: Tensor, schema: Schema, node: Node) -> None:
    last, values = type(outputs.grad_fn).__name__, outputs.detach()
    sum_to_one = values.ndim > 1 and values.min() >= 0 and (values.sum(1) - 1).abs().max() < 1e-2
    is_softmax = last.startswith("Softmax") or (sum_to_one and len(schema.outputs) > 1)
    if schema.task != "regression" and (is_softmax or last.startswith("Sigmoid")):
        node.note(
            "Warning: the model returns probabilities, but the loss takes logits, so it will learn "
            f"slowly. Remove its last {'Softmax' if is_softmax else 'Sigmoid'}."
        )


def require_sparse_gradients(
    experiment: LearningExperiment, network: Network, task: Task, trial: Trial | None
) -> None:
    """SparseAdam takes no others, and would only say so in the first step."""
    if not takes_only_sparse(experiment):
        return
    if trial:
        with seeded_torch(experiment.seed, "trial"):
            found = _plain_gradients(network, task, trial.batch())
        network.load({})
        sparse = {name for name, gradient in found.items() if gradient.is_sparse}
    else:
        layers = network.module.named_modules()
        sparse = {f"{n}.weight".lstrip(".") for n, one in layers if getattr(one, "sparse", False)}
    if others := [name for name in network.parameters if name not in sparse]:
        raise InputError(
            f"train.optimizer: {experiment.train.optimizer} takes only sparse gradients, but that "
            f"of '{others[0]}' is dense. Use adam, which takes both."
        )
    if experiment.privacy and experiment.privacy.per_example:
        raise InputError(
            f"train.optimizer: {experiment.train.optimizer} takes only sparse gradients, but the "
            "noise of [privacy] makes them dense. Use adam."
        )


def takes_only_sparse(experiment: LearningExperiment) -> bool:
    if experiment.train.is_sgd:
        return False
    chosen = registry.find("optimizer", experiment.train.optimizer)
    return isinstance(chosen, type) and issubclass(chosen, torch.optim.SparseAdam)


def stacking_obstacle(
    experiment: LearningExperiment,
    network: Network,
    task: Task,
    gradients: StackedGradients,
    trial: Trial,
    node: Node,
) -> str | None:
    """Why two clients, one of them padded, do not get together what each gets alone."""
    if any(isinstance(layer, LOOKUPS) and layer.sparse for layer in network.module.modules()):
        return "the model has sparse gradients"
    shares = torch.tensor([[1 / 3, 1 / 3, 1 / 3], [1 / 2, 1 / 2, 0]])
    y = network.initial.only(network.parameters).stacked(2)
    try:
        with seeded_globals(experiment.seed, "probe"):
            with torch.no_grad():
                masks = Masks(key(0, "probe", place) for place in range(2))
                found = gradients(y, trial.batch([0, 1, 2, 3, 0, 3]), shares, masks)[0]
                together = formed(found, y)
            if not (is_users(experiment.model) or is_users(task)):
                return None
            alone = []
            for place, batch in enumerate((trial.batch([0, 1, 2]), trial.batch([3, 0]))):
                with seeded_torch(0, "probe", place):
                    alone.append(_plain_gradients(network, task, batch))
            after = network.live()
            if not all(torch.equal(after[n], network.initial[n]) for n in network.buffers):
                return "the model changes its buffers while it trains"
            if mixes_rows(network, trial):
                return "a row's output depends on the other rows of its batch"
    except Exception as error:  # a user's module may raise anything
        # Its text may quote a value, and a note leaves the site.
        text = str(error).partition(". ")[0][:160] if node.simulated else type(error).__name__
        if "randomness" in str(error):
            return f"the model draws random numbers other than by dropout{place_of(error)}"
        return f"vmap cannot run the model ({text}){place_of(error)}"
    finally:
        network.load({})
    for place, own in enumerate(alone):
        if differ([g[place] for g in together.only(own).values()], [*own.values()], network):
            return "the model or the task gives other gradients when clients are stacked"
    return None


def _plain_gradients(network: Network, task: Task, batch: Rows) -> Tensors:
    parameters = network.live().only(network.parameters)
    network.module.train()
    with torch.enable_grad():
        loss = task.loss(network(batch.inputs), batch.targets).mean()
    found = torch.autograd.grad(loss, [*parameters.values()], materialize_grads=True)
    return Tensors(zip(parameters, found, strict=True))


def differ(ones: list[Tensor], others: list[Tensor], network: Network, half: bool = False) -> bool:
    """Whether two lists of tensors are further apart than rounding explains."""
    if [t.shape for t in ones] != [t.shape for t in others]:
        return True
    if not ones:
        return False
    one, other = (torch.cat([t.to_dense().flatten() for t in own]) for own in (ones, others))
    if not other.isfinite().all():
        return False  # then these rows tell nothing
    share = 5e-2 if half or is_half(network.module) else 2e-3
    return not (one.double() - other).norm() <= share * other.double().norm() + 1e-7


@torch.no_grad()
def mixes_rows(network: Network, trial: Trial) -> bool:
    """Whether other rows change the first row's output. All tries draw the same dropout."""
    inputs = trial.batch().inputs
    starts = [inputs]
    if not any(isinstance(layer, LOOKUPS) for layer in network.module.modules()):
        with seeded_torch(0, "probe"):  # real rows may be all alike, or all zeros
            starts.append(tree_map_only(Tensor, _jittered, inputs))
    for start in starts:
        firsts = []
        for others in (torch.clone, torch.zeros_like, torch.ones_like, lambda t: 3 * t + 1):
            batch = tree_map_only(Tensor, lambda t: torch.cat([t[:1], others(t[1:])]), start)  # noqa: B023
            with suppress(Exception), seeded_torch(0, "probe"):  # it need not take changed rows
                network.module.train()
                firsts.append([t[0] for t in leaves(network(batch)) if _has_rows(t)])
            network.load({})
        pairs = (pair for other in firsts[1:] for pair in zip(firsts[0], other, strict=True))
        if not all(torch.allclose(a, b, rtol=1e-3, atol=1e-5, equal_nan=True) for a, b in pairs):
            return True
    return False


def _jittered(inputs: Tensor) -> Tensor:
    return inputs + torch.randn_like(inputs) if inputs.is_floating_point() else inputs


def _has_rows(output: object) -> bool:
    return isinstance(output, Tensor) and output.shape[:1] == (ROWS,)


@torch.no_grad()
def row_bytes(network: Network, inputs: Any) -> int:
    """The cache that one row takes: its activations, and a part for inputs that stream by."""
    sizes = [sum(t.nbytes for t in tree_leaves(inputs) if isinstance(t, Tensor)) // 16]

    def record(_module: nn.Module, _inputs: object, output: object) -> None:
        sizes.append(output.nbytes if isinstance(output, Tensor) else 0)

    layers = [part for part in network.module.modules() if not any(True for _ in part.children())]
    hooks = [part.register_forward_hook(record) for part in layers]
    network.module.eval()
    network(inputs)
    for hook in hooks:
        hook.remove()
    return sum(sizes) // ROWS

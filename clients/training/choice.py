"""Picks the trainer by a rule, never by a timing, so that a run repeats bit for bit."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from fedlab.base.codec import leaves
from fedlab.core import (
    ExamplePrivacy,
    InputError,
    LearningExperiment,
    Node,
    Property,
    Rows,
    Schema,
    Task,
    choose_device,
    seeded_torch,
)
from fedlab.core.model import Network
from fedlab.plugins.compatibility import Traits, check_compatible

from .batched import BatchedTrainer
from .gradients import own_gradients, vmap_gradients
from .own_loop import LoopTrainer
from .plain import PlainTrainer
from .private import PrivateTrainer, is_factored
from .trainer import Trainer


def choose_trainer(
    experiment: LearningExperiment,
    network: Network,
    task: Task,
    schema: Schema,
    node: Node,
    penalized: bool,
) -> Trainer:
    if not network.parameters:
        raise InputError(f"model.name: '{experiment.model.name}' has nothing to train.")
    if loop := experiment.train.own_loop():
        return LoopTrainer(experiment, network, loop, node)
    if experiment.privacy and experiment.privacy.per_example:
        privacy = cast(ExamplePrivacy, experiment.privacy)
        vmaps = _vmaps(experiment, network, task, schema)
        return PrivateTrainer(
            experiment, privacy, network, task, vmaps=vmaps, simulated=node.simulated
        )
    if not experiment.model.batchable:
        return PlainTrainer(experiment, network, task)
    trial = _trial_rows(experiment, network, task, schema)
    if experiment.train.trainer == "plain":
        return PlainTrainer(experiment, network, task)
    module = network.module
    # A subclass that changes `forward` must not inherit the gradient of the old one.
    author = next(
        cls for cls in type(module).__mro__ if {"forward", "stacked_forward"} & {*vars(cls)}
    )
    has_own = "stacked_forward" in vars(author) and all(
        p.requires_grad for p in module.parameters()
    )
    with seeded_torch(experiment.seed, "probe"):
        obstacle = _known_obstacle(experiment, module, penalized)
        if not obstacle and not has_own:
            obstacle = _probe(network, task, trial)
    if obstacle:
        if experiment.population > 1:
            node.note(f"Training clients one at a time, which is slower: {obstacle}.")
        return PlainTrainer(experiment, network, task)
    if has_own:
        gradients = own_gradients(module.stacked_forward, task)  # type: ignore[arg-type]
    else:
        gradients = vmap_gradients(module, task)
    return BatchedTrainer(experiment, network, gradients, row_bytes(module, trial.inputs))


def _vmaps(experiment: LearningExperiment, network: Network, task: Task, schema: Schema) -> bool:
    """Whether the gradients of a batch's rows can be taken at once."""
    if not experiment.model.batchable:
        return False
    trial = _trial_rows(experiment, network, task, schema)
    if _mixes_rows(network, trial.inputs):
        how = "a row's output depends on the other rows of its batch"
        mixing = Traits("model", rules_out={Property.ROW_GRADIENTS: how})
        check_compatible([*experiment.part_traits(), mixing])
    with seeded_torch(experiment.seed, "probe"):
        if experiment.train.trainer == "plain" or _needs_cudnn(experiment, network.module):
            return False
        return is_factored(network.module, task) or not _probe(network, task, trial)


@torch.no_grad()
def _mixes_rows(network: Network, inputs: Tensor) -> bool:
    """Whether other rows change the first row's output. Both tries draw the same dropout."""
    firsts = []
    for batch in (inputs, torch.cat([inputs[:1], 3 * inputs[1:] + 1])):
        with seeded_torch(0, "probe"):
            outputs = network.module.train()(batch)
        network.load({})
        firsts.append([leaf[0] for leaf in leaves(outputs) if _has_rows(leaf, len(batch))])
    pairs = zip(*firsts, strict=True)
    return not all(torch.allclose(a, b, rtol=1e-3, atol=1e-5, equal_nan=True) for a, b in pairs)


def _has_rows(output: object, rows: int) -> bool:
    return isinstance(output, Tensor) and output.shape[:1] == (rows,)


def _known_obstacle(
    experiment: LearningExperiment, module: nn.Module, penalized: bool
) -> str | None:
    if penalized:
        return "a penalty concerns a client's whole batch"
    if experiment.train.accumulate > 1:
        return "train.accumulate holds one batch in memory at a time"
    if why := experiment.strategy.why_one_at_a_time():
        return why
    if how := experiment.ruled_out(Property.SGD):
        return f"only SGD with momentum is batched, and {how}"
    if _needs_cudnn(experiment, module):
        return "on a GPU, vmap cannot run the model's recurrent layers"
    for part in module.modules():
        if isinstance(part, _BatchNorm):
            return "the model has BatchNorm, whose statistics padding would corrupt"
        if isinstance(part, _DropoutNd) and part.p > 0:
            return "the model has dropout, whose masks would depend on the chunk"
    return None


def _needs_cudnn(experiment: LearningExperiment, module: nn.Module) -> bool:
    """The probe runs on the CPU, where vmap can run recurrent layers. With cuDNN's it cannot."""
    recurrent = any(isinstance(part, nn.RNNBase) for part in module.modules())
    return recurrent and choose_device(experiment.device).type == "cuda"


def _trial_rows(
    experiment: LearningExperiment, network: Network, task: Task, schema: Schema
) -> Rows:
    """Made-up rows, on which a model or task that does not fit the data fails before round 1."""
    one_class = schema.task == "classification"
    targets = (
        torch.zeros(4, dtype=torch.int64) if one_class else torch.zeros(4, len(schema.outputs))
    )
    culprit = f"model.name: '{experiment.model.name}'"
    try:
        with seeded_torch(experiment.seed, "trial"), torch.no_grad():
            rows = Rows(torch.randn(4, *schema.shape), targets)
            outputs = network.module.eval()(rows.inputs)
            culprit = f"task.name: '{task.name}', with the model '{experiment.model.name}',"
            if task.loss(outputs, targets).shape != (4,):
                raise ValueError("the loss must have one value for each row")
    except Exception as error:  # a user's module may raise anything
        raise InputError(
            f"{culprit} does not fit this {schema.task} data, whose inputs have the shape "
            f"{schema.shape}: {error}"
        ) from error
    finally:
        network.load({})
    return rows


def _probe(network: Network, task: Task, trial: Rows) -> str | None:
    """Try the module, for what its structure does not reveal."""
    try:
        inputs, outputs = trial.inputs, network.module.train()(trial.inputs)
        y = network.initial.only(network.parameters).stacked(2)
        vmap_gradients(network.module, task)(y, trial, torch.ones(2, 2))
        if not torch.allclose(network.module(inputs[:2]), outputs[:2], rtol=1e-3, atol=1e-5):
            return "a row's output depends on the other rows of its batch"
        after = network.live()
        if not all(torch.equal(after[name], network.initial[name]) for name in network.buffers):
            return "the model changes its buffers while it trains"
    except Exception as error:  # a user's module may raise anything
        return f"vmap cannot run the model ({str(error).partition('. ')[0][:160]})"
    finally:
        network.load({})
    return None


@torch.no_grad()
def row_bytes(module: nn.Module, inputs: Tensor) -> int:
    """The cache that one row takes: its activations, and a part for inputs that stream by."""
    sizes = [inputs.nbytes // 16]

    def record(_module: nn.Module, _inputs: object, output: object) -> None:
        sizes.append(output.nbytes if isinstance(output, Tensor) else 0)

    layers = [part for part in module.modules() if not any(True for _ in part.children())]
    hooks = [part.register_forward_hook(record) for part in layers]
    module.eval()(inputs)
    for hook in hooks:
        hook.remove()
    return sum(sizes) // len(inputs)

"""Picks the trainer by a rule, never by a timing, so that a run repeats bit for bit."""

from collections.abc import Iterable
from typing import cast

from torch import nn
from torch.nn.modules.dropout import _DropoutNd

from fedlab.core import (
    ExamplePrivacy,
    InputError,
    LearningExperiment,
    Node,
    Property,
    Schema,
    Task,
    choose_device,
)
from fedlab.core.model import is_users
from fedlab.core.network import Network
from fedlab.plugins import registry
from fedlab.plugins.compatibility import Traits, check_compatible

from .batched import BatchedTrainer
from .gradients import StackedGradients, own_gradients, vmap_gradients
from .own_loop import LoopTrainer
from .plain import PlainTrainer
from .private import PrivateTrainer, is_factored
from .trainer import Trainer
from .trial import (
    Trial,
    first_that_fits,
    mixes_rows,
    require_sparse_gradients,
    row_bytes,
    stacking_obstacle,
    stand_in,
)


def tried(
    experiment: LearningExperiment,
    network: Network,
    task: Task,
    schema: Schema,
    node: Node,
    trials: Iterable[Trial] | None,
) -> Trial | None:
    """Rows on which the model and the task have worked, unless nothing needs trying."""
    model = experiment.model
    if trials is None:
        trials = [stand_in(schema, experiment.seed)] if model.batchable else []
    elif not (model.batchable or is_users(model) or is_users(task)):
        return None
    return first_that_fits(trials, experiment, network, task, schema, node)


def choose_trainer(
    experiment: LearningExperiment,
    network: Network,
    task: Task,
    trial: Trial | None,
    node: Node,
    penalized: bool,
) -> Trainer:
    if not network.parameters:
        raise InputError(f"model.name: '{experiment.model.name}' has nothing to train.")
    require_sparse_gradients(experiment, network, task, trial)
    if experiment.adapter and experiment.adapter.trainer:
        return registry.load(experiment.adapter.trainer)(experiment, network, task, node)
    if loop := experiment.train.own_loop():
        return LoopTrainer(experiment, network, loop, node)
    if experiment.privacy and experiment.privacy.per_example:
        privacy = cast(ExamplePrivacy, experiment.privacy)
        vmaps = _vmaps(experiment, network, task, trial, node)
        return PrivateTrainer(
            experiment, privacy, network, task, vmaps=vmaps, simulated=node.simulated
        )
    if not (experiment.model.batchable and trial) or experiment.train.trainer == "plain":
        return PlainTrainer(experiment, network, task)
    if trial.rows.collated:
        return PlainTrainer(experiment, network, task)
    gradients = stacked_gradients(network, task)
    obstacle = _known_obstacle(experiment, network, penalized)
    is_known = not (is_users(experiment.model) or is_users(task))
    if not obstacle and not (is_known and _has_own_gradients(network.module)):
        obstacle = stacking_obstacle(experiment, network, task, gradients, trial, node)
    if obstacle:
        note_slower(experiment, node, obstacle)
        return PlainTrainer(experiment, network, task)
    return BatchedTrainer(experiment, network, gradients, row_bytes(network, trial.batch().inputs))


def stacked_gradients(network: Network, task: Task) -> StackedGradients:
    if _has_own_gradients(network.module):
        return own_gradients(network.module.stacked_forward, task)  # type: ignore[arg-type]
    return vmap_gradients(network, task)


def note_slower(experiment: LearningExperiment, node: Node, obstacle: str) -> None:
    if experiment.population > 1:
        node.note(f"Training clients one at a time, which is slower: {obstacle}.")


def _has_own_gradients(module: nn.Module) -> bool:
    # A subclass that changes `forward` must not inherit the gradient of the old one.
    author = next(
        cls for cls in type(module).__mro__ if {"forward", "stacked_forward"} & {*vars(cls)}
    )
    return "stacked_forward" in vars(author) and all(p.requires_grad for p in module.parameters())


def _vmaps(
    experiment: LearningExperiment, network: Network, task: Task, trial: Trial | None, node: Node
) -> bool:
    """Whether the gradients of a batch's rows can be taken at once."""
    if not (experiment.model.batchable and trial):
        return False
    if mixes_rows(network, trial):
        how = "a row's output depends on the other rows of its batch"
        mixing = Traits("model", rules_out={Property.ROW_GRADIENTS: how})
        check_compatible([*experiment.part_traits(), mixing])
    if trial.rows.collated:  # a user's collate may mix rows, so each is read alone
        return False
    if experiment.model._why_one_at_a_time():
        return False
    if experiment.train.trainer == "plain" or _needs_cudnn(experiment, network.module):
        return False
    return is_factored(network.module, task) or not stacking_obstacle(
        experiment, network, task, vmap_gradients(network, task), trial, node
    )


def _known_obstacle(
    experiment: LearningExperiment, network: Network, penalized: bool
) -> str | None:
    module = network.module
    if penalized:
        return "a penalty concerns a client's whole batch"
    if experiment.train.accumulate > 1:
        return "train.accumulate holds one batch in memory at a time"
    if why := experiment.strategy.why_one_at_a_time() or experiment.model._why_one_at_a_time():
        return why
    if experiment.adapter and (why := experiment.adapter.why_one_at_a_time()):
        return why
    if how := experiment.ruled_out(Property.SGD):
        return f"only SGD with momentum is batched, and {how}"
    if _needs_cudnn(experiment, module):
        return "on a GPU, vmap cannot run the model's recurrent layers"
    if network.has_batch_statistics():
        return "the model has BatchNorm, whose statistics padding would corrupt"
    for part in module.train().modules():
        if isinstance(part, _DropoutNd) and part.p > 0 and part.training:
            return "the model has dropout, whose masks would depend on the chunk"
    return None


def _needs_cudnn(experiment: LearningExperiment, module: nn.Module) -> bool:
    """The probe runs on the CPU, where vmap can run recurrent layers. With cuDNN's it cannot."""
    recurrent = any(isinstance(part, nn.RNNBase) for part in module.modules())
    return recurrent and choose_device(experiment.device).type == "cuda"

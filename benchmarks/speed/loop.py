"""FedAvg as one writes it by hand in PyTorch. Its batches lie ready on the device."""

from collections.abc import Callable

import torch
from torch import Tensor
from turns import EndRound
from work import Update, Weights, Work

Backward = Callable[[Work, Tensor, Tensor], None]
"""Sets the gradients for a batch's inputs and targets."""


def plain_backward(work: Work, inputs: Tensor, targets: Tensor) -> None:
    work.loss(work.network(inputs), targets).backward()


def clipped_backward(work: Work, inputs: Tensor, targets: Tensor) -> None:
    """DP-SGD without its noise, row by row. It checks results, and is not timed."""
    parameters = [*work.network.parameters()]
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    for x, y in zip(inputs.split(1), targets.split(1), strict=True):
        gradients = torch.autograd.grad(work.loss(work.network(x), y), parameters)
        norm = float(torch.stack([gradient.norm() for gradient in gradients]).norm())
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad.add_(gradient, alpha=work.clip / max(norm, work.clip) / len(targets))


def train_client(
    work: Work,
    update: Update,
    optimizer: torch.optim.Optimizer,
    backward: Backward = plain_backward,
) -> None:
    work.seed_dropout(update)
    optimizer.state.clear()
    for inputs, targets in work.batches(update):
        optimizer.zero_grad()
        backward(work, inputs, targets)
        optimizer.step()


def federate(
    work: Work,
    end_round: EndRound,
    backward: Backward = plain_backward,
    optimizer: torch.optim.Optimizer | None = None,
) -> Weights:
    work.move_to_device()
    network, optimizer = work.network, optimizer or work.new_optimizer()
    live = {name: tensor for name, tensor in network.state_dict().items() if name in work.names}
    model = {name: tensor.clone() for name, tensor in live.items()}
    for cohort in work.rounds:
        total = {name: torch.zeros_like(tensor) for name, tensor in model.items()}
        rows = sum(update.weight for update in cohort)
        for update in cohort:
            network.load_state_dict(model, strict=False)
            train_client(work, update, optimizer, backward)
            for name, tensor in live.items():
                total[name].add_(tensor, alpha=update.weight / rows)
        model = total
        end_round(len(cohort))
    network.load_state_dict(model, strict=False)
    return work.weights()

"""ReduceLROnPlateau. The server steps it on the pooled loss, and tells the clients their rate."""

import torch

from fedlab.core import Train, Tree


def stepped(train: Train, state: Tree, loss: float) -> Tree:
    """The scheduler's state and its rate after one more loss. `state` is None at the start."""
    optimizer = torch.optim.SGD([torch.zeros(1)], state["lr"] if state else train.lr)
    scheduler = train.build_schedule(optimizer)
    if state:
        scheduler.load_state_dict(state["scheduler"])
    scheduler.step(loss)
    return {"lr": optimizer.param_groups[0]["lr"], "scheduler": scheduler.state_dict()}

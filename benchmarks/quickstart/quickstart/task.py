"""The model, each client's rows, and the two loops."""

from functools import cache

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TRAIN_ROWS, TEST_ROWS = 50, 10


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


@cache
def _rows(partition):
    """Noisy points around ten centres, which all clients share."""
    centres = torch.randn(10, 64, generator=torch.Generator().manual_seed(0))
    own = torch.Generator().manual_seed(1 + partition)
    y = torch.randint(10, (TRAIN_ROWS + TEST_ROWS,), generator=own)
    return centres[y] + 2 * torch.randn(len(y), 64, generator=own), y


def load_data(partition, batch_size, seed=0):
    x, y = _rows(partition)
    train = TensorDataset(x[:TRAIN_ROWS], y[:TRAIN_ROWS])
    test = TensorDataset(x[TRAIN_ROWS:], y[TRAIN_ROWS:])
    order = torch.Generator().manual_seed(seed)  # Flower seeds nothing, so the app must
    return DataLoader(train, batch_size, shuffle=True, generator=order), DataLoader(
        test, batch_size
    )


def train(model, loader, epochs, lr):
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    total = 0.0
    for _ in range(epochs):
        for x, y in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            total += loss.item()
    return total / (epochs * len(loader))


@torch.no_grad()
def test(model, loader):
    loss, correct = 0.0, 0
    for x, y in loader:
        scores = model(x)
        loss += nn.functional.cross_entropy(scores, y, reduction="sum").item()
        correct += (scores.argmax(1) == y).sum().item()
    return loss / len(loader.dataset), correct / len(loader.dataset)

"""Compares adapters on text messages: one client, a pretrained encoder, and one short epoch."""

from functools import cache
from pathlib import Path
from typing import Any

from _common import header, over_seeds, row, spread

RATES = 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0
SEEDS, TUNING_SEED = range(3), 3


def experiment_on(path: Path) -> dict[str, Any]:
    return {
        "rounds": 1,
        "data": {
            "path": str(path),
            "text": "text",
            "label": "type",
            "max_length": 24,
            "limit": 400,
        },
        "clients": {"count": 1},
        "model": {"name": "hf", "id": "sentence-transformers/all-MiniLM-L6-v2"},
        "train": {"optimizer": "adamw", "batch_size": 16},
        "evaluation": {"pooled": "never", "by_client": "none"},
    }


def best_rate(experiment: dict[str, Any], changes: str) -> float:
    """From 0.01, the rate moves to a neighbour until both have a larger held-out loss."""

    @cache
    def loss_at(place: int) -> float:
        own = *changes.split(), f"train.lr={RATES[place]}", "data.test_fraction=0.04"
        return over_seeds(experiment, *own, seeds=[TUNING_SEED])[0].metrics["test_loss"]

    place, before = RATES.index(0.01), None
    while place != before:
        near = range(max(place - 1, 0), min(place + 2, len(RATES)))
        place, before = min(near, key=loss_at), place
    return RATES[place]


def print_header() -> None:
    header("SMS spam, 3 seeds", "Rate", "Accuracy", "Test loss")


def print_row(title: str, experiment: dict[str, Any], changes: str, rate: float) -> None:
    runs = over_seeds(experiment, *changes.split(), f"train.lr={rate}", seeds=SEEDS)
    row(title, rate, spread(runs, "test_accuracy"), spread(runs, "test_loss"))

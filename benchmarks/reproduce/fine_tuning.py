"""Pretrained models in a federation, beside each client alone and the pooled data."""

from _common import data_file, header, over_seeds, row

QUIET = {"evaluate_every": 100, "evaluation.by_client": "none"}


def report(title, experiment, metric):
    """Alone, each client takes as many steps as in the federation. Pooled, one takes them all."""
    clients, steps = experiment["clients.count"], experiment["train.steps"]
    arms = {"strategy.name": "local"}, {}, {"clients.count": 1, "train.steps": clients * steps}
    runs = [over_seeds(experiment | QUIET | arm, seeds=[0])[0] for arm in arms]
    values = runs[1].round_zero[metric], *(run.metrics[metric] for run in runs)
    row(title, metric, *(f"{value:.3g}" for value in values))


header("Model and data", "Metric", "Before", "Alone", "Federated", "Pooled")
if path := data_file("tinyshakespeare/input.txt.gz"):
    shakespeare = {
        "rounds": 3,
        "data": {"path": str(path), "task": "causal-lm", "max_length": 64, "test_fraction": 0.008},
        "clients.count": 4,
        "model": {"name": "hf", "id": "distilbert/distilgpt2"},
        "adapter.name": "lora",
        "train": {"optimizer": "adamw", "lr": 0.003, "batch_size": 4},
        "train.steps": 4,
    }
    report("distilgpt2 with LoRA, Tiny Shakespeare", shakespeare, "test_perplexity")
fashion = {
    "rounds": 5,
    "data": {"name": "fashion-mnist", "limit": 1000},
    "clients.count": 10,
    "model": {"name": "timm", "id": "timm/resnet18.a1_in1k", "image_size": 96},
    "adapter.name": "head",
    "train": {"optimizer": "adam", "lr": 0.01, "batch_size": 20},
    "train.steps": 5,
    "evaluation.pooled": "never",
}
report("Frozen ResNet-18, Fashion-MNIST", fashion, "test_accuracy")

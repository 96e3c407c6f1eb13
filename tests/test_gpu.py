"""What only a real GPU can show. `--device=cpu` tries these tests without one."""

import pytest
import torch
from contracts import sound
from kit import assert_same_models
from small_experiments import BUILT_IN, CPU_ONLY, files_for, shortened

import fedlab

DIGITS = "supervised", "rounds=2", "clients.count=4", "train.steps=3", "data.test_fraction=0.05"
CNN, DP_SGD = "model.name=cnn", {"privacy": {"name": "dp-sgd", "noise_multiplier": 0.5}}
RESNET = {"model": {"name": "resnet", "width": 4, "blocks": [1, 1]}, "train.lr": 0.01}
LIKE_THE_CPU = {
    "scaffold": ["strategy.name=scaffold"],
    "cnn": [CNN],
    "plain": ["train.trainer=plain"],
    "momentum": ["train.momentum=0.9"],
    "group norm": [RESNET],
    "low rank": ["model.hidden=[300, 300]", "train.steps=2"],
    "big batch": [RESNET, "train.steps=1"],
    "batch norm": [RESNET, "model.norm=batch"],
    "head": [RESNET, "adapter.name=head"],
}
# A GPU draws other masks and noise, and Adam and bf16 magnify its rounding.
UNLIKE_THE_CPU = {
    "dropout": ["model.dropout=0.2"],
    "dp-sgd": [DP_SGD],
    "dp-sgd cnn": [DP_SGD, CNN],
    "adam": ["train.optimizer=adam", "train.lr=0.01"],
    "bf16": ["train.precision=bf16"],
}
WAYS = LIKE_THE_CPU | UNLIKE_THE_CPU


@pytest.fixture
def device(request):
    chosen = request.config.getoption("device")
    if not (chosen or torch.cuda.is_available()):
        pytest.skip("needs a GPU")
    return f"device={chosen or 'cuda'}"


def bits(results):
    """Some workloads have several models, and some have none."""
    models = {file.name: file.read_bytes() for file in results.folder.glob("*.safetensors")}
    return models, repr(results.metrics)  # as text, in which NaN equals NaN


def interrupt(line):
    raise KeyboardInterrupt


def check_repeats(run, folder, *settings):
    first = sound(run(*settings))
    assert bits(run(*settings)) == bits(first), "A second run has other bits."
    with pytest.raises(KeyboardInterrupt):
        run(*settings, "checkpoint_seconds=0", out=folder / "stopped", callback=interrupt)
    resumed = fedlab.resume(folder / "stopped", quiet=True)
    assert bits(resumed) == bits(first), "A resumed run has other bits."
    return first


@pytest.mark.parametrize("name", BUILT_IN)
def test_an_experiment(run, device, tmp_path, name):
    settings = name, *files_for(name, tmp_path), *shortened(name), device
    if name in CPU_ONLY:  # other tests repeat and resume these
        sound(run(*settings))
    else:
        check_repeats(run, tmp_path, *settings)


@pytest.mark.parametrize("way", WAYS)
def test_a_way_to_train(run, device, tmp_path, way):
    results = check_repeats(run, tmp_path, *DIGITS, *WAYS[way], device)
    if way in LIKE_THE_CPU:
        assert_same_models(results, run(*DIGITS, *WAYS[way], "device=cpu"), tolerance=1e-3)

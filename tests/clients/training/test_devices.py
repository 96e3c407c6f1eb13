"""Device placement. Without a GPU, PyTorch's `meta` device stands in for one."""

from collections import Counter

import pytest
import torch
from kit import SMALL, AwkwardModel, Tanh, assert_same_models, model_bytes
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fedlab
from fedlab.clients.training import learner
from fedlab.plugins import registry

aten = torch.ops.aten
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class PretendGPU(TorchDispatchMode):
    """Refuses to mix devices, as CUDA does, and counts the copies. What comes back is all ones."""

    def __init__(self):
        super().__init__()
        self.copies, self.on_device = Counter(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        devices = {tensor.device.type for tensor in tensors if tensor.ndim or tensor.is_meta}
        if function is aten._local_scalar_dense.default and args[0].is_meta:
            self.copies["down"] += 1
            return 1.0
        if function is aten._to_copy.default and (to := kwargs.get("device")) not in (
            None,
            args[0].device,
        ):
            self.copies["up" if to.type == "meta" else "down"] += 1
            if args[0].is_meta:
                return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        assert len(devices) < 2 or function is aten.copy_.default, f"{function} mixes devices"
        self.on_device += devices == {"meta"}
        return function(*args, **kwargs)


@pytest.fixture
def on_pretend_gpu(run, monkeypatch):
    monkeypatch.setattr(learner, "choose_device", lambda wanted: torch.device("meta"))

    def run_there(*settings):
        with PretendGPU() as gpu:
            results = run(*settings)
        assert not [note for note in results.summary["notes"] if "dropped" in note]
        assert gpu.on_device > 50
        return gpu

    return run_there


@pytest.mark.parametrize("strategy", registry.names("strategy"))
def test_no_strategy_mixes_devices(on_pretend_gpu, strategy):
    on_pretend_gpu(SMALL, f"strategy.name={strategy}", "train.momentum=0.5")


@pytest.mark.parametrize("model", ["linear", "cnn", Tanh, AwkwardModel])
def test_no_trainer_mixes_devices(on_pretend_gpu, model):
    on_pretend_gpu(SMALL, "data.features=16", {"model.name": model})


def test_the_bandit_does_not_mix_devices(on_pretend_gpu, tmp_path):
    header = "@attribute a numeric\n@attribute b numeric\n@attribute y {p,q}\n@data\n"
    (tmp_path / "sparse.arff").write_text(header + "{0 1}\n{1 2,2 q}\n" * 20)
    on_pretend_gpu("bandit", "rounds=3")
    on_pretend_gpu("bandit", "rounds=3", f"data.path={tmp_path / 'sparse.arff'}")


def test_more_local_steps_copy_nothing_more(on_pretend_gpu):
    short, long = (
        on_pretend_gpu(SMALL, "strategy.name=scaffold", f"train.epochs={n}") for n in (1, 8)
    )
    assert long.copies == short.copies and long.on_device > 3 * short.on_device


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_asking_for_a_missing_gpu_is_a_clear_error(run):
    with pytest.raises(fedlab.InputError, match=r'device is "cuda", but .* device=auto'):
        run(SMALL, "device=cuda")


@needs_gpu
@pytest.mark.parametrize(
    "change", ["strategy.name=scaffold", "model.name=cnn", "train.trainer=plain"]
)
def test_a_gpu_agrees_with_the_cpu_and_repeats(run, change):
    first, second, cpu = (
        run("supervised", "rounds=1", change, f"device={d}") for d in ("cuda", "cuda", "cpu")
    )
    assert model_bytes(first) == model_bytes(second)
    assert_same_models(first, cpu, tolerance=1e-3)

"""Where, and in which precision, a node trains."""

import os
from contextlib import AbstractContextManager, nullcontext

import torch

from fedlab.core import InputError, Train


def choose_device(wanted: str) -> torch.device:
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise InputError(f'device is "cuda", but {_why_no_gpu()}. Or set device=auto.')
    # Runs must repeat on a GPU too, where some kernels add in the order that threads finish.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    return torch.device("cuda", torch.cuda.current_device())


def precision(train: Train, device: torch.device) -> AbstractContextManager[object]:
    if train.precision == "float32":
        return nullcontext()
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


def _why_no_gpu() -> str:
    if torch.version.cuda is None:
        return "this build of PyTorch has no CUDA. Install one that has"
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return (
            "this worker was given no GPU. Set gpus_per_worker, or under `flwr run` add "
            "--federation-config client-resources-num-gpus=0.5"
        )
    return "this worker finds no GPU. Check the driver with nvidia-smi"

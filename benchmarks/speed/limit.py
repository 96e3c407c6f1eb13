"""The limit of a client update: its FLOPs, at the best rate that this device multiplies at."""

import copy
import time
from functools import cache

import torch
from loop import plain_backward
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from work import Work

from fedlab.clients.training.products import linear


def update_seconds(work: Work) -> float:
    return update_flops(work) / matrix_rate(work.device)


def update_flops(work: Work) -> float:
    """Those of the plain loop's matrix products and convolutions, in the mean timed update."""
    inputs, targets = next(work.batches(work.rounds[0][0]))
    # The counter does not see into the fused kernels of LSTMs and attention.
    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        trial = copy.copy(work)
        trial.network = copy.deepcopy(work.network)  # BatchNorm's statistics must stay as they are
        plain_backward(trial, inputs[:1], targets[:1])
    rows = [update.rows.stop - update.rows.start for cohort in work.rounds[1:] for update in cohort]
    return counter.get_total_flops() * sum(rows) / len(rows)


@cache
def matrix_rate(device: str) -> float:
    """FLOPs per second in float32: the best of many square products, by either library."""
    on_gpu = device == "cuda"
    clock, best = time.perf_counter if on_gpu else time.process_time, 0.0
    for side in (4096, 8192) if on_gpu else (384, 768, 1152):
        a, b = torch.randn(2, side, side, device=device)
        for multiply in (torch.mm, linear) * 10:
            started = clock()
            multiply(a, b)
            if on_gpu:
                torch.cuda.synchronize()
            best = max(best, 2 * side**3 / (clock() - started))
    return best

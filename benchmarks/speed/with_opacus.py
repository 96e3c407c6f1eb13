"""The plain loop with Opacus's ghost clipping. It runs in the benchmark's second environment."""

import warnings
from pathlib import Path

from loop import federate
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch import Tensor, nn
from turns import EndRound, serve
from work import Weights, Work


def train(source: Path, end_round: EndRound) -> Weights:
    warnings.filterwarnings("ignore", "Full backward hook is firing")
    work = Work.load(source)
    module = GradSampleModuleFastGradientClipping(work.network, max_grad_norm=work.clip)
    optimizer = DPOptimizerFastGradientClipping(
        work.new_optimizer(),
        noise_multiplier=work.noise_multiplier,
        max_grad_norm=work.clip,
        expected_batch_size=work.batch_size,
    )
    loss = DPLossFastGradientClipping(module, optimizer, nn.CrossEntropyLoss())

    def backward(_work: Work, inputs: Tensor, targets: Tensor) -> None:
        loss(module(inputs), targets).backward()

    return federate(work, end_round, backward, optimizer)


if __name__ == "__main__":
    serve(train)

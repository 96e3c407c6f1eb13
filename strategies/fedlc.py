import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from fedlab.core import Batch, LocalRun, Property, Strategy, Tensors


class FedLC(Strategy):
    """Calibrate the logits by each client's count of each class, against label skew.

        loss = the task's loss of (logit_k − τ n_k^(−1/4)),   n_k = the client's rows of class k

    A class that the client lacks counts as 10⁻⁸ rows, so training leaves its logit alone.

    Zhang et al. 2022, "Federated Learning with Label Distribution Skew via Logits Calibration".
    """

    tau: float = Field(1.0, ge=0)
    """The strength τ of the calibration."""

    def needs(self) -> dict[str, str]:
        return dict.fromkeys(
            (Property.CLASSES, Property.LABELLED_ROWS), "FedLC counts the rows of each class"
        )

    def begin(self, local: LocalRun) -> None:
        counts = local.steps.new_zeros(len(local.clients), local.outputs)
        for place in range(len(local.clients)):
            for batch in local.batches(place):
                counts[place] += F.one_hot(batch.rows.targets, local.outputs).sum(0)
        local.scratch["classes"] = Tensors(margins=self.tau * counts.clamp(min=1e-8) ** -0.25)

    def loss_on_batch(self, batch: Batch, local: LocalRun) -> Tensor:
        return batch.loss(batch.outputs() - local.scratch["classes"]["margins"][0])

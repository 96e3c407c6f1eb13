from fedlab.core import Groups, LocalRun, Property, Tensors

from .fine_tuning import FineTuning
from .layers import last_layers


class FedBABU(FineTuning):
    """Train only the body, under a head that stays random. Each client then fine-tunes both.

        w_i descends f_i(w_i, h₀),   Δ = the mean of (w_i − w)

    The head is the last layer. A client fine-tunes whenever it scores the model.

    Oh, Kim and Yun 2022, "FedBABU: Toward Enhanced Representation for Federated Image
    Classification".
    """

    def needs(self) -> dict[str, str]:
        return super().needs() | {Property.REPRESENTATION: "FedBABU fixes a last linear layer"}

    def train(self, local: LocalRun) -> None:
        head = last_layers(local.y)
        local.descend(only=[name for name in local.y if name not in head])

    def combine(self, mean: Groups, server: Groups, share: float) -> Tensors:
        head = mean["delta"].only(last_layers(mean["delta"]))
        return Tensors(mean["delta"] | head.zeros_like())  # noise must not move it either
